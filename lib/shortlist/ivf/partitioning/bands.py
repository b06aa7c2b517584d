"""Norm bands. Under the dot product most top items have large norms, so items are first split by norm."""

import numpy as np

from shortlist.ivf.partitioning.prefixes import BAND_BITS

_NORM_RATIO = 0.8  # Of a band's minimum norm to its maximum, so that norm bounds stay tight.
_MIN_BAND_ITEMS = 768  # Enough to divide into cells.
_MIN_BAND_SAMPLES = 8  # Fewer give an unreliable boundary.


def fit_band_min_norms(norms: np.ndarray, total_items: int) -> np.ndarray:
    """From (n,) sampled `norms`, return the minimum norm of each band but the last, descending."""
    band_min_norms: list[float] = []
    norms = np.sort(norms)[::-1]
    start = 0
    min_size = max(round(_MIN_BAND_ITEMS * len(norms) / total_items), _MIN_BAND_SAMPLES)
    while len(band_min_norms) + 1 < 1 << BAND_BITS and start + 2 * min_size <= len(norms):
        min_norm = min(norms[start] * _NORM_RATIO, norms[start + min_size - 1])
        start = int(np.count_nonzero(norms >= min_norm))
        if start + min_size > len(norms):
            break
        band_min_norms.append(min_norm)
    return np.array(band_min_norms, np.float64)


def find_bands(norms: np.ndarray, band_min_norms: np.ndarray) -> np.ndarray:
    """Return the band of each of the (n,) `norms`. Band 0 has the largest."""
    return np.searchsorted(-band_min_norms, -norms)
