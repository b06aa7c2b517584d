"""A batch of queries as the kernels read it. `ivf.search.queries` builds it.

Scores, norms and thresholds here are in *scan units*: the inner product of a query's point and an item's, in
the index's `VectorSpace` and scale. Higher is always better.
"""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import inner

# One cache line for each user.
USER = np.dtype(
    [
        ("step", np.float32),  # Quantisation step.
        ("norm", np.float32),
        ("error", np.float32),  # Norm of the int8 quantisation error.
        ("truncated_norm", np.float32),  # Norm of the truncated dimensions.
        ("absolute_error", np.float32),  # Error that does not shrink with an item's length.
        ("shrink", np.float32),  # Factor applied to the worst-case error bound.
        ("threshold", np.float32),  # Items whose upper bound is below this are pruned.
        ("min_threshold", np.float32),  # The threshold that the caller gave, or -inf.
        ("weight", np.float32),  # Multiplier of a bucket's radius: see `scan`.
        ("candidate_count", np.int32),  # Entries in its candidate buffer.
        ("next_update_count", np.int32),  # Candidate count at which the threshold is next updated.
        ("query_slot", np.uint16),  # Index in its block of queries.
        ("ranked", np.uint16),  # Centroid tiles scored. This and the rest are work counters.
        ("visits", np.int32),
        ("scanned", np.int32),
        ("collected", np.int32),
        ("rescored", np.int32),
    ],
    align=True,
)


class QueryArrays(NamedTuple):
    users: np.ndarray  # (m,) USER
    points: np.ndarray  # (m, padded width) float32
    codes: np.ndarray  # The points quantised to bytes, a row per query.
    vectors32: np.ndarray  # (m, d): the original vectors are here or in `vectors64`
    vectors64: np.ndarray
    scales: np.ndarray  # (m, 3) float64: `origin` and `per_unit` for `to_scan_units`, and a divisor
    vector: np.ndarray  # (d,) float64: see `load_vector`


@inner
def load_vector(batch: QueryArrays, user: int) -> None:
    """Put the user's original vector in `batch.vector`: in float64, and of unit length under cosine."""
    vector = batch.vector
    divisor = batch.scales[user, 2]
    if len(batch.vectors32):
        for axis in range(len(vector)):
            vector[axis] = batch.vectors32[user, axis]
    else:
        for axis in range(len(vector)):
            vector[axis] = batch.vectors64[user, axis]
    if divisor != 1:
        for axis in range(len(vector)):
            vector[axis] /= divisor


@inner
def to_scan_units(score: float, origin: float, per_unit: float, euclidean: bool) -> float:
    """Convert a final score, or a distance of either sign."""
    return (origin - 0.5 * score * score if euclidean else score) * per_unit
