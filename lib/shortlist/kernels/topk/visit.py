"""Scans one bucket (inverted list) for the queries that probe it.

With c the bucket's centroid and r an item's residual, the score of query x is ``x·c + x·r``. The first term
is computed in float32, and the second in int8. With e(v) the norm of v's quantisation error, the error is at
most ``(|x| + e(x))·e(r) + e(x)·|r|`` plus the product of the norms of the truncated dimensions.
"""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import inner
from shortlist.kernels.selection import estimate_top_k_threshold
from shortlist.kernels.simd.operations import (
    DOT_BATCH_SIZE,
    MASK_WIDTH,
    RANK_BLOCK_SIZE,
    compute_dot32_batch,
    find_lowest_bit,
    mask_at_least,
    prefetch_row,
)
from shortlist.kernels.simd.scoring import TILE_SIZE, USER_GROUP_SIZE, score_user_group, score_user_group_tile
from shortlist.kernels.topk.candidates import (
    TopKState,
    compact_candidates,
    raise_threshold,
    rerank_candidates,
)
from shortlist.kernels.topk.items import IndexArrays
from shortlist.kernels.topk.rules import RuleArrays, mask_excluded_slots, passes_user_rules
from shortlist.kernels.topk.screen import ScreenArrays, screen_bucket
from shortlist.kernels.topk.users import QueryArrays

_MIN_UNMASKED_SCORE = np.finfo(np.float32).min


class ScanScratch(NamedTuple):
    rounding: np.float32  # See `VectorSpace.rounding`.
    spill_positions: np.ndarray  # (positions,) int32: the same item's other position. Empty unless spilled.
    scores: np.ndarray  # (group size + 1, max slots or buckets + margin) float32; the last row is scratch
    max_scores: np.ndarray  # (USER_GROUP_SIZE,) float32: the highest of each row of `scores`
    query_indices: np.ndarray  # (query slots,) int32: the queries that requested the bucket
    # Row 0 has those whose thresholds it can reach, and row 1 those of them that pass one tile's screen.
    admitted: np.ndarray  # (2, query slots + group size) int64
    centroid_scores: np.ndarray  # (2, query slots) float32: their x·c


@inner
def compute_float_error(state: np.void, bucket: np.void, rounding: np.float32) -> np.float32:
    """Bound the score error from truncated dimensions and float32 rounding."""
    return (
        state["truncated_norm"] * bucket["truncated_norm"]
        + rounding * bucket["length"]
        + state["absolute_error"]
    )


@inner
def filter_queries(
    items: IndexArrays,
    batch: QueryArrays,
    scratch: ScanScratch,
    bucket_index: int,
    min_weight: np.float32,
    query_count: int,
) -> int:
    """Keep in `scratch` the queries whose threshold the bucket can still reach. Return their count."""
    bucket = items.buckets[bucket_index]
    admitted = scratch.admitted[0]
    centroid_scores = scratch.centroid_scores[0]
    count = 0
    for first in range(0, query_count, DOT_BATCH_SIZE):
        for prefetch_index in range(first + 2 * DOT_BATCH_SIZE, min(first + 3 * DOT_BATCH_SIZE, query_count)):
            prefetch_row(batch.users, scratch.query_indices[prefetch_index], 1)
            prefetch_row(batch.points, scratch.query_indices[prefetch_index], 5)
        compute_dot32_batch(
            batch.points,
            scratch.query_indices,
            first,
            query_count,
            items.centroids[bucket_index],
            centroid_scores,
        )
    for step_index in range(query_count):
        user = scratch.query_indices[step_index]
        centroid_score = centroid_scores[step_index]
        state = batch.users[user]
        state.visits += 1
        upper_bound = min(state.norm * bucket.norm, centroid_score + state.norm * bucket.max_radius)
        # An infinite weight times a zero radius is NaN, and the bucket must then be admitted.
        is_pruned = (
            centroid_score + max(state.weight, min_weight) * state.norm * bucket.radius < state.threshold
        )
        admitted[count] = user
        centroid_scores[count] = centroid_score
        count += (upper_bound + compute_float_error(state, bucket, scratch.rounding) >= state.threshold) & (
            not is_pruned
        )
    for padding in range(USER_GROUP_SIZE):
        admitted[count + padding] = admitted[0]
    return count


@inner
def _pop_tile_queries(screen: ScreenArrays, scratch: ScanScratch, tile: int, admitted_count: int) -> int:
    """Move the queries that passed the screen of `tile` to row 1 of `scratch`. Return their count."""
    count = 0
    for word in range((admitted_count + 63) >> 6):
        mask = screen.tile_queries[tile, word]
        screen.tile_queries[tile, word] = 0
        while mask:
            index = 64 * word + find_lowest_bit(mask)
            mask &= mask - np.uint64(1)
            scratch.admitted[1, count] = scratch.admitted[0, index]
            scratch.centroid_scores[1, count] = scratch.centroid_scores[0, index]
            screen.users[scratch.admitted[0, index]].tiles += 1
            count += 1
    for padding in range(USER_GROUP_SIZE):
        scratch.admitted[1, count + padding] = scratch.admitted[0, 0]
    return count


@inner
def scan_bucket(
    items: IndexArrays,
    batch: QueryArrays,
    rules: RuleArrays,
    top: TopKState,
    scratch: ScanScratch,
    screen: ScreenArrays,
    bucket_index: int,
    admitted_count: int,
    next_bucket: int,
) -> None:
    """Scan a bucket for the admitted queries: whole, or each tile for those that pass its screen."""
    bucket = items.buckets[bucket_index]
    is_screened = len(screen.users) > 0
    if is_screened:
        min_scores = scratch.centroid_scores[1]
        for index in range(admitted_count):
            state = batch.users[scratch.admitted[0, index]]
            error = state.shrink * compute_float_error(state, bucket, scratch.rounding)
            min_scores[index] = state.threshold - scratch.centroid_scores[0, index] - error
        screen_bucket(screen, bucket_index, bucket.slots, scratch.admitted[0], min_scores, admitted_count)

    segment_size = TILE_SIZE if is_screened else max(bucket.slots, 1)
    for first_slot in range(0, bucket.slots, segment_size):
        slots = (first_slot, min(segment_size, bucket.slots - first_slot))
        if is_screened:
            count = _pop_tile_queries(screen, scratch, first_slot // TILE_SIZE, admitted_count)
            next_tiles = (bucket.first_tile + first_slot // TILE_SIZE + 1, int(count > USER_GROUP_SIZE))
        else:
            count = admitted_count
            following = items.buckets[next_bucket]
            tile_count = (following.slots + TILE_SIZE - 1) // TILE_SIZE * (next_bucket != bucket_index)
            next_tiles = (following.first_tile, tile_count)
        _scan_slots(
            items, batch, rules, top, scratch, bucket_index, slots, int(is_screened), count, next_tiles
        )


@inner
def _scan_slots(
    items: IndexArrays,
    batch: QueryArrays,
    rules: RuleArrays,
    top: TopKState,
    scratch: ScanScratch,
    bucket_index: int,
    slots: tuple[int, int],  # The first, which starts a tile, and their count.
    row: int,  # Of `scratch.admitted`, which has `count` queries.
    count: int,
    next_tiles: tuple[int, int],  # To prefetch: the first, and their count.
) -> None:
    bucket = items.buckets[bucket_index]
    admitted = scratch.admitted[row]
    first_tile = bucket["first_tile"] + slots[0] // TILE_SIZE
    tile = next_tiles[0]
    last_tile = tile + next_tiles[1]
    for first in range(0, count, USER_GROUP_SIZE):
        is_behind = (last_tile - tile) * USER_GROUP_SIZE > count - first  # More tiles than groups remain.
        for _ in range(min(last_tile - tile, 1 + is_behind)):
            prefetch_row(items.tiles, tile, items.tiles.shape[1])
            tile += 1
        for prefetch_index in range(first + USER_GROUP_SIZE, min(first + 2 * USER_GROUP_SIZE, count)):
            prefetch_row(batch.codes, admitted[prefetch_index], 4)
            if len(rules.masks.columns):
                prefetch_row(rules.masks.columns, rules.masks.offsets[admitted[prefetch_index]], 2)
        operands = (items.tiles, first_tile, slots[1], batch.codes, admitted[first:])
        if slots[1] <= TILE_SIZE:
            score_user_group_tile(*operands, scratch.scores, scratch.max_scores)
        else:
            score_user_group(*operands, scratch.scores, scratch.max_scores)
        for group_index in range(min(USER_GROUP_SIZE, count - first)):
            user = admitted[first + group_index]
            centroid_score = scratch.centroid_scores[row, first + group_index]
            state = batch.users[user]
            byte_error = (state.norm + state.error) * bucket["error"] + state.error * bucket["max_radius"]
            margin = state.shrink * (byte_error + compute_float_error(state, bucket, scratch.rounding))
            max_score = centroid_score + scratch.max_scores[group_index] * (state.step * bucket["step"])
            if max_score + margin >= state.threshold:
                if len(rules.masks.columns):
                    mask_excluded_slots(rules.masks, user, bucket_index, scratch.scores[group_index])
                _collect_candidates(
                    items,
                    batch,
                    rules,
                    top,
                    user,
                    scratch,
                    group_index,
                    bucket,
                    slots,
                    centroid_score,
                    margin,
                )


@inner
def _contains_position(positions: np.ndarray, count: int, position: int) -> bool:
    found = False
    for index in range(count):
        found |= positions[index] == np.int32(position)
    return found


@inner
def _collect_candidates(
    items: IndexArrays,
    batch: QueryArrays,
    rules: RuleArrays,
    top: TopKState,
    user: int,
    scratch: ScanScratch,
    group_index: int,
    bucket: np.void,
    slot_range: tuple[int, int],  # The first and their count.
    centroid_score: np.float32,
    margin: np.float32,
) -> None:
    """Add the items in `slot_range` whose upper bounds reach the query's threshold to its candidates."""
    state = batch.users[user]
    scores = scratch.scores[group_index]
    first_slot, slots = slot_range
    first_position = items.runs[bucket["first_tile"] * TILE_SIZE]
    is_unfiltered = bucket["size"] == bucket["slots"] and not (
        len(rules.matches) + len(rules.excluded.keys) + len(scratch.spill_positions)
    )
    positions = top.positions[state.query_slot]
    lowers = top.lowers[state.query_slot]
    uppers = top.uppers[state.query_slot]
    step = state.step * bucket["step"]
    capacity = len(positions) - RANK_BLOCK_SIZE
    target_count = top.k
    max_score = np.float32(np.inf)
    collected_count = 0
    while True:
        # With fewer than k candidates, take the top scores first, and all within their error bounds.
        min_score = max((state.threshold - centroid_score - margin) / step, _MIN_UNMASKED_SCORE)
        is_partial = state.threshold == state.min_threshold and slots > 2 * target_count
        if is_partial:
            top_threshold = (
                estimate_top_k_threshold(scores, slots, target_count, scratch.scores[USER_GROUP_SIZE])
                - (margin + margin) / step
                - np.float32(2)
            )
            is_partial = top_threshold > min_score
            min_score = max(top_threshold, min_score)
        candidate_count = state.candidate_count
        for start in range(0, slots, MASK_WIDTH):
            mask = mask_at_least(scores, start, slots, min_score)
            if max_score < np.inf:  # Higher scores were inserted by an earlier iteration.
                mask &= ~mask_at_least(scores, start, slots, max_score)
            unchecked = is_unfiltered and candidate_count + MASK_WIDTH <= capacity
            while mask:
                column = start + find_lowest_bit(mask)
                slot = first_slot + column
                mask &= mask - np.uint64(1)
                estimate = centroid_score + scores[column] * step
                lower = estimate - margin
                upper = estimate + margin
                collected_count += 1
                if unchecked:
                    positions[candidate_count] = first_position + slot
                    lowers[candidate_count] = lower
                    uppers[candidate_count] = upper
                    candidate_count += 1
                else:
                    state.candidate_count = candidate_count
                    _insert_slot(
                        items, batch, rules, top, scratch.spill_positions, user, bucket, slot, lower, upper
                    )
                    candidate_count = state.candidate_count
        state.candidate_count = candidate_count
        if candidate_count >= state.next_update_count:
            if top.cap:
                rerank_candidates(items, batch, user, top)
            else:
                raise_threshold(top, state)
        if not is_partial or centroid_score + min_score * step + margin < state.threshold:
            break
        max_score = min_score
        target_count = 3 * target_count
    state.collected += collected_count


@inner
def _insert_slot(
    items: IndexArrays,
    batch: QueryArrays,
    rules: RuleArrays,
    top: TopKState,
    spill_positions: np.ndarray,
    user: int,
    bucket: np.void,
    slot: int,
    lower: np.float32,
    upper: np.float32,
) -> None:
    """Add each eligible item of `slot` to the query's candidates, unless its spilled copy is there."""
    state = batch.users[user]
    runs = items.runs[bucket["first_tile"] * TILE_SIZE :]
    copies = 0
    positions = top.positions[state.query_slot]
    lowers = top.lowers[state.query_slot]
    uppers = top.uppers[state.query_slot]
    first = runs[0] + slot
    last = runs[0] + slot + 1
    if bucket["size"] > bucket["slots"]:  # Some slots hold several identical items.
        first = runs[slot]
        last = runs[slot + 1]
    for position in range(first, last):
        if not passes_user_rules(rules, user, position, items.rows, items.keys):
            continue
        if len(spill_positions) and _contains_position(
            positions, state.candidate_count, spill_positions[position]
        ):
            continue
        if state.candidate_count == len(positions) - RANK_BLOCK_SIZE:
            compact_candidates(items, batch, user, top)
        positions[state.candidate_count] = position
        lowers[state.candidate_count] = lower
        uppers[state.candidate_count] = upper
        state.candidate_count += 1
        copies += 1
        if copies == top.k and not top.cap:  # Later copies lose the tie.
            break
