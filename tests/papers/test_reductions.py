from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from shortlist.errors import InputError
from shortlist.limits import METRICS
from shortlist.reductions import Reduction, augment

PAIRS = list(permutations(METRICS, 2))


def rank_items(metric, queries, items):
    distances = -queries @ items.T if metric == "dot" else cdist(queries, items, metric)
    return distances.argsort(axis=1, kind="stable")


@pytest.mark.parametrize(("source", "target"), PAIRS)
@pytest.mark.parametrize("scale", [1e-3, 1e-2, 1, 1e3])
@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(seed=st.integers(0, 2**32), count=st.integers(1, 60), dimension=st.integers(2, 40))
def test_reduction_preserves_the_ranking(source, target, scale, seed, count, dimension):
    rng = np.random.default_rng(seed)
    items = scale * rng.normal(size=(count, dimension)) * rng.lognormal(0, 0.5, (count, 1))
    items = np.vstack([items, items[:1]])  # A tie must stay a tie.
    queries = scale * rng.normal(size=(5, dimension))

    reduction = Reduction.fit(items, source, target)

    reduced = rank_items(target, reduction.queries(queries), reduction.items(items))
    same_item = np.append(np.arange(count), 0)
    np.testing.assert_array_equal(same_item[reduced], same_item[rank_items(source, queries, items)])


@pytest.mark.parametrize(
    ("source", "target", "query", "item"),
    [
        ("dot", "euclidean", [0, 1, 2], [12, 3, 4]),
        ("dot", "cosine", [0, 1, 2], [12, 3, 4]),
        ("euclidean", "dot", [-1, 2, 4], [25, 3, 4]),
        ("cosine", "dot", [1, 2], [0.6, 0.8]),
        ("cosine", "euclidean", [1, 2], [0.6, 0.8]),
        ("euclidean", "cosine", [0, -1, 2, 4], [(169**2 + 169 - 25**2 - 25) ** 0.5, 25, 3, 4]),
    ],
)
def test_reduced_vectors_match_the_paper(source, target, query, item):
    reduction = Reduction.fit([[3, 4], [5, 12]], source, target)
    np.testing.assert_allclose(reduction.queries([[1, 2]]), [query])
    np.testing.assert_allclose(reduction.items([[3, 4]]), [item])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_maximum_norm_item_is_augmented_without_nan(dtype):
    vectors = np.random.default_rng(0).normal(size=(500, 7)).astype(dtype)
    squared_norms = np.linalg.norm(vectors.astype(np.float64), axis=1) ** 2

    lifted = augment(vectors, squared_norms)

    assert lifted.dtype == dtype
    np.testing.assert_allclose(lifted[:, 0], 0, atol=1e-6)
    np.testing.assert_array_equal(lifted[:, 1:], vectors)


def test_float32_items_whose_squares_overflow_are_augmented():
    lifted = augment(np.array([[3e20, 0]], np.float32), 25e40)
    np.testing.assert_allclose(lifted, [[4e20, 3e20, 0]], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Reduction.fit([[1, 0]], "dot", "cosine").items([[1, 0], [2, 0]]), r"longer than φ.*\[1\]"),
        (lambda: Reduction.fit([[1, 0], [0, 0]], "cosine", "dot"), r"zero.*\[1\]"),
        (lambda: Reduction.fit([[np.nan, 0]], "dot", "cosine"), "NaN"),
        (lambda: Reduction.fit([[1e80, 0]], "euclidean", "cosine"), "beyond"),
        (lambda: Reduction("cosine", "dot").queries([1, 2]), "one vector in each row"),
        (lambda: Reduction("dot", "dot"), "two different metrics"),
        (lambda: Reduction("dot", "manhattan"), "two different metrics"),
    ],
)
def test_invalid_inputs_are_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()
