"""At the default recall every group of users has a high recall, in either join."""

from functools import partial

import numpy as np
import pytest
from benchmarks.fairness import JOINS, Scenario

from pipeline.oracle import generate_vectors
from shortlist.ivf.search.request import SearchResult


def search_brute_force(metric, users, items, k):
    """The best scores are lowered slightly, so that rounding cannot turn a hit into a miss."""
    users, items = users.astype(float), items.astype(float)
    if metric == "cosine":
        users, items = (
            vectors / np.linalg.norm(vectors, axis=1, keepdims=True) for vectors in (users, items)
        )
    offsets = -(items**2).sum(axis=1) / 2 if metric == "euclidean" else 0
    found = SearchResult.empty(len(users), k)
    for start in range(0, len(users), 200):
        scores = users[start : start + 200] @ items.T + offsets
        rows = np.argpartition(-scores, k)[:, :k]
        best = np.take_along_axis(scores, rows, 1)
        found.rows[start : start + 200] = np.take_along_axis(rows, np.argsort(-best), 1)
        found.scores[start : start + 200] = -np.sort(-best) - 1e-10
    if metric == "euclidean":
        found.scores[:] = np.sqrt((users**2).sum(axis=1, keepdims=True) - 2 * found.scores)
    return found


def create_als_like_vectors(rng, count):
    """Like an ALS model: a few long items are best for nearly all users."""
    return generate_vectors(rng, count, 24) * rng.lognormal(sigma=0.8, size=(count, 1)).astype(np.float32)


def create_low_rank_vectors(rng, count):
    """A steep spectrum, so that the index keeps only the leading axes, and cuts off the market's."""
    axes = np.random.default_rng(0).normal(size=(20, 200))
    return (generate_vectors(rng, count, 20) @ axes + rng.normal(scale=0.3, size=(count, 200))).astype(
        np.float32
    )


@pytest.mark.parametrize(
    ("metric", "vectors"),
    [
        ("dot", create_als_like_vectors),
        ("cosine", create_low_rank_vectors),
        ("euclidean", partial(generate_vectors, dimension=24)),
    ],
    ids=["popular", "wide", "euclidean"],
)
def test_every_group_meets_minimum_recall(metric, vectors):
    rng = np.random.default_rng(0)
    items, users = vectors(rng, 16_000), vectors(rng, 9_000)
    scenario = Scenario(items, users, metric, 5_000, partial(search_brute_force, metric))
    searcher = scenario.build_searcher()
    for join, plan_join in JOINS.items():
        groups = scenario.measure(plan_join(searcher, scenario.sample, 0.99, len(users)))
        assert groups.recalls["Mean"] >= 0.99, join
        assert min(groups.recalls.values()) >= 0.94, (
            join,
            groups,
        )
        assert groups.under_half <= 0.001, join
