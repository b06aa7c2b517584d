"""The built-in gates of a similarity join."""

from shortlist.publishing.gate.guards import GateResult
from shortlist.results.summary import Summary
from shortlist.storage.shrinkage import find_shrinkage_errors


def check_input_shrinkage(
    summary: Summary, previous: Summary, previous_name: str, max_shrink: float
) -> list[GateResult]:
    """The pair count is not compared, because removing duplicates is meant to lower it."""
    counts = _get_input_counts(summary)
    previous_counts = _get_input_counts(previous)
    errors = find_shrinkage_errors(previous_counts, counts, previous_name, max_shrink)
    return [
        GateResult(name, counts[name], count * (1 - max_shrink), name not in errors, errors.get(name, ""))
        for name, count in previous_counts.items()
    ]


def _get_input_counts(summary: Summary) -> dict[str, float]:
    return {
        "left rows": summary["users"],
        "left rows with a vector": summary["users"] - summary["cold_users"],
        "items": summary["items"],
        "eligible items": summary["eligible_items"],
        "non-zero items": summary["items"] - summary["zero_items"],
        "matched exclusion pairs": (summary.get("excluded_pairs") or {}).get("matched", 0),
    }
