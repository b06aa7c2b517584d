"""Searching `Pools`: one short list of candidate items for each cluster of users.

If few items are ever in a top k, a cluster's pool holds nearly all of its users' results. A user whose result
fails the pools' limits is searched again in the buckets. `ivf.tuning.pool_strategy` learns the pools.
"""

from dataclasses import replace

import numpy as np

from shortlist.ivf.search.queries import EncodedQueries
from shortlist.ivf.search.request import Plan, Pools, QueryBatch, RaggedArray, SearchResult
from shortlist.ivf.search.scanner import Scanner
from shortlist.kernels.clustering import QuantisedCentroids
from shortlist.kernels.projection import MatrixMultiplier
from shortlist.kernels.topk.routing import PROBE_PASSES
from shortlist.kernels.topk.rules import NO_MASKS, make_slot_masks
from shortlist.kernels.topk.sets import KeyIndex

_MAX_RANKS = 16  # Sampled from each result list: enough to predict its recall.


def select_ranks(k: int) -> np.ndarray:
    """Return evenly spaced indices into a list of length `k`."""
    return np.unique(np.linspace(0, k - 1, _MAX_RANKS).round().astype(np.int64))


class PoolScanner:
    """`pools`, packed from the items of `scanner`."""

    def __init__(self, pools: Pools, scanner: Scanner) -> None:
        self._pools = pools
        clusters = pools.rows.parent_indices
        # With the most votes first, a user's candidates are in few of the scan's bit masks.
        order = np.lexsort((pools.rarities, clusters))
        rows = RaggedArray(pools.rows.offsets, pools.rows.values[order])
        self._scanner = scanner.make_pool_scanner(rows)
        self._centres = QuantisedCentroids(pools.centres, self._scanner.index.space.word_count)
        # An item's slot and rarity are at [cluster, its column]. Column 0 is for other items, and row -1.
        distinct, positions, columns = np.unique(rows.values, return_index=True, return_inverse=True)
        self._key_index = KeyIndex(self._scanner.index.arrays.keys[positions])
        self._slots = np.repeat(rows.sizes[:, None].astype(np.int32), len(distinct) + 1, axis=1)
        self._slots[clusters, columns + 1] = np.arange(len(clusters)) - rows.offsets[clusters]
        self._columns = np.zeros(len(scanner.index.vectors) + 1, np.int32)
        self._columns[distinct] = np.arange(len(distinct)) + 1
        self._rarities = np.zeros(self._slots.shape, pools.rarities.dtype)
        self._rarities[clusters, columns + 1] = pools.rarities[order]
        self._project_minor = MatrixMultiplier(pools.minor_axes) if pools.minor_axes.size else None
        self._ranks = select_ranks(pools.k)

    def search(self, users: QueryBatch, out: SearchResult) -> np.ndarray:
        """Fill the empty result `out`. Return an (m,) mask of the lists that pass the limits."""
        pools = self._pools
        queries = EncodedQueries(self._scanner.index.space, users.vectors)
        clusters = self._centres.assign_points(queries.codes)
        spans = self._scanner.make_spans(np.sort(clusters.astype(np.uint8), kind="stable").astype(np.int64))
        probes = (clusters[:, None] * PROBE_PASSES).astype(np.int32)
        plan = Plan(pools.k, probes=1, shrink=queries.space.error_deviation)
        masks = NO_MASKS
        if users.excluded is not None:
            columns = self._key_index.find(users.excluded.values) + 1
            masks = make_slot_masks(users.excluded.offsets, columns, self._slots)
            users = replace(users, excluded=None)
        kth_scores = self._scanner.scan(users, queries, plan, spans, probes, len(pools.rows), out, masks)
        rows = out.rows[:, self._ranks] if len(self._ranks) < pools.k else out.rows
        entries = self._columns.take(rows) + clusters[:, None] * self._rarities.shape[1]
        rarities = np.einsum("ij->i", self._rarities.take(entries)) / rows.shape[1]
        is_served = (kth_scores >= pools.limits.min_score) & (rarities <= pools.limits.max_rarity)
        if self._project_minor:
            minor = self._project_minor(queries.points.rows)
            is_served &= np.einsum("ij,ij->i", minor, minor) <= pools.limits.max_residual**2
        return is_served
