from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from shortlist.errors import InputError
from shortlist.evaluation.hash_comparison import compare_hash_families
from shortlist.report.hashes import render_hash_report


def draw_normal(count, dimension, seed=0):
    return np.random.default_rng(seed).normal(size=(count, dimension))


@pytest.mark.parametrize(("dimension", "predicted"), [(5, "signrff"), (64, "signrp")])
def test_the_prediction_follows_the_cosine_of_true_neighbours(dimension, predicted):
    items = draw_normal(1_500, dimension)
    users = draw_normal(200, dimension, seed=1)

    result = compare_hash_families(items, users, metric="cosine", k=5, recall=0.9)

    assert result.rho == pytest.approx(1 - np.sort(cdist(users, items, "cosine"))[:, :5].mean(), abs=1e-6)
    assert result.predicted_best.family == predicted
    recalls = {row.family: row.recalls[-1] for row in result.families}
    assert max(["signrff", "signrp", "sqrff"], key=recalls.get) == predicted


def test_the_scale_of_the_items_changes_no_cosine():
    items = draw_normal(100, 4)
    users = draw_normal(20, 4, seed=1)
    assert compare_hash_families(items * 1e-200, users).rho == pytest.approx(
        compare_hash_families(items, users).rho
    )


def test_the_cheapest_search_is_recommended():
    result = compare_hash_families(draw_normal(500, 4), draw_normal(100, 4, seed=1), recall=0.9)

    def recommend_options(*costs):
        rows = sorted(result.bucketings, key=lambda row: row.name)[:3]
        assert [row.name for row in rows] == ["cells", "klsh", "pca-tree"]
        with_costs = [
            replace(row, planned=replace(row.planned, work=work, exact_work=exact))
            for row, (work, exact) in zip(rows, costs, strict=True)
        ]
        return replace(result, bucketings=with_costs).options

    works = [row.planned.work for row in result.bucketings]
    assert works == sorted(works)
    assert recommend_options((1, 9), (2, 8), (3, 9)) == "--buckets cells"
    assert recommend_options((5, 9), (6, 4), (7, 9)) == "--buckets klsh --search exact"


@pytest.mark.parametrize("metric", ["dot", "cosine", "euclidean"])
def test_tiny_tables_with_zero_vectors_render_a_report(metric):
    result = compare_hash_families(np.array([[1.0], [0], [-3]]), np.array([[2.0], [0]]), metric=metric)
    assert [row.recalls[0] for row in result.families] == [1, 1, 1, 1]
    assert result.options in render_hash_report(result)


@pytest.mark.parametrize(
    ("items", "users"), [(draw_normal(9, 2), np.zeros((3, 2))), (np.ones((9, 2)), draw_normal(3, 2))]
)
def test_vectors_with_no_ranking_are_rejected(items, users):
    with pytest.raises(InputError, match="no ranking"):
        compare_hash_families(items, users)
