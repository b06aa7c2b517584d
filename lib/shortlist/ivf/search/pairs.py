"""Range search: every item that passes a query's threshold, from top-k searches of growing depth."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shortlist.ivf.search.request import Plan, QueryBatch
from shortlist.ivf.search.searcher import Searcher

DEPTH_GROWTH = 8  # A full list is searched again with this multiple of k.
MAX_BLOCK_ENTRIES = 1_000_000  # Queries times k in one search, which bounds memory at any match count.
# A search to depth k also probes buckets that hold this multiple of k items. Without them, copies of one
# vector that fill more buckets than `Plan.probes` would give a short list, and end the search.
_PROBED_ITEMS_PER_RESULT = 4


class PairBlock(NamedTuple):
    query_indices: np.ndarray  # (pairs,) into the searched queries
    rows: np.ndarray  # (pairs,) item rows
    scores: np.ndarray  # (pairs,)
    scanned: int  # Totals of the search that produced this block.
    work: float


def search_pairs(searcher: Searcher, queries: QueryBatch, plan: Plan) -> Iterator[PairBlock]:
    """Yield each pair that passes `queries.thresholds` once. `plan.k` is the depth of the first search."""
    item_count = len(searcher.packed_index)
    pending = {plan.k: [np.arange(len(queries) if item_count else 0)]}  # Query indices, by depth.
    while pending:
        depth = min(pending)
        depth_indices = np.concatenate(pending.pop(depth))
        depth_plan = plan if depth == plan.k else _deepen_plan(searcher, plan, depth)
        block_size = max(MAX_BLOCK_ENTRIES // depth, 1)
        for start in range(0, len(depth_indices), block_size):
            indices = depth_indices[start : start + block_size]
            result = searcher.search(queries.take(indices), depth_plan)
            is_full = (result.rows[:, -1] >= 0) & (depth < item_count)
            # A search that ends among ties re-scores and sorts them all repeatedly, so they skip a depth.
            is_tied = np.isclose(result.scores[is_full, 0], result.scores[is_full, -1])
            for growth, is_selected in ((DEPTH_GROWTH, ~is_tied), (DEPTH_GROWTH**2, is_tied)):
                if is_selected.any():
                    pending.setdefault(min(growth * depth, item_count), []).append(
                        indices[is_full][is_selected]
                    )
            is_pair = (result.rows >= 0) & ~is_full[:, None]
            yield PairBlock(
                np.repeat(indices, is_pair.sum(axis=1)),
                result.rows[is_pair],
                result.scores[is_pair],
                int(result.scanned.sum()),
                float(result.work.sum()),
            )


def _deepen_plan(searcher: Searcher, plan: Plan, depth: int) -> Plan:
    if plan.probes is None:
        return replace(plan, k=depth)
    index = searcher.packed_index
    bucket_count = len(index.bucket_stats)
    added_probes = math.ceil(_PROBED_ITEMS_PER_RESULT * depth * bucket_count / len(index))
    return replace(plan, k=depth, probes=min(plan.probes + added_probes, bucket_count))
