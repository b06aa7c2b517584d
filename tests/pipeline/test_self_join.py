"""Similar items over a neighbour graph, against brute force."""

import json
from collections import Counter
from functools import cache

import numpy as np
import pyarrow as pa
import pytest

from pipeline.oracle import get_lists_by_user, make_vector_table
from shortlist import Index

ITEM_COUNT = 12_000
DIMENSION = 70
OUTLIERS = range(150)
NEAR_DUPLICATES = range(150, 270)  # Closer to each other than int8 can resolve.
DUPLICATES = range(270, 330)
ZERO_ITEM = 330
ORDINARY_ITEMS = range(400, 1_000)


@cache
def create_vectors():
    """Each vector mixes two topics, so its neighbours are in many buckets."""
    rng = np.random.default_rng(0)
    topics = rng.normal(size=(120, DIMENSION))
    vectors = topics[rng.integers(120, size=(2, ITEM_COUNT))].sum(axis=0)
    vectors += 0.9 * rng.normal(size=vectors.shape)
    vectors[OUTLIERS] = 1.7 * rng.normal(size=(len(OUTLIERS), DIMENSION))
    vectors[NEAR_DUPLICATES] = vectors[-1] + 1e-3 * rng.normal(size=(len(NEAR_DUPLICATES), DIMENSION))
    vectors[DUPLICATES] = vectors[-2]
    vectors[ZERO_ITEM] = 0
    return vectors


@cache
def build_index(metric):
    return Index.build(make_vector_table(range(ITEM_COUNT), create_vectors()), metric=metric)


def find_similar_items(metric, tmp_path, **options):
    """Return each item's list, and the summary."""
    path = tmp_path / "summary.json"
    lists = build_index(metric).similar_items(summary=path, **{"recall": 0.95} | options)
    return get_lists_by_user(lists), json.loads(path.read_text())


def compute_true_scores(item, metric):
    """Return (items,) scores, best highest. The item itself, and a zero vector under cosine, get -inf."""
    vectors = create_vectors()
    products = np.einsum("ij,j->i", vectors, vectors[item])
    squared_norms = np.einsum("ij,ij->i", vectors, vectors)
    if metric == "cosine":
        squared_norms[ZERO_ITEM] = 1
        scores = products / np.sqrt(squared_norms * squared_norms[item])
        scores[ZERO_ITEM] = -np.inf
    else:
        scores = -np.sqrt(np.maximum(squared_norms + squared_norms[item] - 2 * products, 0))
    scores[item] = -np.inf
    return scores


def measure_recall(lists, items, metric, k):
    """Also checks that each list has k distinct items in order, with their exact scores."""
    hit_count = 0
    for item in items:
        true_scores = compute_true_scores(item, metric)
        ids, scores = map(np.array, zip(*lists[item], strict=True))
        scores = scores if metric == "cosine" else -scores
        assert len(set(ids)) == k
        assert (np.diff(scores) <= 0).all()
        np.testing.assert_allclose(scores, true_scores[ids], rtol=0, atol=1e-6)
        hit_count += np.count_nonzero(true_scores[ids] >= np.partition(true_scores, -k)[-k] - 1e-12)
    return hit_count / k / len(items)


@pytest.fixture
def costly_ordinary_search(monkeypatch):
    """On so few items the ordinary search is cheaper, so inflate its estimate."""
    monkeypatch.setattr("shortlist.ivf.self_join.planning._TUNED_WORK_RATIO", 10)


@pytest.mark.parametrize(("metric", "k"), [("cosine", 10), ("euclidean", 3)])
def test_graph_meets_the_target_for_every_group(costly_ordinary_search, tmp_path, metric, k):
    lists, summary = find_similar_items(metric, tmp_path, k=k)

    assert "neighbours of neighbours" in summary["search_reason"]
    assert summary["work"] < summary["exact_work"]
    recall = measure_recall(lists, ORDINARY_ITEMS[::2], metric, k)
    assert recall >= 0.95
    assert summary["recall_measured"] == pytest.approx(recall, abs=0.02)
    assert measure_recall(lists, OUTLIERS, metric, k) >= 0.8
    assert measure_recall(lists, [*NEAR_DUPLICATES[::4], *DUPLICATES[::4]], metric, k) == 1
    assert len(lists[ZERO_ITEM]) == (0 if metric == "cosine" else k)


@pytest.mark.parametrize(
    ("loss_ratio", "reason"), [(0, "neighbours of neighbours"), (1, "graph would take more work")]
)
def test_a_graph_that_misses_the_target_is_extended_or_abandoned(
    costly_ordinary_search, monkeypatch, tmp_path, loss_ratio, reason
):
    """The first graph has one probe and no slack. `loss_ratio` predicts the effect of doubling the probes."""
    settings = {
        "_MIN_PROBES": 1,
        "_LOSS_EXPONENT": 100,
        "_SLACKS": (1.0,),
        "_DOUBLING_LOSS_RATIO": loss_ratio,
    }
    for name, value in settings.items():
        monkeypatch.setattr(f"shortlist.ivf.self_join.planning.{name}", value)
    lists, summary = find_similar_items("cosine", tmp_path)
    assert reason in summary["search_reason"]
    assert "about 1 buckets" not in summary["search_reason"]
    assert measure_recall(lists, ORDINARY_ITEMS[::4], "cosine", 10) >= 0.95


def test_lists_do_not_depend_on_the_thread_count(costly_ordinary_search, tmp_path):
    one, three = (find_similar_items("cosine", tmp_path, threads=threads) for threads in (1, 3))
    assert "neighbours of neighbours" in one[1]["search_reason"]
    assert one[0] == three[0]


def test_ordinary_search_is_selected_where_it_is_cheaper(tmp_path):
    lists, summary = find_similar_items("cosine", tmp_path, k=30)
    assert "graph would take more work" in summary["search_reason"]
    assert measure_recall(lists, ORDINARY_ITEMS[::4], "cosine", 30) >= 0.95


@pytest.mark.parametrize(
    ("options", "obstacle", "is_allowed"),
    [
        ({"item_filter": "id < 900"}, "every item is eligible", lambda entries: max(entries)[0] < 900),
        ({"cap": 1, "cap_by": "shop"}, "a cap", lambda entries: len({id % 20 for id, _ in entries}) == 10),
    ],
)
def test_a_rule_selects_the_ordinary_search(costly_ordinary_search, tmp_path, options, obstacle, is_allowed):
    items = pa.table({"id": np.arange(ITEM_COUNT), "shop": np.arange(ITEM_COUNT) % 20})
    lists, summary = find_similar_items("euclidean", tmp_path, items=items, **options)
    assert obstacle in summary["search_reason"]
    assert all(map(is_allowed, lists.values()))


def test_exclusions_select_the_ordinary_search(costly_ordinary_search, tmp_path):
    nearest = int(compute_true_scores(500, "cosine").argmax())
    pairs = pa.table({"item_id": [500], "similar_item_id": [nearest]})
    lists, summary = find_similar_items("cosine", tmp_path, exclude=pairs)
    assert "with exclusions" in summary["search_reason"]
    assert not {500, nearest} & dict(lists[500]).keys()


def test_a_list_limit_selects_the_ordinary_search(costly_ordinary_search, tmp_path):
    lists, summary = find_similar_items("cosine", tmp_path, k=2, max_lists_per_item=8)
    assert "under a limit" in summary["search_reason"]
    assert max(Counter(item for entries in lists.values() for item, _ in entries).values()) == 8
