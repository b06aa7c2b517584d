"""Exact search equals brute force. `test_primitives` runs this file again on each other primitive."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.checks import assert_best, pack_index
from shortlist.ivf.search.request import Plan, QueryBatch
from shortlist.ivf.search.searcher import Searcher
from shortlist.limits import METRICS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)
seeds = st.integers(0, 2**32)
sizes = st.sampled_from([1, 2, 15, 17, 33, 130, 401, 1500])
dimensions = st.sampled_from([1, 2, 3, 5, 16, 31, 64, 65, 129, 301])
ks = st.sampled_from([1, 3, 10, 70, 600])


def generate_normal(rng, count, dimension):
    return rng.normal(size=(count, dimension))


def generate_repeated(rng, count, dimension):
    vectors = rng.normal(size=(count // 20 + 2, dimension))
    vectors[0] = 0
    return vectors[rng.integers(len(vectors), size=count)]


def generate_low_rank(rng, count, dimension):
    axes = np.random.default_rng(0).normal(size=(3, dimension))
    return (1 + rng.normal(size=(count, 3))) @ axes + 0.1 * generate_normal(rng, count, dimension)


SHAPES = {
    "normal": generate_normal,
    "whole": lambda rng, count, dimension: rng.integers(-2, 3, size=(count, dimension)).astype(float),
    "extreme bytes": lambda rng, count, dimension: np.outer(rng.choice([-1.0, 1], count), np.ones(dimension)),
    "sparse": lambda rng, *shape: generate_normal(rng, *shape) * (rng.random(shape) < 0.1),
    "repeated": generate_repeated,
    "nearly identical": lambda rng, *shape: 1 + 1e-6 * generate_normal(rng, *shape),
    "uneven norms": lambda rng, count, dimension: (
        generate_normal(rng, count, dimension) * 10 ** rng.uniform(-9, 9, (count, 1))
    ),
    "uneven axes": lambda rng, count, dimension: (
        generate_normal(rng, count, dimension) * 10 ** rng.uniform(-3, 3, dimension)
    ),
    "far clusters": lambda rng, count, dimension: (
        1e6 * rng.integers(1, 4, (count, 1)) + generate_normal(rng, count, dimension)
    ),
    "low rank": generate_low_rank,
}
SCALES = [
    (np.float32, 1),
    (np.float32, 2.0**-80),
    (np.float32, 2.0**80),
    (float, 2.0**-270),
    (float, 2.0**270),
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("metric", METRICS)
@seeded
@given(
    seed=seeds, size=sizes, dimension=dimensions, k=ks, scale=st.sampled_from(SCALES), fitted=st.booleans()
)
def test_equals_brute_force(metric, shape, seed, size, dimension, k, scale, fitted):
    rng, (dtype, factor) = np.random.default_rng(seed), scale
    items, users = ((SHAPES[shape](rng, count, dimension) * factor).astype(dtype) for count in (size, 9))
    users[0] = items[0]
    index = pack_index(items, metric, users if fitted else None, rng.integers(1 + size // 60, size=size))
    result = Searcher(index).search(QueryBatch(users), Plan.exact(k))
    for rows, scores, user in zip(result.rows, result.scores, users, strict=True):
        assert_best(rows, scores, user, items, metric, whole_numbers=shape in ("whole", "extreme bytes"))


@pytest.mark.parametrize("metric", METRICS)
@seeded
@given(seed=seeds, shape=st.sampled_from(sorted(SHAPES)))
def test_a_threshold_filters_results(metric, seed, shape):
    rng = np.random.default_rng(seed)
    items, users = SHAPES[shape](rng, 500, 12), SHAPES[shape](rng, 9, 12)
    searcher = Searcher(pack_index(items, metric))
    full = searcher.search(QueryBatch(users), Plan.exact(10))
    limits = full.scores[:, 4:5]
    result = searcher.search(QueryBatch(users, thresholds=limits[:, 0]), Plan.exact(10))
    reached = full.scores <= limits if metric == "euclidean" else full.scores >= limits
    np.testing.assert_array_equal(result.rows, np.where(reached, full.rows, -1))


@pytest.mark.parametrize("shape", SHAPES)
@settings(seeded, max_examples=10)
@given(seed=seeds, dimension=dimensions, k=ks, shrink=st.sampled_from([0.001, 0.06, 0.25]))
def test_shrunken_bounds_still_give_k_distinct_items(shape, seed, dimension, k, shrink):
    rng = np.random.default_rng(seed)
    items, users = SHAPES[shape](rng, 1500, dimension), generate_normal(rng, 40, dimension)
    rows = Searcher(pack_index(items)).search(QueryBatch(users), Plan(k, probes=12, shrink=shrink)).rows
    assert {len(set(result[result >= 0])) for result in rows} == {k}


@pytest.mark.parametrize("dimension", [1535, 4096])
def test_wide_vectors(dimension):
    rng = np.random.default_rng(dimension)
    items, users = (rng.normal(size=(count, dimension)).astype(np.float32) for count in (150, 5))
    result = Searcher(pack_index(items)).search(QueryBatch(users), Plan.exact(10))
    for rows, scores, user in zip(result.rows, result.scores, users, strict=True):
        assert_best(rows, scores, user, items)


@pytest.mark.parametrize("metric", METRICS)
@settings(seeded, max_examples=40)
@given(seed=seeds, shape=st.sampled_from(sorted(SHAPES)), dimension=dimensions, scale=st.sampled_from(SCALES))
def test_an_exact_plan_selects_every_shard_that_reaches_the_threshold(metric, seed, shape, dimension, scale):
    rng, (dtype, factor) = np.random.default_rng(seed), scale
    items, users = ((SHAPES[shape](rng, count, dimension) * factor).astype(dtype) for count in (500, 9))
    searcher, plan = Searcher(pack_index(items, metric, users)), Plan.exact(5)
    result, router = searcher.search(QueryBatch(users), plan), searcher.get_router(plan)
    shards = np.arange(len(router.labels))
    is_candidate = router.find_candidate_shards(users, result.scores[:, -1], plan, shards, len(shards))
    item_shards = np.searchsorted(router.labels, searcher.get_bucket_labels(result.rows))
    assert np.take_along_axis(is_candidate, item_shards, axis=1)[result.rows >= 0].all()
