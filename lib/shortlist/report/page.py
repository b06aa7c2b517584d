"""The page that `--report` writes: first whether the lists are good, then how they were found."""

import numpy as np
from matplotlib.ticker import LogFormatter, MaxNLocator, StrMethodFormatter

from shortlist.report.gates import create_gate_sections
from shortlist.report.layout import COLORS, Chapter, ReportTable, Section, create_chart, render_page
from shortlist.report.lists import create_example_sections, create_list_sections
from shortlist.results.report_data import ReportData
from shortlist.results.summary import Summary

COUNTS = {
    "users_read": "Users read",
    "items": "Items in the index",
    "eligible_items": "Items that may be recommended",
    "zero_items": "Items with a zero vector",
    "recommendations": "Recommendations written",
}
# Title, explanation, and the labels of the two axes.
HISTOGRAMS = {
    "recall_by_user": (
        "Recall across users",
        "Sampled users that the plan was not tuned on. The target applies to their mean.",
        "Recall",
        "Users",
    ),
    "bucket_sizes": (
        "Bucket sizes",
        "A probe scans one bucket, so the largest bucket bounds a probe's cost.",
        "Items in the bucket",
        "Buckets",
    ),
    "item_norms": (
        "Item norms",
        "Under the dot product, a few items with large norms dominate the lists and reduce the search cost.",
        "Norm",
        "Items",
    ),
    "user_norms": (
        "User norms",
        "Sampled users. Norms near zero suggest users with little training data.",
        "Norm",
        "Users",
    ),
}


def render_run_report(summary: Summary, data: ReportData, error: str | None = None) -> str:
    """The HTML page. `error` is the message of a failed gate. Sections without content are omitted."""
    examples = "Chosen by a hash of the id, so each run shows the same ones."
    if data.previous_top_counts:
        examples += " An item is marked new if that list did not contain it in the previous run."
    search_sections = [
        _create_plan_section(summary),
        _create_curve_section(summary),
        *(_create_histogram_section(summary, name) for name in HISTOGRAMS),
    ]
    chapters = [
        Chapter("Quality", create_gate_sections(summary)),
        Chapter("The lists", create_list_sections(summary, data)),
        Chapter("Sample lists", list(create_example_sections(summary, data)), examples),
        Chapter(
            "The inputs",
            [
                _create_inputs_section(summary),
                _create_counts_section(summary),
                _create_rejects_section(summary),
            ],
        ),
        Chapter("The search", [*search_sections, _create_stages_section(summary)]),
    ]
    lead = (
        f"Lists of up to {summary['k']} items. Output: {summary['output']}. Metric: {summary['metric']}. "
        f"Dimension: {summary['dimension']}."
    )
    if summary["model_version"]:
        lead += f" Model version: {summary['model_version']}."
    return render_page(
        f"Shortlist {summary['command']}",
        lead,
        chapters,
        _format_headlines(summary),
        summary["warnings"],
        error,
    )


def render_join_report(summary: Summary, error: str | None = None) -> str:
    """The HTML page of a similarity join. `error` is the message of a failed gate."""
    inputs = [
        _create_inputs_section(summary),
        _create_counts_section(summary),
        _create_rejects_section(summary),
    ]
    chapters = [
        Chapter("Quality", create_gate_sections(summary)),
        Chapter("The inputs", inputs),
        Chapter("The search", [_create_plan_section(summary), _create_stages_section(summary)]),
    ]
    lead = (
        f"Pairs at the threshold {summary['threshold']:g}. Output: {summary['output']}. "
        f"Metric: {summary['metric']}. Dimension: {summary['dimension']}."
    )
    headlines = {
        "Pairs": f"{summary['pairs']:,}",
        f"Recall of pairs (target {summary['recall_target']:g})": f"{summary['recall_measured']:.4f}",
    }
    if clusters := summary["clusters"]:
        headlines |= {
            "Clusters": f"{clusters['count']:,}",
            "Items in clusters": f"{clusters['items']:,}",
            "Largest cluster": f"{clusters['largest']:,}",
        }
    return render_page(
        f"Shortlist {summary['command']}", lead, chapters, headlines, summary["warnings"], error
    )


def _format_headlines(summary: Summary) -> dict[str, str]:
    top = summary["top_items"]
    headlines = [
        ("Lists", "{:,}", summary["users"]),
        ("Full lists", "{:.1%}", 1 - summary["short_lists"] / summary["users"]),
        ("Item coverage", "{:.1%}", summary["coverage"]["share"]),
        ("Lists with the top item", "{:.1%}", top[0]["count"] / summary["users"] if top else None),
        ("Overlap with the previous run", "{:.1%}", (summary["change"] or {}).get("overlap")),
        ("Agreement", "{:.3f}", summary["agreement"]),
        (f"NDCG@{summary['k']}", "{:.4f}", summary["ndcg"]),
        (f"Search recall (target {summary['recall_target']:g})", "{:.4f}", summary["recall_measured"]),
    ]
    return {label: template.format(value) for label, template, value in headlines if value is not None}


def _create_plan_section(summary: Summary) -> Section:
    rows = [
        (name.capitalize(), summary[name], summary[f"{name}_reason"])
        for name in ("engine", "buckets", "search", "join")
    ]
    if counts := summary["incremental"]:
        reuse = "{reused:,} lists reused, {merged:,} merged, {searched:,} searched".format(**counts)
        rows.append(("Incremental", reuse, counts["reason"] or "Only the affected lists were searched."))
    text = f"A user's search scanned {summary['scanned_fraction']:.1%} of the eligible items."
    return Section("Plan", text, table=ReportTable(("Choice", "Value", "Reason"), rows), wide=True)


def _create_curve_section(summary: Summary) -> Section | None:
    if not summary.get("curve"):
        return None
    points = sorted((point["work"], point["recall"]) for point in summary["curve"])
    axes = create_chart("Multiply-adds per user", "Recall")
    axes.plot(*zip(*points, strict=True), marker=".", label="Plans tried")
    axes.axhline(summary["recall_target"], color=COLORS[-1], linestyle=":", label="Target")
    if summary.get("exact_work"):
        axes.plot(summary["exact_work"], 1, "s", color=COLORS[2], label="Exact search")
    if summary.get("work") and summary.get("recall_measured") is not None:
        axes.plot(summary["work"], summary["recall_measured"], "*", ms=13, color=COLORS[1], label="This run")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.legend(loc="lower right")
    return Section("Recall against cost", "Cost is counted work, on a sample of this run's users.", axes)


def _create_histogram_section(summary: Summary, name: str) -> Section | None:
    histogram = (summary.get("histograms") or {}).get(name)
    if not histogram or not any(histogram["counts"]):
        return None
    title, text, x_label, y_label = HISTOGRAMS[name]
    edges = histogram["edges"]
    counts = np.array(histogram["counts"])
    axes = create_chart(x_label, y_label)
    axes.stairs(counts, edges, fill=True)
    if counts.max() > 100 * counts[counts > 0].min():  # Keeps the smallest bars visible.
        axes.set(yscale="log", ylim=(0.7, None), ylabel=f"{y_label} (log scale)")
        axes.yaxis.set_major_formatter(LogFormatter())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return Section(title, text, axes)


def _create_stages_section(summary: Summary) -> Section | None:
    if not (stages := summary.get("stages")):
        return None
    axes = create_chart("Seconds", "", left_margin=0.32)
    axes.bar_label(axes.barh(list(stages), list(stages.values())), fmt="{:,.1f}", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.grid(visible=False, axis="y")
    return Section("Time by stage", f"Wall-clock time, {summary['seconds']:,.1f} s in all.", axes)


def _create_counts_section(summary: Summary) -> Section:
    counts = {label: summary[key] for key, label in COUNTS.items()}
    for key, label in (
        ("excluded_pairs", "Exclusions"),
        ("candidate_pairs", "Candidates"),
        ("fallback_items", "Fallback items"),
    ):
        counts |= {f"{label} {status}": count for status, count in (summary[key] or {}).items()}
    rows = [(label, f"{count:,}") for label, count in counts.items() if count is not None]
    return Section("Counts", table=ReportTable(("", "Count"), rows, (1,)))


def _create_rejects_section(summary: Summary) -> Section:
    rows = [
        (table, reason, f"{count:,}")
        for table, reasons in (summary.get("rejected") or {}).items()
        for reason, count in reasons.items()
    ]
    if not rows:
        return Section("Rejected rows", "None: every row was valid.")
    text = "These rows are in the rejects table, as --max-invalid allows."
    return Section("Rejected rows", text, table=ReportTable(("Table", "Reason", "Rows"), rows, (2,)))


def _create_inputs_section(summary: Summary) -> Section:
    def format_columns(role: str) -> str:
        return ", ".join(f"{use}: {name}" for use, name in summary["columns"].get(role, {}).items())

    rows = [
        (
            role,
            format_columns(role),
            source["table"] + ("" if source["version"] is None else f", version {source['version']}"),
        )
        for role, source in summary["inputs"].items()
    ]
    if summary["index_version"]:
        rows.append(("index", "", f"version {summary['index_version']}"))
    return Section("Tables", table=ReportTable(("Role", "Columns chosen", "Address"), rows), wide=True)
