"""The Python API on paths, and its publishing."""

import json
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.oracle import (
    assert_same,
    generate_vectors,
    get_lists_by_user,
    make_pair_table,
    make_vector_table,
    read_all_files,
    read_published_lists,
    search_brute_force,
)
from shortlist import Index, InputError, evaluate, recommend

RNG = np.random.default_rng(0)
USERS = make_vector_table(range(20), generate_vectors(RNG, 20, 4), "user_id")
ITEMS = make_vector_table(range(50), generate_vectors(RNG, 50, 4), "item_id", in_stock=np.arange(50) % 2 == 0)
SEEN = {3: list(range(25))}


@pytest.fixture(autouse=True)
def write_inputs(tmp_path):
    for name, rows in {"users": USERS, "items": ITEMS, "seen": make_pair_table(SEEN)}.items():
        pq.write_table(rows, tmp_path / name)


def test_paths_and_tables_are_mixed(engine, frame, tmp_path):
    exclude = [tmp_path / "seen", frame(make_pair_table({4: [1, 2]}))]
    result = recommend(tmp_path / "users", str(tmp_path / "items"), exclude=exclude, k=3)
    assert isinstance(result, pa.Table) == (engine == "local")
    assert_same(get_lists_by_user(result), search_brute_force(USERS, ITEMS, 3, seen=SEEN | {4: [1, 2]}))


def test_output_is_published_and_the_summary_is_returned(engine, session, tmp_path):
    paths = {"output": tmp_path / "top", "summary": tmp_path / "run.json", "report": tmp_path / "run.html"}
    expected = search_brute_force(USERS, ITEMS, 10)
    summary = recommend(
        USERS, tmp_path / "items", engine=engine, truth=make_pair_table({0: range(50)}), **paths
    )
    assert_same(read_published_lists(tmp_path / "top"), expected)
    assert (summary["engine"], summary["users"], summary["precision"]) == (engine, 20, 1)
    assert json.loads(paths["summary"].read_text())["output"] == str(tmp_path / "top")
    assert "<html" in paths["report"].read_text()


@pytest.mark.only("spark")
def test_catalog_name_selects_the_active_session(engine, frame, session):
    frame(ITEMS).write.saveAsTable("python_api_items")
    try:
        assert_same(
            get_lists_by_user(recommend(USERS, "table:python_api_items")),
            search_brute_force(USERS, ITEMS, 10),
        )
    finally:
        session.sql("DROP TABLE python_api_items")


@pytest.mark.spark
@pytest.mark.parametrize(
    ("transform", "sign", "user_count", "is_scan"),
    [
        (lambda users: users.select("vector", "user_id").alias("selected"), 1, 20, True),
        (lambda users: users.where("user_id < 7"), 1, 7, False),
        (lambda users: users.selectExpr("user_id", "transform(vector, x -> -x) AS vector"), -1, 20, False),
    ],
)
def test_only_a_plain_scan_is_read_from_its_files(
    spark, tmp_path, pytestconfig, monkeypatch, transform, sign, user_count, is_scan
):
    path = (tmp_path / "users").rename(tmp_path / "100% of users")
    users = transform(spark.read.parquet(str(path)))
    index = Index.build(ITEMS)
    if is_scan and pytestconfig.option.spark != "connect":  # The driver counts and samples without Spark.
        monkeypatch.delattr("shortlist.engines.spark.frame.SparkFrame._sample_lowest_hashes")
    result = index.recommend(users, k=3)
    path.unlink()
    vectors = sign * np.array(USERS["vector"].to_pylist())[:user_count]
    expected = search_brute_force(make_vector_table(range(user_count), vectors), ITEMS, 3)
    assert_same(get_lists_by_user(result), expected)


@pytest.mark.spark
def test_index_outlives_the_files_of_its_dataframe(spark, tmp_path):
    index = Index.build(spark.read.parquet(str(tmp_path / "items")))
    (tmp_path / "items").unlink()
    result = index.recommend(USERS, item_filter="in_stock", k=3)
    assert_same(get_lists_by_user(result), search_brute_force(USERS, ITEMS.filter(ITEMS["in_stock"]), 3))


def test_failed_check_leaves_the_output_unchanged(tmp_path):
    index = Index.build(tmp_path / "items")
    run = index.run(USERS, output=tmp_path / "top")
    assert (run.table, run.summary()["users"]) == (None, 20)
    files = read_all_files(tmp_path / "top")
    with pytest.raises(InputError, match="max_shrink"):
        index.recommend(USERS[:2], output=tmp_path / "top")
    with pytest.raises(InputError, match="users > 20"):
        index.recommend(USERS, output=tmp_path / "top", require="users > 20")
    assert read_all_files(tmp_path / "top") == files
    assert evaluate(tmp_path / "top", baseline=index.recommend(USERS))["overlap"] == 1


def test_similar_items_are_published_for_a_date(tmp_path):
    index = Index.build(ITEMS)
    index.similar_items(output=tmp_path / "similar", run_date=date(2031, 5, 4))
    assert pq.read_table(tmp_path / "similar/run_date=2031-05-04").equals(index.similar_items())


@pytest.mark.parametrize("option", ["output", "summary"])
def test_loaded_index_is_not_overwritten(tmp_path, option):
    Index.build(ITEMS).save(tmp_path / "index")
    files = read_all_files(tmp_path / "index")
    with pytest.raises(InputError, match=option):
        Index.load(tmp_path / "index").recommend(USERS, **{option: tmp_path / "index" / "top"})
    assert read_all_files(tmp_path / "index") == files


def test_rule_rejects_an_item_file_that_changed_after_the_build(tmp_path):
    index = Index.build(tmp_path / "items")
    assert index.run(USERS, item_filter="in_stock").summary()["eligible_items"] == 25
    pq.write_table(ITEMS[:7], tmp_path / "items")
    with pytest.raises(InputError, match="changed"):
        index.recommend(USERS, item_filter="in_stock")


def test_publishing_keyword_needs_an_output():
    with pytest.raises(InputError, match="`require` has no effect without `output`"):
        recommend(USERS, ITEMS, require="users > 0")


@pytest.mark.parametrize("convert", [pa.table, pa.Table.to_pandas])
def test_result_keeps_the_row_order_of_the_users_on_several_threads(convert):
    rng = np.random.default_rng(1)
    ids = rng.permutation(100_000)
    vectors = pa.FixedSizeListArray.from_arrays(rng.normal(size=4 * len(ids)), 4)
    users = pa.Table.from_batches(pa.table({"user_id": ids, "vector": vectors}).to_batches(5_000))
    result = recommend(convert(users), ITEMS, k=1, threads=4)
    assert np.array_equal(np.asarray(result["user_id"]), ids)
