"""Exact ranking of an explicit candidate list per query, in time proportional to its length."""

import numpy as np

from shortlist.kernels.jit.compiler import kernel
from shortlist.kernels.simd.operations import RANK_BLOCK_SIZE, prefetch_row
from shortlist.kernels.topk.candidates import (
    PREFETCH_CACHE_LINES,
    TopKState,
    compute_final_score,
    rerank_candidates,
    write_results,
)
from shortlist.kernels.topk.items import IndexArrays
from shortlist.kernels.topk.rules import RuleArrays, passes_user_rules
from shortlist.kernels.topk.users import QueryArrays, load_vector, to_scan_units

_PREFETCH_DISTANCE = 8  # Items between prefetching a vector and scoring it.


@kernel
def rank_candidates(
    items: IndexArrays,
    batch: QueryArrays,
    rules: RuleArrays,
    top: TopKState,
    offsets: np.ndarray,
    item_positions: np.ndarray,
    last_user: np.ndarray,
    rows: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Write each query's top k among its candidates to the (m, k) `rows` and `scores`.

    `offsets` (m + 1,) delimits each query's `item_positions`, which may repeat. `last_user` (positions,) must
    be zeros, and detects the duplicates. Every query uses query slot 0.
    """
    positions = top.positions[0]
    lowers = top.lowers[0]
    uppers = top.uppers[0]
    for user in range(len(rows)):
        state = batch.users[user]
        vector = batch.vector
        scale = batch.scales[user]
        load_vector(batch, user)
        for index in range(offsets[user], offsets[user + 1]):
            if index + 2 * _PREFETCH_DISTANCE < len(item_positions):
                prefetch_row(items.rows, item_positions[index + 2 * _PREFETCH_DISTANCE], 1)
                prefetch_row(
                    items.vectors32,
                    items.rows[item_positions[index + _PREFETCH_DISTANCE]],
                    PREFETCH_CACHE_LINES,
                )
            position = item_positions[index]
            exact_score = compute_final_score(items, vector, position, top.euclidean)
            score = np.float32(to_scan_units(exact_score, scale[0], scale[1], top.euclidean))
            if score < state.threshold or last_user[position] == user + 1:
                continue
            last_user[position] = user + 1
            if passes_user_rules(rules, user, position, items.rows, items.keys):
                positions[state.candidate_count] = position
                lowers[state.candidate_count] = score
                uppers[state.candidate_count] = score
                state.candidate_count += 1
                if state.candidate_count == min(3 * top.k + 8, len(positions) - RANK_BLOCK_SIZE):
                    rerank_candidates(items, batch, user, top)
        write_results(items, batch, user, top, rows, scores)
