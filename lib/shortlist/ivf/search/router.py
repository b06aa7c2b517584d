"""Selects the buckets that a query should scan, from bucket statistics alone."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from shortlist.ivf.index.packed_index import BucketStats
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.search.queries import EncodedQueries
from shortlist.ivf.search.request import Plan
from shortlist.ivf.search.signals import SignalEstimator
from shortlist.kernels.projection import as_readonly_array, multiply_matrices
from shortlist.kernels.quantisation import allocate_tiles, compute_min_steps, fill_tiles
from shortlist.kernels.simd.operations import MASK_WIDTH, allocate_aligned, round_up
from shortlist.kernels.simd.scoring import TILE_SIZE, USER_GROUP_SIZE
from shortlist.kernels.topk.routing import (
    PROBE_PASSES,
    Centroids,
    RouteScratch,
    mark_reachable_buckets,
    route_queries,
)

_BLOCK_QUERIES = 2_048  # With `_BLOCK_BUCKETS`, keeps a matrix of bounds in the cache.
_BLOCK_BUCKETS = 256
_MEDIAN_SAMPLE_SIZE = 256  # An approximate median suffices to centre the centroids.
_MIN_FINITE_WEIGHT = np.float32(-1e6)  # Replaces -inf, whose product with a zero radius is NaN.

Pairs = tuple[np.ndarray, np.ndarray]  # Query indices and bucket indices, of equal length.


def _quantise_centroids(stats: BucketStats, word_count: int) -> Centroids:
    # A component that all centroids share changes no ranking, and would waste the int8 range.
    shared = np.zeros(stats.centroids.shape[1], np.float32)
    if len(stats):
        shared[:] = np.median(stats.centroids[:: len(stats) // _MEDIAN_SAMPLE_SIZE + 1], axis=0)
    offsets = np.subtract(stats.centroids, shared, dtype=np.float32)
    tiles = allocate_tiles(round_up(len(offsets), TILE_SIZE) // TILE_SIZE, word_count)
    steps = compute_min_steps(offsets, word_count)
    fill_tiles(tiles, np.arange(len(offsets)), offsets, steps)
    return Centroids(*map(as_readonly_array, (tiles, steps, stats.buckets["radius"], shared)))


def allocate_route_scratch(bucket_count: int) -> RouteScratch:
    width = round_up(bucket_count, MASK_WIDTH) + 2 * MASK_WIDTH
    return RouteScratch(
        group=np.empty(USER_GROUP_SIZE, np.int64),
        max_scores=np.empty(USER_GROUP_SIZE, np.float32),
        priorities=allocate_aligned((USER_GROUP_SIZE + 1, width), np.float32),
        buckets=np.empty(width, np.int32),
    )


class Router:
    """The coarse quantiser. It ranks buckets by the *priority* ``x·centroid + weight·|x|·radius``.

    `spans` restricts ranges of queries to ranges of buckets. Each of its rows is (first query, stop query,
    first bucket, stop bucket).
    """

    def __init__(self, space: VectorSpace, bucket_stats: BucketStats) -> None:
        self.space = space
        self.bucket_stats = bucket_stats
        self.labels = np.ascontiguousarray(bucket_stats.labels)
        self._centroids = _quantise_centroids(bucket_stats, space.word_count)

    @property
    def centroids(self) -> Centroids:
        """Read-only views, whose Numba type does not depend on how the arrays were unpickled."""
        return Centroids(*map(as_readonly_array, self._centroids))

    def make_full_span(self, query_count: int) -> np.ndarray:
        """Return `spans` that allow every query every bucket."""
        return np.array([[0, query_count, 0, len(self.labels)]])

    def select_probes(self, queries: EncodedQueries, plan: Plan, spans: np.ndarray) -> np.ndarray:
        """Return (m, probes) int32 values of ``bucket * PROBE_PASSES + pass_index``, padded with -1."""
        assert plan.probes is not None
        probes = np.full((len(queries), min(plan.probes, len(self.labels))), -1, np.int32)
        self._route_queries(queries, plan, spans, probes, np.zeros((len(queries), 0), np.int32))
        return probes

    def expand_bucket_weights(self, plan: Plan) -> np.ndarray:
        """Return `plan.bucket_weights` as a (b,) float32 array, with -inf for the other buckets."""
        weights = np.full(len(self.labels), -np.inf, np.float32)
        if plan.bucket_weights and len(weights):
            labels, values = map(np.array, zip(*plan.bucket_weights, strict=True))
            indices = np.minimum(np.searchsorted(labels, self.labels), len(labels) - 1)
            weights[:] = np.where(labels[indices] == self.labels, values[indices], -np.inf)
        return weights

    def count_ranked_buckets(self, plan: Plan) -> int:
        return int(np.count_nonzero(self.labels <= plan.last_label))

    def rank_buckets(
        self, queries: EncodedQueries, plan: Plan, spans: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        """Return the probe rank of each of (m, k) `labels`: UNRANKED for -1 or above `plan.last_label`."""
        ranks = np.empty(labels.shape, np.int32)  # The kernel replaces bucket indices with ranks.
        for start, stop, first, last in spans:
            ranks[start:stop] = first + self.labels[first:last].searchsorted(labels[start:stop], "right") - 1
        self._route_queries(queries, plan, spans, np.zeros((len(queries), 0), np.int32), ranks)
        return ranks

    @cached_property
    def _signal_estimator(self) -> SignalEstimator:
        return SignalEstimator(self.space, self.bucket_stats)

    def compute_signals(self, queries: EncodedQueries) -> np.ndarray:
        return self._signal_estimator(queries)

    def find_exact_queries(self, queries: EncodedQueries, plan: Plan) -> np.ndarray:
        """Return an (m,) mask of the queries that `plan` searches exactly."""
        if plan.probes is None or not plan.min_signal:
            return np.full(len(queries), plan.probes is None)
        return self.compute_signals(queries) < plan.min_signal

    def find_best_buckets(self, vectors: np.ndarray, plan: Plan) -> np.ndarray:
        """Return the index of the top-ranked bucket for each of the (m, d) `vectors`."""
        queries = EncodedQueries(self.space, vectors)
        probes = self.select_probes(queries, replace(plan, probes=1), self.make_full_span(len(vectors)))
        return np.maximum(probes[:, 0] // PROBE_PASSES, 0)

    def find_candidate_shards(
        self,
        vectors: np.ndarray,
        thresholds: np.ndarray,
        plan: Plan,
        bucket_shards: np.ndarray,
        shard_count: int,
    ) -> np.ndarray:
        """Return an (m, shard_count) mask of shards with a reachable bucket. A NaN threshold selects all."""
        is_candidate = np.zeros((len(vectors), shard_count), bool)
        for query_indices, buckets in self.find_reachable_buckets(vectors, thresholds, plan):
            is_candidate[query_indices, bucket_shards[buckets]] = True
        is_candidate[np.isnan(thresholds)] = True
        return is_candidate

    def find_reachable_buckets(
        self, vectors: np.ndarray, thresholds: np.ndarray, plan: Plan
    ) -> Iterator[Pairs]:
        """Yield the distinct pairs that `plan` scans, given each query's k-th score in (m,) `thresholds`."""
        scale = self.bucket_stats.scale
        for start in range(0, len(vectors), _BLOCK_QUERIES):
            block = slice(start, start + _BLOCK_QUERIES)
            queries = EncodedQueries(self.space, vectors[block])
            min_scores = queries.convert_to_scan_units(
                thresholds[block], scale
            ) - queries.compute_absolute_errors(scale)
            min_scores = np.nextafter(min_scores.astype(np.float32), -np.inf)
            for indices, buckets in self._find_pairs(queries, min_scores, plan):
                is_reachable = self._bound_scores(queries, indices, buckets) >= min_scores[indices]
                yield start + indices[is_reachable], buckets[is_reachable]

    def _bound_scores(self, queries: EncodedQueries, indices: np.ndarray, buckets: np.ndarray) -> np.ndarray:
        """Return the Cauchy-Schwarz bound on the score of each pair of query index and bucket."""
        stats = self.bucket_stats.buckets
        return (
            queries.norms[indices] * stats["norm"][buckets]
            + queries.points.truncated_norms[indices] * stats["truncated_norm"][buckets]
            + np.float32(self.space.rounding) * stats["length"][buckets]
        )

    def _find_pairs(self, queries: EncodedQueries, min_scores: np.ndarray, plan: Plan) -> Iterator[Pairs]:
        is_exact = self.find_exact_queries(queries, plan)
        if is_exact.any():
            yield from self._find_exact_pairs(queries, min_scores, np.flatnonzero(is_exact))
        if is_exact.all():
            return
        bitmaps = self._mark_by_priority(queries, np.where(is_exact, np.inf, min_scores), plan)
        probes = self.select_probes(queries, plan, self.make_full_span(len(queries))) // PROBE_PASSES
        indices, columns = np.nonzero((probes >= 0) & ~is_exact[:, None])
        buckets = probes[indices, columns]
        np.bitwise_or.at(bitmaps, (indices, buckets // 8), (1 << buckets % 8).astype(np.uint8))
        indices, columns = np.nonzero(bitmaps)
        pairs, bits = np.nonzero(np.unpackbits(bitmaps[indices, columns, None], axis=1, bitorder="little"))
        yield indices[pairs], 8 * columns[pairs] + bits

    def _mark_by_priority(self, queries: EncodedQueries, min_scores: np.ndarray, plan: Plan) -> np.ndarray:
        """Return (m, bytes) bitmaps of buckets whose priority, at minimum weight, reaches `min_scores`."""
        buckets = self.bucket_stats.buckets
        min_weight = np.float32(-np.inf if plan.min_weight is None else plan.min_weight)
        weights = np.maximum(self.expand_bucket_weights(plan), max(min_weight, _MIN_FINITE_WEIGHT))
        radii = np.minimum(weights * buckets["radius"], buckets["max_radius"])
        centroids = self.centroids._replace(radii=as_readonly_array(radii, np.float32))
        shared_scores = multiply_matrices(queries.points.rows, centroids.shared[:, None])[:, 0]
        min_scores = ((min_scores - shared_scores) / queries.steps).astype(np.float32)
        bitmaps = np.empty((len(queries), round_up(len(buckets), MASK_WIDTH) // MASK_WIDTH), np.uint64)
        scratch = allocate_route_scratch(len(buckets))
        mark_reachable_buckets(
            centroids, queries.codes, queries.norms / queries.steps, min_scores, scratch, bitmaps
        )
        return bitmaps.view(np.uint8)

    def _find_exact_pairs(
        self, queries: EncodedQueries, min_scores: np.ndarray, indices: np.ndarray
    ) -> Iterator[Pairs]:
        """For the queries at `indices`, yield the pairs whose worst-case score bound reaches `min_scores`."""
        stats = self.bucket_stats
        rounding = np.float32(self.space.rounding)
        truncated_norms = queries.points.truncated_norms
        query_terms = np.column_stack(
            [queries.points.rows, queries.norms, truncated_norms, np.ones_like(min_scores)]
        )
        for start in range(0, len(stats), _BLOCK_BUCKETS):
            block = slice(start, start + _BLOCK_BUCKETS)
            buckets = stats.buckets[block]
            # Buckets are sorted by norm band, so many queries can skip a whole block.
            bounds = (
                queries.norms[indices] * buckets["norm"].max()
                + truncated_norms[indices] * buckets["truncated_norm"].max()
            )
            active = indices[bounds + rounding * buckets["length"].max() >= min_scores[indices]]
            if len(active):
                errors = (buckets["max_radius"], buckets["truncated_norm"], 2 * rounding * buckets["length"])
                bucket_terms = np.column_stack([stats.centroids[block], *errors])
                bounds = multiply_matrices(query_terms[active], bucket_terms.T)
                rows, columns = np.divmod(np.flatnonzero(bounds >= min_scores[active, None]), len(buckets))
                yield active[rows], start + columns

    def _route_queries(
        self, queries: EncodedQueries, plan: Plan, spans: np.ndarray, probes: np.ndarray, ranks: np.ndarray
    ) -> None:
        counts = np.append(0, np.cumsum(self.labels <= plan.last_label))
        spans = np.column_stack([spans[:, :3], spans[:, 2] + counts[spans[:, 3]] - counts[spans[:, 2]]])
        overrides = np.zeros((len(queries), 0, 2), np.int64)
        if plan.probe_override:
            overrides = plan.probe_override(queries.vectors)
            for start, stop, first, last in spans:  # Convert label ranges to bucket index ranges.
                ends = np.searchsorted(self.labels[first:last], overrides[start:stop], "right")
                overrides[start:stop] = first + ends - [1, 0]
        weights = np.float32(plan.probe_weight) * queries.norms / queries.steps
        scratch = allocate_route_scratch(len(self.labels))
        route_queries(self.centroids, queries.codes, weights, spans, overrides, scratch, probes, ranks)
