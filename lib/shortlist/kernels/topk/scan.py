"""The main search loop. Each pass scans the requested buckets in order, each once for all its queries.

The first PROBE_PASSES passes scan a query's fixed probes, best first, to raise its threshold early. Later
passes probe adaptively: every other bucket for which ``x·centroid + weight·|x|·radius`` reaches the
threshold. The weight is per query: the mean residual score of its best candidates, in radii, plus the plan's
margin. The passes end when the weight stops growing.

With an infinite weight only the true bounds prune buckets, so the search is exact. A query with fewer than k
candidates after its probes gets an infinite weight.

The items that a query scans, and their order, are independent of the other queries.
"""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import inner, kernel
from shortlist.kernels.simd.operations import (
    MASK_WIDTH,
    compute_dot32,
    find_lowest_bit,
    mask_at_least,
    prefetch_row,
)
from shortlist.kernels.simd.scoring import TILE_SIZE, USER_GROUP_SIZE
from shortlist.kernels.topk.candidates import (
    PREFETCH_CACHE_LINES,
    PREFETCH_COUNT,
    TopKState,
    refresh_threshold,
    rescore_top,
    write_results,
)
from shortlist.kernels.topk.items import IndexArrays
from shortlist.kernels.topk.routing import PROBE_PASSES, Centroids, score_centroids
from shortlist.kernels.topk.rules import RuleArrays
from shortlist.kernels.topk.screen import ScreenArrays
from shortlist.kernels.topk.users import QueryArrays
from shortlist.kernels.topk.visit import ScanScratch, compute_float_error, filter_queries, scan_bucket

_WEIGHT_SAMPLE_SIZE = 12  # Approximate number of candidates from which a weight is estimated.
_MIN_WEIGHT_GROWTH = 0.015  # Net of the threshold's rise. A smaller growth ends the passes.
_REQUESTED = 0
_SCANNED = 1


class Schedule(NamedTuple):
    """Which queries scan which buckets."""

    order: np.ndarray  # (m,) int32: the users, with similar ones together
    spans: np.ndarray  # Rows of (start, stop) in `order`, and the (first, last + 1) bucket that they search.
    probes: np.ndarray  # (m, probes) int32: see `routing.choose_probes`
    min_weights: np.ndarray  # (m,) float32; inf for exact search, and -inf to stop after the probes
    margin: np.float32  # Added to a measured weight.
    bucket_weights: np.ndarray  # (buckets,) float32: the minimum weight of each bucket, for all queries
    limits: np.ndarray  # (buckets,) BUCKET: the maximum norms from each bucket to its section's end
    bucket_indices: np.ndarray  # (positions,) int32
    # The rest is scratch space. The first two start as zeros, and count buckets from a span's first.
    bitmaps: np.ndarray  # (buckets, words, 2) uint64: requested and scanned bits, by query slot
    is_requested: np.ndarray  # (buckets,) bool: whether any query requested it
    active: np.ndarray  # (query slots + group size,) int64: the queries that are still searching
    previous_thresholds: np.ndarray  # (query slots,) float32: the threshold at the last weight update


@inner
def _request_bucket(bitmaps: np.ndarray, is_requested: np.ndarray, bucket: int, query_slot: int) -> None:
    """Set the request bit of `query_slot` for `bucket`, unless that query has scanned it."""
    new_bit = np.uint64(1) << np.uint64(query_slot & 63) & ~bitmaps[bucket, query_slot >> 6, _SCANNED]
    bitmaps[bucket, query_slot >> 6, _REQUESTED] |= new_bit
    is_requested[bucket] |= new_bit != 0


@inner
def _request_probes(schedule: Schedule, users: np.ndarray, pass_index: int, first: int) -> int:
    """Request the probes of `pass_index` for `users`. Return the highest requested bucket plus one."""
    stop = 0
    for query_slot in range(len(users)):
        probes = schedule.probes[users[query_slot]]
        for index in range(len(probes)):
            bucket = int(np.int64(np.uint32(probes[index]) // np.uint32(PROBE_PASSES)))  # Unsigned is faster.
            if probes[index] == bucket * PROBE_PASSES + pass_index:  # False for the padding of -1.
                _request_bucket(schedule.bitmaps, schedule.is_requested, bucket - first, query_slot)
                stop = max(stop, bucket + 1)
    return stop


@inner
def _update_weight(
    items: IndexArrays, batch: QueryArrays, top: TopKState, schedule: Schedule, user: int
) -> bool:
    """Estimate the query's weight from its candidates. Return whether it needs another pass."""
    state = batch.users[user]
    min_weight = schedule.min_weights[user]
    previous_weight = state.weight
    previous_threshold = schedule.previous_thresholds[state.query_slot]
    is_first_update = np.isnan(previous_threshold)
    if not is_first_update and previous_weight == np.inf:
        return False
    refresh_threshold(top, state)
    schedule.previous_thresholds[state.query_slot] = state.threshold
    if min_weight == np.inf or state.threshold == -np.inf:
        return is_first_update
    if min_weight == -np.inf or state.min_threshold < state.threshold == previous_threshold:
        return False

    # The minimum weight counts as one sample, so a query with no candidates gets it plus the margin.
    total = min_weight
    radii = np.float32(1e-30)
    count = 1
    for index in range(0, state.candidate_count, 1 + top.k // _WEIGHT_SAMPLE_SIZE):
        lower = top.lowers[state.query_slot, index]
        if lower >= state.threshold:
            bucket = schedule.bucket_indices[top.positions[state.query_slot, index]]
            radius = state.norm * items.buckets[bucket].radius
            score = np.float32(0.5) * (lower + top.uppers[state.query_slot, index])
            residual_score = score - compute_dot32(batch.points[user], items.centroids[bucket])
            if abs(residual_score) < np.float32(4) * radius:
                total = total + residual_score / radius
                radii = radii + radius
                count = count + 1
    state.weight = max(min_weight, total / np.float32(count) + schedule.margin)
    return (
        is_first_update
        or state.weight - previous_weight - (state.threshold - previous_threshold) * count / radii
        > _MIN_WEIGHT_GROWTH
    )


@inner
def _can_reach_threshold(state: np.void, bucket: np.void, rounding: np.float32) -> bool:
    """Whether an item with the bucket's maximum norm could reach the query's threshold."""
    return state["norm"] * bucket["norm"] + compute_float_error(state, bucket, rounding) >= state["threshold"]


@inner
def _request_adaptive_probes(
    buckets: np.ndarray,
    batch: QueryArrays,
    centroids: Centroids,
    scratch: ScanScratch,
    schedule: Schedule,
    active_count: int,
    first: int,
    last: int,
) -> int:
    """Request the buckets that could improve an active query's top k. Return an upper bound on them."""
    max_stop = 0
    column_offset = first % TILE_SIZE
    steps = centroids.steps[first:]
    radii = centroids.radii[first:]
    bucket_weights = schedule.bucket_weights[first:]
    for padding in range(USER_GROUP_SIZE):
        schedule.active[active_count + padding] = schedule.active[0]
    for group_start in range(0, active_count, USER_GROUP_SIZE):
        group = schedule.active[group_start:]
        members = min(USER_GROUP_SIZE, active_count - group_start)
        stop = first
        for group_index in range(members):
            state = batch.users[group[group_index]]
            query_stop = first
            while query_stop < last and _can_reach_threshold(
                state, schedule.limits[query_stop], scratch.rounding
            ):
                query_stop = min((query_stop | TILE_SIZE - 1) + 1, last)
            state.ranked = min(state.ranked + (query_stop - first) // TILE_SIZE, 0xFFFF)
            stop = max(stop, query_stop)
        score_centroids(centroids, first, stop, batch.codes, group, scratch.scores, scratch.max_scores)
        max_stop = max(max_stop, stop)
        for group_index in range(members):
            state = batch.users[group[group_index]]
            priorities = scratch.scores[group_index][column_offset:]
            weight = state.weight
            norm = state.norm / state.step
            min_priority = np.float32(-np.inf)
            if weight < np.inf:
                min_priority = (
                    state.threshold - compute_dot32(batch.points[group[group_index]], centroids.shared)
                ) / state.step
                for index in range(stop - first):
                    radius_term = max(weight, bucket_weights[index]) * norm * radii[index]
                    priorities[index] = priorities[index] * steps[index] + radius_term
            for start in range(0, stop - first, MASK_WIDTH):
                mask = mask_at_least(priorities, start, stop - first, min_priority)
                while mask:
                    bucket = first + start + find_lowest_bit(mask)
                    mask &= mask - np.uint64(1)
                    if _can_reach_threshold(state, buckets[bucket], scratch.rounding):
                        _request_bucket(
                            schedule.bitmaps, schedule.is_requested, bucket - first, state.query_slot
                        )
    return max_stop


@inner
def _pop_requests(bitmaps: np.ndarray, users: np.ndarray, query_indices: np.ndarray) -> int:
    """Move one bucket's requests from `bitmaps` (words, 2) to `query_indices`. Return their count."""
    count = 0
    for word in range((len(users) + 63) >> 6):
        request_mask = bitmaps[word, _REQUESTED]
        bitmaps[word, _REQUESTED] = 0
        while request_mask:
            query_indices[count] = users[64 * word + find_lowest_bit(request_mask)]
            request_mask &= request_mask - np.uint64(1)
            count += 1
    return count


@inner
def _write_block_results(
    items: IndexArrays,
    batch: QueryArrays,
    top: TopKState,
    users: np.ndarray,
    rows: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Write the results of `users`. Original vectors are scattered, so prefetch two queries ahead."""
    for query_slot in range(-2, len(users)):
        if query_slot + 2 < len(users):
            user = users[query_slot + 2]
            state = batch.users[user]
            refresh_threshold(top, state)
            if state.candidate_count > 3 * top.k + 8 and not top.cap:
                rescore_top(items, batch, user, top)
            prefetch_row(batch.vectors32, user, PREFETCH_CACHE_LINES)
            prefetch_row(batch.scales, user, 1)
            prefetch_row(rows, user, 2)
            prefetch_row(scores, user, 2)
            for index in range(state.candidate_count):
                prefetch_row(items.rows, top.positions[query_slot + 2, index], 1)
        if 0 <= query_slot + 1 < len(users):
            for index in range(min(batch.users[users[query_slot + 1]].candidate_count, PREFETCH_COUNT)):
                prefetch_row(
                    items.vectors32, items.rows[top.positions[query_slot + 1, index]], PREFETCH_CACHE_LINES
                )
        if query_slot >= 0:
            write_results(items, batch, users[query_slot], top, rows, scores)


@kernel
def scan_buckets(
    items: IndexArrays,
    batch: QueryArrays,
    rules: RuleArrays,
    centroids: Centroids,
    top: TopKState,
    scratch: ScanScratch,
    screen: ScreenArrays,
    schedule: Schedule,
    rows: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Search each span's queries as one block, and write the results to the (m, k) `rows` and `scores`."""
    bitmaps = schedule.bitmaps
    is_requested = schedule.is_requested
    for span_index in range(len(schedule.spans)):
        span = schedule.spans[span_index]
        users = schedule.order[span[0] : span[1]]
        first = span[2]
        last = span[3]
        active_count = 0
        pass_index = 0
        max_stop = first
        for query_slot in range(len(users)):
            state = batch.users[users[query_slot]]
            state.query_slot = query_slot
            schedule.active[active_count] = users[query_slot]
            schedule.previous_thresholds[query_slot] = np.nan
            active_count += state.threshold < np.inf

        while active_count:
            if pass_index < PROBE_PASSES:
                stop = _request_probes(schedule, users, pass_index, first)
            else:
                previous_count = active_count
                active_count = 0
                for step_index in range(previous_count):
                    user = schedule.active[active_count] = schedule.active[step_index]
                    active_count += _update_weight(items, batch, top, schedule, user)
                stop = _request_adaptive_probes(
                    items.buckets, batch, centroids, scratch, schedule, active_count, first, last
                )
            pass_index = pass_index + 1
            max_stop = max(max_stop, stop)

            for bucket in range(first, stop):
                if is_requested[bucket - first]:
                    is_requested[bucket - first] = False
                    next_bucket = min(bucket + 1, stop - 1)
                    while next_bucket < stop - 1 and not is_requested[next_bucket - first]:
                        next_bucket += 1
                    query_count = _pop_requests(bitmaps[bucket - first], users, scratch.query_indices)
                    count = filter_queries(
                        items, batch, scratch, bucket, schedule.bucket_weights[bucket], query_count
                    )
                    for step_index in range(count):
                        state = batch.users[scratch.admitted[0, step_index]]
                        state.scanned += items.buckets[bucket].size
                        query_slot = state.query_slot
                        bitmaps[bucket - first, query_slot >> 6, _SCANNED] |= np.uint64(1) << np.uint64(
                            query_slot & 63
                        )
                    scan_bucket(items, batch, rules, top, scratch, screen, bucket, count, next_bucket)

        for bucket in range(max_stop - first):
            for word in range((len(users) + 63) >> 6):
                bitmaps[bucket, word, _SCANNED] = 0
        _write_block_results(items, batch, top, users, rows, scores)
