"""The parts of a page. All text is escaped, and the page loads nothing from anywhere else."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


@dataclass(frozen=True)
class ReportTable:
    """Rows of ready-formatted cells. The columns at the indices in `numeric` are aligned right."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    numeric: Sequence[int] = ()


@dataclass(frozen=True)
class Section:
    """One card of the page: a heading, a short text, then a chart from `create_chart`, a table or both."""

    title: str
    text: str = ""
    chart: Axes | None = None
    table: ReportTable | None = None
    wide: bool = False
    tall: bool = False
    side_table: ReportTable | None = None  # Shown beside `table`.


@dataclass(frozen=True)
class Chapter:
    """Cards under one heading. A None among them is skipped."""

    title: str
    sections: Sequence[Section | None]
    text: str = ""


def create_chart(x_label: str, y_label: str, left_margin: float = 0.14) -> Axes:
    """Empty axes in the page's style. They do not touch pyplot, so they need no display and no closing."""
    # Fixed margins, because fitting them to the labels doubles the time that a chart takes.
    axes = Figure(figsize=(5.4, 3.1)).add_axes((left_margin, 0.16, 0.96 - left_margin, 0.81))
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.set_prop_cycle(color=COLORS)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e8eb")
    return axes


def render_page(
    title: str,
    lead: str,
    chapters: Sequence[Chapter],
    headlines: Mapping[str, str] | None = None,
    warnings: Sequence[str] | None = None,
    error: str | None = None,
) -> str:
    """The page as HTML. `headlines` maps a label to a value that is shown large, above the chapters.

    `error` and `warnings` come first. If there is neither, the page says so, unless `warnings` is None.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shortlist.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_uri"] = _encode_data_uri
    return environment.get_template("layout.html").render(
        title=title, lead=lead, chapters=chapters, headlines=headlines or {}, warnings=warnings, error=error
    )


def _encode_data_uri(axes: Axes) -> str:
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "shortlist"}):  # The same chart gives the same bytes.
        axes.figure.figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
