"""Searches an index for any number of queries, under their rules."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.search.matching import Matcher, MatchPostingLists
from shortlist.ivf.search.pools import PoolScanner
from shortlist.ivf.search.queries import EncodedQueries
from shortlist.ivf.search.request import Match, Plan, Pools, QueryBatch, RaggedArray, SearchResult
from shortlist.ivf.search.router import Router
from shortlist.ivf.search.scanner import Scanner, get_candidate_capacity
from shortlist.kernels.topk.routing import UNRANKED
from shortlist.kernels.topk.sets import KeyIndex

_MAX_BLOCK_QUERIES = 8_192  # Enough to amortise the Python overhead of a block.
_MAX_BLOCK_BYTES = 96 << 20  # Bounds each thread's temporary arrays.
_POOL_BLOCK_VALUES = 1 << 19  # A block's queries stay in the cache, beside the pools.
_MIN_POOL_BLOCK_QUERIES = 512
_MAX_DIRECT_PAIRS = 1 << 21  # Bounds the (query, item) pairs that one call ranks directly.
_POOL_CACHE_SIZE = 4  # Plans whose pools stay packed.
_COPY_LOCK = threading.Lock()  # Not an attribute, since a lock cannot be pickled.


class Searcher:
    """Picklable and thread-safe. It caches derived indexes, so reuse it.

    All `matches` must hold, and `cap` limits the results per group. A shard takes the `router` of all shards.
    """

    def __init__(
        self, index: PackedIndex, *, matches: Sequence[Match] = (), cap: int = 0, router: Router | None = None
    ) -> None:
        self.packed_index = index
        self._is_shard = router is not None
        self._matcher = Matcher(matches, len(index.vectors))
        self._scanner = Scanner(index, cap, self._matcher, router)
        self._spilled_scanner: Scanner | None = None
        self._pool_scanners: dict[Pools, PoolScanner] = {}
        has_positive_match = len(index) and not all(match.negated for match in matches)
        self._posting_lists = MatchPostingLists(index, self._matcher) if has_positive_match else None
        copies = self._posting_lists.copies if self._posting_lists else None
        self._copy_scanner = (
            Scanner(copies, cap, self._matcher, None, self._scanner.router) if copies else None
        )

    def search(self, users: QueryBatch, plan: Plan, out: SearchResult | None = None) -> SearchResult:
        """Return each query's top k. Cold queries get none. `out` is an empty result to fill."""
        out = out or SearchResult.empty(len(users), plan.k)
        if plan.pools and plan.pools.k == plan.k and self.supports_copies and users.candidates is None:
            self._search_pools(users, plan, plan.pools, out)
        elif len(self.packed_index):
            for block in _split_evenly(len(users), self._get_block_size(plan)):
                self._search_block(users.take(block), plan, out.take(block))
        if users.thresholds is None:
            return out
        limits = users.thresholds[:, None]
        is_worse = out.scores > limits if self.packed_index.space.is_euclidean else out.scores < limits
        out.rows[is_worse] = -1
        out.scores[is_worse] = np.nan
        if plan.complete_short_lists and plan.search != "exact" and users.candidates is None:
            # Only exact search can show that no other item passes the threshold.
            is_short = (out.rows[:, -1] < 0) & ~np.isnan(users.thresholds)
            self._retry_queries(users, Plan.exact(plan.k), out, np.flatnonzero(is_short))
        return out

    @property
    def supports_copies(self) -> bool:
        """Whether plans may spill or use pools. Not in a shard, nor with positive matches."""
        return not self._is_shard and self._posting_lists is None and len(self.packed_index.bucket_stats) > 1

    def build_spilled_copy(self, threads: int = 1) -> None:
        """Build the copy that plans with `spill` scan, which the first such search otherwise does."""
        with _COPY_LOCK:
            if self._spilled_scanner is None:
                self._spilled_scanner = self._scanner.make_spilled_scanner(threads)

    def build_sign_codes(self, plan: Plan, threads: int) -> None:
        """Build the codes that `plan` screens with, which its first search otherwise does on one thread."""
        self._get_scanner(plan).get_sign_codes(threads)

    def get_router(self, plan: Plan) -> Router:
        return self._get_scanner(plan).router

    def rank_buckets(self, users: QueryBatch, plan: Plan, labels: np.ndarray) -> np.ndarray:
        """For (m, k) bucket `labels`, return the number of probes that precede each."""
        router = self.get_router(plan)
        queries = EncodedQueries(router.space, users.vectors)
        ranks = router.rank_buckets(queries, plan, router.make_full_span(len(users)), labels)
        if self._posting_lists is None or not users.values or not len(users):
            return ranks
        needs_scan, sections, _ = self._posting_lists.select_sources(
            self._matcher.encode_values(users.values)
        )
        ranks[~needs_scan] = np.where(sections.sizes[~needs_scan], UNRANKED, 0)[:, None]
        if (scanner := self._copy_scanner) and len(order := np.argsort(sections.values, kind="stable")):
            indices = sections.parent_indices[order]
            queries = EncodedQueries(router.space, users.vectors[indices])
            spans = scanner.make_spans(sections.values[order])
            np.minimum.at(ranks, indices, scanner.router.rank_buckets(queries, plan, spans, labels[indices]))
        return ranks

    def locate_items(self, users: QueryBatch, plan: Plan, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For (m, k) item `rows`, return the label and rank of the first probed bucket that holds each."""
        labels = self._get_scanner(plan).get_labels(rows)
        ranks = np.stack(
            np.split(self.rank_buckets(users, plan, np.hstack(list(labels))), len(labels), axis=1)
        )
        return np.take_along_axis(labels, ranks.argmin(axis=0)[None], axis=0)[0], ranks.min(axis=0)

    def get_bucket_labels(self, rows: np.ndarray) -> np.ndarray:
        """Return the label of each row's bucket, or -1 for row -1."""
        return self._scanner.get_labels(rows)[0]

    def find_spill_labels(self, rows: np.ndarray, threads: int) -> np.ndarray:
        """Return the label of the bucket into which each row would spill, or -1 for row -1."""
        scanner = self._scanner
        buckets = scanner.get_spill_buckets(threads)[scanner.row_positions[rows]]
        return np.where(rows >= 0, scanner.router.labels[buckets], -1)

    def _get_scanner(self, plan: Plan) -> Scanner:
        if not (plan.spill and self.supports_copies):
            return self._scanner
        if self._spilled_scanner is None:
            self.build_spilled_copy()
        return self._spilled_scanner or self._scanner

    def _search_pools(self, users: QueryBatch, plan: Plan, pools: Pools, out: SearchResult) -> None:
        with _COPY_LOCK:
            if pools not in self._pool_scanners:
                self._pool_scanners = dict([*self._pool_scanners.items()][1 - _POOL_CACHE_SIZE :])
                self._pool_scanners[pools] = PoolScanner(pools, self._scanner)
            scanner = self._pool_scanners[pools]
        is_served = np.empty(len(users), bool)
        encoded = replace(users, values=self._matcher.encode_values(users.values))
        block_size = max(_POOL_BLOCK_VALUES // self.packed_index.space.dimension, _MIN_POOL_BLOCK_QUERIES)
        for block in _split_evenly(len(users), min(block_size, _MAX_BLOCK_QUERIES)):
            is_served[block] = scanner.search(encoded.take(block), out.take(block))
        fallback = replace(plan, pools=None, complete_short_lists=False)  # `search` completes them, once.
        self._retry_queries(users, fallback, out, np.flatnonzero(~is_served))

    def _retry_queries(self, users: QueryBatch, plan: Plan, out: SearchResult, indices: np.ndarray) -> None:
        """Replace the results at `indices` with those of `plan`, and add the costs of both searches."""
        result = self.search(users.take(indices), plan)
        result.scanned[:] += out.scanned[indices]
        result.work[:] += out.work[indices]
        out.put(indices, result)

    @cached_property
    def _key_positions(self) -> KeyIndex:
        return KeyIndex(self.packed_index.arrays.keys)

    def _get_block_size(self, plan: Plan) -> int:
        index = self.packed_index
        candidate_bytes = 12 * get_candidate_capacity(plan.k)  # A position and two score bounds.
        probe_bytes = 8 * min(plan.probes or 0, len(index.bucket_stats))
        query_bytes = candidate_bytes + probe_bytes + 16 * (index.space.dimension + plan.k)
        return min(max(_MAX_BLOCK_BYTES // query_bytes, 1), _MAX_BLOCK_QUERIES)

    def _search_block(self, users: QueryBatch, plan: Plan, out: SearchResult) -> None:
        users = replace(users, values=self._matcher.encode_values(users.values))
        if users.candidates is not None:
            positions = users.candidates.lookup_in(self._key_positions)
            out.put(slice(None), self._scanner.rank_positions(users, plan.k, positions))
            return
        if self._posting_lists is None:
            self._get_scanner(plan).search(users, plan, out=out)
            return

        needs_scan, sections, lists = self._posting_lists.select_sources(users.values)
        if len(indices := np.flatnonzero(needs_scan)):
            out.put(indices, self._scanner.search(users.take(indices), plan))
        pair_counts = lists.sum_rows(self._posting_lists.sizes[lists.values]) + plan.k * sections.sizes
        indices = np.flatnonzero(pair_counts)
        splits = np.flatnonzero(np.diff(np.cumsum(pair_counts[indices]) // _MAX_DIRECT_PAIRS)) + 1
        for part in np.split(indices, splits) if len(indices) else ():
            out.put(part, self._search_sources(users.take(part), plan, sections.take(part), lists.take(part)))

    def _search_sources(
        self, users: QueryBatch, plan: Plan, sections: RaggedArray, lists: RaggedArray
    ) -> SearchResult:
        """Search each query's `sections`, then rank those results together with the items of its `lists`."""
        assert self._posting_lists is not None
        if len(users.values) == 1:  # All of these items satisfy the only match.
            users = replace(users, values=())
        result = SearchResult.empty(len(users), plan.k)
        partials = self._search_sections(users, plan, sections)
        is_final = (sections.sizes == 1) & (lists.sizes == 0)
        result.put(is_final, partials.take(sections.offsets[:-1][is_final]))
        if len(rest := np.flatnonzero(~is_final)):
            positions = self._scanner.row_positions[partials.rows.ravel()]
            top = RaggedArray(sections.offsets * plan.k, positions).take(rest)
            lists = lists.take(rest)
            listed = self._posting_lists.positions.take(lists.values)
            listed = RaggedArray(listed.offsets[lists.offsets], listed.values)
            candidates = top.filter_values(top.values >= 0).concatenate_rows(listed)
            result.put(rest, self._scanner.rank_positions(users.take(rest), plan.k, candidates))
            result.scanned[rest] += sections.sum_rows(partials.scanned)[rest]
            result.work[rest] += sections.sum_rows(partials.work)[rest]
        return result

    def _search_sections(self, users: QueryBatch, plan: Plan, sections: RaggedArray) -> SearchResult:
        """Return one result row for each of `sections.values`."""
        result = SearchResult.empty(len(sections.values), plan.k)
        query_indices = sections.parent_indices
        if self._is_shard:  # The plan was tuned for the global buckets, not for those of a shard's copies.
            plan = Plan.exact(plan.k)
        order = np.argsort(sections.values, kind="stable")
        for block in _split_evenly(len(order), self._get_block_size(plan)):
            assert self._copy_scanner is not None
            pairs = order[block]
            spans = self._copy_scanner.make_spans(sections.values[pairs])
            result.put(pairs, self._copy_scanner.search(users.take(query_indices[pairs]), plan, spans))
        return result


def _split_evenly(count: int, size: int) -> Iterator[slice]:
    """Yield equal slices of about `size`. A small last block would not amortise its overhead."""
    block_count = max(round(count / size), min(count, 1))
    return (slice(count * i // block_count, count * (i + 1) // block_count) for i in range(block_count))


def load_search_kernels() -> None:
    """Load the search kernels from the cache, or compile them."""
    vectors = np.eye(2, dtype=np.float32)
    index = PackedIndex.pack(VectorSpace.fit(vectors, "dot", vectors), vectors, np.zeros(2, np.int64))
    Searcher(index).search(QueryBatch(vectors), Plan.exact(1))
