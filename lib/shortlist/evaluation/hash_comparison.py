"""Compares hash families and bucketing methods on given vectors, by prediction and by measurement."""

from dataclasses import dataclass

import numpy as np

from shortlist.array_index import ArrayIndex
from shortlist.errors import InputError
from shortlist.hashing import FAMILIES
from shortlist.hashing.gamma import choose_gamma_for_cosine
from shortlist.hashing.hamming import HammingTrial
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.search.request import QueryBatch
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.tuning.planner import TuningResult, plan_search
from shortlist.reductions import augment, compute_squared_norms
from shortlist.theory import ranking_efficiency

CODE_LENGTHS = (32, 64, 128, 256, 512)
_HAMMING_USERS = 256
_MAX_ITEMS = 200_000
_MAX_VALUES = 1 << 24


@dataclass(frozen=True)
class FamilyResult:
    family: str
    gamma: float | None  # The best by Ranking Efficiency; None for SignRP.
    efficiency: float
    recalls: list[float]  # Of the true top k in the Hamming top k, at each of CODE_LENGTHS.


@dataclass(frozen=True)
class BucketingResult:
    buckets: str
    routing: str
    planned: TuningResult  # The cheapest probes that meet the recall target.

    @property
    def name(self) -> str:
        return self.buckets if self.routing == "summaries" else f"{self.buckets}, {self.routing}"


@dataclass(frozen=True)
class HashComparison:
    item_count: int
    user_count: int
    metric: str
    k: int
    recall: float
    rho: float  # The mean cosine of true neighbours, after the reduction to cosine with one φ.
    families: list[FamilyResult]
    bucketings: list[BucketingResult]  # Cheapest first.

    @property
    def predicted_best(self) -> FamilyResult:
        return max(self.families, key=lambda result: result.efficiency)

    @property
    def measured_best(self) -> FamilyResult:
        """The family with the best recall at the longest code."""
        return max(self.families, key=lambda result: result.recalls[-1])

    @property
    def exact_work(self) -> float:
        """The counted work of exact search, on the bucketing that minimises it."""
        return self._best_for_exact.planned.exact_work

    @property
    def options(self) -> str:
        """The recommended flags."""
        best = self.bucketings[0]
        if self.exact_work <= best.planned.work:
            return f"--buckets {self._best_for_exact.buckets} --search exact"
        routing = "" if best.routing == "summaries" else f" --routing {best.routing}"
        return f"--buckets {best.buckets}{routing}"

    @property
    def _best_for_exact(self) -> BucketingResult:
        return min(self.bucketings, key=lambda result: result.planned.exact_work)


def get_item_sample_size(total_items: int, dimension: int) -> int:
    """The number of items to compare on, which bounds time and memory at any dimension."""
    return min(total_items, _MAX_ITEMS, _MAX_VALUES // dimension)


def compare_hash_families(
    items: np.ndarray,
    users: np.ndarray,
    *,
    metric: str = "dot",
    k: int = 10,
    recall: float = 0.99,
    seed: int = 0,
) -> HashComparison:
    """Measure every family and bucketing on `items` (n, d), for `users` (m, d) in random order."""
    space = VectorSpace.fit(items, metric)
    users = users[~space.find_cold_queries(users)]
    if not len(users) or not np.ptp(items, axis=0).any():
        raise InputError(
            "There is no ranking to compare on: the sampled users are all zero, or the items all the same. "
            "Check the job that makes the vectors."
        )
    if not 0 < recall < 1:
        raise InputError(
            f"Bucketings are compared at a recall above 0 and below 1, such as 0.95, not {recall}."
        )
    bucketings = _measure_bucketings(items, users, metric, k, recall, seed)
    trial = _prepare_hamming_trial(space, items, users[:_HAMMING_USERS], k)
    families = [_measure_family(trial, family, seed) for family in FAMILIES]
    return HashComparison(len(items), len(users), metric, k, recall, trial.rho, families, bucketings)


def _prepare_hamming_trial(space: VectorSpace, items: np.ndarray, users: np.ndarray, k: int) -> HammingTrial:
    """Codes are ranked across the whole catalogue, so all items are lifted by one φ, not their band's."""
    reduced = space.reduce_items(items)
    reduced = reduced / np.abs(reduced).max()  # Squares of very small values would vanish.
    lifted = augment(reduced, compute_squared_norms(reduced).max())
    return HammingTrial.prepare(lifted, np.pad(space.compute_query_directions(users), ((0, 0), (1, 0))), k)


def _measure_family(trial: HammingTrial, family: str, seed: int) -> FamilyResult:
    gamma = choose_gamma_for_cosine(trial.rho, family)
    hashes = FAMILIES[family].fit(trial.items, CODE_LENGTHS[-1], gamma, np.random.default_rng(seed))
    return FamilyResult(
        family,
        None if family == "signrp" else gamma,
        # At a negative ρ, the item at cρ is the nearer of the two.
        abs(float(ranking_efficiency(family, trial.rho, gamma=gamma))),
        trial.compute_recall(hashes, CODE_LENGTHS).tolist(),
    )


def _measure_bucketings(
    items: np.ndarray, users: np.ndarray, metric: str, k: int, recall: float, seed: int
) -> list[BucketingResult]:
    results = []
    sample = QueryBatch(users[np.random.default_rng(0).permutation(len(users))])
    for buckets in (*FAMILIES, "cells", "pca-tree"):
        index = ArrayIndex.build(items, metric=metric, users=users, buckets=buckets, seed=seed)
        for routing in ("summaries", "boosting") if buckets == "pca-tree" else ("summaries",):
            probe_override = index.model.make_boosting_override() if routing == "boosting" else None
            # A spilled copy would have other buckets than those that are being compared.
            planned = plan_search(
                Searcher(index.packed_index),
                sample,
                k=k,
                recall=recall,
                search="buckets",
                probe_override=probe_override,
                spill=False,
            )
            results.append(BucketingResult(buckets, routing, planned))
    return sorted(results, key=lambda result: result.planned.work)
