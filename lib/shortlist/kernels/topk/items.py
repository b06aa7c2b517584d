"""The packed index as the kernels read it. `ivf.index.packing` builds it."""

from typing import NamedTuple

import numpy as np

NO_GROUP = np.iinfo(np.int64).min  # The group of an item to which no cap applies.

# Lengths are in units of the index's scale. All but `radius` are upper bounds over the bucket's items.
BUCKET = np.dtype(
    [
        ("label", np.int64),
        ("size", np.int64),  # Item count.
        ("first_tile", np.int64),
        ("slots", np.int64),
        ("step", np.float32),
        ("error", np.float32),  # Norm of the int8 quantisation error.
        ("radius", np.float32),  # Root mean square distance from the centroid.
        ("max_radius", np.float32),  # Distance from the centroid.
        ("norm", np.float32),
        ("truncated_norm", np.float32),  # Norm of the truncated dimensions.
        ("length", np.float32),  # Norm before truncation and balancing.
    ],
    align=True,
)


class IndexArrays(NamedTuple):
    """The flat arrays that kernels read."""

    buckets: np.ndarray  # (b,) BUCKET
    centroids: np.ndarray  # (b, padded width) float32
    tiles: np.ndarray  # The int8 residuals: see docs/architecture.md.
    runs: np.ndarray  # (slots + 1,) int32: each slot's first position
    rows: np.ndarray  # (positions,), as are the next four.
    keys: np.ndarray
    ranks: np.ndarray
    groups: np.ndarray  # Empty if there are none.
    divisors: np.ndarray  # Norms, under cosine; else empty.
    vectors32: np.ndarray  # (rows, d): the original vectors if float32. Either this or `vectors64` is empty.
    vectors64: np.ndarray
