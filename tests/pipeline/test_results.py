"""Edge cases of ids, scores and exclusions, through the DataFrame API."""

import random
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.recommendation import ALS
from pyspark.sql import functions as F

import shortlist
from pipeline.oracle import (
    assert_same,
    generate_vectors,
    get_lists_by_user,
    make_pair_table,
    make_vector_table,
    search_brute_force,
    to_arrow_table,
)
from shortlist import Index, InputError


def test_dot_product_with_negative_scores_zeros_and_k_above_the_item_count(frame):
    items = make_vector_table([1, 2, 3], [[1, 0], [10, 10], [0, 0]])
    users = make_vector_table(["east", "west", "zero"], [[1, 0], [-1, -1], [0, 0]])
    run = Index.build(frame(items), bits=1024).run(frame(users), k=10)

    entry = pa.struct({"item_id": pa.int64(), "score": pa.float64()})
    assert to_arrow_table(run.table).schema.types == [pa.string(), pa.list_(entry)]
    assert get_lists_by_user(run.table) == {
        "east": [(2, 10), (1, 1), (3, 0)],
        "west": [(3, 0), (1, -1), (2, -20)],
        "zero": [],
    }
    expected = {"users": 3, "cold_users": 1, "zero_items": 1, "short_lists": 3, "recommendations": 6}
    assert expected.items() <= run.summary().items()


def test_cosine_never_recommends_a_zero_item(frame, rng):
    items = make_vector_table(range(21), np.vstack([np.zeros((1, 5)), rng.normal(size=(20, 5))]))
    users = make_vector_table(range(4), np.vstack([np.zeros((1, 5)), rng.normal(size=(3, 5))]))
    run = Index.build(frame(items), metric="cosine").run(frame(users), k=21)

    summary = run.summary()  # Before the table is used, so it has to compute it.
    assert (summary["zero_items"], summary["eligible_items"], summary["recommendations"]) == (1, 20, 60)
    assert_same(get_lists_by_user(run.table), search_brute_force(users, items, 21, "cosine"))


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7", "123e4567-e89b-12d3-a456-426614174000", "商品", "é", "Z", "a", "", "😀", "\uffff"],
        [-(2**63), -1, 0, 2**53, 2**53 + 1, 2**63 - 1],
        [Decimal(value) for value in (2**64 - 1, 2**63, 10, 9, 0)],
    ],
    ids=["strings", "longs", "unsigned"],
)
def test_ids_are_unchanged_and_break_ties_in_any_partitioning(frame, session, batch_size, ids, join):
    shuffled = random.Random(0).sample(ids, len(ids))
    identical = frame(make_vector_table(shuffled, np.ones((len(ids), 3))))
    with batch_size(2):
        top = shortlist.recommend(
            identical.repartition(3) if session else identical,
            identical,
            k=len(ids) - 2,
            exclude=frame(make_pair_table({ids[0]: [ids[1]]})),
            join=join,
        )
        actual = get_lists_by_user(top)

    ascending = sorted(ids, key=lambda id_: id_.encode() if isinstance(id_, str) else id_)
    for user in ids:
        unseen = [id_ for id_ in ascending if (user, id_) != (ids[0], ids[1])]
        assert actual[user] == [(id_, 3) for id_ in unseen[: -2 if user != ids[0] else -1]]


def test_exclusions_of_every_size(frame, rng):
    items = make_vector_table(range(100_010), generate_vectors(rng, 100_010, 4))
    users = make_vector_table(range(5), np.tile(generate_vectors(rng, 1, 4), (5, 1)))
    top_ids = [id_ for id_, _ in search_brute_force(users[:1], items, 4)[0]]
    seen = {
        0: [*top_ids[:2], *top_ids[:2], -5, 10**9],
        1: top_ids[2:],
        2: range(100_010),
        3: range(100_000),
        77: [1],
    }
    narrow = make_pair_table(seen).cast(pa.schema({"user_id": pa.int32(), "item_id": pa.int32()}))
    actual = get_lists_by_user(shortlist.recommend(frame(users), frame(items), exclude=frame(narrow)))

    assert_same(actual, search_brute_force(users, items, 10, seen=seen))
    assert [len(actual[user]) for user in range(5)] == [10, 10, 0, 10, 10]


def test_exclusions_with_unknown_ids_are_rejected(frame):
    index, users = (
        Index.build(frame(make_vector_table([1, 2], [[1.0], [2.0]]))),
        frame(make_vector_table([1], [[1.0]])),
    )
    with pytest.raises(InputError, match=r"No row of the exclude table names an item.*\[8, 9\]"):
        index.run(users, exclude=frame(make_pair_table({1: [8, 9]})))
    with pytest.raises(
        InputError, match=r"No row of the exclude table names a user.*\['u5'\].*`exclude_user_column`"
    ):
        index.run(users, exclude=frame(make_pair_table({"u5": [2]})))
    assert get_lists_by_user(index.recommend(users, exclude=frame(make_pair_table({1: ["2"]})))) == {
        1: [(1, 1)]
    }


@pytest.mark.parametrize(("metric", "scale"), [("dot", 1e-25), ("dot", 1e25), ("euclidean", 1)])
def test_extreme_values_rank_as_in_float64(frame, rng, metric, scale, join):
    def draw_vectors(count):
        vectors = generate_vectors(rng, count, 7) * np.float32(scale)
        far_clusters = 1e5 * rng.integers(1, 4, size=(count, 1))
        return (vectors + far_clusters).astype(np.float32) if metric == "euclidean" else vectors

    vectors = draw_vectors(400)
    vectors[0] *= 1000
    vectors[1] = 0
    items, users = (
        make_vector_table(range(400), vectors),
        make_vector_table(range(30), np.vstack([draw_vectors(29), vectors[1:2]])),
    )
    top = shortlist.recommend(frame(users), frame(items), metric=metric, join=join, shard_mb=0.015)
    assert_same(get_lists_by_user(top), search_brute_force(users, items, 10, metric))


@pytest.mark.only("spark")
def test_users_from_a_nondeterministic_frame(spark, frame):
    all_users = spark.range(2000).withColumn("vector", F.array(F.lit(1.0), F.col("id").cast("double")))
    # Unlike rand(), which is seeded when the query is built, this differs between reads.
    users = all_users.where(F.expr("reflect('java.lang.Math', 'random')").cast("double") < 0.5)
    run = Index.build(frame(make_vector_table([1, 2], [[1, 0], [0, 1]]))).run(users, k=1)

    first, summary = get_lists_by_user(run.table), run.summary()
    assert get_lists_by_user(run.table) == first
    assert summary["users"] == summary["recommendations"] == len(first)
    assert 800 < len(first) < 1200


@pytest.mark.only("spark")
def test_exact_search_agrees_with_spark_als(frame, rng):
    ratings = pa.table(
        {"user": rng.integers(40, size=900), "item": rng.integers(90, size=900), "rating": rng.random(900)}
    )
    model = ALS(rank=6, maxIter=2, numUserBlocks=1, numItemBlocks=1, seed=0).fit(frame(ratings))
    expected = {row.user: row.recommendations for row in model.recommendForAllUsers(5).collect()}
    actual = get_lists_by_user(shortlist.recommend(model.userFactors, model.itemFactors, k=5, recall=1))

    assert actual.keys() == expected.keys()
    for user, entries in expected.items():
        assert actual[user] == [(item, pytest.approx(rating, rel=1e-5)) for item, rating in entries]


def test_unsupported_table_type_is_rejected():
    with pytest.raises(InputError, match=r"`items` must be .*Polars or Arrow table, not ndarray"):
        Index.build(np.eye(2))


def test_imports_load_neither_spark_nor_driver_libraries():
    script = """
import sys, shortlist
import shortlist.rules.tasks, shortlist.joins.sharded_tasks
import shortlist.engines.spark.worker, shortlist.engines.spark.sharing
assert not {"pydantic", "rich", "matplotlib", "pandas", "cyclopts"} & set(sys.modules)
shortlist.ArrayIndex, shortlist.recommend, shortlist.evaluate
assert "pyspark" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
