"""Pools of the items that similar users ranked highly, and the users that they must not serve."""

import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from core.checks import compute_true_recall, make_ragged_array, pack_index
from core.test_fairness import create_als_like_vectors
from pipeline.oracle import compute_exact_scores, select_top_k
from shortlist import ArrayIndex
from shortlist.ivf.search.request import Match, Plan, PoolLimits, Pools, QueryBatch, RaggedArray
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.tuning.planner import plan_search
from shortlist.limits import METRICS


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    items, users = create_als_like_vectors(rng, 30_000), create_als_like_vectors(rng, 5_000)
    index = ArrayIndex.build(items, users=users)
    return items, users[:4000], users[4000:], index, index.plan(users[:4000])


def test_pools_meet_target_with_less_work(model):
    items, sample, test_users, index, plan = model
    pooled, probing = (index.explain(sample, search=search) for search in ("auto", "buckets"))
    assert pooled.plan.pools
    assert not probing.plan.pools
    assert pooled.work < 0.85 * probing.work
    assert compute_true_recall(index.search(test_users, plan)[0], test_users, items) >= 0.99


@pytest.mark.parametrize("depth", [10, 30, 100, 1000])
@pytest.mark.parametrize("history", [0, 2000], ids=["no histories in the sample", "long ones"])
def test_pools_keep_recall_when_best_items_are_excluded(model, depth, history):
    items, sample, test_users, index, _ = model
    random_items = np.random.default_rng(0).integers(len(items), size=len(sample) * history)
    plan = index.plan(sample, exclude=RaggedArray.from_sizes(np.full(len(sample), history), random_items))
    assert plan.pools
    seen = np.argsort(-test_users[:200] @ items.T)[:, :depth]
    assert (
        compute_true_recall(
            index.search(test_users[:200], plan, exclude=seen)[0], test_users[:200], items, seen=seen
        )
        >= 0.94
    )


def test_pools_keep_recall_for_out_of_distribution_users(model):
    items, sample, *_ = model
    index = ArrayIndex.build(items)
    plan = index.plan(np.abs(sample))
    assert plan.pools
    assert (
        compute_true_recall(index.search(-np.abs(sample[:300]), plan)[0], -np.abs(sample[:300]), items)
        >= 0.94
    )


def test_pools_require_shared_neighbours():
    items, users = np.random.default_rng(0).normal(size=(2, 20_000, 16))
    assert not ArrayIndex.build(items, metric="cosine").plan(users, recall=0.9).pools


@pytest.mark.parametrize("metric", METRICS)
def test_every_rule_holds_in_a_pool(metric):
    rng, k = np.random.default_rng(1), 5
    items = rng.normal(size=(8000, 12)).astype(np.float32)
    users = rng.normal(size=(6, 12))[rng.integers(6, size=4300)] + rng.normal(scale=0.05, size=(4300, 12))
    groups, brands, blocked = (
        rng.integers(1, 6, size=8000),
        rng.integers(9, size=8000),
        rng.integers(9, size=4300),
    )
    seen = rng.integers(8000, size=(4300, 400))
    limit = {"dot": 8.0, "cosine": 0.75, "euclidean": 2.6}[metric]
    searcher = Searcher(
        pack_index(items, metric, groups=groups),
        cap=2,
        matches=[Match(make_ragged_array(brands[:, None]), True)],
    )
    queries = QueryBatch(
        users,
        make_ragged_array(seen),
        (make_ragged_array(blocked[:, None]),),
        thresholds=np.full(4300, limit),
    )
    plan = plan_search(searcher, queries.take(slice(4000)), k=k, recall=0.95).plan
    assert plan.pools

    found, hits, expected_count = searcher.search(queries.take(slice(4000, None)), plan), 0, 0
    for user, rows, scores in zip(range(4000, 4300), found.rows, found.scores, strict=True):
        true_scores, rows = compute_exact_scores(users[user], items, metric), rows[rows >= 0]
        passes_threshold = true_scores <= limit if metric == "euclidean" else true_scores >= limit
        allowed = np.flatnonzero(passes_threshold & (brands != blocked[user]))
        ranking = partial(
            select_top_k, range(8000), true_scores, k, metric=metric, seen=seen[user], groups=groups, cap=2
        )
        assert rows.tolist() == [
            row for row, _ in ranking(allowed=np.isin(range(8000), np.intersect1d(rows, allowed)))
        ]
        np.testing.assert_allclose(scores[: len(rows)], true_scores[rows], rtol=1e-12)
        expected = {row for row, _ in ranking(allowed=np.isin(range(8000), allowed))}
        hits, expected_count = hits + len(expected.intersection(rows)), expected_count + len(expected)
    assert hits >= 0.95 * expected_count > 0


@pytest.mark.parametrize("key_step", [1, 2**40], ids=["dense keys", "sparse keys"])
@pytest.mark.parametrize("excluded_count", [0, 7, 140, 400])
def test_exclusions_in_a_pool_match_brute_force(key_step, excluded_count):
    """Both pools hold copies of vectors. A user who excludes its whole pool falls back on exact search."""
    rng = np.random.default_rng(2)
    items = np.repeat(rng.normal(size=(300, 8)), 2, axis=0)
    users = rng.normal(size=(40, 8))
    users[:, 0] = np.tile([3, -3], 20)
    keys = key_step * np.arange(600)
    index = pack_index(items, "dot", keys=keys)
    pool_rows = np.array([np.arange(150), np.arange(100, 250)])
    centres = np.zeros((2, 16), np.float32)
    centres[:, 0] = [1, -1]
    limits = PoolLimits(np.finfo(np.float32).min, np.inf, np.inf)
    rarities = rng.random(pool_rows.size, np.float32)
    pools = Pools(10, centres, make_ragged_array(pool_rows), rarities, np.zeros((8, 0)), limits)
    scores = users @ items.T
    # The best of the first 250 items, but only every other one, so that a copy of some remains.
    seen = (
        np.argsort(-scores[:, :250])[:, :excluded_count:2]
        if excluded_count < 400
        else pool_rows[np.arange(40) % 2]
    )

    queries = QueryBatch(users, make_ragged_array(np.hstack([keys[seen], np.full((40, 1), -5)])))
    found = Searcher(index).search(queries, Plan(10, pools=pools))

    for user, rows in enumerate(found.rows):
        allowed = np.setdiff1d(pool_rows[user % 2] if excluded_count < 400 else range(600), seen[user])
        assert rows.tolist() == allowed[np.argsort(-scores[user, allowed], kind="stable")[:10]].tolist()


def test_pool_result_is_independent_of_batch_and_pickling(model):
    _, _, test_users, index, plan = model
    users = np.vstack([test_users, np.zeros_like(test_users[:1])])
    together = index.search(users, plan)
    assert (together[0][-1] == -1).all()
    searcher, copy = pickle.loads(pickle.dumps((Searcher(index.packed_index), plan)))
    apart = [searcher.search(QueryBatch(part), copy) for part in np.array_split(users, 37)]
    np.testing.assert_array_equal(np.vstack([part.rows for part in apart]), together[0])
    np.testing.assert_array_equal(np.vstack([part.scores for part in apart]), together[1])


def test_larger_k_bypasses_pools(model):
    items, _, test_users, index, plan = model
    rows = Searcher(index.packed_index).search(QueryBatch(test_users[:100]), replace(plan, k=300)).rows
    assert compute_true_recall(rows, test_users[:100], items) >= 0.95
