"""Measures the search cost of a partition on a sample of the items."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.search.request import Plan, QueryBatch, SearchResult
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.search.work import count_work
from shortlist.ivf.tuning.samples import SearchSample, search_in_parallel
from shortlist.ivf.tuning.scan_options import choose_probe_weight
from shortlist.reductions import compute_squared_norms

_QUERY_COUNT = 384  # Enough to compare mean costs.
# The trial's items must fill several tiles per cell, so their count has these lower bounds.
_MIN_VALUES = 1 << 22
_MIN_ITEMS = 16_384
_MIN_SINGLE_RUN_ITEMS = 8_192
_MIN_ITEM_SHARE = 1 / 16
_K = 10  # With `_RECALL`, a typical search that the sample can measure.
_RECALL = 0.9
_EXACT_BUCKET_SIZE = 512  # For exact search, which prunes buckets of items sorted by norm.
_TUNING_WORK = 4e9  # For the searches of one `measure_cost`.
_PACKING_WORK = 1_500  # Per coordinate of an item.


class SearchCost(NamedTuple):
    """Per query, extrapolated to all items."""

    scanned: float
    work: float


class SearchTrial:
    """Sampled queries and items, with exact neighbours. If `users` is None, items serve as queries."""

    def __init__(
        self,
        space: VectorSpace,
        sample: np.ndarray,
        total_items: int,
        users: np.ndarray | None,
        *,
        is_single_run: bool = False,
        threads: int = 1,
    ) -> None:
        # Cells are learned mostly from the sample's start, so its end is a fairer test of them.
        min_items = (
            _MIN_SINGLE_RUN_ITEMS if is_single_run else max(_MIN_VALUES // space.dimension, _MIN_ITEMS)
        )
        self.rows = slice(-max(min_items, int(_MIN_ITEM_SHARE * total_items)), None)
        self.items = sample[self.rows]
        users = (sample if users is None else users)[:_QUERY_COUNT]
        self.space = space
        self.threads = threads
        self.users = QueryBatch(users[~space.find_cold_queries(users)])
        self.item_share = len(self.items) / total_items

    @property
    def neighbours(self) -> np.ndarray:
        """(users, k) rows of `items`."""
        return self._truth.rows

    @property
    def exact_work(self) -> float:
        """The estimated work per query of an exact search of all items."""
        return float(self._truth.scanned.sum()) / max(len(self.users), 1) / self.item_share * self.space.width

    @property
    def evaluation_work(self) -> float:
        """The work of one call of `measure_cost`."""
        return _TUNING_WORK + _PACKING_WORK * self.items.size

    @cached_property
    def _truth(self) -> SearchResult:
        labels = (
            np.argsort(np.argsort(-compute_squared_norms(self.items), kind="stable")) // _EXACT_BUCKET_SIZE
        )
        return search_in_parallel(self._create_searcher(labels), self.users, Plan.exact(_K), self.threads)

    def _create_searcher(self, labels: np.ndarray) -> Searcher:
        return Searcher(PackedIndex.pack(self.space, self.items, labels, threads=self.threads))

    def measure_cost(self, labels: np.ndarray) -> SearchCost:
        """Return the cost of reaching `_RECALL`, given a bucket label for each of `items`."""
        searcher = self._create_searcher(labels)
        served = np.flatnonzero(self.neighbours[:, 0] >= 0)
        k = max(round(_K * self.item_share), 2)  # The sample's top k approximate the full top `_K`.
        sample = SearchSample(
            self.users.take(served), self._truth.take(served), served, searcher, threads=self.threads
        )
        sample = sample.take_ranks(np.arange(k)[None])
        scanned, work = (
            sample.estimate_cost(choose_probe_weight(sample, Plan(k), _RECALL)) if len(sample) else (0, 0)
        )
        sample_work, full_work = (
            count_work(self.space, 0, 0, items, 0, 0) for items in (scanned, scanned / self.item_share)
        )
        return SearchCost(scanned / self.item_share, max(float(work + full_work - sample_work), 1.0))
