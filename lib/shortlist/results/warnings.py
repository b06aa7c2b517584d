"""Warnings about a run's lists, computed from its summary. A warning never stops a run."""

from collections.abc import Iterator, Mapping
from typing import Any

from shortlist.results.summary import Summary

DOMINANT_SHARE = 0.3  # Of the lists, for one item.
LOW_COVERAGE = 0.05  # Of the eligible items, or of the list entries if those are fewer.
LOW_OVERLAP = 0.5
LARGE_CHANGE = 0.2  # In the users that have a list, or in the item count.
MAX_AFFECTED_SHARE = 0.05  # Of the lists, for short lists and for cold users.
RECALL_GAP = 0.05
MAX_DROPPED_SHARE = 0.5
_MIN_LISTS = 20  # Popularity is not checked on fewer lists.


def list_warnings(summary: Summary, titles: Mapping[Any, str] | None = None) -> list[str]:
    """Popularity and change are checked only if the quality gate has added their fields."""
    other_checks = (_check_change, _check_list_quality, check_inputs)
    return [*_check_popularity(summary, titles or {}), *(w for check in other_checks for w in check(summary))]


def _check_popularity(summary: Summary, titles: Mapping[Any, str]) -> Iterator[str]:
    if summary["users"] < _MIN_LISTS or not summary["top_items"]:
        return
    top = summary["top_items"][0]
    eligible = summary["eligible_items"]
    listed = summary["coverage"]["items"]
    share = top["count"] / summary["users"]
    by_chance = summary["k"] / eligible
    if share >= max(DOMINANT_SHARE, min(3 * by_chance, (1 + by_chance) / 2)) and by_chance < 1:
        title = titles.get(top["item_id"])
        name = f"{title} (item {top['item_id']})" if title else f"Item {top['item_id']}"
        yield f"{name} is in {share:.0%} of the lists."
    if listed < LOW_COVERAGE * min(eligible, summary["recommendations"]):
        yield f"Only {listed:,} of the {eligible:,} eligible items ({listed / eligible:.1%}) are in any list."


def _check_change(summary: Summary) -> Iterator[str]:
    if not (change := summary["change"]):
        return
    if "unreadable" in change:
        yield f"The previous lists could not be compared. {change['unreadable']}"
        return
    if summary["agreement"] is None and summary["self_agreement"] is not None:
        yield "Agreement was not checked: too few users or listed items are shared with the previous run."
    if change["compared_lists"] and change["overlap"] < LOW_OVERLAP:
        yield f"Lists kept only {change['overlap']:.0%} of their items from the previous run."
    if change["identical_lists"] == 1:
        yield "No compared list has changed since the previous run. Unless this is a retry, check the inputs."
    if change["lost_lists"] > LARGE_CHANGE:
        yield f"{change['lost_lists']:.0%} of the previous run's lists are gone or empty."
    if change["new_lists"] > LARGE_CHANGE:
        yield f"{change['new_lists']:.0%} of the lists were not in the previous run."
    for description, before, after in (
        ("number of items", change["before"]["items"], summary["items"]),
        ("number of items in any list", change["before"]["listed_items"], summary["coverage"]["items"]),
    ):
        if abs(after - before) > LARGE_CHANGE * before:
            yield f"The {description} went from {before:,} to {after:,}."


def _check_list_quality(summary: Summary) -> Iterator[str]:
    for field, description in (
        ("short_lists", f"have fewer than {summary['k']} items"),
        ("cold_users", "are for cold users"),
    ):
        if (share := summary[field] / max(summary["users"], 1)) > MAX_AFFECTED_SHARE:
            causes = summary[f"{field}_by_cause"]
            yield f"{share:.0%} of the lists {description}. Main cause: {max(causes, key=causes.get)}."
    if count := summary.get("truncated_lists"):
        yield (
            f"{count:,} of the lists had more than k = {summary['k']} items that pass the threshold, and "
            "were truncated. For every pair that passes it, use similarity-join."
        )
    for group in summary["recall_by_group"] or ():
        if group["recall"] < summary["recall_target"] - RECALL_GAP:
            yield (
                f"Recall is {group['recall']:.3f} in the group “{group['group']}”, against a target of "
                f"{summary['recall_target']:g}. A higher target would raise it."
            )


def check_inputs(summary: Summary) -> Iterator[str]:
    for field, description in (("excluded_pairs", "exclusions"), ("candidate_pairs", "candidates")):
        # An audience is meant to leave most users' pairs unused.
        pairs = None if "audience" in summary["columns"] else summary[field]
        if pairs and pairs["dropped"] > MAX_DROPPED_SHARE * pairs["read"]:
            yield (
                f"{pairs['dropped'] / pairs['read']:.0%} of the {description} were dropped: they name a "
                "user who was not served, or an item that is not in the index."
            )
    for table, reasons in summary["rejected"].items():
        yield f"Invalid rows of the {table} were rejected: {sum(reasons.values()):,}."
