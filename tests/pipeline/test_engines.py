"""Which engine runs, and what the local single_threaded does without Spark."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from deltalake import write_deltalake

import shortlist as api
from pipeline.oracle import (
    assert_input_error,
    assert_same,
    generate_vectors,
    get_lists_by_user,
    make_pair_table,
    make_vector_table,
    read_published_lists,
    search_brute_force,
)
from shortlist import Index
from shortlist.errors import InputError


@pytest.fixture
def tables(rng):
    users = make_vector_table([f"user {n}" for n in range(30)], generate_vectors(rng, 30, 4), "user_id")
    return users, make_vector_table(
        range(100), generate_vectors(rng, 100, 4), "item_id", tags=[["a", "b"], ["b", "a"]] * 50
    )


@pytest.fixture
def run_job(command, parquet, tables, tmp_path):
    def run_command(*options):
        paths = [
            "--users",
            parquet("users", tables[0]),
            "--items",
            parquet("items", tables[1]),
            "--output",
            tmp_path / "top",
        ]
        result = command("run", *paths, "--summary", tmp_path / "summary.json", *options)
        return result if result.status else json.loads((tmp_path / "summary.json").read_text())

    return run_command


def test_auto_engine_starts_spark_for_unsupported_features(spark, run_job, tables, tmp_path, monkeypatch):
    monkeypatch.delenv("PYSPARK_SUBMIT_ARGS", raising=False)
    assert run_job()["engine"] == "local"
    summary = run_job("--item-filter", "tags[0] = 'a'")
    assert (summary["engine"], "tags[0]" in summary["engine_reason"]) == ("spark", True)
    assert_same(read_published_lists(tmp_path / "top"), search_brute_force(tables[0], tables[1][::2], 10))
    assert_input_error(run_job("--join", "sharded", "--engine", "local"), "Only Spark has the sharded join")
    assert_input_error(run_job("--exclude", "table:seen", "--engine", "local"), "Only Spark has a catalog")
    monkeypatch.setenv("PYSPARK_SUBMIT_ARGS", "pyspark-shell")
    assert run_job()["engine_reason"] == "PYSPARK_SUBMIT_ARGS is set."


def test_delta_with_deletion_vectors_and_mapped_columns_is_read_locally(
    to_spark, spark, command, parquet, tables, tmp_path
):
    settings = {"delta.enableDeletionVectors": "true", "delta.columnMapping.mode": "name"}
    to_spark(tables[1]).write.format("delta").options(**settings).save(str(tmp_path / "items"))
    spark.sql(f"DELETE FROM delta.`{tmp_path / 'items'}` WHERE item_id >= 50")
    paths = [
        "--users",
        parquet("users", tables[0]),
        "--items",
        tmp_path / "items",
        "--output",
        tmp_path / "top",
    ]
    assert not command("run", *paths, "--engine", "local").status
    assert_same(read_published_lists(tmp_path / "top"), search_brute_force(tables[0], tables[1][:50], 10))


def test_the_demo_needs_neither_java_nor_pyspark_and_opens_no_port(tmp_path):
    script = """
import socket, sys
sys.modules["pyspark"] = socket.socket.bind = None
from shortlist.cli import main
sys.exit(main(["demo"]))
"""
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(("PYSPARK", "JAVA", "SPARK"))
    }
    process = subprocess.run(
        [sys.executable, "-c", script],
        env=inherited | {"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "blues-fan-1 blues-" in " ".join(process.stdout.split())


def test_results_are_independent_of_thread_count(rng):
    users = make_vector_table(range(40_000), generate_vectors(rng, 40_000, 8))
    items = make_vector_table(range(9_000), generate_vectors(rng, 9_000, 8))
    single_threaded, multithreaded = (
        api.recommend(users, items, recall=0.8, search="buckets", threads=threads) for threads in (1, 5)
    )
    assert single_threaded.equals(multithreaded)
    assert single_threaded["user_id"].equals(users["id"])


@pytest.mark.parametrize(
    ("convert", "frame_type"),
    [(pa.Table.to_pandas, pd.DataFrame), (pl.from_arrow, pl.DataFrame), (lambda rows: rows, pa.Table)],
    ids=["pandas", "polars", "arrow"],
)
def test_result_has_the_input_frame_type(tables, convert, frame_type):
    seen = {"user 1": list(range(50))}
    top = api.recommend(*map(convert, tables), exclude=convert(make_pair_table(seen)))
    assert isinstance(top, frame_type)
    assert_same(get_lists_by_user(pa.table(top)), search_brute_force(*tables, 10, seen=seen))
    assert isinstance(Index.build(convert(tables[1])).similar_items(k=2), frame_type)
    assert api.evaluate(top, baseline=top)["identical_lists"] == 1


def test_recommend_accepts_pandas_index_ids(tables):
    """Ids in the index, a column that Arrow cannot hold, and a frame that is changed after the build."""
    users, items = (rows.to_pandas().set_index(rows.column_names[0]) for rows in tables)
    items = items.assign(notes=[1, "a"] * 50, in_stock=np.arange(100) < 50)
    index = Index.build(items)
    items["in_stock"] = False
    assert_same(
        get_lists_by_user(pa.table(index.recommend(users, item_filter="in_stock"))),
        search_brute_force(tables[0], tables[1][:50], 10),
    )


def test_an_index_serves_tables_of_the_other_engine(to_spark, tables):
    users, items = tables
    expected = search_brute_force(users, items[:50], 10)
    assert_same(
        get_lists_by_user(Index.build(items).recommend(to_spark(users), item_filter="item_id < 50")), expected
    )
    top = Index.build(to_spark(items)).recommend(users, item_filter="item_id < 50")
    assert isinstance(top, pa.Table)
    assert_same(get_lists_by_user(top), expected)


def test_json_lines_with_copied_columns(shortlist, parquet, tables, tmp_path):
    users = tables[0].append_column("note", [[None, 'a "b"\n商'] * 15])
    paths = [
        "--users",
        parquet("users", users),
        "--items",
        parquet("items", tables[1]),
        "--output",
        tmp_path / "top",
    ]
    assert not shortlist(
        "run", *paths, "--format", "jsonl", "--item-columns", "tags", "--user-columns", "note"
    ).status
    rows = [
        json.loads(line)
        for file in (tmp_path / "top").glob("part-*")
        for line in file.read_bytes().splitlines()
    ]
    assert_same(get_lists_by_user(pa.Table.from_pylist(rows)), search_brute_force(*tables, 10))
    assert {row["user_id"]: row["note"] for row in rows} == dict(
        zip(*(users[n].to_pylist() for n in (0, 2)), strict=True)
    )
    assert all(entry["tags"][entry["item_id"] % 2] == "a" for row in rows for entry in row["recommendations"])


@pytest.mark.parametrize("feature", ["typeWidening", "variantShredding", "futureFeature"])
def test_unsupported_delta_features_start_spark(command, tables, tmp_path, monkeypatch, feature):
    def start_spark(options, reason, is_command):
        raise InputError(f"Spark was started. {reason}")

    write_deltalake(tmp_path / "items", tables[1])
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": [feature], "writerFeatures": [feature]}
    (tmp_path / f"items/_delta_log/{1:020}.json").write_text(json.dumps({"protocol": protocol}))
    monkeypatch.setattr("shortlist.workflows.engine_selection.get_spark_reason", lambda options: None)
    monkeypatch.setattr("shortlist.workflows.engine_selection.start_spark", start_spark)
    result = command("build-index", "--items", tmp_path / "items", "--index", tmp_path / "index")
    assert_input_error(result, "Spark was started", feature)


def test_in_memory_calls_do_not_import_fcntl():
    script = """
import sys
sys.modules["fcntl"] = None
import pyarrow as pa, shortlist
rows = pa.table({"id": [1, 2], "vector": [[1.0, 0.0], [0.0, 1.0]]})
print(shortlist.recommend(rows, rows, k=1).num_rows)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout.strip() == "2", process.stderr
