"""An index with each item in two buckets."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from core.checks import assert_best, compute_true_recall, make_ragged_array, pack_index
from shortlist import ArrayIndex
from shortlist.ivf.search.request import EVERY_BUCKET, Plan, QueryBatch
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.tuning.planner import plan_search
from shortlist.limits import METRICS


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("k", "cap"), [(1, 0), (10, 0), (10, 2), (300, 0), (2000, 0)])
@pytest.mark.parametrize("screen", [0.0, np.inf])
def test_scanning_every_bucket_equals_brute_force(metric, k, cap, screen):
    """An infinite screen passes every tile, which is then scored on its own."""
    rng = np.random.default_rng(k)
    items, users = (rng.integers(-2, 3, size=(count, 4)).astype(np.float32) for count in (1500, 66))
    groups, seen = rng.integers(1, 9, size=1500), [rng.integers(1500, size=200) for _ in users]
    searcher = Searcher(pack_index(items, metric, groups=groups), cap=cap)
    plan = Plan(k, EVERY_BUCKET, screen=screen, spill=True)
    result = searcher.search(QueryBatch(users, make_ragged_array(seen)), plan)
    assert result.scanned.max() > 1500 or k < 300
    for user, vector in list(enumerate(users))[::5]:
        rules = {"seen": seen[user], "groups": groups, "cap": cap}
        assert_best(result.rows[user], result.scores[user], vector, items, metric, True, **rules)


@pytest.fixture(scope="module")
def embeddings():
    """Each vector mixes two topics, so one bucket cannot serve all who want it."""
    rng = np.random.default_rng(0)
    topics = rng.normal(size=(150, 128))
    items, users = (
        (topics[rng.integers(150, size=(2, count))].sum(axis=0) + rng.normal(size=(count, 128))).astype("f")
        for count in (30_000, 2_500)
    )
    return items, users, ArrayIndex.build(items, metric="cosine", buckets="cells").packed_index


def test_the_planner_spills_when_user_count_amortises_the_copy(embeddings):
    items, users, index = embeddings
    searcher, sample, unseen = Searcher(index), QueryBatch(users[:2000]), users[2000:]
    few, many = (plan_search(searcher, sample, k=10, recall=0.95, total_users=n) for n in (5_000, 10**7))
    assert (few.plan.spill, many.plan.spill) == (False, True)
    assert many.work < few.work
    assert (
        compute_true_recall(searcher.search(QueryBatch(unseen), many.plan).rows, unseen, items, "cosine")
        >= 0.95
    )
    assert not plan_search(searcher, sample, k=10, recall=0.95, spill=False).plan.spill


def test_plans_and_results_are_independent_of_threads_and_pickling(embeddings):
    _, users, index = embeddings
    searchers = [Searcher(index) for _ in range(3)]
    one, three = (
        plan_search(searcher, QueryBatch(users), k=10, recall=0.9, threads=threads).plan
        for searcher, threads in zip(searchers, (1, 3), strict=False)
    )
    assert one == three
    plan = replace(one, spill=True)
    first, *others = (
        pickle.loads(pickle.dumps(each, 5)).search(QueryBatch(users), plan).rows for each in searchers
    )
    for rows in others:
        np.testing.assert_array_equal(rows, first)
