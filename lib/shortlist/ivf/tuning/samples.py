"""Samples of users with ground truth, on which the loss and the cost of a plan are measured."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from shortlist.ivf.search.pools import select_ranks
from shortlist.ivf.search.queries import EncodedQueries
from shortlist.ivf.search.request import Plan, QueryBatch, SearchResult
from shortlist.ivf.search.router import Router
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.search.work import count_work
from shortlist.ivf.tuning.neighbours import Neighbours
from shortlist.ivf.tuning.recall import compute_loss, compute_user_recalls
from shortlist.kernels.parallel import map_in_threads

COST_USERS = 128  # Enough to count a plan's work to a few percent.
# The deep sample, which represents users with many exclusions: a few users, with very long true lists.
DEEP_USERS = 96
DEEP_RANK = 1_024
_MIN_THREAD_USERS = 32  # Fewer do not amortize a thread's pass over the buckets.

SampleSearch = Callable[[np.ndarray, Plan], SearchResult]  # Searches the users at (n,) `Sample.indices`.


class Cost(NamedTuple):
    scanned: float  # Items, for the mean user.
    work: float  # See `count_work`.


def get_deep_rank(item_count: int) -> int:
    return max(min(DEEP_RANK, item_count // 8), 1)


def search_in_parallel(searcher: Searcher, users: QueryBatch, plan: Plan, threads: int) -> SearchResult:
    parts = np.array_split(np.arange(len(users)), max(min(threads, len(users) // _MIN_THREAD_USERS), 1))
    return SearchResult.concatenate(
        map_in_threads(lambda rows: searcher.search(users.take(rows), plan), parts, threads)
    )


@dataclass
class Sample(ABC):
    """`users` in random order, and their exact results. Row i of `truth` belongs to user i."""

    users: QueryBatch
    truth: SearchResult
    indices: np.ndarray  # (users,): into the sample that the caller gave
    threads: int = field(default=1, kw_only=True)
    _neighbours: dict[tuple, Neighbours] = field(default_factory=dict, init=False)
    _measurements: dict[Plan, tuple[float, Cost]] = field(default_factory=dict, init=False)

    @abstractmethod
    def get_router(self, plan: Plan) -> Router:
        """The router of the buckets that `plan` scans."""

    @abstractmethod
    def measure_recalls(self, plan: Plan) -> np.ndarray:
        """(users,): the fraction of each true list that the approximate `plan` finds."""

    @abstractmethod
    def measure_cost(self, plan: Plan) -> Cost: ...

    @abstractmethod
    def create_deep_sample(self) -> Self:
        """The first DEEP_USERS users under no rules, with true lists of length `get_deep_rank`."""

    @abstractmethod
    def _rank_buckets(self, plan: Plan, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For (users, n) columns of `truth.rows`, the `labels` and `ranks` of `Neighbours`."""

    def __len__(self) -> int:
        return len(self.users)

    @property
    def k(self) -> int:
        return self.truth.rows.shape[1]

    def measure_loss(self, plan: Plan, is_validation: bool = False) -> float:
        return float(compute_loss(self.measure_recalls(plan), self.truth.scores, is_validation))

    def take(self, rows: np.ndarray | slice) -> Self:
        users = self.users.take(rows)
        return replace(self, users=users, truth=self.truth.take(rows), indices=self.indices[rows])

    def take_ranks(self, columns: np.ndarray) -> Self:
        """The same users, with only these (users, n) or (1, n) `columns` of their true lists."""
        rows, scores = (np.take_along_axis(part, columns, axis=1) for part in self.truth[:2])
        return replace(self, truth=self.truth._replace(rows=rows, scores=scores))

    def split(self) -> tuple[Self, Self]:
        """The tuning set and the validation set."""
        middle = (len(self) + 1) // 2
        return self.take(slice(middle)), self.take(slice(middle, None))

    def estimate_cost(self, plan: Plan) -> Cost:
        return self.measure_plans([plan])[0][1]

    def measure_plans(self, plans: Sequence[Plan]) -> list[tuple[float, Cost]]:
        """Each plan's mean recall and cost on the first COST_USERS users.

        A search of so few users mostly reads the index, so the threads divide the plans before the users.
        """
        pending = [plan for plan in dict.fromkeys(plans) if plan not in self._measurements]

        def measure_plan(plan: Plan) -> None:
            sample = replace(self.take(slice(COST_USERS)), threads=max(self.threads // len(pending), 1))
            self._measurements[plan] = float(sample.measure_recalls(plan).mean()), sample.measure_cost(plan)

        map_in_threads(measure_plan, pending, self.threads)
        return [self._measurements[plan] for plan in plans]

    def locate_neighbours(self, plan: Plan, columns: np.ndarray | None = None) -> Neighbours:
        """The neighbours in these (n,) `columns` of the true lists, or else in those of `select_ranks`."""
        columns = select_ranks(self.k) if columns is None else columns
        key = (plan.probe_weight, plan.last_label, plan.spill, plan.probe_override, *columns)
        if key not in self._neighbours:
            labels, ranks = self._rank_buckets(plan, self.truth.rows[:, columns])
            router = self.get_router(plan)
            queries = EncodedQueries(router.space, self.users.vectors)
            self._neighbours[key] = Neighbours(router, queries, labels, ranks, self.truth.scores[:, columns])
        return self._neighbours[key]


@dataclass
class SearchSample(Sample):
    """Measures plans by trial searches of a whole index.

    Where a user's final list is merged from several searches, the validation set uses `merged_search`.
    """

    searcher: Searcher
    merged_search: SampleSearch | None = None
    _is_merged: bool = False
    _last_search: tuple[Plan, SearchResult] | None = field(default=None, init=False)

    def search(self, plan: Plan) -> SearchResult:
        if plan == Plan.exact(self.k):
            return self.truth
        if self._last_search is None or self._last_search[0] != plan:
            if self._is_merged and self.merged_search:
                self._last_search = plan, self.merged_search(self.indices, plan)
            else:
                self._last_search = plan, search_in_parallel(self.searcher, self.users, plan, self.threads)
        return self._last_search[1]

    def split(self) -> tuple[Self, Self]:
        tuning_set, validation_set = super().split()
        if self.merged_search:
            truth = self.merged_search(validation_set.indices, Plan.exact(self.k))
            validation_set = replace(validation_set, truth=truth, _is_merged=True)
        return tuning_set, validation_set

    def get_router(self, plan: Plan) -> Router:
        return self.searcher.get_router(plan)

    def measure_recalls(self, plan: Plan) -> np.ndarray:
        metric = self.searcher.packed_index.space.metric
        return compute_user_recalls(self.search(plan).scores, self.truth.scores, metric)

    def measure_cost(self, plan: Plan) -> Cost:
        result = self.search(plan)
        return Cost(result.scanned.sum() / max(len(self), 1), result.work.sum() / max(len(self), 1))

    def create_deep_sample(self) -> Self:
        index = self.searcher.packed_index
        users = QueryBatch(self.users.vectors[:DEEP_USERS])
        plan = Plan(get_deep_rank(len(index)), shrink=index.space.error_deviation)
        truth = search_in_parallel(Searcher(index), users, plan, self.threads)
        return replace(self, users=users, truth=truth, indices=self.indices[:DEEP_USERS])

    def _rank_buckets(self, plan: Plan, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.searcher.locate_items(self.users, plan, rows)


@dataclass
class ShardedSample(Sample):
    """Predicts the sharded join from bucket statistics, since the driver holds no items.

    `truth.rows` identifies each neighbour by its bucket's label. So does `deep_truth`, the result for
    `create_deep_sample`, whose users have the (DEEP_USERS or fewer, dimension) `deep_vectors`. Plans have
    lossless bounds, so a neighbour is found whenever its bucket is scanned.
    """

    router: Router
    deep_vectors: np.ndarray
    deep_truth: SearchResult

    def get_router(self, plan: Plan) -> Router:
        return self.router

    def measure_recalls(self, plan: Plan) -> np.ndarray:
        neighbours = self.locate_neighbours(plan)
        return np.mean(neighbours.predict_found(plan), axis=1, where=neighbours.is_valid)

    def measure_cost(self, plan: Plan) -> Cost:
        router = self.router
        users = self.users.take(slice(COST_USERS))
        kth_scores = self.truth.scores[:COST_USERS, -1]
        if users.thresholds is not None:
            kth_scores = np.where(np.isnan(kth_scores), users.thresholds, kth_scores)
        visits = np.zeros(len(router.labels))
        for _, buckets in router.find_reachable_buckets(users.vectors, kth_scores, plan):
            visits += np.bincount(buckets, minlength=len(visits)) / len(users)
        scanned = float((visits * router.bucket_stats.sizes).sum())
        # A typical scan takes 6k candidates, and re-scores half of them.
        work = count_work(
            router.space, router.count_ranked_buckets(plan), visits.sum(), scanned, 6 * self.k, 3 * self.k
        )
        return Cost(scanned, float(work))

    def create_deep_sample(self) -> Self:
        indices = np.arange(len(self.deep_vectors))
        return replace(self, users=QueryBatch(self.deep_vectors), truth=self.deep_truth, indices=indices)

    def _rank_buckets(self, plan: Plan, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        queries = EncodedQueries(self.router.space, self.users.vectors)
        return rows, self.router.rank_buckets(queries, plan, self.router.make_full_span(len(self)), rows)
