"""Builds `IndexArrays`: bucket statistics, and int8 residuals in the tile layout of docs/architecture.md."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shortlist.ivf.index.space import VectorSpace
from shortlist.kernels.packing import pack_buckets
from shortlist.kernels.parallel import map_in_threads, split_row_blocks
from shortlist.kernels.points import Points, split_by_precision
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.quantisation import allocate_tiles, allocate_words
from shortlist.kernels.simd.operations import LANE_COUNT, allocate_aligned, round_up
from shortlist.kernels.simd.scoring import TILE_SIZE
from shortlist.kernels.topk.items import BUCKET, IndexArrays

_BATCH_VALUES = 1 << 19  # A batch's temporary arrays stay in the cache.
_MAX_BATCH_ROWS = 1 << 13  # A bucket's index in its batch must fit in a sort key, above the fingerprint.
_FINGERPRINT_BITS = 48
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Odd, so a product's high bits depend on all input bits.
_MAX_NORM_EXPONENT = 30  # Scaled norms are near 2³⁰: high in float32's range, but their squares are finite.


class Entries(NamedTuple):
    """The items to pack, sorted by bucket. Each array has one element per entry."""

    rows: np.ndarray
    keys: np.ndarray
    ranks: np.ndarray
    groups: np.ndarray | None
    keep_order: bool = False  # If so, each gets a slot, in this order. Else identical vectors share one.


class Packer:
    """Packs `entries` in batches of buckets. `bounds` is (b + 1,) offsets into them, and `labels` is (b,)."""

    def __init__(
        self,
        space: VectorSpace,
        vectors: np.ndarray,
        scale: float,
        entries: Entries,
        bounds: np.ndarray,
        labels: np.ndarray,
    ) -> None:
        self.space = space
        self.vectors = vectors
        self.scale = scale
        self.entries = entries
        self.bounds = bounds
        self.tile_bounds = np.append(0, np.cumsum(round_up(np.diff(bounds), TILE_SIZE) // TILE_SIZE))
        self.buckets = np.zeros(len(labels), BUCKET)
        self.buckets["label"] = labels
        self.buckets["size"] = np.diff(bounds)
        self.buckets["first_tile"] = self.tile_bounds[:-1]
        self.centroids = allocate_aligned((len(labels), round_up(space.width, LANE_COUNT)), np.float32)
        self.tiles = allocate_tiles(int(self.tile_bounds[-1]), space.word_count)
        self.run_sizes = np.zeros(self.tile_bounds[-1] * TILE_SIZE + 1, np.int32)  # Slot i's is at i + 1.
        self.order = np.empty(len(entries.rows), np.int64)  # The entry at each position.
        self.divisors = np.empty(len(entries.rows) if space.metric == "cosine" else 0)

    def pack(self, threads: int) -> IndexArrays:
        batches = self.bounds[:-1] // min(_BATCH_VALUES // self.space.dimension, _MAX_BATCH_ROWS)
        batch_bounds = [*np.flatnonzero(np.diff(batches, prepend=-1)), len(self.buckets)]
        map_in_threads(lambda batch: self._pack_buckets(*batch), pairwise(batch_bounds), threads)
        runs = np.cumsum(self.run_sizes, dtype=np.int32)
        entries = self.entries
        columns = (
            np.zeros(0, np.int64) if column is None else column[self.order].astype(np.int64, copy=False)
            for column in (entries.rows, entries.keys, entries.ranks, entries.groups)
        )
        arrays = (self.buckets, self.centroids, self.tiles, runs, *columns, self.divisors)
        return IndexArrays(*map(as_readonly_array, (*arrays, *split_by_precision(self.vectors))))

    def _pack_buckets(self, first: int, stop: int) -> None:
        buckets = self.buckets[first:stop]
        span = slice(self.bounds[first], self.bounds[stop])
        points = self.space.project_items(self.vectors, self.entries.rows[span])
        bucket_indices = np.repeat(np.arange(len(buckets)), buckets["size"])
        order, is_distinct = self._group_duplicates(points, bucket_indices, span)
        self.order[span] = span.start + order
        if len(self.divisors):
            self.divisors[span] = points.distances[order]

        distinct = order[is_distinct]
        bucket_indices = bucket_indices[is_distinct]
        buckets["slots"] = np.bincount(bucket_indices)
        tiles = self.tiles.view(np.int32)
        words = allocate_words(points.rows)
        pack_buckets(points, distinct, self.scale, buckets, self.centroids[first:stop], tiles, words)

        starts = np.cumsum(buckets["slots"]) - buckets["slots"]
        slots = np.arange(len(distinct)) + (buckets["first_tile"] * TILE_SIZE - starts)[bucket_indices]
        self.run_sizes[slots + 1] = np.diff(np.flatnonzero(is_distinct), append=len(is_distinct))

    def _group_duplicates(
        self, points: Points, bucket_indices: np.ndarray, span: slice
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return an order within each bucket, and a mask of the vectors that differ from their predecessor.

        Identical vectors become adjacent, sorted by rank. The result is independent of the input order.
        """
        if self.entries.keep_order:
            return np.arange(len(bucket_indices)), np.ones(len(bucket_indices), bool)
        fingerprints = (points.distances * (3 + points.rows[:, 0].astype(np.float64))).view(np.uint64)
        fingerprints = fingerprints * _HASH_MULTIPLIER >> (64 - _FINGERPRINT_BITS)
        keys = bucket_indices << _FINGERPRINT_BITS | fingerprints.view(np.int64)
        order = np.argsort(keys)
        is_distinct = np.append(True, np.diff(keys[order]) != 0)
        if not is_distinct.all():
            tied = np.flatnonzero(~is_distinct | np.append(~is_distinct[1:], False))
            order[tied] = order[tied][np.lexsort((self.entries.ranks[span][order[tied]], keys[order[tied]]))]
            repeats = np.flatnonzero(~is_distinct)
            rows = self.entries.rows[span][order]
            is_distinct[repeats] = (self.vectors[rows[repeats]] != self.vectors[rows[repeats - 1]]).any(
                axis=1
            )
        return order, is_distinct


def choose_scale(space: VectorSpace, vectors: np.ndarray, threads: int) -> float:
    """Return the power of two that is the unit of the packed norms of (n, d) `vectors`."""
    if space.metric == "cosine" or not len(vectors):
        return 1.0
    axis = 0 if space.is_euclidean else None

    def find_max_offset(block: slice) -> float:
        extremes = vectors[block].min(axis), vectors[block].max(axis)
        return max(float(np.abs(extreme - space.centre).max()) for extreme in extremes)

    maximum = max(map_in_threads(find_max_offset, split_row_blocks(*vectors.shape), threads))
    if space.is_euclidean:
        maximum = max(maximum, min((space.item_offset + maximum**2) / space.query_constant, 1e300))
    return float(np.ldexp(1.0, np.frexp(max(maximum, 1e-290))[1] - _MAX_NORM_EXPONENT))
