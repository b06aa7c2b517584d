"""The summary's `top_items`, `coverage` and `change`, from the profiles of two outputs."""

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from shortlist.dataflow.tasks import TaskCounters, run_chain
from shortlist.evaluation.tasks import sum_overlap
from shortlist.results.list_profile import Baseline, ListProfile, ListSample
from shortlist.results.summary import Summary

TOP_ITEMS = 20


def summarize_items(profile: ListProfile, eligible_count: int) -> Summary:
    """`top_items` and `coverage`."""
    counts = profile.counts["count"].to_numpy()
    top_items = [
        {"item_id": int(item_id) if isinstance(item_id, Decimal) else item_id, "count": count}
        for item_id, count in map(dict.values, profile.counts[:TOP_ITEMS].to_pylist())
    ]
    coverage = {
        "items": len(counts),
        "share": len(counts) / eligible_count,
        "items_for_half": int(np.searchsorted(2 * counts.cumsum(), counts.sum())) + bool(len(counts)),
        "top_percent_share": float(counts[: -(-eligible_count // 100)].sum() / max(counts.sum(), 1)),
    }
    return {"top_items": top_items, "coverage": coverage}


def summarize_change(sample: ListSample, k: int, baseline: Baseline) -> dict[str, Any]:
    """`change`, over the range of id hashes that both samples cover."""
    samples = (sample, baseline.sample)
    max_hash = min(each.bounds.max_hash for each in samples)
    hashes, previous_hashes = (each.query_hashes[each.query_hashes <= max_hash] for each in samples)
    shared = np.intersect1d(hashes, previous_hashes)
    depth = min(k, baseline.summary["k"])
    compared = shared[shared <= min(each.bounds.get_max_hash(depth) for each in samples)]
    lists = {"list": sample.get_lists(compared, depth), "theirs": baseline.sample.get_lists(compared, depth)}
    counters = TaskCounters()
    list(run_chain([sum_overlap], iter([pa.record_batch(lists)]), counters))
    before = {name: baseline.summary[name] for name in ("k", "users", "cold_users", "short_lists", "items")}
    return {
        "compared_lists": len(compared),
        "overlap": counters.counts["overlap"] / len(compared) if len(compared) else None,
        "identical_lists": counters.counts["identical_lists"] / len(compared) if len(compared) else None,
        "new_lists": 1 - len(shared) / len(hashes) if len(hashes) else 0.0,
        "lost_lists": 1 - len(shared) / len(previous_hashes) if len(previous_hashes) else 0.0,
        "before": before | {"listed_items": baseline.summary["coverage"]["items"]},
    }
