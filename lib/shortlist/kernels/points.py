"""Normalising vectors to unit rows and norms."""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import kernel
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.simd.operations import (
    LANE_COUNT,
    allocate_aligned,
    compute_dot64,
    prefetch_row,
    round_up,
)

_PREFETCH_DISTANCE = 6  # In rows. The selected rows are not contiguous in memory.
_PREFETCH_LINES = 8  # Cache lines per row. The hardware prefetcher loads the rest of a longer row.


class Points(NamedTuple):
    """Transformed vectors. Point i is ``lengths[i] · rows[i]``, so that no scale overflows float32."""

    rows: np.ndarray  # (n, width padded to LANE_COUNT) float32
    lengths: np.ndarray  # (n,) float64: norms after the reduction; 0 for a zero vector
    truncated_norms: np.ndarray  # (n,) float32: bounds the norm of the truncated axes, relative to `lengths`
    distances: np.ndarray  # (n,) float64: from the space's centre, before the reduction


def split_by_precision(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, d) `vectors` as a (float32, float64) pair with one empty, so a kernel accepts both."""
    empty = vectors[:0]
    if vectors.dtype == np.float32:
        return as_readonly_array(vectors), as_readonly_array(empty, np.float64)
    return as_readonly_array(empty, np.float32), as_readonly_array(vectors, np.float64)


def normalise_vectors(
    vectors: np.ndarray,
    centre: np.ndarray,
    constant: float,
    quadratic: float,
    indices: np.ndarray | None = None,
) -> Points:
    """Normalise ``[v − centre, constant + quadratic · |v − centre|²]`` for each v in ``vectors[indices]``.

    `vectors` is (n, d), `centre` is (d,), and `indices` is 1-D and defaults to all rows. If `constant` and
    `quadratic` are both 0, the last coordinate is omitted.
    """
    indices = as_readonly_array(np.arange(len(vectors)) if indices is None else indices, np.int64)
    count = len(indices)
    rows = allocate_aligned(
        (count, round_up(len(centre) + bool(constant or quadratic), LANE_COUNT)), np.float32
    )
    lengths = np.empty(count)
    distances = np.empty(count)
    inputs = (*split_by_precision(vectors), indices, as_readonly_array(centre), constant, quadratic)
    _normalise_vectors(*inputs, rows, lengths, distances, np.empty(len(centre)))
    return Points(rows, lengths, np.zeros(count, np.float32), distances)


@kernel
def _normalise_vectors(
    vectors32: np.ndarray,
    vectors64: np.ndarray,
    indices: np.ndarray,
    centre: np.ndarray,
    constant: float,
    quadratic: float,
    rows: np.ndarray,  # This and the next two are outputs: see `Points`.
    lengths: np.ndarray,
    distances: np.ndarray,
    centred: np.ndarray,  # Scratch: (d,) float64
) -> None:
    dimension = len(centre)
    for index in range(len(indices)):
        source_row = indices[index]
        unit_row = rows[index]
        if len(vectors32):
            if index + _PREFETCH_DISTANCE < len(indices):
                prefetch_row(vectors32, indices[index + _PREFETCH_DISTANCE], _PREFETCH_LINES)
            for axis in range(dimension):
                centred[axis] = vectors32[source_row, axis] - centre[axis]
        else:
            for axis in range(dimension):
                centred[axis] = vectors64[source_row, axis] - centre[axis]
        squared_norm = compute_dot64(centred, centred)
        scale = 1.0
        if squared_norm < 1e-250:  # The squares may have underflowed.
            scale = 2.0**600
            for axis in range(dimension):
                centred[axis] *= scale
            squared_norm = compute_dot64(centred, centred)
        length = distance = np.sqrt(squared_norm) / scale
        last_coordinate = constant + quadratic * distance * distance
        if last_coordinate != 0:
            length = np.hypot(distance, last_coordinate)
        inverse_length = 1 / (length * scale) if length > 0 else 0.0
        for axis in range(dimension):
            unit_row[axis] = centred[axis] * inverse_length
        for axis in range(dimension, len(unit_row)):
            unit_row[axis] = 0
        if last_coordinate != 0:
            unit_row[dimension] = last_coordinate / length
        lengths[index] = length
        distances[index] = distance
