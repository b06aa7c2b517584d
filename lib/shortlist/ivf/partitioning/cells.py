"""Cells: clusters learned inside each band by k-means, as the lists of an IVF index are."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shortlist.ivf.index.kmeans import Assigner, compute_biases, encode_points, fit_kmeans, make_assigner
from shortlist.ivf.tuning.planner import SAMPLE_USERS

_MAX_LEAF_SIZE = 16  # This many centres are sorted along one axis, without further bisection.
_POWER_ITERATIONS = 4  # An approximate principal axis suffices.


@dataclass(frozen=True, eq=False)
class Cells:
    """A point is in the cell of its band with the highest ``point·centre + bias``."""

    centres: np.ndarray  # (cells, padded width) float32, band after band
    biases: np.ndarray  # (cells,) float32: -|centre|² / 2, or zeros if only direction matters
    offsets: np.ndarray  # (bands + 1,)
    quantised_word_count: int = 0  # The `word_count` of `kmeans`: 0 for float32 Euclidean cells.

    @classmethod
    def fit(
        cls,
        points: np.ndarray,
        bands: np.ndarray,
        counts: np.ndarray,
        *,
        quantised_word_count: int,
        schedule: tuple[int, ...],
        seed: int,
        threads: int = 1,
    ) -> "Cells":
        """Fit ``counts[band]`` cells in each band to shuffled (n, padded width) `points` in (n,) `bands`."""
        fitted = []
        for band, count in enumerate(counts):
            centres = np.zeros((1, points.shape[1]), np.float32)
            if count > 1:
                # A self-join plans on the first rows. Training on them would inflate its measured recall.
                rows = np.flatnonzero(bands == band)
                skipped_count = min(np.searchsorted(rows, SAMPLE_USERS), len(rows) // 4)
                rows = rows[skipped_count:][: count * max(schedule)]
                training = points[rows[0] : rows[-1] + 1] if len(counts) == 1 else points[rows]
                centres = fit_kmeans(
                    training,
                    count,
                    quantised_word_count,
                    schedule,
                    np.random.default_rng([seed, band]),
                    threads,
                )
            fitted.append(centres[_order_by_similarity(centres)])
        centres = np.concatenate(fitted)
        return cls(
            centres,
            compute_biases(centres, quantised_word_count),
            np.append(0, np.cumsum(counts)),
            quantised_word_count,
        )

    def assign_points(self, points: np.ndarray, bands: np.ndarray) -> np.ndarray:
        """Return each point's cell index within its band."""
        if len(self.offsets) == 2 and self._assigners:  # One band: `points` need no reordered copy.
            return self._assigners[0](encode_points(points, self.quantised_word_count))
        cells = np.zeros(len(points), np.int64)
        rows = np.flatnonzero((np.diff(self.offsets) > 1)[bands])
        rows = rows[np.argsort(bands[rows].astype(np.uint8), kind="stable")]
        encoded = encode_points(points[rows], self.quantised_word_count)
        bounds = np.searchsorted(bands[rows], np.arange(len(self.offsets)))
        for band in np.flatnonzero(np.diff(bounds)).tolist():
            span = slice(bounds[band], bounds[band + 1])
            cells[rows[span]] = self._assigners[band](encoded[span])
        return cells

    @cached_property
    def _assigners(self) -> dict[int, Assigner]:
        spans = enumerate(map(slice, self.offsets[:-1], self.offsets[1:]))
        return {
            band: make_assigner(self.centres[span], self.biases[span], self.quantised_word_count)
            for band, span in spans
            if span.stop - span.start > 1
        }


def _order_by_similarity(centres: np.ndarray) -> np.ndarray:
    """Return an order that keeps similar cells adjacent, so that a query's probes fall in few shards."""
    if len(centres) <= 2:
        return np.arange(len(centres))
    offsets = centres.astype(np.float64) - centres.mean(axis=0)
    projections = np.einsum("nd,d", offsets, offsets[np.argmax(np.abs(offsets).sum(axis=1))])
    for _ in range(_POWER_ITERATIONS):
        projections = np.einsum(
            "nd,d", offsets, np.einsum("n,nd", projections / (np.abs(projections).max() or 1), offsets)
        )
    order = np.argsort(projections, kind="stable")
    if len(centres) <= _MAX_LEAF_SIZE:
        return order
    return np.concatenate([half[_order_by_similarity(centres[half])] for half in np.array_split(order, 2)])
