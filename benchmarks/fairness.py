"""Recall by group of users, in the whole-catalogue search and in a sharded join simulated with arrays.

    python -m benchmarks.fairness DATA [SET ...]

The groups are k-means clusters of users, users who have seen their best items, and a small market with its
own items in its own dimensions. The mixed market's users also have some length in the common dimensions.
Neither the index nor the plan is shown a user of any group but the clusters.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shortlist import ArrayIndex
from shortlist.ivf.index.packed_index import BucketStats, PackedIndex
from shortlist.ivf.search.request import Plan, QueryBatch, RaggedArray, SearchResult
from shortlist.ivf.search.router import Router
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.tuning.planner import SAMPLE_USERS, PlanOptions, choose_plan, plan_search
from shortlist.ivf.tuning.recall import compute_user_recalls
from shortlist.ivf.tuning.samples import DEEP_USERS, ShardedSample, get_deep_rank

K = 10
CLUSTERS = 100
HISTORY_SIZES = (100, 1_000)  # How many of their best items the heavy users exclude.
HEAVY_SHARE = 0.01
MIN_HEAVY_USERS = 200
MARKET_SHARE = 0.002  # Of the users, and of the items.
MARKET_DIMENSIONS = 8
MIXED_WEIGHT = 0.3  # Of an ordinary user's direction, in a user of the mixed market.
HIDDEN_SHARE = 0.04  # Of the sample, that is removed around each hidden region.
SHARDS = 8

Search = Callable[[QueryBatch], tuple[np.ndarray, float]]  # Returns (users, K) scores, and the mean work.


class Measurement(NamedTuple):
    recalls: dict[str, float]  # The mean of each group.
    under_half: float  # The fraction of all users whose recall is under 0.5.
    work: float  # Counted, for the mean user of the group "Mean".


def normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def add_market(
    items: np.ndarray, users: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All items, the old users, and the market's users, with more dimensions that only the market uses."""

    def market(vectors: np.ndarray) -> np.ndarray:
        count = max(int(MARKET_SHARE * len(vectors)), 50)
        own = rng.normal(size=(count, MARKET_DIMENSIONS))
        own /= np.linalg.norm(own, axis=1, keepdims=True)
        lengths = np.linalg.norm(vectors[rng.integers(len(vectors), size=count)], axis=1, keepdims=True)
        noise = rng.normal(scale=0.02 / vectors.shape[1] ** 0.5, size=(count, vectors.shape[1]))
        return (np.hstack([noise, own]) * lengths).astype(np.float32)

    old_items, old_users = (np.pad(vectors, ((0, 0), (0, MARKET_DIMENSIONS))) for vectors in (items, users))
    return np.vstack([old_items, market(items)]), old_users, market(users)


def cluster_users(users: np.ndarray) -> np.ndarray:
    """Spherical k-means, on users in random order."""
    units = normalize(users)
    centres = units[:CLUSTERS].copy()
    for turn in range(12):
        nearest = (units @ centres.T).argmax(axis=1)
        np.add.at(centres, nearest, units)
        if turn < 8:  # A centre with hardly any users starts again from another user.
            idle = np.bincount(nearest, minlength=CLUSTERS) < 5
            centres[idle] = units[CLUSTERS * (turn + 1) :][: idle.sum()]
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    return nearest


def plan_broadcast_join(searcher: Searcher, sample: np.ndarray, recall: float, total_users: int) -> Search:
    """The default plan of a run, which may use pools."""
    planned = plan_search(searcher, QueryBatch(sample), k=K, recall=recall, total_users=total_users)

    def search(users: QueryBatch) -> tuple[np.ndarray, float]:
        result = searcher.search(users, planned.plan)
        return result.scores, result.work.mean()

    return search


def plan_sharded_join(whole: Searcher, sample: np.ndarray, recall: float, total_users: int) -> Search:
    """The sharded join's two rounds: the shard of the best bucket, then those that could still matter."""
    space, vectors = whole.packed_index.space, whole.packed_index.vectors
    labels = whole.get_bucket_labels(np.arange(len(vectors)))
    cuts = np.sort(labels)[np.arange(1, SHARDS) * len(labels) // SHARDS]
    shard_of_item = np.searchsorted(cuts, labels, "right")
    members = [np.flatnonzero(shard_of_item == shard) for shard in np.unique(shard_of_item)]
    catalogues = [PackedIndex.pack(space, vectors[rows], labels[rows], keys=rows) for rows in members]
    router = Router(space, BucketStats.concatenate([catalogue.bucket_stats for catalogue in catalogues]))
    shard_of_bucket = np.repeat(
        np.arange(len(members)), [len(catalogue.bucket_stats) for catalogue in catalogues]
    )
    searchers = [Searcher(catalogue, router=router) for catalogue in catalogues]
    truth = whole.search(QueryBatch(sample), Plan.exact(K))
    deep = whole.search(QueryBatch(sample[:DEEP_USERS]), Plan.exact(get_deep_rank(len(vectors))))
    truth, deep = (result._replace(rows=whole.get_bucket_labels(result.rows)) for result in (truth, deep))
    planning_sample = ShardedSample(
        QueryBatch(sample), truth, np.arange(len(sample)), router, sample[:DEEP_USERS], deep
    )
    plan = choose_plan(planning_sample, PlanOptions(K, recall, "buckets", total_users)).plan

    def search(users: QueryBatch) -> tuple[np.ndarray, float]:
        scores = np.full((len(users), len(searchers), K), np.nan)

        def run_round(users: QueryBatch, plan: Plan, visits: np.ndarray) -> float:
            work = 0.0
            for shard, searcher in enumerate(searchers):
                rows = np.flatnonzero(visits[:, shard])
                result = searcher.search(users.take(rows), plan)
                scores[rows, shard] = result.scores
                work += result.work.sum()
            return work / len(users)

        first = shard_of_bucket[router.find_best_buckets(users.vectors, plan)][:, None] == np.arange(
            len(searchers)
        )
        work = run_round(users, plan, first)
        thresholds = scores[first][:, -1]
        second = (
            router.find_candidate_shards(users.vectors, thresholds, plan, shard_of_bucket, len(searchers))
            & ~first
        )
        work += run_round(
            replace(users, thresholds=thresholds), replace(plan, complete_short_lists=False), second
        )
        sign = 1 if space.metric == "euclidean" else -1
        return sign * np.sort(sign * scores.reshape(len(users), -1), axis=1)[:, :K], work

    return search


JOINS = {"broadcast": plan_broadcast_join, "sharded": plan_sharded_join}


class Scenario:
    """A data set with a small market added, and the ground truth of each group of users.

    The ground truth is ``oracle(users, items, k)``, or else that of exact search. With `hidden_regions`, the
    sample loses the users nearest to that many directions, and test users there form the group "Unsampled".
    """

    def __init__(
        self,
        items: np.ndarray,
        users: np.ndarray,
        metric: str,
        test_users: int,
        oracle: Callable[[np.ndarray, np.ndarray, int], SearchResult] | None = None,
        hidden_regions: int = 0,
    ) -> None:
        rng = np.random.default_rng(0)
        self.metric = metric
        users = users[rng.permutation(np.flatnonzero(users.any(axis=1)))[: SAMPLE_USERS + test_users]]
        self.items, users, market = add_market(items, users, rng)
        self.sample, users = np.split(users, [SAMPLE_USERS])
        self.cluster_labels = cluster_users(users)
        exact = Searcher(ArrayIndex.build(self.items, metric=metric, total_users=1).packed_index)

        def find_truth(vectors: np.ndarray, k: int) -> SearchResult:
            return (
                oracle(vectors, self.items, k) if oracle else exact.search(QueryBatch(vectors), Plan.exact(k))
            )

        def create_group(vectors: np.ndarray) -> tuple[QueryBatch, np.ndarray]:
            return QueryBatch(vectors), find_truth(vectors, K).scores

        self.groups = {"Mean": create_group(users)}
        heavy = users[: max(int(HEAVY_SHARE * len(users)), MIN_HEAVY_USERS)]
        deep = find_truth(heavy, max(HISTORY_SIZES) + K)
        for size in HISTORY_SIZES:
            seen = RaggedArray.from_sizes(np.full(len(heavy), size), deep.rows[:, :size].ravel())
            self.groups[f"Seen {size:,}"] = QueryBatch(heavy, excluded=seen), deep.scores[:, size : size + K]
        self.groups["Small market"] = create_group(market)
        lengths = np.linalg.norm(market, axis=1, keepdims=True)
        self.groups["Mixed market"] = create_group(
            market + MIXED_WEIGHT * lengths * normalize(users[: len(market)])
        )
        if hidden_regions:
            seeds = normalize(users[:hidden_regions])
            sampled, tested = (normalize(vectors) @ seeds.T for vectors in (self.sample, users))
            self.sample = self.sample[(sampled < np.quantile(sampled, 1 - HIDDEN_SHARE, axis=0)).all(axis=1)]
            is_hidden = (tested > np.quantile(sampled, 1 - HIDDEN_SHARE / 2, axis=0)).any(axis=1)
            self.groups["Unsampled"] = create_group(users[is_hidden])

    def build_searcher(self, total_users: int | None = None) -> Searcher:
        """With `total_users`, the cheaper index of a single run."""
        index = ArrayIndex.build(self.items, metric=self.metric, users=self.sample, total_users=total_users)
        return Searcher(index.packed_index)

    def measure(self, search: Search) -> Measurement:
        recalls = {}
        work = {}
        for name, (users, truth) in self.groups.items():
            scores, work[name] = search(users)
            recalls[name] = compute_user_recalls(scores, truth, self.metric)
        labels = self.cluster_labels
        means = {"Worst cluster": min(recalls["Mean"][labels == label].mean() for label in np.unique(labels))}
        means |= {name: values.mean() for name, values in recalls.items()}
        return Measurement(means, np.mean(np.concatenate([*recalls.values()]) < 0.5), work["Mean"])


def print_rows(rows: Iterable[dict[str, str]]) -> None:
    """A Markdown table, with the first row's keys as its header."""
    for index, row in enumerate(rows):
        if index == 0:
            print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
        print("|", " | ".join(row.values()), "|", flush=True)


def format_measurement(measurement: Measurement) -> dict[str, str]:
    cells = {group: f"{recall:.3f}" for group, recall in measurement.recalls.items()}
    return cells | {"Under 0.5": f"{measurement.under_half:.2%}", "Work": f"{measurement.work:,.0f}"}


def measure_sets(options: argparse.Namespace) -> Iterator[dict[str, str]]:
    for name in options.sets or sorted(path.parent.name for path in options.data.glob("*/items.npy")):
        items, users = (np.load(options.data / name / f"{side}.npy") for side in ("items", "users"))
        scenario = Scenario(items, users, options.metric, options.users)
        searcher = scenario.build_searcher(len(users) if options.one_run else None)
        for join, plan_join in JOINS.items():
            search = plan_join(searcher, scenario.sample, options.recall, len(users))
            yield {"Set": name, "Join": join} | format_measurement(scenario.measure(search))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a directory of sets, each with items.npy and users.npy")
    parser.add_argument("sets", nargs="*", help="the default is all of them")
    parser.add_argument("--metric", default="dot")
    parser.add_argument("--recall", type=float, default=0.99)
    parser.add_argument("--users", type=int, default=20_000, help="the number of test users")
    parser.add_argument("--one-run", action="store_true", help="build the lighter index that is not stored")
    print_rows(measure_sets(parser.parse_args()))


if __name__ == "__main__":
    main()
