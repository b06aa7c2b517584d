"""Encodes queries for the kernels.

The kernels compare scores in *scan units*: the inner product of a normalised query with an item divided by
`PackedIndex.scale`, which is the `scale` parameter below.
"""

from functools import cached_property

import numpy as np

from shortlist.ivf.index.space import VectorSpace
from shortlist.kernels.points import split_by_precision
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.quantisation import compute_norms, quantise_users
from shortlist.kernels.simd.operations import allocate_aligned
from shortlist.kernels.topk.users import USER, QueryArrays, to_scan_units


class EncodedQueries:
    """(m, d) query `vectors`, projected into `space` as float32 `points` and int8 `codes`."""

    def __init__(self, space: VectorSpace, vectors: np.ndarray) -> None:
        self.space = space
        self.vectors = as_readonly_array(vectors, np.float32 if vectors.dtype == np.float32 else np.float64)
        self.points = space.project_queries(self.vectors)
        self.norms = compute_norms(self.points.rows)
        self.codes, self.steps, self.errors = quantise_users(self.points.rows, space.word_count)

    def __len__(self) -> int:
        return len(self.vectors)

    @cached_property
    def _origins(self) -> np.ndarray:
        """(m,): under the Euclidean metric, the inner product with an item at distance 0."""
        space = self.space
        return space.item_offset + self.points.distances**2 / 2 if space.is_euclidean else np.zeros(len(self))

    def _compute_units(self, scale: float) -> np.ndarray:
        return np.maximum(self.points.lengths * scale, 1e-300)

    def compute_absolute_errors(self, scale: float) -> np.ndarray:
        """Return (m,) bounds, in scan units, on float32 underflow plus the float64 error of final scores."""
        final_errors = (self.space.dimension + 16) * 2.0**-50 * self._origins + 1e-290
        with np.errstate(over="ignore"):
            return np.minimum(1e-14 + final_errors / self._compute_units(scale), 1e30)

    def convert_to_scan_units(self, scores: np.ndarray, scale: float) -> np.ndarray:
        """Convert (..., m) final scores. NaN becomes -inf."""
        convert = to_scan_units.py_func  # type: ignore[attr-defined]
        with np.errstate(over="ignore"):
            converted = convert(
                scores, self._origins, 1 / self._compute_units(scale), self.space.is_euclidean
            )
            return np.where(np.isnan(converted), -np.inf, converted).astype(np.float32)

    def make_kernel_arrays(
        self, scale: float, k: int, thresholds: np.ndarray | None, shrinks: np.ndarray | float
    ) -> QueryArrays:
        """Return the initial search state. `thresholds` is (m,) final scores. For `shrinks`, see `Plan`."""
        points = self.points
        states = allocate_aligned((len(self),), USER)
        states.view(np.uint8).fill(0)
        states["step"] = self.steps
        states["norm"] = self.norms
        states["error"] = self.errors
        states["truncated_norm"] = points.truncated_norms
        states["absolute_error"] = self.compute_absolute_errors(scale)
        states["shrink"] = shrinks
        min_scores = -np.inf if thresholds is None else self.convert_to_scan_units(thresholds, scale)
        states["min_threshold"] = np.where(points.lengths > 0, min_scores, np.inf)  # Cold: gets no items.
        states["threshold"] = states["min_threshold"]
        states["next_update_count"] = k
        states["weight"] = np.inf
        scales = np.column_stack([self._origins, 1 / self._compute_units(scale), np.ones(len(self))])
        if self.space.metric == "cosine":
            scales[:, 2] = np.where(points.distances > 0, points.distances, 1)
        scratch = allocate_aligned((self.space.dimension,), np.float64)
        return QueryArrays(
            states, points.rows, self.codes, *split_by_precision(self.vectors), scales, scratch
        )
