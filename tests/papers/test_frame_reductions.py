import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

from shortlist.errors import InputError
from shortlist.reductions import Reduction
from shortlist.spark.reductions import reduce_tables

ITEMS = np.random.default_rng(0).normal(size=(30, 5)).astype(np.float32)
USERS = np.random.default_rng(1).normal(size=(4, 5))


def collect_matrix(frame):
    return np.array([row.vector for row in sorted(frame.collect())])


@pytest.mark.parametrize(
    ("source", "target"), [("dot", "euclidean"), ("euclidean", "cosine"), ("cosine", "dot")]
)
def test_tables_are_reduced_as_arrays_are(spark, source, target):
    items = spark.createDataFrame(enumerate(ITEMS.tolist()), "item_id int, embedding array<float>")
    users = spark.createDataFrame(zip("abcd", map(Vectors.dense, USERS), strict=True), ["id", "features"])
    expected = Reduction.fit(ITEMS, source, target)

    reduced = reduce_tables(users, items, source, target)

    assert reduced.users.dtypes == [("id", "string"), ("vector", "array<double>")]
    np.testing.assert_array_equal(collect_matrix(reduced.users), expected.queries(USERS))
    np.testing.assert_array_equal(collect_matrix(reduced.items), expected.items(ITEMS))


def test_zero_items_under_cosine_are_rejected_by_id(spark):
    table = spark.createDataFrame([("a", [1.0, 0.0]), ("b", [0.0, 0.0])], "id string, vector array<double>")
    with pytest.raises(InputError, match=r"zero.*\['b'\]"):
        reduce_tables(table, table, "cosine", "dot")


def test_rejected_rows_do_not_reach_the_reduction(spark):
    rows = [(1, [3.0, 4.0]), (2, [0.0, 3.0]), (3, None), (4, [90.0, 0.0, 0.0])]
    table = spark.createDataFrame(rows, "id int, vector array<double>")

    reduced = reduce_tables(table, table, "dot", "cosine", max_invalid=0.5)

    assert reduced.items.where(reduced.items.vector[0] > 1).collect() == [(2, [4, 0, 3])]
