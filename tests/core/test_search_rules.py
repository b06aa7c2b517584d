"""Exclusions, matches, candidates, thresholds and caps, against brute force."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.checks import assert_best, make_ragged_array, pack_index
from pipeline.oracle import compute_exact_scores, generate_vectors
from shortlist import ArrayIndex
from shortlist.ivf.index.packed_index import NO_GROUP
from shortlist.ivf.search.request import Match, Plan, QueryBatch, RaggedArray
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.tuning.planner import plan_search
from shortlist.ivf.tuning.recall import compute_user_recalls


def generate_tags(rng, count, distinct, max_count):
    """Up to `max_count` values each, with repeats. Low values are common, and high ones rare."""
    sizes = rng.integers(max_count + 1, size=count)
    return [(distinct * rng.random(size) ** 2).astype(np.int64) * 10**15 - 5 for size in sizes]


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    size=st.sampled_from([1, 17, 401, 2500]),
    k=st.sampled_from([1, 10, 70, 600]),
    cap=st.sampled_from([0, 0, 1, 3]),
    match_specs=st.lists(st.tuples(st.booleans(), st.sampled_from([3, 30, 300])), max_size=3),
    has_candidates=st.sampled_from([False, False, True]),
)
def test_all_rules_together(metric, seed, size, k, cap, match_specs, has_candidates):
    rng = np.random.default_rng(seed)
    items, vectors = (rng.integers(-3, 4, size=(count, 4)).astype(np.float32) for count in (size, 14))
    keys, groups = rng.permutation(size) * 7 - 100, rng.integers(rng.choice([3, 41]), size=size)
    seen, candidates = (
        [rng.integers(size, size=rng.choice([0, 3, size])) for _ in vectors] for _ in range(2)
    )
    item_values, user_values = (
        [generate_tags(rng, count, values, 3) for _, values in match_specs] for count in (size, 14)
    )
    limits = np.where(rng.random(14) < 0.3, rng.integers(5, size=14), np.nan)

    index = pack_index(
        items, metric, keys=keys, ranks=np.arange(size), groups=np.where(groups, groups, NO_GROUP)
    )
    matches = [
        Match(make_ragged_array(values), negated)
        for values, (negated, _) in zip(item_values, match_specs, strict=True)
    ]
    users = QueryBatch(
        vectors,
        excluded=make_ragged_array([np.append(keys[rows], 1) for rows in seen]),
        values=tuple(map(make_ragged_array, user_values)),
        candidates=make_ragged_array([np.append(keys[rows], 1) for rows in candidates])
        if has_candidates
        else None,
        thresholds=limits,
    )
    result = Searcher(index, matches=matches, cap=cap).search(
        users, Plan(k, 1) if has_candidates else Plan.exact(k)
    )

    for user, vector in enumerate(vectors):
        scores = compute_exact_scores(vector, items, metric)
        allowed = ~(scores > limits[user] if metric == "euclidean" else scores < limits[user])
        allowed &= np.isin(np.arange(size), candidates[user]) | (not has_candidates)
        for item_lists, user_lists, (negated, _) in zip(item_values, user_values, match_specs, strict=True):
            expected = set(user_lists[user].tolist())
            allowed &= [expected.isdisjoint(values.tolist()) == negated for values in item_lists]
        rules = {"allowed": allowed, "seen": seen[user], "groups": [g or None for g in groups], "cap": cap}
        assert_best(result.rows[user], result.scores[user], vector, items, metric, True, **rules)


@pytest.fixture(scope="module")
def dataset():
    rng = np.random.default_rng(0)
    items, vectors = generate_vectors(rng, 12_000, 16), generate_vectors(rng, 4000, 16)
    searcher = Searcher(
        ArrayIndex.build(items).packed_index,
        matches=[Match(make_ragged_array(generate_tags(rng, 12_000, 80, 2)))],
    )
    limits = np.quantile(vectors @ items[:2000].T, 0.99, axis=1)
    return searcher, QueryBatch(
        vectors, values=(make_ragged_array(generate_tags(rng, 4000, 80, 4)),), thresholds=limits
    )


def test_a_plan_meets_its_target_under_matches_and_thresholds(dataset):
    searcher, users = dataset
    plan = plan_search(searcher, users.take(slice(2000)), k=10, recall=0.95, search="buckets").plan
    result, truth = (searcher.search(users.take(slice(2000, None)), each) for each in (plan, Plan.exact(10)))
    assert np.nanmean(compute_user_recalls(result.scores, truth.scores, "dot")) >= 0.95


def test_a_pickled_searcher_gives_the_same_answers_from_read_only_buffers_on_threads(dataset):
    searcher, users = dataset
    plan, buffers = Plan(10, 3), []
    expected = searcher.search(users, plan).rows
    data = pickle.dumps(searcher, 5, buffer_callback=buffers.append)
    copy = pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda rows: copy.search(users.take(rows), plan).rows, np.split(np.arange(4000), 8))
    np.testing.assert_array_equal(np.vstack(list(parts)), expected)


def test_memory_is_linear_in_the_pairs_of_item_and_value():
    rng = np.random.default_rng(0)
    index = pack_index(rng.normal(size=(50_000, 4)))
    values = RaggedArray.from_sizes(np.full(50_000, 8), rng.integers(20_000, size=400_000))
    with_match, without = (len(pickle.dumps(Searcher(index, matches=m))) for m in ([Match(values)], []))
    assert with_match - without < 24 * 400_000
