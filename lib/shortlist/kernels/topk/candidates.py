"""Per-query candidate buffers: items that int8 scores could not prune, with bounds on their exact scores.

The k-th highest lower bound is the query's threshold, and a candidate is pruned once its upper bound is
strictly below it. So most items are never re-scored, and no tie is lost.

A plan may shrink the bounds, and an exact score can then lie below its lower bound. So re-scoring recomputes
the threshold, even if that lowers it: otherwise it could prune some of the only k candidates.

Candidates are selected with bit masks. A loop that stores each one and then decides whether to count it is
slower wherever a load must wait for earlier stores' addresses, as on many virtual machines.
"""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import inner, outlined
from shortlist.kernels.selection import bound_kth_largest
from shortlist.kernels.simd.operations import (
    MASK_WIDTH,
    compute_dot64,
    compute_squared_distance64,
    find_lowest_bit,
    mask_at_least,
    prefetch_row,
)
from shortlist.kernels.sorting import argsort_candidates
from shortlist.kernels.topk.items import NO_GROUP, IndexArrays
from shortlist.kernels.topk.users import QueryArrays, load_vector, to_scan_units

PREFETCH_CACHE_LINES = 12  # Per original vector. The hardware prefetches the rest of a longer one.
PREFETCH_COUNT = 12  # Candidates whose vectors are prefetched before a user's last rerank.
_EPSILON = 2.0**-52  # Of float64.


class TopKState(NamedTuple):
    """The candidate buffers of one block of queries, by query slot, and scratch space to sort them."""

    k: int
    cap: int  # Maximum items per group, or 0 for no cap.
    euclidean: bool
    positions: np.ndarray  # (query slots, capacity) int32
    lowers: np.ndarray  # (query slots, capacity) float32
    uppers: np.ndarray
    scores: np.ndarray  # (2, capacity) float64. Reranking leaves the sorted scores in row 1.
    integers: np.ndarray  # (3, capacity) int64
    sort_scratch: np.ndarray  # (capacity + RADIX,) int32


@inner
def compute_final_score(items: IndexArrays, vector: np.ndarray, position: int, euclidean: bool) -> float:
    """Score `position` against the (d,) query `vector` in float64. Distances are negated."""
    row = items.rows[position]
    if euclidean:
        if len(items.vectors32):
            return -np.sqrt(compute_squared_distance64(vector, items.vectors32[row]))
        return -np.sqrt(compute_squared_distance64(vector, items.vectors64[row]))
    product = (
        compute_dot64(vector, items.vectors32[row])
        if len(items.vectors32)
        else compute_dot64(vector, items.vectors64[row])
    )
    if not len(items.divisors):
        return product
    # A cosine within rounding error of ±1 is ±1, so parallel vectors pass a threshold of 1.
    cosine = product / items.divisors[position]
    if abs(cosine) < 1 - (len(vector) + 8) * _EPSILON:
        return cosine
    return 1.0 if cosine > 0 else -1.0


@outlined
def raise_threshold(top: TopKState, state: np.void) -> None:
    """Raise the threshold from the lower bounds, and prune. Requires k candidates and no cap."""
    query_slot = state["query_slot"]
    candidate_count = state["candidate_count"]
    k = top.k
    positions = top.positions[query_slot]
    lowers = top.lowers[query_slot]
    uppers = top.uppers[query_slot]
    threshold = max(state["threshold"], bound_kth_largest(lowers, candidate_count, k, k >> 4)[0])
    kept = 0
    for start in range(0, candidate_count, MASK_WIDTH):
        mask = mask_at_least(uppers, start, candidate_count, threshold)
        while mask:
            index = start + find_lowest_bit(mask)
            mask &= mask - np.uint64(1)
            positions[kept] = positions[index]
            lowers[kept] = lowers[index]
            uppers[kept] = uppers[index]
            kept += 1
    state["threshold"] = threshold
    state["candidate_count"] = kept
    state["next_update_count"] = kept + 4 + (k >> 1)


@inner
def refresh_threshold(top: TopKState, state: np.void) -> None:
    """Raise the threshold if there is no cap and candidates were added since the last update."""
    if not top.cap and state["candidate_count"] > max(top.k, state["next_update_count"] - 4 - (top.k >> 1)):
        raise_threshold(top, state)


@outlined
def rescore_top(items: IndexArrays, batch: QueryArrays, user: int, top: TopKState) -> None:
    """Re-score the k highest upper bounds, and reset the threshold. Requires k candidates and no cap."""
    state = batch.users[user]
    scale = batch.scales[user]
    positions = top.positions[state.query_slot]
    lowers = top.lowers[state.query_slot]
    uppers = top.uppers[state.query_slot]
    limit = bound_kth_largest(uppers, state.candidate_count, top.k, 0)[0]
    chosen = top.sort_scratch
    count = 0
    for index in range(state.candidate_count):
        chosen[count] = index
        count += (uppers[index] >= limit) & (uppers[index] > lowers[index])
    for chosen_index in range(count):
        prefetch_row(items.vectors32, items.rows[positions[chosen[chosen_index]]], PREFETCH_CACHE_LINES)
    load_vector(batch, user)
    for chosen_index in range(count):
        index = chosen[chosen_index]
        score = compute_final_score(items, batch.vector, positions[index], top.euclidean)
        lowers[index] = uppers[index] = to_scan_units(score, scale[0], scale[1], top.euclidean)
    state.rescored += count
    state.threshold = state.min_threshold
    raise_threshold(top, state)


@outlined
def rerank_candidates(items: IndexArrays, batch: QueryArrays, user: int, top: TopKState) -> None:
    """Re-score the candidates, and keep the best k that the cap allows, in order."""
    load_vector(batch, user)
    state = batch.users[user]
    vector = batch.vector
    candidate_positions = top.positions[state.query_slot]
    lowers = top.lowers[state.query_slot]
    uppers = top.uppers[state.query_slot]
    scores = top.scores[0]
    positions = top.integers[0]
    groups = top.integers[1]
    origin = batch.scales[user, 0]
    per_unit = batch.scales[user, 1]

    # Pass 0 re-scores lower bounds above the threshold. Their minimum score prunes pass 1.
    count = 0
    threshold = state.threshold
    min_score = np.inf
    for pass_index in range(2):
        first = count
        for start in range(0, state.candidate_count, MASK_WIDTH):
            mask = mask_at_least(lowers, start, state.candidate_count, state.threshold)
            if pass_index:
                mask = ~mask & mask_at_least(uppers, start, state.candidate_count, threshold)
            while mask:
                positions[count] = candidate_positions[start + find_lowest_bit(mask)]
                mask &= mask - np.uint64(1)
                count += 1
        for index in range(first, count):
            if PREFETCH_COUNT <= index + 4 < count:
                prefetch_row(items.vectors32, items.rows[positions[index + 4]], PREFETCH_CACHE_LINES)
            scores[index] = compute_final_score(items, vector, positions[index], top.euclidean)
            min_score = scores[index] if scores[index] < min_score else min_score
        if count >= top.k and not top.cap:
            threshold = max(threshold, np.float32(to_scan_units(min_score, origin, per_unit, top.euclidean)))
    state.rescored += count

    order = top.integers[2]
    kept = 0
    argsort_candidates((scores, positions, items.ranks), count, order, top.sort_scratch, lowers)
    for rank in range(count):
        index = order[rank]
        if top.cap:
            group = items.groups[positions[index]]
            group_count = 0
            for kept_index in range(kept):
                group_count += groups[kept_index] == group
            if group_count >= top.cap and group != NO_GROUP:
                continue
            groups[kept] = group
        candidate_positions[kept] = positions[index]
        top.scores[1, kept] = scores[index]
        lowers[kept] = uppers[kept] = to_scan_units(scores[index], origin, per_unit, top.euclidean)
        kept += 1
        if kept == top.k:
            state.threshold = max(lowers[kept - 1], state.min_threshold)
            break
    state.candidate_count = kept
    state.next_update_count = kept + 4 + kept if kept == top.k else max(kept + 1, top.k)


@outlined
def compact_candidates(items: IndexArrays, batch: QueryArrays, user: int, top: TopKState) -> None:
    """Free part of a full candidate buffer, by the cheapest method that frees enough."""
    state = batch.users[user]
    capacity = state.candidate_count
    if not top.cap:
        raise_threshold(top, state)
        if 2 * (capacity - state.candidate_count) < capacity - top.k:
            rescore_top(items, batch, user, top)
    if 4 * (capacity - state.candidate_count) < capacity - top.k:
        rerank_candidates(items, batch, user, top)


@inner
def write_results(
    items: IndexArrays, batch: QueryArrays, user: int, top: TopKState, rows: np.ndarray, scores: np.ndarray
) -> None:
    """Rerank, and write the results to the start of row `user` of the (m, k) `rows` and `scores`."""
    rerank_candidates(items, batch, user, top)
    state = batch.users[user]
    for rank in range(state.candidate_count):
        rows[user, rank] = items.rows[top.positions[state.query_slot, rank]]
        scores[user, rank] = abs(top.scores[1, rank]) if top.euclidean else top.scores[1, rank]
