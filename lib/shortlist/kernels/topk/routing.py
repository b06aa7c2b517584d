"""Coarse quantisation: ranks buckets by the priority ``x·centroid + weight·|x|·radius``, in int8."""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import inner, kernel
from shortlist.kernels.selection import bound_kth_largest, estimate_top_k_threshold
from shortlist.kernels.simd.operations import (
    MASK_WIDTH,
    count_at_least,
    find_lowest_bit,
    find_min_max,
    mask_at_least,
)
from shortlist.kernels.simd.scoring import TILE_SIZE, USER_GROUP_SIZE, score_user_group

PROBE_PASSES = 3  # A probe is written as bucket · PROBE_PASSES + pass_index.
UNRANKED = np.iinfo(np.int32).max
_EARLY_PROBES = 5  # Approximate probe count of the first two passes.


class Centroids(NamedTuple):
    """Quantised centroids: each is the mean centroid plus its step times its int8 codes."""

    tiles: np.ndarray  # See docs/architecture.md.
    steps: np.ndarray  # (buckets,) float32
    radii: np.ndarray  # (buckets,) float32
    shared: np.ndarray  # (padded width,) float32


class RouteScratch(NamedTuple):
    group: np.ndarray  # (USER_GROUP_SIZE,) int64
    max_scores: np.ndarray  # (USER_GROUP_SIZE,) float32
    priorities: np.ndarray  # (USER_GROUP_SIZE + 1, buckets + margin) float32; the last row is scratch
    buckets: np.ndarray  # (buckets,) int32


@inner
def score_centroids(
    centroids: Centroids,
    first: int,
    stop: int,
    codes: np.ndarray,
    group: np.ndarray,
    scores: np.ndarray,
    max_scores: np.ndarray,
) -> None:
    """Write the int8 scores of the queries in `group` for buckets [first, stop).

    `scores` has a row per query, with bucket `first` at column ``first % TILE_SIZE``. `max_scores` gets row
    maxima.
    """
    score_user_group(
        centroids.tiles,
        first // TILE_SIZE,
        first % TILE_SIZE + stop - first,
        codes,
        group,
        scores,
        max_scores,
    )


@inner
def _compute_priorities(
    centroids: Centroids,
    codes: np.ndarray,
    weights: np.ndarray,
    group_start: int,
    stop: int,
    first: int,
    last: int,
    scratch: RouteScratch,
) -> None:
    """Fill `scratch.priorities` for one query group, with the columns of `score_centroids`."""
    for group_index in range(USER_GROUP_SIZE):
        scratch.group[group_index] = min(group_start + group_index, stop - 1)
    score_centroids(centroids, first, last, codes, scratch.group, scratch.priorities, scratch.max_scores)
    steps = centroids.steps[first:]
    radii = centroids.radii[first:]
    for user in range(group_start, min(group_start + USER_GROUP_SIZE, stop)):
        priorities = scratch.priorities[user - group_start][first % TILE_SIZE :]
        weight = weights[user]
        for bucket in range(last - first):
            priorities[bucket] = priorities[bucket] * steps[bucket] + weight * radii[bucket]


@inner
def _boost_ranges(priorities: np.ndarray, count: int, first: int, ranges: np.ndarray) -> None:
    """Raise the `priorities` of the buckets in the (n, 2) `ranges` above all others."""
    low, high = find_min_max(priorities, count)
    for index in range(len(ranges)):
        for bucket in range(max(ranges[index, 0] - first, 0), min(ranges[index, 1] - first, count)):
            priorities[bucket] += np.float32(1.25) * (high - low)


@inner
def choose_probes(
    priorities: np.ndarray, count: int, first: int, scratch: RouteScratch, probes: np.ndarray
) -> None:
    """Fill `probes` with the top buckets: the best at index 0 in pass 0, the next few in pass 1."""
    values = scratch.priorities[USER_GROUP_SIZE]
    target_count = min(len(probes), count)
    candidate_count = 0
    min_priority = estimate_top_k_threshold(priorities, count, target_count, values)
    for start in range(0, count, MASK_WIDTH):
        mask = mask_at_least(priorities, start, count, min_priority)
        while mask:
            bucket = start + find_lowest_bit(mask)
            mask &= mask - np.uint64(1)
            values[candidate_count] = priorities[bucket]
            scratch.buckets[candidate_count] = bucket
            candidate_count += 1
    low, high = bound_kth_largest(values, candidate_count, target_count, 0)
    best = find_min_max(values, candidate_count)[1]
    early_threshold = low
    if target_count > _EARLY_PROBES:
        early_threshold = estimate_top_k_threshold(values, candidate_count, _EARLY_PROBES, priorities)
    ties = target_count
    probe_count = 0
    best_index = 0
    for index in range(candidate_count):
        ties -= values[index] > high
    for index in range(candidate_count):
        value = values[index]
        probes[probe_count] = (
            (first + scratch.buckets[index]) * PROBE_PASSES + (value < best) + (value < early_threshold)
        )
        best_index = probe_count if value == best else best_index
        tied = (low <= value) & (value <= high)
        ties -= tied
        probe_count += (value > high) | (tied & (ties >= 0))
        if probe_count == target_count:
            break
    probes[0], probes[best_index] = probes[best_index], probes[0]


@kernel
def mark_reachable_buckets(
    centroids: Centroids,
    codes: np.ndarray,
    weights: np.ndarray,
    min_priorities: np.ndarray,
    scratch: RouteScratch,
    bitmaps: np.ndarray,
) -> None:
    """Set a bit in `bitmaps` for each bucket whose priority reaches the query's minimum.

    `codes` has a row per query, `weights` and `min_priorities` are (m,), and `bitmaps` is (m, words) uint64.
    """
    count = len(centroids.steps)
    for group_start in range(0, len(codes), USER_GROUP_SIZE):
        _compute_priorities(centroids, codes, weights, group_start, len(codes), 0, count, scratch)
        for user in range(group_start, min(group_start + USER_GROUP_SIZE, len(codes))):
            for start in range(0, count, MASK_WIDTH):
                bitmaps[user, start // MASK_WIDTH] = mask_at_least(
                    scratch.priorities[user - group_start], start, count, min_priorities[user]
                )


@kernel
def route_queries(
    centroids: Centroids,
    codes: np.ndarray,
    weights: np.ndarray,
    spans: np.ndarray,
    boosted_ranges: np.ndarray,
    scratch: RouteScratch,
    probes: np.ndarray,
    bucket_ranks: np.ndarray,
) -> None:
    """Fill the (m, probes) `probes`, and replace each bucket in the (m, n) `bucket_ranks` with its rank.

    `codes` has a row per query, and `weights` is (m,). Each row of `spans` (spans, 4) is a half-open range of
    queries and the half-open range of buckets that they rank. `boosted_ranges` (m, ranges, 2) has each
    query's bucket ranges to rank first.
    """
    for span in range(len(spans)):
        start = spans[span, 0]
        stop = spans[span, 1]
        first = spans[span, 2]
        last = spans[span, 3]
        count = last - first
        for group_start in range(start, stop, USER_GROUP_SIZE):
            _compute_priorities(centroids, codes, weights, group_start, stop, first, last, scratch)
            for user in range(group_start, min(group_start + USER_GROUP_SIZE, stop)):
                priorities = scratch.priorities[user - group_start][first % TILE_SIZE :]
                if boosted_ranges.shape[1] and count:
                    _boost_ranges(priorities, count, first, boosted_ranges[user])
                if probes.shape[1] and count:
                    choose_probes(priorities, count, first, scratch, probes[user])
                for index in range(bucket_ranks.shape[1]):
                    bucket = bucket_ranks[user, index] - first
                    bucket_ranks[user, index] = UNRANKED
                    if 0 <= bucket < count:
                        bucket_ranks[user, index] = count_at_least(priorities, count, priorities[bucket]) - 1
