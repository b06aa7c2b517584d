"""The results of the workflows, formatted for a terminal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from shortlist.results.summary import ACCURACY_METRICS, Summary, estimate_core_hours

if TYPE_CHECKING:
    from shortlist.evaluation.hash_comparison import HashComparison
    from shortlist.workflows.delivery import SearchResult
    from shortlist.workflows.evaluation import Evaluation

# Each metric's label and note, as templates over the metrics.
_METRIC_LINES = {
    "precision": (
        "Precision@{k}",
        "over {truth_users:,} users with held-out items; {truth_users_without_list:,} have no list",
    ),
    "recall": ("Recall@{k}", "share of a user's held-out items that are listed"),
    "ndcg": ("NDCG@{k}", ""),
    "map": ("MAP@{k}", ""),
    "hit_rate": ("Hit rate@{k}", ""),
    "coverage": ("Coverage", "{recommended_items:,} of {catalogue_items:,} items {catalogue}"),
    "overlap": (
        "Overlap@{k}",
        "over {shared_users:,} shared users, of {users:,} here and {baseline_users:,} there",
    ),
    "identical_lists": ("Identical lists", "same items, same order"),
}


def print_text(*renderables: Any) -> None:
    """Print each on its own line. Paths and ids are never parsed as markup."""
    console = Console(markup=False, highlight=False, emoji=False)
    for renderable in renderables:
        console.print(renderable)


def print_search_result(result: "SearchResult") -> None:
    print_summary(result.get_summary())


def print_explanation(summary: Summary) -> None:
    print_summary(summary)
    columns = ", ".join(f"{name} ({data_type})" for name, data_type in summary["output_schema"].items())
    print_text(f"Output schema: {columns}", _build_cost_table(summary))


def print_metrics(evaluation: "Evaluation") -> None:
    metrics, columns = evaluation
    catalogue = "in the catalogue" if "items" in columns else "seen here; give --items for the catalogue"
    grid = Table.grid(padding=(0, 2))
    for key, (label, note) in _METRIC_LINES.items():
        if key in metrics:
            grid.add_row(
                label.format(**metrics), f"{metrics[key]:.4f}", note.format(**metrics, catalogue=catalogue)
            )
    print_text(grid)
    if "differences" in metrics:
        print_text(_build_comparison_table(metrics))
    print_text(f"Columns: {_describe_columns(columns)}")


def print_hash_comparison(result: tuple["HashComparison", dict[str, Any]]) -> None:
    from shortlist.report import hashes  # Matplotlib is slow to import.

    comparison, columns = result
    print_text(hashes.format_setting(comparison))
    for title, source in (
        (f"Recall@{comparison.k} by Hamming distance alone", hashes.create_family_table(comparison)),
        (f"Cheapest plans for recall {comparison.recall:g}", hashes.create_bucketing_table(comparison)),
    ):
        table = Table(title=f"\n{title}", title_justify="left", box=None, pad_edge=False)
        for position, name in enumerate(source.header):
            table.add_column(name, justify="right" if position in source.numeric else "left")
        for row in source.rows:
            table.add_row(*map(str, row))
        print_text(table)
    print_text(hashes.format_recommendation(comparison), f"Columns: {_describe_columns(columns)}")


def print_summary(summary: Summary) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in _format_summary_lines(summary):
        grid.add_row(label, text)
    print_text(grid)


def _describe_columns(columns: dict[str, dict[str, str]]) -> str:
    return (
        "; ".join(f"{table}: {', '.join(chosen.values())}" for table, chosen in columns.items())
        or "not recorded"
    )


def _format_summary_lines(summary: Summary) -> Iterator[tuple[str, str]]:
    def format_counts(**labels: str) -> list[str]:
        return [f"{summary[key]:,} {label}" for key, label in labels.items() if summary[key]]

    items = [f"{summary['items']:,} of dimension {summary['dimension']}", f"{summary['metric']} metric"]
    if summary["eligible_items"] != summary["items"]:
        items += format_counts(eligible_items="eligible")
    yield "Items", ", ".join(items + format_counts(zero_items="with a zero vector"))
    if "pairs" in summary:
        yield (
            "Pairs",
            ", ".join([f"{summary['pairs']:,}", *format_counts(cold_users="zero vectors not searched")]),
        )
        if clusters := summary["clusters"]:
            yield "Clusters", "{count:,} with {items:,} items; the largest has {largest:,}".format(**clusters)
    elif summary["users"]:
        notes = format_counts(cold_users="cold", short_lists=f"with fewer than {summary['k']} items")
        yield "Lists", ", ".join([f"{summary['users']:,} of up to {summary['k']} items", *notes])
    if allocation := summary.get("allocation"):
        yield "List limit", "{items_at_limit:,} items reached it; {refills:,} refills".format(**allocation)
    if counts := summary["incremental"]:
        reuse = "{reused:,} lists reused, {merged:,} merged, {searched:,} searched".format(**counts)
        yield "Incremental", f"Full run. {counts['reason']}" if counts["reason"] else reuse
    for name, label in (("excluded_pairs", "Exclusions"), ("candidate_pairs", "Candidates")):
        if pairs := summary[name]:
            yield label, "{read:,} pairs read, {matched:,} matched, {dropped:,} dropped".format(**pairs)
    yield "Columns", _describe_columns(summary["columns"])
    for table, reasons in summary["rejected"].items():
        yield "Set aside", f"{sum(reasons.values()):,} invalid {table}"
    if update := summary["update"]:
        changes = "{added:,} added, {changed:,} changed, {deleted:,} deleted.".format(**update)
        fitting = (
            f"Fitted again. {update['rebuild_reason']}" if update["rebuilt"] else "The fitted model was kept."
        )
        yield "Update", f"{changes} {fitting}"
    yield "Buckets", f"{summary['buckets']}. {summary['buckets_reason']}"
    if summary["search"]:
        shards = f", {summary['shards']:,} shards" if summary["join"] == "sharded" else ""
        yield "Join", f"{summary['join']}{shards}. {summary['join_reason']}"
        yield "Search", f"{summary['search']}. {summary['search_reason']}"
        yield "Recall", f"{_format_recall(summary)}; {summary['scanned_fraction']:.1%} of the items scanned"
        if groups := summary["recall_by_group"]:
            worst = min(groups, key=lambda group: group["recall"])
            yield "Worst group", "{recall:.4f} on {users:,} sampled users: {group}".format(**worst)
    if coverage := summary["coverage"]:
        yield "Coverage", f"{coverage['items']:,} items, {coverage['share']:.1%} of the eligible ones"
    if summary["agreement"] is not None:
        yield "Agreement", f"{summary['agreement']:.3f} with the previous run, where 0.5 is chance"
    if summary["truth_users"]:
        metrics = ", ".join(f"{name} {summary[name]:.4f}" for name in ACCURACY_METRICS)
        yield "Metrics", f"{metrics}, on {summary['truth_users']:,} users with held-out items"
    yield "Engine", f"{summary['engine']}. {summary['engine_reason']}"
    if summary["index_version"]:
        yield "Index", f"version {summary['index_version']}"
    if summary["output"]:
        yield "Output", summary["output"]
    if changes := summary["changes_output"]:
        counts = ", ".join(f"{changes[name]:,} {name}" for name in ("inserted", "updated", "deleted"))
        yield "Changes", f"{counts}, in {changes['path']}"
    for warning in summary["warnings"]:
        yield "Warning", warning
    yield "Time", f"{summary['seconds']:,.1f} s"


def _format_recall(summary: Summary) -> str:
    if summary["search"] == "exact":
        return "1 (exact)"
    measured = summary["recall_measured"]
    figure = "not measured" if measured is None else f"{measured:.4f} on sampled users"
    return f"{figure}, for a target of {summary['recall_target']:g}"


def _build_comparison_table(result: dict[str, Any]) -> Table:
    headers = ("Lists", "Baseline", "Difference", "95% interval")
    table = Table("Metric", *(Column(header, justify="right") for header in headers), box=box.SIMPLE_HEAD)
    table.caption = (
        f"Paired over {result['truth_users']:,} users; "
        f"{result['baseline']['truth_users_without_list']:,} have no baseline list."
    )
    for name, difference in result["differences"].items():
        table.add_row(
            _METRIC_LINES[name][0].format(**result),
            f"{result[name]:.4f}",
            f"{result['baseline'][name]:.4f}",
            f"{difference['mean']:+.4f}",
            "{:+.4f} to {:+.4f}".format(*difference["confidence_interval"]),
        )
    return table


def _build_cost_table(summary: Summary) -> Table:
    headers = ("Recall", "Items scanned", "Work a user", "Core-hours")
    table = Table("Plan", *(Column(header, justify="right") for header in headers), box=box.SIMPLE_HEAD)
    table.caption = "Work counts multiply-adds. Core-hours are a rough estimate, without the time to start."

    def add_plan(name: str, recall: float | None, scanned: float | None, work: float) -> None:
        figures = (
            "" if value is None else form.format(value)
            for value, form in [(recall, "{:.4f}"), (scanned, "{:.2%}")]
        )
        table.add_row(name, *figures, f"{work:,.0f}", f"{estimate_core_hours(summary, work):.2g}")

    for point in summary["curve"]:
        add_plan("buckets", point["recall"], point["scanned_fraction"], point["work"])
    add_plan("exact", 1, None, summary["exact_work"])
    add_plan(
        f"chosen: {summary['search']}",
        summary["recall_measured"],
        summary["scanned_fraction"],
        summary["work"],
    )
    return table
