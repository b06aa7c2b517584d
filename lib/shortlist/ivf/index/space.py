"""The inner-product space in which items are bucketed and scored in int8.

Vectors are projected in up to three steps. Final scores are computed from the original vectors instead.

1. The metric is reduced to an inner product.
2. High-dimensional vectors with a steep spectrum are truncated by PCA. The truncated norm bounds the error.
3. *Balancing* multiplies items by a matrix and queries by its inverse transpose, so that both have the same
   second moments. Scores are unchanged, and every bound of the form ``|query| · |item|`` is tighter.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shortlist.kernels.points import Points, normalise_vectors
from shortlist.kernels.projection import MatrixMultiplier
from shortlist.kernels.quantisation import compute_norms
from shortlist.kernels.simd.operations import LANE_COUNT, round_up

_EPSILON = float(np.finfo(np.float32).eps)
_SAMPLE_VALUES = 2_400_000  # For second moments. Wide vectors get fewer rows, as each row costs width².
_SAMPLE_ROW_LIMITS = (3_072, 8_192)
_NORM_CLIP_QUANTILE = 0.999  # Outliers must not dominate the moments.
_PCA_DIMENSIONS = range(192, 2050)  # Below this range PCA saves too little, and above it takes too long.
_PCA_WIDTH_STEP = 32  # A whole number of SIMD vectors.
_MIN_ROWS_PER_AXIS = 4  # With fewer, the sample's spectrum looks steeper than it is.
# The share of the variance that PCA may drop under dot. The other metrics allow half: their top items are
# near the query, so the truncated components correlate with the query's.
_MAX_DROPPED_VARIANCE = 0.08
_MAX_BALANCE_WIDTH = 384  # Balancing costs width² multiplications per query.
_MIN_BALANCE_GAIN = 1.08  # The factor by which balancing must tighten the bounds.
_BALANCE_RIDGE = 0.02  # Limits the stretching of directions that the sample misses.
# The Euclidean reduction is fitted to a high quantile of the distances from c, with outliers clipped.
_DISTANCE_QUANTILE = 0.9
_MAX_RELATIVE_DISTANCE = 3
_MIN_DISTANCE_SPREAD = 0.02  # Keeps s positive if all distances are equal.
_EMPTY = np.zeros((0, 0), np.float32)


@dataclass(frozen=True, eq=False)
class VectorSpace:
    """Euclidean: item y becomes ``[y − c, (m − |y − c|² / 2) / s]``, and query x ``[x − c, s]``."""

    metric: str
    centre: np.ndarray  # c: (d,) float64; zeros unless Euclidean
    item_offset: float  # m
    query_constant: float  # s; 0 unless Euclidean
    basis: np.ndarray  # (padded reduced dimension, width): orthonormal PCA basis, or empty
    item_balance: np.ndarray  # (padded width, padded width), or empty
    user_balance: np.ndarray

    @classmethod
    def fit(
        cls, items: np.ndarray, metric: str, users: np.ndarray | None = None, *, transform: bool = True
    ) -> "VectorSpace":
        """Fit to the first rows of (n, d) `items` and (m, d) `users`. The fit affects only search speed.

        `transform` enables PCA and balancing.
        """
        row_count = int(np.clip(_SAMPLE_VALUES // items.shape[1], *_SAMPLE_ROW_LIMITS))
        items = items[:row_count]
        space = cls(metric, np.zeros(items.shape[1]), 0.0, 0.0, _EMPTY, _EMPTY, _EMPTY)
        if space.is_euclidean:
            space = space._fit_euclidean_reduction(items)
        users = None if users is None or not len(users) else users[:row_count]
        tries_pca = space.width in _PCA_DIMENSIONS
        if not transform or not (tries_pca or (users is not None and space.width <= _MAX_BALANCE_WIDTH)):
            return space
        moments = space._compute_moments(items, users)
        if tries_pca:
            space = space._fit_pca(moments, len(items))
        if users is not None and space.width <= _MAX_BALANCE_WIDTH:
            space = space._fit_balance(moments)
        return space

    def without_transforms(self) -> "VectorSpace":
        """Drop PCA and balancing, which makes projection cheaper. `Points.lengths` is unchanged."""
        return replace(self, basis=_EMPTY, item_balance=_EMPTY, user_balance=_EMPTY)

    @property
    def is_euclidean(self) -> bool:
        return self.metric == "euclidean"

    @property
    def dimension(self) -> int:
        return len(self.centre)

    @property
    def width(self) -> int:
        """The number of coordinates after projection."""
        return self.basis.shape[1] or self.dimension + self.is_euclidean

    @property
    def word_count(self) -> int:
        """The length of an int8 code, in words of four coordinates."""
        return round_up(self.width, 4) // 4

    @property
    def error_deviation(self) -> float:
        """The standard deviation of an int8 score's error, as a share of its worst case."""
        return float(self.width**-0.5)

    @cached_property
    def rounding(self) -> float:
        """A bound on the float32 error of an estimated score, relative to the product of the two norms."""
        error = (self.width / 4 + 32) * _EPSILON + self._pca_error
        if not self.item_balance.size:
            return error
        a, b = (np.linalg.svd(matrix, compute_uv=False) for matrix in (self.item_balance, self.user_balance))
        balance_error = (self.width + 2) * _EPSILON * (np.linalg.norm(a) * b[0] + a[0] * np.linalg.norm(b))
        return float(error * a[0] * b[0] + balance_error)

    @property
    def _pca_error(self) -> float:
        return (len(self.basis) + 16) * _EPSILON * self.basis.shape[1] ** 0.5

    def find_cold_queries(self, vectors: np.ndarray) -> np.ndarray:
        """Return an (m,) mask of the queries that score all items equally: zero vectors, unless Euclidean."""
        return np.zeros(len(vectors), bool) if self.is_euclidean else find_zero_vectors(vectors)

    def reduce_items(self, vectors: np.ndarray) -> np.ndarray:
        """Apply only the metric's reduction to (n, d) items, in float64."""
        offsets = vectors - self.centre
        if self.metric == "dot":
            return offsets
        distances = self._normalise(vectors).distances
        if self.metric == "cosine":
            return offsets / np.where(distances > 0, distances, 1)[:, None]
        return np.column_stack([offsets, (self.item_offset - distances**2 / 2) / self.query_constant])

    def compute_query_directions(self, vectors: np.ndarray) -> np.ndarray:
        """Apply only the metric's reduction to (m, d) queries, and return float32 unit vectors."""
        return self._normalise(vectors, self.query_constant).rows[:, : self.dimension + self.is_euclidean]

    def project_items(self, vectors: np.ndarray, rows: np.ndarray | None = None) -> Points:
        """Project (n, d) `vectors`, or only their `rows`."""
        divisor = self.query_constant
        coefficients = (self.item_offset / divisor, -0.5 / divisor) if self.is_euclidean else (0.0, 0.0)
        return self._transform(self._normalise(vectors, *coefficients, rows), "item_balance")

    def project_queries(self, vectors: np.ndarray) -> Points:
        return self._transform(self._normalise(vectors, self.query_constant), "user_balance")

    def _normalise(
        self,
        vectors: np.ndarray,
        constant: float = 0.0,
        quadratic: float = 0.0,
        rows: np.ndarray | None = None,
    ) -> Points:
        """Centre, append the coordinate ``constant + quadratic · distance²``, and scale to unit norm."""
        if (dimension := vectors.shape[1]) != self.dimension:
            raise ValueError(f"Vectors of dimension {dimension} in a space of dimension {self.dimension}.")
        points = normalise_vectors(vectors, self.centre, constant, quadratic, rows)
        return points._replace(lengths=np.sign(points.lengths)) if self.metric == "cosine" else points

    @cached_property
    def _multipliers(self) -> dict[str, MatrixMultiplier]:
        matrices = {
            "basis": self.basis,
            "item_balance": self.item_balance[: self.width],
            "user_balance": self.user_balance[: self.width],
        }
        return {name: MatrixMultiplier(matrix) for name, matrix in matrices.items() if matrix.size}

    def _transform(self, points: Points, balance_name: str) -> Points:
        if multiply := self._multipliers.get("basis"):
            rows = multiply(points.rows)
            squares = np.maximum(1 - compute_norms(rows) ** 2, 0) + np.float32(2 * self._pca_error)
            points = points._replace(rows=rows, truncated_norms=np.sqrt(squares))
        if multiply := self._multipliers.get(balance_name):
            points = points._replace(rows=multiply(points.rows))
        return points

    def _fit_euclidean_reduction(self, items: np.ndarray) -> "VectorSpace":
        """Choose c, m and s so that the appended coordinate has similar magnitudes in items and queries."""
        columns = np.array(items.T, np.result_type(items, np.float32), order="C")
        columns.sort()  # With SIMD, several times as fast as the selection in `np.median`.
        middle = columns[:, [(len(items) - 1) // 2, len(items) // 2]]
        space = replace(self, centre=middle.mean(axis=1, dtype=np.float64))
        distances = space._normalise(items).distances
        unit = 1.0
        if distances.any():
            unit = max(float(np.quantile(distances, _DISTANCE_QUANTILE)), 1e-30 * distances.max(), 1e-100)
        half_squares = np.minimum(distances / unit, _MAX_RELATIVE_DISTANCE) ** 2 / 2
        constant = unit * np.sqrt(max(half_squares.std(), _MIN_DISTANCE_SPREAD))
        return replace(
            space, item_offset=float(np.median(half_squares) * unit**2), query_constant=float(constant)
        )

    def _compute_moments(self, items: np.ndarray, users: np.ndarray | None) -> list["_Moments"]:
        """Items are weighted by norm. Users are not, since a query's norm does not affect its ranking."""
        points = self.project_items(items)
        max_norm = np.quantile(points.lengths, _NORM_CLIP_QUANTILE) or 1.0
        weighted = points.rows * (np.minimum(points.lengths, max_norm) / max_norm)[:, None].astype(np.float32)
        samples = [weighted] if users is None else [weighted, self.project_queries(users).rows]
        return [_Moments.from_rows(rows, self.width) for rows in samples]

    def _fit_pca(self, moments: list["_Moments"], sample_size: int) -> "VectorSpace":
        variance = sum(moment.variance for moment in moments)
        eigenvalues, axes = np.linalg.eigh(sum(moment.matrix for moment in moments))
        dropped = np.cumsum(eigenvalues)[::-1]
        max_share = _MAX_DROPPED_VARIANCE if self.metric == "dot" else _MAX_DROPPED_VARIANCE / 2
        for width in range(_PCA_WIDTH_STEP, self.width // 2 + 1, _PCA_WIDTH_STEP):
            if dropped[width] <= max_share * variance and sample_size >= _MIN_ROWS_PER_AXIS * width:
                # A random rotation spreads the variance, so that every axis uses the whole int8 range.
                rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(width, width))).Q
                basis = np.pad(axes[:, -width:] @ rotation, ((0, -self.width % LANE_COUNT), (0, 0)))
                return replace(self, basis=basis.astype(np.float32))
        return self

    def _fit_balance(self, moments: list["_Moments"]) -> "VectorSpace":
        matrices = [moment.matrix for moment in moments]
        if self.basis.size:
            basis = self.basis[: len(matrices[0])]
            matrices = [_normalise_trace(basis.T @ matrix @ basis) for matrix in matrices]
        ridge = np.eye(self.width) * _BALANCE_RIDGE / self.width
        item_moments, user_moments = (matrix + ridge for matrix in matrices)
        root = _compute_matrix_power(user_moments, 0.5)
        forward = root @ _compute_matrix_power(root @ item_moments @ root, -0.25)
        if np.trace(item_moments) / np.trace(forward.T @ item_moments @ forward) < _MIN_BALANCE_GAIN:
            return self
        padding = (0, -self.width % LANE_COUNT)
        item_balance = np.pad(forward, padding).astype(np.float32)
        user_balance = np.pad(np.linalg.inv(forward).T, padding).astype(np.float32)
        return replace(self, item_balance=item_balance, user_balance=user_balance)


def find_zero_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return an (n,) mask. Only a few coordinates of most rows are read."""
    is_zero = vectors[:, 0] == 0
    for stride in (max(vectors.shape[1] // 8, 1), 1):  # Sparse vectors pass the first test.
        rows = np.flatnonzero(is_zero)
        is_zero[rows] = ~vectors[rows, ::stride].any(axis=1)
    return is_zero


class _Moments(NamedTuple):
    matrix: np.ndarray  # (width, width) second moments, scaled to unit trace
    variance: float  # The share of the trace that the mean does not explain.

    @classmethod
    def from_rows(cls, rows: np.ndarray, width: int) -> "_Moments":
        matrix = (rows.T @ rows)[:width, :width].astype(np.float64)
        explained = np.square(rows.mean(axis=0), dtype=np.float64).sum() * len(rows)
        return cls(_normalise_trace(matrix), float(1 - explained / max(np.trace(matrix), 1e-30)))


def _normalise_trace(matrix: np.ndarray) -> np.ndarray:
    return matrix / max(np.trace(matrix), 1e-30)


def _compute_matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    eigenvalues, axes = np.linalg.eigh(matrix)
    return (axes * eigenvalues**exponent) @ axes.T
