import pytest
from pyspark.ml.recommendation import ALS
from pyspark.sql import functions as F

from shortlist.als import ALSRecommender
from shortlist.errors import InputError


@pytest.fixture(scope="module")
def ratings(spark):
    pairs = spark.range(40 * 30, numPartitions=1).where(F.hash("id") % 3 == 0)
    return pairs.select(
        (F.col("id") % 40 * 3).alias("userId"),
        (F.floor(F.col("id") / 40) + 100).alias("movieId"),
        F.rand(0).alias("rating"),
    )


@pytest.fixture(scope="module")
def model(ratings):
    return ALS(userCol="userId", itemCol="movieId", rank=5, maxIter=2, seed=0).setNumBlocks(1).fit(ratings)


@pytest.fixture(scope="module")
def recommender(model):
    return ALSRecommender(model)


def assert_same(found, expected):
    assert found.dtypes == expected.dtypes
    found_rows, expected_rows = sorted(found.collect()), sorted(expected.collect())
    assert [(key, [item for item, _ in entries]) for key, entries in found_rows] == [
        (key, [item for item, _ in entries]) for key, entries in expected_rows
    ]
    # ALS sums in float32.
    assert [rating for _, entries in found_rows for _, rating in entries] == pytest.approx(
        [rating for _, entries in expected_rows for _, rating in entries], abs=1e-6
    )


@pytest.mark.parametrize(("method", "count"), [("recommendForAllUsers", 4), ("recommendForAllItems", 50)])
def test_all_agrees_with_als(model, recommender, method, count):
    assert_same(getattr(recommender, method)(count), getattr(model, method)(count))


@pytest.mark.parametrize("max_values", [0, 35 * 5], ids=["no side is collected", "items are collected"])
def test_large_model_agrees_with_als(model, monkeypatch, max_values):
    monkeypatch.setattr("shortlist.als._MAX_DRIVER_VALUES", max_values)
    assert_same(ALSRecommender(model).recommendForAllUsers(4), model.recommendForAllUsers(4))


@pytest.mark.parametrize(
    ("method", "column", "ids"),
    [
        ("recommendForUserSubset", "userId", [3, 3, 9, 1]),
        ("recommendForItemSubset", "movieId", [100, 129, 5]),
        ("recommendForUserSubset", "userId", [1]),
    ],
)
def test_subsets_drop_duplicate_and_unknown_ids_as_als_does(spark, model, recommender, method, column, ids):
    subset = spark.range(1).select(F.explode(F.lit(ids)).alias(column))
    assert_same(getattr(recommender, method)(subset, 3), getattr(model, method)(subset, 3))


def test_saved_model_with_exclusions(model, ratings, tmp_path):
    model.save(str(tmp_path / "model"))
    found = ALSRecommender(tmp_path / "model").recommendForAllItems(3, exclude=ratings)
    seen = {(row.movieId, row.userId) for row in ratings.collect()}
    expected = {
        item: [user for user, _ in entries if (item, user) not in seen][:3]
        for item, entries in model.recommendForAllItems(40).collect()
    }
    assert {item: [user for user, _ in entries] for item, entries in found.collect()} == expected


def test_subset_without_exclusions_gets_its_lists(spark, model, recommender, ratings):
    subset = spark.range(102, 109, 3).withColumnRenamed("id", "userId")
    found = recommender.recommendForUserSubset(subset, 3, exclude=ratings.where("userId < 100"))
    assert_same(found, model.recommendForUserSubset(subset, 3))


def test_invalid_arguments_are_rejected(spark, recommender, tmp_path):
    with pytest.raises(InputError, match="not a saved ALSModel"):
        ALSRecommender(tmp_path)
    with pytest.raises(InputError, match="userId"):
        recommender.recommendForUserSubset(spark.range(3), 3)
