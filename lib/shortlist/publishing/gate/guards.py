"""The built-in gates, which keep a broken run from replacing a good output or index."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from shortlist.errors import format_option
from shortlist.joins.interface import JoinInput
from shortlist.publishing.gate.agreement import CHANCE_AGREEMENT, Agreement
from shortlist.results.list_profile import ListSample
from shortlist.results.summary import Summary
from shortlist.storage.shrinkage import find_shrinkage_errors

STANDARD_ERRORS = 2  # The allowance for sampling error, on each side of the agreement gate.
MIN_IDENTICAL_USERS = 100
MIN_EXCLUSION_PAIRS = 1_000  # A smaller exclusion table is not checked for its matched share.
MIN_MATCHED_SHARE = 0.1
MIN_MATCHED_PER_USER = 0.5
MIN_SHIFTED_SHARE = 0.3  # Of the compared entries.
MIN_SHIFTED_ITEMS = 50  # Fewer distinct items can share an offset by chance.


class GateResult(NamedTuple):
    """`threshold` is the lowest `value` that passes. `passed` is None if the gate could not be evaluated."""

    name: str
    value: float | bool | None
    threshold: float | None
    passed: bool | None
    error: str = ""  # The message, for the case that the gate failed.

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "value": self.value, "threshold": self.threshold, "passed": self.passed}


def check_shrinkage(
    summary: Summary, previous: Summary, previous_name: str, max_shrink: float
) -> list[GateResult]:
    """Compare a run's counts with those of the previous output."""
    counts = _get_counts(summary)
    previous_counts = _get_counts(previous)
    previous_counts["list entries"] *= min(summary["k"] / previous["k"], 1)  # A lower k is deliberate.
    errors = find_shrinkage_errors(previous_counts, counts, previous_name, max_shrink)
    return [
        GateResult(name, counts[name], count * (1 - max_shrink), name not in errors, errors.get(name, ""))
        for name, count in previous_counts.items()
    ]


def _get_counts(summary: Summary) -> dict[str, float]:
    user_count = summary["users"]
    matched_pair_count = (summary.get("excluded_pairs") or {}).get("matched", 0)
    if summary.get("empty_lists") is None:  # A record of version 0.1 gives only a lower bound.
        non_empty = max(
            user_count - summary["short_lists"], math.ceil(summary["recommendations"] / summary["k"])
        )
    else:
        non_empty = user_count - summary["empty_lists"]
    return {
        "users": user_count,
        "non-empty lists": non_empty,
        "users with a vector": user_count - summary["cold_users"],
        "items": summary["items"],
        "eligible items": summary["eligible_items"],
        "non-zero items": summary["items"] - summary["zero_items"],
        "list entries": summary["recommendations"],
        "matched exclusion pairs per user": matched_pair_count / max(user_count, 1),
    }


def check_minimum_counts(join_input: JoinInput, summary: Summary, previous: Summary) -> Iterator[GateResult]:
    """The counts that are too low for any run. `previous` is empty for a new output."""
    override = f" If that is intended, pass {format_option('max_shrink', 1)}."
    if summary["empty_lists"] == summary["users"]:
        causes = ", ".join(f"{cause}: {count:,}" for cause, count in summary["short_lists_by_cause"].items())
        error = f"Every list is empty ({causes}), so nothing was published. Check the inputs and the rules."
        yield GateResult("non-empty lists", 0, 1, False, error + override)
    if summary["zero_items"] == summary["items"] > summary["k"]:
        error = f"All {summary['items']:,} item vectors are zero, so nothing was published. Check the items."
        yield GateResult("non-zero items", 0, 1, False, error + override)
    pairs = summary["excluded_pairs"]
    if pairs and not previous.get("excluded_pairs"):
        # Exclusions may cover other users and retired items, so a low matched share alone is no failure.
        threshold = min(MIN_MATCHED_SHARE * pairs["read"], MIN_MATCHED_PER_USER * summary["users"])
        is_subset = join_input.requests.has_audience or any(
            getattr(join_input.options, name, None) for name in ("users_where", "items_where")
        )
        if pairs["read"] >= MIN_EXCLUSION_PAIRS and pairs["matched"] < threshold and not is_subset:
            error = (
                f"Only {pairs['matched']:,} of the {pairs['read']:,} exclusion pairs name a served user and "
                "an indexed item, so most users would get no exclusions, and nothing was published. Check "
                f"that {format_option('exclude')} has the same ids as the vectors."
            )
            yield GateResult("matched exclusion pairs", pairs["matched"], threshold, False, error + override)


def check_distinct_queries(join_input: JoinInput) -> Iterator[GateResult]:
    vectors = join_input.sample["vector"]
    if len(vectors) >= MIN_IDENTICAL_USERS and all(vector == vectors[0] for vector in vectors):
        error = (
            f"All {len(join_input.sample):,} sampled {_get_query_noun(join_input)} have the same vector, "
            "so nothing was published. Check the job that writes the vectors. If that is intended, pass "
            f"{format_option('min_agreement', 0)}."
        )
        yield GateResult("distinct query vectors", 1, 2, False, error)


def check_agreement(
    join_input: JoinInput,
    agreement: Agreement | None,
    reference: Agreement | None,
    previous_name: str,
    min_agreement: float,
) -> GateResult:
    """Fail if, beyond sampling error, `agreement` keeps under `min_agreement` of `reference` above chance."""
    if not (agreement and reference and min_agreement) or compute_margin(reference) <= 0:
        return GateResult("agreement", agreement and agreement.value, None, None)
    required_margin = min_agreement * compute_margin(reference)
    threshold = CHANCE_AGREEMENT + required_margin - STANDARD_ERRORS * agreement.standard_error
    cause = (
        "the user and item vectors come from the same training run, and that their ids are not shuffled"
        if join_input.requests.users
        else "the item vectors are assigned to the right ids"
    )
    error = (
        f"This run's agreement with {previous_name} is {agreement.value:.3f} on {agreement.user_count:,} "
        f"sampled {_get_query_noun(join_input)}, where {CHANCE_AGREEMENT} is chance and the expected value "
        f"is {reference.value:.3f}. That is below the {threshold:.3f} that "
        f"{format_option('min_agreement', min_agreement)} requires, so nothing was published. Check that "
        f"{cause}. If the change is intended, pass {format_option('min_agreement', 0)} for one run."
    )
    return GateResult("agreement", agreement.value, threshold, agreement.value >= threshold, error)


def check_id_shift(sample: ListSample, previous: ListSample, previous_name: str) -> Iterator[GateResult]:
    """Fail if the lists are the previous ones with a constant added to the item ids.

    Agreement misses a small offset where consecutive ids are similar items, as in many item tables.
    """
    previous_lists = dict(zip(previous.query_hashes.tolist(), previous.integer_ids.to_pylist(), strict=True))
    list_pairs = [
        (previous_ids, ids)
        for query_hash, ids in zip(sample.query_hashes.tolist(), sample.integer_ids.to_pylist(), strict=True)
        if ids and (previous_ids := previous_lists.get(query_hash))
    ]
    offsets = Counter(new - old for previous_ids, ids in list_pairs for old in previous_ids for new in ids)
    entry_count = sum(min(map(len, pair)) for pair in list_pairs)
    for offset, count in offsets.most_common(1):
        if count < MIN_SHIFTED_SHARE * entry_count or count < 2 * offsets[0]:
            return
        shifted_items = {
            old for previous_ids, ids in list_pairs for old in previous_ids if old + offset in ids
        }
        if len(shifted_items) >= MIN_SHIFTED_ITEMS:
            error = (
                f"The item ids appear to be shifted by {offset:+,}: {count / entry_count:.0%} of the sampled "
                f"entries of {previous_name} recur with that offset, and {offsets[0] / entry_count:.0%} "
                "without it, so nothing was published. Check how ids are assigned to the item vectors. If "
                f"the change is intended, pass {format_option('min_agreement', 0)} for one run."
            )
            yield GateResult("item ids are not shifted", False, None, False, error)


def compute_margin(agreement: Agreement) -> float:
    """The lower confidence bound of the distance above chance."""
    return agreement.value - STANDARD_ERRORS * agreement.standard_error - CHANCE_AGREEMENT


def _get_query_noun(join_input: JoinInput) -> str:
    return "users" if join_input.requests.users else "items"
