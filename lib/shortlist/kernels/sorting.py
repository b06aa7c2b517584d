"""Sorting candidates by descending score, and then by ascending tie-break rank.

A branch-free sort of quantised scores orders them approximately, and an insertion sort completes the order.
If ties or an outlier map many scores to the same key, a merge sort replaces the insertion sort.
"""

import numpy as np

from shortlist.kernels.jit.compiler import inner
from shortlist.kernels.simd.operations import compute_ranks

_INDEX_BITS = 8  # Up to 2⁸ scores are sorted by comparing all pairs. A key and an index fit float32 exactly.
_DIGIT_BITS = 10  # More are radix-sorted, by keys of two digits.
RADIX = 1 << _DIGIT_BITS
_MAX_MOVES_PER_SCORE = 8  # The insertion sort is abandoned beyond this average.

# The (≥ count,) float64 scores and int64 item positions of the candidates, and the rank of each position.
Candidates = tuple[np.ndarray, np.ndarray, np.ndarray]


@inner
def _sorts_before(candidates: Candidates, left: int, right: int) -> bool:
    scores, positions, ranks = candidates
    if scores[left] == scores[right]:  # Ties are rare, so ranks are rarely loaded.
        return ranks[positions[left]] < ranks[positions[right]]
    return scores[left] > scores[right]


@inner
def _quantise_scores(scores: np.ndarray, count: int, bit_count: int, keys: np.ndarray) -> None:
    """Set ``keys[:count]`` to integers below 2^bit_count, with 0 for the maximum score."""
    low = high = scores[0]
    for index in range(count):
        score = scores[index]
        low = score if score < low else low
        high = score if score > high else high
    scale = ((1 << bit_count) - 1) / (high - low) if high - low > 1e-300 else 0.0
    for index in range(count):
        keys[index] = np.floor((high - scores[index]) * scale)


@inner
def _sort_by_digit(
    keys: np.ndarray, shift: int, count: int, source: np.ndarray, target: np.ndarray, counters: np.ndarray
) -> None:
    """Counting-sort the indices ``source[:count]`` into `target`, by the digit of `keys` at bit `shift`."""
    for digit in range(RADIX):
        counters[digit] = 0
    for index in range(count):
        counters[int(keys[index]) >> shift & RADIX - 1] += 1
    total = 0
    for digit in range(RADIX):
        digit_count = counters[digit]
        counters[digit] = total
        total += digit_count
    for index in source[:count]:
        digit = int(keys[index]) >> shift & RADIX - 1
        target[counters[digit]] = index
        counters[digit] += 1


@inner
def _try_insertion_sort(candidates: Candidates, count: int, order: np.ndarray) -> bool:
    """Sort ``order[:count]`` in place. Return False, leaving a permutation, if it takes too many moves."""
    move_count = 0
    for source in range(1, count):
        target = source
        index = order[source]
        while target > 0 and _sorts_before(candidates, index, order[target - 1]):
            order[target] = order[target - 1]
            target -= 1
        order[target] = index
        move_count += source - target
        if move_count > _MAX_MOVES_PER_SCORE * count:
            return False
    return True


@inner
def _merge_sort(candidates: Candidates, count: int, order: np.ndarray, scratch: np.ndarray) -> None:
    run_length = 1
    while run_length < count:
        for start in range(0, count, 2 * run_length):
            middle = min(start + run_length, count)
            stop = min(start + 2 * run_length, count)
            left = start
            right = middle
            for target in range(start, stop):
                left_index = order[min(left, middle - 1)]
                right_index = order[min(right, stop - 1)]
                is_left_first = _sorts_before(candidates, left_index, right_index)
                take_left = (right == stop) | ((left < middle) & is_left_first)
                scratch[target] = left_index if take_left else right_index
                left += take_left
                right += not take_left
        for target in range(count):
            order[target] = scratch[target]
        run_length *= 2


@inner
def argsort_candidates(
    candidates: Candidates,
    count: int,
    order: np.ndarray,  # Output: (≥ count,) int64
    scratch: np.ndarray,  # (≥ count + RADIX,) int32
    keys: np.ndarray,  # Scratch: (≥ count + RANK_BLOCK_SIZE,) float32
) -> None:
    """Set ``order[:count]`` to the indices of the first `count` candidates, best first."""
    if count <= 1 << _INDEX_BITS:
        _quantise_scores(candidates[0], count, 24 - _INDEX_BITS, keys)
        for index in range(count):
            keys[index] = -(keys[index] * (1 << _INDEX_BITS) + index)
        compute_ranks(keys, count, scratch)
        for index in range(count):
            order[scratch[index]] = index
    else:
        _quantise_scores(candidates[0], count, 2 * _DIGIT_BITS, keys)
        for index in range(count):
            order[index] = index
        _sort_by_digit(keys, 0, count, order, scratch, scratch[count:])
        _sort_by_digit(keys, _DIGIT_BITS, count, scratch, order, scratch[count:])
    if not _try_insertion_sort(candidates, count, order):
        _merge_sort(candidates, count, order, scratch)
