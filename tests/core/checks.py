"""Comparing array results with brute force."""

import numpy as np

from pipeline.oracle import compute_exact_scores, select_top_k
from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.search.request import RaggedArray


def pack_index(items, metric="dot", users=None, buckets=None, **columns):
    """Return an index with arbitrary buckets: exact search must not depend on good ones."""
    buckets = np.arange(len(items)) // 70 if buckets is None else buckets
    return PackedIndex.pack(VectorSpace.fit(items, metric, users), items, buckets, **columns)


def make_ragged_array(lists):
    return RaggedArray.from_sizes([len(values) for values in lists], np.concatenate(lists).astype(np.int64))


def assert_best(rows, scores, user, items, metric="dot", whole_numbers=False, **rules):
    """One user's padded list is the true one, but for near-ties that float64 may order either way."""
    true_scores = compute_exact_scores(user, items, metric)
    cold = metric != "euclidean" and not user.any()
    expected = [] if cold else select_top_k(range(len(items)), true_scores, len(rows), metric=metric, **rules)
    count = len(expected)
    assert (rows[count:] == -1).all()
    assert np.isnan(scores[count:]).all()
    rows, scores = rows[:count], scores[:count]
    if whole_numbers and metric != "cosine":
        assert list(zip(rows.tolist(), scores.tolist(), strict=True)) == expected
    assert len(set(rows[rows >= 0])) == count
    sizes = {"dot": np.abs(items[rows]).astype(float) @ np.abs(user), "cosine": 1, "euclidean": scores}[
        metric
    ]
    assert (np.abs(scores - true_scores[rows]) <= 1e-12 * sizes).all()
    assert (np.abs(scores - [score for _, score in expected]) <= 1e-12 * sizes).all()
    assert (np.lexsort((rows, scores if metric == "euclidean" else -scores)) == np.arange(count)).all()


def compute_true_recall(rows, users, items, metric="dot", seen=None):
    """Mean recall of full lists. A tie is a hit; padding and a repeated item are not."""
    recalls, items = [], items.astype(np.float64)
    squares = (items**2).sum(axis=1)
    items = items / np.sqrt(squares)[:, None] if metric == "cosine" else items
    for index, (user, found) in enumerate(zip(users, rows, strict=True)):
        scores = items @ user - (squares / 2 if metric == "euclidean" else 0)
        scores[[] if seen is None else seen[index]] = -np.inf
        kth_score = np.partition(scores, -len(found))[-len(found)]
        recalls.append(np.sum(scores[np.unique(found[found >= 0])] >= kth_score) / len(found))
    return np.mean(recalls)
