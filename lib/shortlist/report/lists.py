"""The report's sections about the lists themselves."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.ticker import NullLocator, PercentFormatter, StrMethodFormatter

from shortlist.report.layout import ReportTable, Section, create_chart
from shortlist.results.report_data import ReportData
from shortlist.results.summary import Summary


def create_example_sections(summary: Summary, data: ReportData) -> Iterator[Section]:
    for query_id, entries in data.examples.items():
        rows = [
            (rank, _format_item(entry.item_id, data), "new" * entry.is_new, f"{entry.score:#.4g}")
            for rank, entry in enumerate(entries, 1)
        ]
        title = (
            f"Similar to {_format_item(query_id, data)}"
            if summary["command"] == "similar-items"
            else f"User {query_id}"
        )
        score = "Distance" if summary["metric"] == "euclidean" else "Score"
        table = ReportTable(("#", "Item", "", score), rows, (0, 2, 3))
        if (history := data.histories.get(query_id)) is None:
            yield Section(title, table=table)
            continue
        header = f"History: {len(history.item_ids)} of {history.item_count:,} excluded items"
        history_table = ReportTable(
            (header,), [(_format_item(item_id, data),) for item_id in history.item_ids]
        )
        yield Section(title, table=table, side_table=history_table, wide=True)


def create_list_sections(summary: Summary, data: ReportData) -> list[Section | None]:
    return [
        _create_top_items_section(summary, data),
        _create_coverage_section(summary, data),
        _create_change_section(summary),
        _create_short_lists_section(summary),
        _create_recall_section(summary),
    ]


def _format_item(item_id: Any, data: ReportData) -> str:
    return f"{title} [{item_id}]" if (title := data.titles.get(item_id)) else str(item_id)


def _create_top_items_section(summary: Summary, data: ReportData) -> Section | None:
    header = ["Item", "Lists", "Share"]
    rows = []
    previous_users = (summary["change"] or {}).get("before", {}).get("users")
    for top in summary["top_items"]:
        item = top["item_id"]
        count = top["count"]
        rows.append([_format_item(item, data), f"{count:,}", f"{count / summary['users']:.1%}"])
        if previous_counts := data.previous_top_counts:
            previous_share = previous_counts.get(str(item), min(previous_counts.values())) / previous_users
            rows[-1].append(f"{'' if str(item) in previous_counts else '≤ '}{previous_share:.1%}")
    table = ReportTable(header + ["Before"] * bool(data.previous_top_counts), rows, (1, 2, 3))
    return Section("Most recommended items", table=table, tall=True) if rows else None


def _create_coverage_section(summary: Summary, data: ReportData) -> Section | None:
    if not len(counts := data.counts):
        return None
    coverage = summary["coverage"]
    eligible = summary["eligible_items"]
    ranks = np.unique(np.geomspace(1, eligible, 120).round().astype(int))
    axes = create_chart("Most recommended items", "Share of recommendations")
    axes.plot(ranks, counts.cumsum().take(ranks - 1, mode="clip") / counts.sum(), label="This run")
    axes.plot(ranks, ranks / eligible, ":", color="#555555", label="Uniform")
    axes.set(xscale="log", ylim=(0, 1.02))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper left")
    text = (
        f"{coverage['items']:,} of the {eligible:,} eligible items are in some list. Half of all "
        f"recommendations go to the top {coverage['items_for_half']:,}, and "
        f"{coverage['top_percent_share']:.0%} to the top 1% of the eligible items."
    )
    return Section("Coverage and concentration", text, axes)


def _create_change_section(summary: Summary) -> Section:
    title = "Change from the previous run"
    change = summary["change"]
    if not change:
        return Section(title, "This output has no earlier run to compare with.")
    if "unreadable" in change:
        return Section(title, f"The lists of {change['previous']} could not be read.")
    text = f"Compared with {change['previous']}. "
    if change["compared_lists"]:
        text += (
            f"In {change['compared_lists']:,} lists that both runs have, {change['overlap']:.1%} of the "
            f"items stayed, and {change['identical_lists']:.1%} of the lists are identical. "
        )
    text += (
        f"{change['new_lists']:.1%} of the lists are new, and {change['lost_lists']:.1%} of the old are gone."
    )
    current = {**summary, "listed_items": summary["coverage"]["items"]}
    labels = {
        "users": "Lists",
        "k": "k",
        "short_lists": "Short lists",
        "cold_users": "Cold users",
        "items": "Items",
        "listed_items": "Items in some list",
    }
    rows = [(label, f"{change['before'][key]:,}", f"{current[key]:,}") for key, label in labels.items()]
    return Section(title, text, table=ReportTable(("", "Before", "Now"), rows, (1, 2)))


def _create_short_lists_section(summary: Summary) -> Section:
    title = "Short lists and cold users"
    rows = [
        (label, cause, f"{count:,}", f"{count / summary['users']:.1%}")
        for label, field in (("Short list", "short_lists_by_cause"), ("Cold user", "cold_users_by_cause"))
        for cause, count in summary[field].items()
    ]
    if not rows:
        return Section(title, f"None: every list has {summary['k']} items, found from a vector.")
    text = f"Empty lists: {summary['empty_lists']:,}."
    return Section(title, text, table=ReportTable(("Type", "Cause", "Lists", "Share"), rows, (2, 3)))


def _create_recall_section(summary: Summary) -> Section | None:
    if summary["search"] == "exact" or not summary["recall_by_group"]:
        return None
    groups = sorted(summary["recall_by_group"], key=lambda group: group["recall"])
    rows = [(group["group"], f"{group['users']:,}", f"{group['recall']:.3f}") for group in groups]
    text = "Sampled users, worst group first. The target applies to the mean of all users."
    return Section("Recall by group", text, table=ReportTable(("Group", "Users", "Recall"), rows, (1, 2)))
