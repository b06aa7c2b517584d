"""`min_score` and `max_distance`: a list is short only if no other item passes the threshold."""

import numpy as np
import pytest

from pipeline.oracle import get_lists_by_user, make_vector_table
from shortlist import Index

DIMENSION = 48
MINORITY = 30


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def create_queries(rng, items, cosine):
    """Unit vectors that each have this cosine with their row of `items`."""
    noise = rng.normal(size=items.shape)
    noise = normalize_rows(noise - items * (noise * items).sum(axis=1, keepdims=True))
    return cosine * items + (1 - cosine**2) ** 0.5 * noise


@pytest.mark.parametrize(
    ("metric", "threshold", "majority_has_matches"),
    [("cosine", {"min_score": 0.6}, True), ("euclidean", {"max_distance": 0.8**0.5}, False)],
)
def test_threshold_search_finds_the_isolated_matches_of_a_minority(
    frame, rng, join, metric, threshold, majority_has_matches
):
    centres = normalize_rows(rng.normal(size=(60, DIMENSION)))
    items = create_queries(rng, centres[rng.integers(60, size=6_000)], 0.9)
    items[:300] = normalize_rows(rng.normal(size=(300, DIMENSION)))  # Outliers, far from every centroid.
    users = create_queries(rng, items[rng.integers(300, 6_000, size=1_500)], 0.95)
    if not majority_has_matches:
        users[300:] = normalize_rows(rng.normal(size=(1_200, DIMENSION)))
    users[:MINORITY] = create_queries(rng, items[:MINORITY], 0.63)

    index = Index.build(frame(make_vector_table(range(len(items)), items)), metric=metric, buckets="cells")
    options = {"k": 3, "recall": 0.95, "search": "buckets", "join": join, "shard_mb": 1}
    lists = get_lists_by_user(
        index.recommend(frame(make_vector_table(range(len(users)), users)), **options, **threshold)
    )

    assert all(user in dict(lists[user]) for user in range(MINORITY))
    expected_sizes = np.minimum((users @ items.T >= 0.6).sum(axis=1), 3)
    assert [len(lists[user]) for user in range(len(users))] == expected_sizes.tolist()


@pytest.mark.only("local")
@pytest.mark.parametrize("search", ["exact", "buckets"])
@pytest.mark.parametrize(("dtype", "dimension"), [(np.float32, 64), (np.float64, 3), (np.float64, 300)])
def test_identical_vectors_pass_the_strictest_threshold(frame, rng, dtype, dimension, search):
    vectors = rng.normal(size=(500, dimension)).astype(dtype)
    items = frame(make_vector_table(range(500), vectors))
    cosine = Index.build(items, metric="cosine")
    for users in (items, frame(make_vector_table(range(500), 3 * vectors))):
        lists = get_lists_by_user(cosine.recommend(users, k=1, min_score=1, search=search))
        assert lists == {row: [(row, 1.0)] for row in range(500)}
    lists = get_lists_by_user(
        Index.build(items, metric="euclidean").recommend(items, max_distance=0, search=search)
    )
    assert lists == {row: [(row, 0.0)] for row in range(500)}


@pytest.mark.only("local")
def test_opposite_vectors_have_cosine_minus_one(frame, rng):
    vectors = rng.normal(size=(100, 20))
    index = Index.build(frame(make_vector_table(range(100), vectors)), metric="cosine")
    lists = get_lists_by_user(
        index.recommend(frame(make_vector_table(range(100), -vectors)), k=100, min_score=-1)
    )
    assert [lists[row][-1] for row in range(100)] == [(row, -1.0) for row in range(100)]
