"""A matrix product in which the rounding of a row does not depend on the other rows.

The summation order of BLAS changes with the row count, which would make codes, cells and probes depend on
how the input was partitioned.
"""

from typing import Any

import numpy as np

from shortlist.kernels.jit.compiler import kernel
from shortlist.kernels.simd.builder import F32, I64, Value, Vector, VectorBuilder, vector_intrinsic
from shortlist.kernels.simd.operations import allocate_aligned, round_up
from shortlist.kernels.simd.primitives import PRIMITIVE

_REGISTER_ROWS = 12 if PRIMITIVE.register_bytes == 64 else 6  # Rows whose accumulators fit in registers.
_CACHE_ROWS = 96  # Rows that stay in the CPU cache while every panel is applied.
_PANEL_WIDTH = 16


@vector_intrinsic("void")
def _multiply_panel(
    builder: VectorBuilder, vectors: Value, start: Value, panel: Value, out: Value, column: Value
) -> None:
    """Write ``vectors[start:start + _REGISTER_ROWS] @ panel`` to the same rows of `out`, from `column`."""
    last_row = builder.sub(builder.get_length(vectors), I64(1))
    stride = builder.get_length(vectors, 1)
    rows = [builder.minimum(builder.add(start, I64(offset)), last_row) for offset in range(_REGISTER_ROWS)]
    sum_type = Vector(F32, _PANEL_WIDTH)

    def add_axis(axis: Value, *sums: Value) -> list[Value]:
        weights = builder.load(sum_type, panel.data, (axis, _PANEL_WIDTH))
        scalars = (builder.load(F32, vectors.data, (row, stride), axis) for row in rows)
        values = (builder.splat(scalar, _PANEL_WIDTH) for scalar in scalars)
        return [
            builder.multiply_add(value, weights, total) for value, total in zip(values, sums, strict=True)
        ]

    sums = builder.emit_loop(builder.get_length(panel), add_axis, *[sum_type(None)] * _REGISTER_ROWS)
    for row, total in zip(rows, sums, strict=True):
        builder.store(total, out.data, (row, builder.get_length(out, 1)), column)


@kernel
def _multiply_panels(
    vectors: np.ndarray,  # (n, ≥ d) float32
    panels: np.ndarray,  # (panel count, d, _PANEL_WIDTH) float32
    out: np.ndarray,  # (n, panel count · _PANEL_WIDTH) float32
) -> None:
    for block_start in range(0, len(vectors), _CACHE_ROWS):
        for panel in range(len(panels)):
            for start in range(block_start, min(block_start + _CACHE_ROWS, len(vectors)), _REGISTER_ROWS):
                _multiply_panel(vectors, start, panels[panel], out, panel * _PANEL_WIDTH)


def as_readonly_array(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Return a contiguous read-only view, so that Arrow, mapped and new arrays have one Numba type."""
    view = np.asarray(array, dtype, "C")
    view = view.view() if view.flags.aligned else view.copy()
    view.flags.writeable = False
    return view


class MatrixMultiplier:
    """Computes ``vectors @ weights`` in float32 for fixed (d, m) `weights`, summing in index order.

    `vectors` is (n, d), or (n, padded d) with padding that is not read. The result is (n, m).
    """

    def __init__(self, weights: np.ndarray) -> None:
        self._shape = weights.shape
        row_count, column_count = weights.shape
        panels = np.zeros((row_count, round_up(column_count, _PANEL_WIDTH)), np.float32)
        panels[:, :column_count] = weights
        self._panels = np.ascontiguousarray(panels.reshape(row_count, -1, _PANEL_WIDTH).transpose(1, 0, 2))

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        row_count, column_count = self._shape
        if not row_count <= vectors.shape[1] <= round_up(row_count, _PANEL_WIDTH):
            raise ValueError(f"Cannot multiply vectors of shape {vectors.shape} by weights of {self._shape}.")
        out = allocate_aligned((len(vectors), len(self._panels) * _PANEL_WIDTH), np.float32)
        _multiply_panels(as_readonly_array(vectors, np.float32), as_readonly_array(self._panels), out)
        return np.ascontiguousarray(out[:, :column_count])


def multiply_matrices(vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (n, m) float32 product of (n, d) `vectors` and (d, m) `weights`."""
    return MatrixMultiplier(weights)(vectors)
