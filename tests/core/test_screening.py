"""1-bit estimates select the tiles that are scored in int8."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from core.checks import compute_true_recall
from shortlist import ArrayIndex
from shortlist.ivf.search.request import QueryBatch
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.tuning.planner import plan_search


@pytest.fixture(scope="module")
def embeddings():
    """Like those of a text model: two topics each, a large shared mean, and a few wide coordinates."""
    rng = np.random.default_rng(0)
    topics = rng.normal(size=(400, 256))
    mean = rng.normal(size=256) * 3
    spreads = np.where(np.arange(256) % 100, 1, 4)
    items, users = (
        np.float32(
            (topics[rng.integers(400, size=(2, count))].sum(axis=0) + rng.normal(size=(count, 256))) * spreads
            + mean
        )
        for count in (30_000, 1_500)
    )
    index = ArrayIndex.build(items, metric="cosine", buckets="cells").packed_index
    plan = plan_search(Searcher(index), QueryBatch(users[:1200]), k=10, recall=0.95, spill=False).plan
    return items, users[1200:], index, plan


def test_the_planner_screens_wide_vectors_and_meets_its_target(embeddings):
    items, users, index, plan = embeddings
    screened, unscreened = (
        Searcher(index).search(QueryBatch(users), each) for each in (plan, replace(plan, screen=0.0))
    )
    assert screened.work.sum() < 0.85 * unscreened.work.sum()
    assert compute_true_recall(screened.rows, users, items, "cosine") >= 0.95


def test_screened_results_are_independent_of_the_batch_and_of_pickling(embeddings):
    _, users, index, plan = embeddings
    plan = replace(plan, screen=0.1)  # So narrow that the results depend on it.
    searcher = Searcher(index)
    expected = searcher.search(QueryBatch(users), plan).rows
    assert (expected != searcher.search(QueryBatch(users), replace(plan, screen=0.0)).rows).any()
    copy = pickle.loads(pickle.dumps(searcher, 5))
    rows = [copy.search(QueryBatch(part), plan).rows for part in np.split(users, [1, 8, 100])]
    np.testing.assert_array_equal(np.concatenate(rows), expected)
