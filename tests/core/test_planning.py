import pkgutil

import numpy as np
import pytest
from benchmarks.ablation import HEURISTICS

from core.checks import compute_true_recall
from pipeline.oracle import generate_vectors
from shortlist import ArrayIndex
from shortlist.ivf.search.request import QueryBatch
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.tuning.planner import plan_search
from shortlist.ivf.tuning.recall import compute_precision_at_k, compute_rmse_at_k, compute_user_recalls


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    return generate_vectors(rng, 12_000, 16), generate_vectors(rng, 3000, 16), generate_vectors(rng, 3000, 16)


@pytest.mark.parametrize(
    ("metric", "buckets"), [("dot", "signrff"), ("dot", "cells"), ("cosine", "auto"), ("euclidean", "auto")]
)
def test_recall_targets_hold_on_test_users_at_increasing_cost(data, metric, buckets):
    items, sample, test_users = data
    index, scanned = ArrayIndex.build(items, metric=metric, users=sample, buckets=buckets), []
    for k, target in ((10, 0.8), (10, 0.98), (100, 0.98)):
        planned = index.explain(sample, k=k, recall=target, search="buckets")
        measured_recall = compute_true_recall(
            index.search(test_users, planned.plan)[0], test_users, items, metric
        )
        assert measured_recall >= target
        assert planned.recall == pytest.approx(measured_recall, abs=0.02)
        scanned.append(planned.scanned_fraction)
    assert scanned[0] < scanned[1] < scanned[2] < 0.6


def test_plan_meets_target_with_exclusions(data):
    items, sample, test_users = data
    seen_before, seen = (np.argpartition(-users @ items.T, 300)[:, :300] for users in (sample, test_users))
    index = ArrayIndex.build(items)
    plan = index.plan(sample, recall=0.95, search="buckets", exclude=seen_before)
    assert (
        compute_true_recall(index.search(test_users, plan, exclude=seen)[0], test_users, items, seen=seen)
        >= 0.95
    )


def test_result_is_independent_of_batch(data):
    items, sample, _ = data
    index = ArrayIndex.build(items, users=sample)
    plan = index.plan(sample, recall=0.8, search="buckets")
    whole = index.search(sample, plan)[0]
    pieces = [index.search(piece, plan)[0] for piece in np.split(sample[::-1], [1, 3, 10, 50, 1000])]
    np.testing.assert_array_equal(np.vstack(pieces)[::-1], whole)


def test_planning_is_deterministic(data):
    items, sample, _ = data
    first, second = (ArrayIndex.build(items, users=sample).plan(sample, recall=0.9) for _ in range(2))
    assert first == second


def test_cheaper_strategy_is_selected(data):
    items, sample, _ = data
    assert ArrayIndex.build(items).plan(sample, recall=0.9).search == "buckets"
    noise = np.random.default_rng(0).normal(size=(5000, 100))
    few = ArrayIndex.build(noise[:300], metric="cosine")
    assert few.plan(noise[3000:], k=200, recall=0.99).search == "exact"


def test_small_user_count_selects_exact_search(data):
    items, sample, _ = data
    searcher = Searcher(ArrayIndex.build(items).packed_index)
    assert (
        plan_search(searcher, QueryBatch(sample), k=10, recall=0.9, total_users=3000).plan.search == "exact"
    )


def test_curve_predicts_the_cost_of_other_recall_targets(data):
    items, sample, test_users = data
    index = ArrayIndex.build(items, metric="cosine")
    recalls, scanned_fractions, _ = np.transpose(index.explain(sample, recall=0.9, search="buckets").curve)
    assert recalls[0] < 0.8
    assert recalls[-1] > 0.98
    for target in (0.8, 0.97):
        plan = index.plan(sample, recall=target, search="buckets")
        result = Searcher(index.packed_index).search(QueryBatch(test_users[:500]), plan)
        predicted = np.interp(result.scanned.mean() / len(items), scanned_fractions, recalls)
        assert compute_true_recall(result.rows, test_users[:500], items, "cosine") == pytest.approx(
            predicted, abs=0.03
        )


def test_recall_precision_and_rmse():
    nan = np.nan
    truth, found = (
        np.array([[5, 3, 3], [2, nan, nan], [nan] * 3]),
        np.array([[5, 3, 1], [2, nan, nan], [nan] * 3]),
    )
    np.testing.assert_allclose(compute_user_recalls(found, truth, "dot"), [2 / 3, 1, nan])
    np.testing.assert_allclose(compute_user_recalls(-found, -truth, "euclidean"), [2 / 3, 1, nan])
    assert compute_rmse_at_k(found, truth) == pytest.approx(1)
    assert (
        compute_precision_at_k(np.array([[0, 7, 4], [1, -1, -1]]), np.array([[0, 1, 2], [1, -1, -1]])) == 0.5
    )


def test_every_ablation_target_exists():
    for name, ablation in HEURISTICS.items():
        assert pkgutil.resolve_name(f"shortlist.ivf.{ablation.target}") is not ablation.replacement, name
