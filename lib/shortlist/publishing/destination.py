"""The interface between `publish` and an output, and the checks that all outputs share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import date
from typing import NamedTuple, Protocol

import pyarrow as pa

from shortlist.columnar.types import format_type
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import TaskCounters
from shortlist.errors import InputError, format_option
from shortlist.results.summary import Summary
from shortlist.storage.locations import Location


class PreviousOutput(NamedTuple):
    """The output that a run replaces, or else its latest earlier date. `summary` includes the gate state."""

    name: str
    summary: Summary
    open_table: Callable[[], Table]


class StagedOutput(NamedTuple):
    """A run's rows, written but not yet visible to readers."""

    counters: TaskCounters
    open_table: Callable[[], Table]
    commit: Callable[[Summary, Frame | None], None]  # Publishes the rows, with the summary and the rejects.
    # Adds an incremental state to the commit. None if the output cannot store one.
    attach_state: Callable[[Location], None] | None = None


class Destination(Protocol):
    """An output that is new, or that Shortlist wrote and may replace."""

    @property
    def format(self) -> str: ...

    def find_previous(self) -> PreviousOutput | None: ...

    def stage_rows(self, rows: Frame) -> AbstractContextManager[StagedOutput]: ...


def format_column_types(schema: pa.Schema) -> dict[str, str]:
    return {field.name: format_type(field.type) for field in schema}


def check_run_date(output: str, run_date: date | None, is_dated: bool, date_count: int = 0) -> None:
    """Reject a run without a date on a dated output, and the reverse. `date_count` is 0 if unknown."""
    if is_dated and not run_date:
        dates = f"{date_count:,} run dates" if date_count else "run dates"
        raise InputError(
            f"The output {output} holds {dates}, and this run would replace them all. Pass "
            f"{format_option('run_date')}, or choose another {format_option('output')}."
        )
    if run_date and not is_dated:
        raise InputError(
            f"The output {output} has no run dates. Drop {format_option('run_date')}, or choose another."
        )


def check_columns(output: str, published: dict[str, str], columns: dict[str, str], fixed: bool) -> None:
    """The output's type must stay the same; with `fixed`, all columns must."""
    if published != columns if fixed else _get_output_type(published) != _get_output_type(columns):
        published_text, new_text = (", ".join(map(" ".join, each.items())) for each in (published, columns))
        raise InputError(
            f"The output {output} has the columns {published_text}, but this run writes {new_text}. Choose "
            f"another {format_option('output')}, or remove this one first."
        )


def _get_output_type(columns: dict[str, str]) -> tuple[str, bool]:
    """The first column identifies it, except that both clusters and similar items start with `item_id`."""
    names = list(columns)
    return names[0], names[1:2] == ["cluster_id"]
