"""Every form of an embedding table gives the same ids and values."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shortlist.columnar.arrays import as_lists
from shortlist.columnar.ids import compute_hashes
from shortlist.dataflow.table import Table
from shortlist.inputs.columns import select_pair_columns
from shortlist.inputs.embeddings import open_embeddings
from shortlist.inputs.tables import open_table
from shortlist.options import RunOptions

IDS = np.arange(100, 130)
VECTORS = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
VECTORS[::4, 1] = 0


def make_table(vectors=None, **extra):
    return pa.table({"id": IDS, "features": as_lists(VECTORS) if vectors is None else vectors, **extra})


def read_items(engine, path, **options):
    embeddings = open_embeddings(open_table(engine, str(path), "items"), "item", RunOptions(**options))
    embeddings.compute_profile(10_000)
    embeddings.validate_rows()
    return embeddings


def assert_vectors_equal(embeddings, vectors=VECTORS):
    decoded = embeddings.decoder.decode(embeddings.sample)
    ids = np.array(embeddings.sample["id"].to_pylist(), dtype=np.int64)[decoded.counts > 0]
    assert (embeddings.valid_row_count, embeddings.dimension) == vectors.shape
    np.testing.assert_array_equal(np.sort(ids), IDS)
    np.testing.assert_array_equal(decoded.vectors[np.argsort(ids)], vectors)


def make_pandas_frame():
    return pd.DataFrame({"id": IDS, "features": list(VECTORS)})


def write_many_files(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    (path / "0 empty.parquet").touch()
    for row in range(40):  # The last ten files have no rows.
        pq.write_table(make_table().slice(row, 1), path / f"{row}.parquet")


UNUSED_COLUMNS = {
    "nanoseconds": pa.array(IDS, pa.timestamp("ns")),
    "clock": pa.array(IDS, pa.time64("us")),
    "wait": pa.array(IDS, pa.duration("s")),
    "half": pa.array(IDS.astype(np.float16)),
    "nothing": pa.nulls(30),
    "token": pa.array([b"0123456789abcdef"] * 30, pa.uuid()),
    "nested": pa.array([{"at": 1}] * 30, pa.struct([("at", pa.timestamp("ns"))])),
    "genre": pa.array(["a", "b"] * 15).dictionary_encode(),
    "tags": pa.array([["a"]] * 30),
}

WRITERS = {
    "double": lambda path: pq.write_table(make_table(as_lists(VECTORS.astype(np.float64))), path),
    "large list": lambda path: pq.write_table(
        make_table(as_lists(VECTORS).cast(pa.large_list(pa.float32()))), path
    ),
    "fixed-size list": lambda path: pq.write_table(
        make_table(as_lists(VECTORS).cast(pa.list_(pa.float32(), 3))), path
    ),
    "unsigned ids": lambda path: pq.write_table(
        make_table().set_column(0, "id", [IDS.astype(np.uint64)]), path
    ),
    "extra columns": lambda path: pq.write_table(make_table(**UNUSED_COLUMNS), path),
    "pandas index": lambda path: (
        make_pandas_frame().rename(columns={"id": "sku"}).iloc[IDS * 7 % 30].to_parquet(path)
    ),
    "pandas id as index": lambda path: make_pandas_frame().set_index("id").to_parquet(path),
    "polars": lambda path: pl.DataFrame({"item_id": IDS, "embedding": VECTORS}).write_parquet(path),
    "dots and spaces": lambda path: pq.write_table(
        make_table().rename_columns(["Item ID", "model.v2 `x`"]), path
    ),
    "partition directories": lambda path: pq.write_to_dataset(
        make_table(day=IDS % 2), path, partition_cols=["day"]
    ),
    "many files": write_many_files,
}


@pytest.mark.parametrize("form", WRITERS)
def test_parquet_from_other_tools(runner, tmp_path, form):
    path = tmp_path / "my items [v1] {a,b}* 50%"
    WRITERS[form](path)
    assert_vectors_equal(read_items(runner, path))


def test_dense_and_sparse_ml_vectors(spark, runner, tmp_path):
    from pyspark.ml.linalg import Vectors

    vectors = [
        Vectors.sparse(3, [0, 2], row[[0, 2]].tolist()) if row[1] == 0 else Vectors.dense(row)
        for row in VECTORS
    ]
    rows = [*zip(IDS.tolist(), vectors, strict=True), (1, None)]
    spark.createDataFrame(rows, ["id", "features"]).write.parquet(str(tmp_path / "items"))
    embeddings = read_items(runner, tmp_path / "items", max_invalid=0.1)
    assert_vectors_equal(embeddings)
    assert embeddings.rejected_counts == {"null vector": 1}


@pytest.mark.parametrize("dimension", [1, 4096])
def test_extreme_dimensions(runner, tmp_path, dimension):
    vectors = np.random.default_rng(1).normal(size=(30, dimension)).astype(np.float32)
    pq.write_table(make_table(as_lists(vectors)), tmp_path / "items")
    assert_vectors_equal(read_items(runner, tmp_path / "items"), vectors)


def test_column_options_are_case_insensitive(runner, tmp_path):
    pq.write_table(
        make_table(as_lists(-VECTORS), item_id=IDS * 0, Other=as_lists(VECTORS)), tmp_path / "items"
    )
    assert_vectors_equal(
        read_items(runner, tmp_path / "items", item_id_column="ID", item_vector_column="other")
    )


def test_sample_has_the_lowest_spark_hashes(spark, runner, tmp_path):
    ids = np.random.default_rng(0).permutation(5_000).astype(np.int32)
    pq.write_table(
        pa.table({"id": ids, "v": as_lists(ids[:, None] * 1.0)}), tmp_path / "items", row_group_size=70
    )
    embeddings = open_embeddings(open_table(runner, str(tmp_path / "items"), "items"), "item", RunOptions())
    embeddings.compute_profile(50)
    expected = spark.sql(
        "SELECT id FROM range(5000) ORDER BY xxhash64(cast(id AS string)) LIMIT 50"
    ).collect()
    assert (
        embeddings.sample["id"].to_pylist()
        == embeddings.get_sample_vectors()[:, 0].tolist()
        == [row.id for row in expected]
    )


def test_string_hashes_match_spark(to_spark):
    texts = pa.table({"text": [("aé商😀 0123456789" * 9)[:length] for length in range(120)]})
    expected = dict(to_spark(texts).selectExpr("text", "xxhash64(text)").collect())
    assert compute_hashes(texts["text"][3:]).tolist() == [
        expected[text] for text in texts["text"][3:].to_pylist()
    ]


@pytest.mark.parametrize(
    ("names", "given", "known", "expected"),
    [
        (["item_id", "user_id"], None, None, ("user_id", "item_id")),
        (["userId", "movieId", "rating", "timestamp"], None, "movieId", ("userId", "movieId")),
        (["id", "User ID", "item"], None, "id", ("User ID", "item")),
        (["item_id", "customer"], None, None, ("customer", "item_id")),
        (["user_id", "session_id", "film", "rating"], None, None, ("user_id", "film")),
        (["user_id", "item_id", "sku"], None, "SKU", ("user_id", "sku")),
        (["a", "b"], "B", None, ("b", "a")),
    ],
)
def test_pair_columns(names, given, known, expected):
    table = Table("seen", lambda: pa.schema(dict.fromkeys(names, pa.int32())), read=None)
    assert select_pair_columns(table, "exclude", (given, None), (None, known)) == expected
