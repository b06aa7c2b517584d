"""Allocates the kernels' buffers, and runs the kernels over one `PackedIndex`."""

import threading
from dataclasses import replace
from functools import cached_property

import numpy as np

from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.search.matching import Matcher
from shortlist.ivf.search.queries import EncodedQueries
from shortlist.ivf.search.request import Plan, QueryBatch, RaggedArray, SearchResult
from shortlist.ivf.search.router import Router
from shortlist.ivf.search.screening import NO_SIGN_CODES, build_sign_codes, make_screen_arrays
from shortlist.ivf.search.spilling import build_spilled_index, find_spill_buckets
from shortlist.ivf.search.work import count_screening_work, count_work
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.simd.operations import (
    LANE_COUNT,
    MASK_WIDTH,
    RANK_BLOCK_SIZE,
    allocate_aligned,
    round_up,
)
from shortlist.kernels.simd.scoring import TILE_SIZE, USER_GROUP_SIZE
from shortlist.kernels.sorting import RADIX
from shortlist.kernels.topk.candidates import TopKState
from shortlist.kernels.topk.direct import rank_candidates
from shortlist.kernels.topk.items import NO_GROUP, IndexArrays
from shortlist.kernels.topk.routing import PROBE_PASSES
from shortlist.kernels.topk.rules import NO_MASKS, SlotMasks
from shortlist.kernels.topk.scan import Schedule, scan_buckets
from shortlist.kernels.topk.screen import ScreenArrays, SignCodes
from shortlist.kernels.topk.visit import ScanScratch

_MIN_SPARE_CANDIDATES = 64  # Beyond k, so that a candidate buffer is seldom compacted.
# Exact search first probes a few buckets, to get a threshold for pruning. This affects only its speed.
_EXACT_PROBES = 4
_RESULTS_PER_EXACT_PROBE = 16  # A larger k needs more items for its threshold.
_REFERENCE_NORM_RANK = 16  # Top items have large norms, so only buckets with at least...
_MIN_NORM_RATIO = 0.6  # ...this share of the reference bucket's norm are ranked.
# Query slots: how many queries scan together. Few keep candidates in the cache; more share bucket reads.
_EXACT_QUERY_SLOTS = 480
_MIN_QUERY_SLOTS = 320
_QUERIES_PER_BUCKET = 240  # Slots are added until this many queries share each bucket read...
_TILE_BYTES_PER_SLOT = 4096  # ...unless the tiles are so few that they stay in the cache.
_SIGN_CODES_LOCK = threading.Lock()  # Not an attribute, since a lock cannot be pickled.


def get_candidate_capacity(k: int) -> int:
    """Return the size of a query's candidate buffer, with padding for SIMD reads.

    It is an odd number of cache lines, so that the buffers' first lines map to different cache sets.
    """
    return round_up(k + max(k, _MIN_SPARE_CANDIDATES), RANK_BLOCK_SIZE) + RANK_BLOCK_SIZE + LANE_COUNT


class Scanner:
    """A shard selects probes with the `global_router` of all shards, and scans those that it holds.

    A match copy takes its source's router as `signal_router`, for which `Plan.min_signal` was tuned.
    """

    def __init__(
        self,
        index: PackedIndex,
        cap: int,
        matcher: Matcher,
        global_router: Router | None = None,
        signal_router: Router | None = None,
    ) -> None:
        buckets = index.arrays.buckets
        self.index = index
        self.router = Router(index.space, index.bucket_stats)
        self.bucket_indices = np.repeat(np.arange(len(buckets), dtype=np.int32), buckets["size"])
        self._global_router = global_router
        self._signal_router = signal_router or global_router or self.router
        self._matcher = matcher
        self._signatures = matcher.compute_item_signatures(index)
        self._cap = cap if len(index.arrays.groups) else 0
        self._max_k = len(index)
        if self._cap:
            groups, sizes = np.unique(index.arrays.groups, return_counts=True)
            self._max_k = int(np.where(groups == NO_GROUP, sizes, np.minimum(sizes, cap)).sum())
        self._spill_positions = np.zeros(0, np.int32)  # For each position, the same item's other position.
        self._spill_buckets: np.ndarray | None = None
        self._sign_codes: SignCodes | None = None
        self._suffix_maxima = buckets.copy()  # From each bucket to the end of its section.
        for name in ("norm", "truncated_norm", "length"):
            for section in np.split(self._suffix_maxima[name], index.sections[1:-1]):
                section[:] = np.maximum.accumulate(section[::-1])[::-1]

    def get_sign_codes(self, threads: int = 1) -> SignCodes:
        """Return the codes that plans with `screen` read. The first call builds them."""
        with _SIGN_CODES_LOCK:
            if self._sign_codes is None:
                self._sign_codes = build_sign_codes(self.index, threads)
            return self._sign_codes

    def get_spill_buckets(self, threads: int) -> np.ndarray:
        """Return each position's second bucket index. The first call computes them."""
        if self._spill_buckets is None:
            self._spill_buckets = find_spill_buckets(self.index, threads)
        return self._spill_buckets

    def make_spilled_scanner(self, threads: int) -> "Scanner":
        """Return a scanner with each item in two buckets."""
        buckets = np.append(self.bucket_indices, self.get_spill_buckets(threads))
        index = build_spilled_index(self.index, buckets, threads)
        scanner = Scanner(index, self._cap, self._matcher)
        scanner._max_k = self._max_k
        pairs = np.argsort(index.arrays.rows).reshape(-1, 2)
        scanner._spill_positions = np.empty(pairs.size, np.int32)
        scanner._spill_positions[pairs] = pairs[:, ::-1]
        return scanner

    def make_pool_scanner(self, rows: RaggedArray) -> "Scanner":
        """Return a scanner with a one-bucket section for each list of `rows`, without PCA or balancing.

        A row's slot is its index in its list.
        """
        index = replace(self.index, space=self.index.space.without_transforms())
        index = index.repack(
            self.row_positions[rows.values], rows.parent_indices, rows.offsets, keep_order=True
        )
        scanner = Scanner(index, self._cap, self._matcher)
        scanner._max_k = self._max_k
        return scanner

    @cached_property
    def row_positions(self) -> np.ndarray:
        """(n + 1,): each row's position. The last element maps row -1 to -1."""
        positions = np.full(len(self.index.vectors) + 1, -1, np.int32)
        positions[self.index.arrays.rows] = np.arange(len(self.index))
        return positions

    def get_labels(self, rows: np.ndarray) -> np.ndarray:
        """Return (1 or, if spilled, 2, *rows.shape): the labels of each row's buckets, or -1 for row -1."""
        positions = self.row_positions[rows]
        is_valid = positions >= 0
        copies = [positions[is_valid]]
        if len(self._spill_positions):
            copies.append(self._spill_positions[copies[0]])
        labels = np.full((len(copies), *rows.shape), -1)
        labels[:, is_valid] = self.router.labels[self.bucket_indices[copies]]
        return labels

    def make_spans(self, sections: np.ndarray) -> np.ndarray:
        """Return the `Router` spans for queries with these (m,) sorted section indices."""
        bounds = np.flatnonzero(np.diff(sections, prepend=-1, append=-1))
        distinct = sections[bounds[:-1]]
        offsets = self.index.sections
        return np.column_stack([bounds[:-1], bounds[1:], offsets[distinct], offsets[distinct + 1]])

    def rank_positions(self, users: QueryBatch, k: int, positions: RaggedArray) -> SearchResult:
        """Return each query's exact top k among its list of `positions`."""
        space = self.index.space
        state = self._allocate_state(k, 1)
        result = SearchResult.empty(len(users), k)
        rank_candidates(
            self._arrays,
            EncodedQueries(space, users.vectors).make_kernel_arrays(
                self.index.scale, state.k, users.thresholds, 1.0
            ),
            self._matcher.make_rule_arrays(users, self._signatures),
            state,
            as_readonly_array(positions.offsets, np.int64),
            as_readonly_array(positions.values, np.int32),
            np.zeros(len(self.index), np.int32),
            result.rows,
            result.scores,
        )
        return result._replace(scanned=positions.sizes, work=count_work(space, 0, 0, 0, 0, positions.sizes))

    def search(
        self, users: QueryBatch, plan: Plan, spans: np.ndarray | None = None, out: SearchResult | None = None
    ) -> SearchResult:
        """Search the buckets of each query's span, by default all. `out` is an empty result to fill."""
        queries = EncodedQueries(self.index.space, users.vectors)
        spans = self.router.make_full_span(len(users)) if spans is None else spans
        out = out or SearchResult.empty(len(users), plan.k)
        self.scan(users, queries, plan, spans, *self._select_probes(queries, plan, spans), out)
        return out

    def scan(
        self,
        users: QueryBatch,
        queries: EncodedQueries,
        plan: Plan,
        spans: np.ndarray,
        probes: np.ndarray,
        ranked_count: float,
        out: SearchResult,
        masks: SlotMasks = NO_MASKS,
    ) -> np.ndarray:
        """Fill `out`, starting from (m, probes) `probes`. Return the (m,) final thresholds, in scan units.

        `spans` indexes the queries as sorted by first probe. `ranked_count` centroids were ranked per query.
        """
        is_exact = self._signal_router.find_exact_queries(queries, plan)
        slot_count = min(self._count_query_slots(plan, ranked_count), len(users))
        state = self._allocate_state(plan.k, slot_count)
        shrinks = np.where(is_exact & (plan.probes is not None), 1, plan.shrink)
        batch = queries.make_kernel_arrays(self.index.scale, state.k, users.thresholds, shrinks)
        rules = self._matcher.make_rule_arrays(users, self._signatures, masks)
        scratch = self._allocate_scratch(slot_count)
        schedule = self._make_schedule(plan, probes, is_exact, spans, slot_count)
        screen = self._make_screen(plan, queries, is_exact, slot_count)
        inputs = (self._arrays, batch, rules, self.router.centroids)
        scan_buckets(*inputs, state, scratch, screen, schedule, out.rows, out.scores)
        centroid_counts = ranked_count + float(TILE_SIZE) * batch.users["ranked"]
        counts = (batch.users[name] for name in ("visits", "scanned", "collected", "rescored"))
        out.scanned[:] = batch.users["scanned"]
        out.work[:] = count_work(self.index.space, centroid_counts, *counts)
        if plan.screen:
            out.work[:] += count_screening_work(
                self.index.space, screen.users["screened"], screen.users["tiles"]
            )
        return batch.users["threshold"]

    def _make_screen(
        self, plan: Plan, queries: EncodedQueries, is_exact: np.ndarray, slot_count: int
    ) -> ScreenArrays:
        if not plan.screen:
            return make_screen_arrays(NO_SIGN_CODES, queries.points.rows[:0], is_exact[:0], 0)
        deviations = np.where(is_exact, np.inf, plan.screen)
        return make_screen_arrays(self.get_sign_codes(), queries.points.rows, deviations, slot_count)

    @property
    def _arrays(self) -> IndexArrays:
        """Read-only views, whose Numba type does not depend on how the arrays were unpickled."""
        return IndexArrays(*map(as_readonly_array, self.index.arrays))

    def _allocate_state(self, k: int, slot_count: int) -> TopKState:
        k = min(k, self._max_k)
        capacity = get_candidate_capacity(k)
        # The extra row is padding for `mask_at_least`, which reads past a buffer's end.
        positions, lowers, uppers = allocate_aligned((3, slot_count + 1, capacity), np.float32)
        return TopKState(
            k=k,
            cap=self._cap,
            euclidean=self.index.space.is_euclidean,
            positions=positions.view(np.int32),
            lowers=lowers,
            uppers=uppers,
            scores=np.empty((2, capacity)),
            integers=np.empty((3, capacity), np.int64),
            sort_scratch=np.empty(capacity + RADIX, np.int32),
        )

    def _allocate_scratch(self, slot_count: int) -> ScanScratch:
        max_buckets = int(np.diff(self.index.sections).max())
        max_scores = max(int(self.index.arrays.buckets["slots"].max()), max_buckets + 2 * TILE_SIZE)
        row_size = round_up(max_scores, MASK_WIDTH) + MASK_WIDTH + MASK_WIDTH // 2  # Padded for SIMD access.
        return ScanScratch(
            rounding=np.float32(self.index.space.rounding),
            spill_positions=as_readonly_array(self._spill_positions),
            scores=allocate_aligned((USER_GROUP_SIZE + 1, row_size), np.float32),
            max_scores=np.empty(USER_GROUP_SIZE, np.float32),
            query_indices=np.empty(slot_count, np.int32),
            admitted=np.empty((2, slot_count + USER_GROUP_SIZE), np.int64),
            centroid_scores=np.empty((2, slot_count), np.float32),
        )

    def _make_schedule(
        self, plan: Plan, probes: np.ndarray, is_exact: np.ndarray, spans: np.ndarray, slot_count: int
    ) -> Schedule:
        # Queries are sorted by first probe, so that those in a block read the same buckets and vectors.
        first_buckets = probes[:, 0] // PROBE_PASSES
        if first_buckets.min() < 0:
            first_buckets = np.maximum(first_buckets, np.repeat(spans[:, 2], spans[:, 1] - spans[:, 0]))
        if len(self.router.labels) <= 1 << 16:
            first_buckets = first_buckets.astype(np.uint16)  # NumPy radix-sorts 16-bit integers.
        blocks = [
            (start, min(start + slot_count, stop), *section)
            for first, stop, *section in spans.tolist()
            for start in range(first, stop, slot_count)
        ]
        max_buckets = int(np.diff(self.index.sections).max())
        min_weight = -np.inf if plan.min_weight is None else plan.min_weight
        return Schedule(
            order=np.argsort(first_buckets, kind="stable").astype(np.int32),
            spans=np.array(blocks),
            probes=probes,
            min_weights=np.where(is_exact, np.float32(np.inf), np.float32(min_weight)),
            margin=np.float32(plan.weight_margin),
            bucket_weights=self.router.expand_bucket_weights(plan),
            limits=as_readonly_array(self._suffix_maxima),
            bucket_indices=as_readonly_array(self.bucket_indices),
            bitmaps=np.zeros((max_buckets, round_up(slot_count, 64) // 64, 2), np.uint64),
            is_requested=np.zeros(max_buckets, bool),
            active=np.empty(slot_count + USER_GROUP_SIZE, np.int64),
            previous_thresholds=np.empty(slot_count, np.float32),
        )

    def _select_probes(
        self, queries: EncodedQueries, plan: Plan, spans: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the (m, probes) probes, and the mean number of centroids ranked per query."""
        if plan.probes is None:
            plan = self._plan_exact_probes(plan)
        elif router := self._global_router:
            labels = self.router.labels
            local = np.minimum(np.searchsorted(labels, router.labels), len(labels) - 1)
            local = np.append(np.where(labels[local] == router.labels, local, -1), -1).astype(np.int32)
            buckets, passes = np.divmod(
                router.select_probes(queries, plan, router.make_full_span(len(queries))), PROBE_PASSES
            )
            return np.maximum(local[buckets] * PROBE_PASSES + passes, -1), router.count_ranked_buckets(plan)
        ranked_count = self.router.count_ranked_buckets(plan) / (len(self.index.sections) - 1)
        return self.router.select_probes(queries, plan, spans), ranked_count

    def _plan_exact_probes(self, plan: Plan) -> Plan:
        buckets = self.index.arrays.buckets
        reference_norm = np.sort(buckets["norm"])[::-1][min(_REFERENCE_NORM_RANK, len(buckets) - 1)]
        last_label = int(buckets["label"][buckets["norm"] >= _MIN_NORM_RATIO * reference_norm].max())
        return replace(plan, probes=_EXACT_PROBES + plan.k // _RESULTS_PER_EXACT_PROBE, last_label=last_label)

    def _count_query_slots(self, plan: Plan, ranked_count: float) -> int:
        if plan.probes is None:
            return _EXACT_QUERY_SLOTS
        buckets = self.index.arrays.buckets
        tile_bytes = buckets["slots"][buckets["label"] <= plan.last_label].sum() * self.index.space.width
        sharing_slots = _QUERIES_PER_BUCKET * ranked_count / plan.probes
        return _MIN_QUERY_SLOTS + int(min(sharing_slots, tile_bytes / _TILE_BYTES_PER_SLOT))
