"""Order-preserving reductions among inner product, Euclidean distance and cosine.

After a reduction, ranking the items by the target metric gives the order that the source metric gave
before it. Scores are not preserved: compute them from the original vectors.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from shortlist.errors import InputError
from shortlist.limits import METRICS

# φ² and an item's squared length may have been summed in different orders.
_NORM_TOLERANCE = 1 + 1e-12
# Euclidean to cosine takes a fourth power, which must fit float64.
_MAX_MAGNITUDE = 1e70


def compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    """(n, d) -> (n,), summed in float64 without copying the vectors."""
    return np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64)


def augment(vectors: np.ndarray, phi_squared: float | np.ndarray) -> np.ndarray:
    """Lift items onto the sphere of radius φ: `[sqrt(φ² − |y|²), y]`.

    (n, d) -> (n, d + 1), in the same float type. `phi_squared` is one number, or one for each row.
    A row longer than φ gets a leading zero.
    """
    return _prepend_column(np.sqrt(np.maximum(phi_squared - compute_squared_norms(vectors), 0)), vectors)


@dataclass(frozen=True)
class Reduction:
    """Turns a search by the `source` metric into a search by the `target` metric.

    `phi_squared` bounds the items in the three reductions that lift them onto a sphere: dot to Euclidean,
    dot to cosine, and Euclidean to cosine. The other three ignore it.
    """

    source: str
    target: str
    phi_squared: float = 0.0

    def __post_init__(self) -> None:
        if self.source == self.target or not {self.source, self.target} <= set(METRICS):
            raise InputError(
                f"There is no reduction from {self.source!r} to {self.target!r}. "
                f"Choose two different metrics among {', '.join(METRICS)}."
            )

    @classmethod
    def fit(cls, items: ArrayLike, source: str, target: str) -> "Reduction":
        """The reduction with the smallest φ that covers these (n, d) items."""
        return cls(source, target, float(cls(source, target).compute_min_phi_squared(items).max(initial=0)))

    @property
    def lifts(self) -> bool:
        """Whether items are lifted onto the sphere of radius φ."""
        return self.source == "dot" or (self.source, self.target) == ("euclidean", "cosine")

    def compute_min_phi_squared(self, items: ArrayLike) -> np.ndarray:
        """(n, d) -> (n,): the smallest φ² that covers each item."""
        return compute_squared_norms(self._to_inner_product_form(items))

    def items(self, items: ArrayLike) -> np.ndarray:
        """(n, d) -> (n, d), (n, d + 1) or (n, d + 2) float64."""
        vectors = self._to_inner_product_form(items)
        if not self.lifts:
            return vectors
        too_long = compute_squared_norms(vectors) > self.phi_squared * _NORM_TOLERANCE
        _check_rows(too_long, "items are longer than φ", "Fit the reduction on all the items.")
        return augment(vectors, self.phi_squared)

    def queries(self, queries: ArrayLike) -> np.ndarray:
        """(m, d) -> float64, as wide as the reduced items."""
        vectors = _validate_matrix(queries, "queries")
        if self.source == "euclidean":
            vectors = _prepend_column(-1, 2 * vectors)
        return _prepend_column(0, vectors) if self.lifts else vectors

    def _to_inner_product_form(self, items: ArrayLike) -> np.ndarray:
        """Vectors whose inner product with the queries ranks as the source metric does."""
        vectors = _validate_matrix(items, "items")
        if self.source == "dot":
            return vectors
        squares = compute_squared_norms(vectors)
        if self.source == "euclidean":
            return _prepend_column(squares, vectors)
        _check_rows(squares == 0, "items are zero, and have no cosine", "Leave them out.")
        return vectors / np.sqrt(squares)[:, None]


def _prepend_column(first: float | np.ndarray, vectors: np.ndarray) -> np.ndarray:
    wider = np.empty((len(vectors), vectors.shape[1] + 1), vectors.dtype)
    wider[:, 0] = first
    wider[:, 1:] = vectors
    return wider


def _validate_matrix(values: ArrayLike, role: str) -> np.ndarray:
    vectors = np.array(values, np.float64)
    if vectors.ndim != 2:
        raise InputError(f"The {role} must have one vector in each row, but their shape is {vectors.shape}.")
    is_valid = np.abs(vectors).max(axis=1, initial=0) <= _MAX_MAGNITUDE
    _check_rows(
        ~is_valid, f"{role} hold NaN, or a value beyond {_MAX_MAGNITUDE:g}", "Correct or remove these rows."
    )
    return vectors


def _check_rows(is_invalid: np.ndarray, reason: str, remedy: str) -> None:
    if len(rows := np.flatnonzero(is_invalid)):
        raise InputError(f"{len(rows):,} {reason}, such as rows {rows[:5].tolist()}. {remedy}")
