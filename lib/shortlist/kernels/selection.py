"""Top-k selection with few unpredictable branches. `values` is (≥ count + MASK_WIDTH,) float32."""

import numpy as np

from shortlist.kernels.jit.compiler import inner
from shortlist.kernels.simd.operations import (
    RANK_BLOCK_SIZE,
    compute_column_maxima,
    count_at_least,
    find_min_max,
    select_kth_largest,
)

_MAX_BISECTIONS = 32
_MAX_ALL_PAIRS_COUNT = 64  # Up to this many values, comparing all pairs is faster than bisection.


@inner
def bound_kth_largest(
    values: np.ndarray, count: int, k: int, tolerance: int
) -> tuple[np.float32, np.float32]:
    """Return bounds (low, high) on the k-th largest of ``values[:count]``.

    At least k values are ≥ low, and fewer than k are > high. At most ``k + tolerance`` are ≥ low, unless
    the values from low to high are almost equal.
    """
    if count <= _MAX_ALL_PAIRS_COUNT:
        low = select_kth_largest(values, count, k)
        return low, low
    low, high = find_min_max(values, count)
    count_from_low = count
    for _ in range(_MAX_BISECTIONS):
        if count_from_low <= k + tolerance:
            break
        middle = np.float32(0.5) * (low + high)
        count_from_middle = count_at_least(values, count, middle)
        is_lower_bound = count_from_middle >= k
        low = middle if is_lower_bound else low
        high = high if is_lower_bound else middle
        count_from_low = count_from_middle if is_lower_bound else count_from_low
    return low, high


@inner
def estimate_top_k_threshold(values: np.ndarray, count: int, k: int, scratch: np.ndarray) -> np.float32:
    """Return a threshold that at least k of ``values[:count]`` reach, and typically fewer than 4k/3.

    In a matrix of about 2.5k columns, most of the top k values are in different columns, so the threshold is
    selected from the column maxima. `scratch` is like `values`.
    """
    width = (2 * k + k // 2 + RANK_BLOCK_SIZE - 1) // RANK_BLOCK_SIZE * RANK_BLOCK_SIZE
    if count > width:
        compute_column_maxima(values, count, width, scratch)
        values = scratch
        count = width
    return bound_kth_largest(values, count, k, k >> 3)[0]
