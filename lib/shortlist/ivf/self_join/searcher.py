"""Searching a neighbour graph for the index's own items."""

from dataclasses import replace

import numpy as np

from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.search.request import Plan, QueryBatch, RaggedArray, SearchResult
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.search.work import Count, count_work
from shortlist.ivf.self_join.graph import NeighbourGraph
from shortlist.kernels.graph_search import SearchScratch, search_graph

MIN_GRAPH_K = 10  # A shorter list is cut from one of this length, since fewer edges disconnect the graph.
_GRAPH_SCORE_COST = 6  # Measured: scoring one item at a random address, relative to scanning one.


def count_build_work(index: PackedIndex, probes: int) -> float:
    """Return the work of routing one item and scanning `probes` buckets for it."""
    space = index.space.without_transforms()
    return float(count_work(space, len(index.bucket_stats), probes, count_scanned_items(index, probes), 0, 0))


def count_search_work(index: PackedIndex, scored: Count) -> np.ndarray:
    """Return the work of scoring this many items in the graph."""
    return count_work(index.space.without_transforms(), 0, 0, _GRAPH_SCORE_COST * scored, 0, 0)


def count_scanned_items(index: PackedIndex, probes: int) -> float:
    """Estimate the items in `probes` buckets, given that a larger bucket is probed more often."""
    sizes = index.bucket_stats.sizes
    return min(probes * float(np.average(sizes, weights=sizes)), len(index))


class GraphSearcher(Searcher):
    """Every query is an item of `index`, and excludes only its own key. No other rule applies.

    `slack` is the width of the search: see `search_graph`.
    """

    def __init__(self, index: PackedIndex, graph: NeighbourGraph, slack: float) -> None:
        super().__init__(index)
        self._graph = graph
        self._slack = slack

    def search(self, users: QueryBatch, plan: Plan, out: SearchResult | None = None) -> SearchResult:
        assert users.excluded is not None
        index = self.packed_index
        sources = users.excluded.lookup_in(self._key_positions).values
        graph_k = max(plan.k, MIN_GRAPH_K)
        candidates = np.full((len(users), 4 * graph_k), -1, np.int32)
        scored_counts = np.empty(len(users), np.int64)
        points, neighbours, probes = self._graph
        scratch = SearchScratch.allocate(points)
        search_graph(points, neighbours, sources, graph_k, self._slack, scratch, candidates, scored_counts)
        is_candidate = candidates >= 0
        positions = RaggedArray.from_sizes(is_candidate.sum(axis=1), candidates[is_candidate])
        out = out or SearchResult.empty(len(users), plan.k)
        out.put(slice(None), self._scanner.rank_positions(replace(users, excluded=None), plan.k, positions))
        # Too few candidates mean an isolated item, and too many mean neighbours that int8 cannot rank.
        unresolved = np.flatnonzero(~is_candidate[:, plan.k - 1] | is_candidate[:, -1])
        out.put(unresolved, super().search(users.take(unresolved), Plan.exact(plan.k)))
        out.scanned[:] += scored_counts + round(count_scanned_items(index, probes))
        out.work[:] += count_build_work(index, probes) + count_search_work(index, scored_counts)
        return out
