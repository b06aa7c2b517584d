"""Runs that would publish wrong lists, or delete valid ones, fail with a clear error and change nothing."""

import errno
import gc
import json
import os
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shortlist as api
from pipeline.oracle import (
    assert_input_error,
    assert_same,
    compute_exact_scores,
    generate_vectors,
    get_lists_by_user,
    make_pair_table,
    make_vector_table,
    read_all_files,
    read_published_lists,
    search_brute_force,
    select_top_k,
)
from shortlist import Index, InputError
from shortlist.dataflow.progress import Progress

spark_only = pytest.mark.only("spark")


@pytest.fixture
def job(shortlist, parquet, rng, tmp_path):
    """Input tables on disk, and a function that runs a command on them."""
    users = make_vector_table(range(50), generate_vectors(rng, 50, 4), "user_id", store=np.arange(50) % 3)
    items = make_vector_table(range(200), generate_vectors(rng, 200, 4), "item_id", store=np.arange(200) % 3)
    paths = {
        "users": parquet("users", users),
        "items": parquet("items", items),
        "output": tmp_path / "out/top",
    }

    def run_command(*extra, command="run", **changes):
        given = {role: path for role, path in (paths | changes).items() if path}
        return shortlist(
            command, *(part for role, path in given.items() for part in (f"--{role}", path)), *extra
        )

    return SimpleNamespace(
        users=users,
        items=items,
        run_command=run_command,
        output=paths["output"],
        index=tmp_path / "out/index",
    )


@pytest.fixture
def before_stage(monkeypatch):
    """Register an action to call before a named stage."""

    def register_action(name, action):
        stage = Progress.track_stage
        monkeypatch.setattr(
            Progress,
            "track_stage",
            lambda self, stage_name: (stage_name == name and action(), stage(self, stage_name))[1],
        )

    return register_action


def test_shrinkage_is_rejected_unless_max_shrink_allows_it(job, parquet, tmp_path):
    assert not job.run_command(index=job.index).status
    before = read_all_files(tmp_path / "out")
    audience, changed = parquet("audience", pa.table({"user_id": [7]})), parquet("changed", job.items[:2])
    unknown_users = parquet("strangers", pa.table({"user_id": [7, *range(100, 149)]}))
    rare = parquet("rare", job.users.set_column(2, "store", [[1] + [9] * 49]))
    assert_input_error(
        job.run_command(audience=audience, index=job.index),
        "1 users, 98% fewer than the 50",
        "--max-shrink 0.98",
    )
    assert_input_error(job.run_command("--match", "store=store", users=rare), "1 non-empty lists")
    assert_input_error(
        job.run_command(audience=unknown_users, fallback=parquet("best", job.items.select([0, 2]))),
        "1 users with a vector",
    )
    assert_input_error(job.run_command(items=changed), "2 items")
    assert_input_error(
        job.run_command(command="update-index", items=changed, index=job.index, output=None),
        "2 items, 99% fewer",
    )
    assert_input_error(
        job.run_command(exclude=parquet("empty", make_pair_table({1: [1]})[:0])),
        "no rows in the exclude table",
    )
    assert read_all_files(tmp_path / "out") == before

    assert not job.run_command("--max-shrink", 0.98, audience=audience).status
    assert list(read_published_lists(job.output)) == [7]


def test_run_date_is_compared_with_the_previous_date(job, parquet):
    few = parquet("few", job.users[:5])
    assert not job.run_command("--run-date", "2031-05-04").status
    assert_input_error(job.run_command("--run-date", "2031-05-05", users=few), "for 2031-05-04")
    assert not job.run_command("--run-date", "2030-01-01", users=few).status


def test_exclusions_are_counted(job, parquet, tmp_path):
    exclusions = parquet(
        "log", pa.table({"user_id": [1, 1, 2, 999, None, 3], "item_id": [5, 6, 999, 5, 5, None]})
    )
    assert not job.run_command(exclude=exclusions, summary=tmp_path / "summary.json").status
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["excluded_pairs"] == {"read": 6, "matched": 2, "dropped": 4}


def test_rules_without_effect_are_rejected(job, parquet):
    unmatched_users = parquet("elsewhere", job.users.set_column(2, "store", [["x"] * 50]))
    ungrouped = parquet("ungrouped", job.items.set_column(2, "store", [pa.nulls(200, pa.string())]))
    assert_input_error(
        job.run_command("--match", "store=store", users=unmatched_users), "would leave every list empty"
    )
    assert_input_error(
        job.run_command("--cap", 1, "--cap-by", "store", items=ungrouped), "--cap would do nothing"
    )
    assert_input_error(job.run_command(exclude=parquet("log", make_pair_table({999: [1]}))), "names a user")
    assert_input_error(
        job.run_command(audience=parquet("audience", pa.table({"user_id": [999]}))),
        "every list would be empty",
    )
    assert_input_error(job.run_command("--min-score", 1e9), "Every list is empty")
    assert not job.output.exists()


def test_a_cap_on_an_array(job, parquet):
    genres = [["drama", f"genre {n % 7}"][: 1 + n % 2] for n in range(200)]
    assert not job.run_command(
        "--cap", 2, "--cap-by", "genres", items=parquet("films", job.items.append_column("genres", [genres]))
    ).status
    assert {len(top) for top in read_published_lists(job.output).values()} == {2}


def test_index_stores_its_column_names(job, session, frame, parquet):
    items = job.items.append_column("sku", [np.arange(200)[::-1]])
    Index.build(frame(items), item_id_column="sku").save(job.index)
    top = Index.load(session, job.index).recommend(
        frame(job.users), items=frame(items), item_filter="store = 0"
    )
    assert all((199 - sku) % 3 == 0 for entries in get_lists_by_user(top).values() for sku, _ in entries)
    result = job.run_command(
        command="update-index", items=parquet("today", items), index=job.index, output=None
    )
    assert "0 added, 0 changed, 0 deleted" in " ".join(result.out.split())


def test_rejected_rows_are_in_the_saved_index_and_the_summary(job, frame):
    def nullify_first_vector(rows):
        return frame(
            rows.set_column(
                1, "vector", [pa.array([None, *rows["vector"].to_pylist()[1:]], rows["vector"].type)]
            )
        )

    index = Index.build(nullify_first_vector(job.items), max_invalid=0.1)
    index.save(job.index)
    assert pq.read_table(job.index / "v1/rejects").to_pylist() == [
        {"table": "items", "id": "0", "reason": "null vector"}
    ]
    summary = index.run(nullify_first_vector(job.users), max_invalid=0.1).summary()
    assert summary["rejected"] == {"items": {"null vector": 1}, "users": {"null vector": 1}}
    assert (summary["users_read"], summary["users"]) == (50, 49)


def drop_rows(directory):
    for file in directory.glob("*.parquet"):
        pq.write_table(pq.read_table(file)[1:], file)
    for checksum in directory.glob(".*.crc"):
        checksum.unlink()


@pytest.mark.parametrize(
    "damage",
    [
        lambda version: drop_rows(version / "buckets"),
        lambda version: drop_rows(version / "items"),
        lambda version: max((version / "buckets").glob("*.parquet"), key=os.path.getsize).unlink(),
        lambda version: (version / "model.npz").write_bytes((version / "model.npz").read_bytes()[:500]),
        lambda version: (version / "model.npz").unlink(),
        lambda version: (version / "manifest.json").write_text('{"format_version": 1}'),
        lambda version: (version / "manifest.json").write_text("[]"),
    ],
    ids=["bucket rows", "item rows", "a file", "model", "no model", "manifest fields", "manifest"],
)
def test_damaged_index_is_rejected(job, damage):
    assert not job.run_command(command="build-index", index=job.index, output=None).status
    damage(job.index / "v1")
    assert_input_error(
        job.run_command(command="recommend", index=job.index, items=None), "is damaged", "build-index"
    )


def test_a_version_that_is_pruned_while_it_is_opened(job, monkeypatch):
    from shortlist.indexing.versions import VersionStore

    assert not job.run_command(command="build-index", index=job.index, output=None).status
    opened = VersionStore.open_version
    monkeypatch.setattr(
        VersionStore,
        "open_version",
        lambda *arguments: (opened(*arguments), shutil.rmtree(job.index / "v1"))[0],
    )
    assert_input_error(job.run_command(command="recommend", index=job.index, items=None), "pruned")


def test_tagged_version_is_retained_until_its_hold_is_released(job, parquet):
    def build_tagged_version(tag, items):
        retention_options = ["--index-tag", tag, "--hold-for", "recommend", "--keep-versions", 1]
        assert not job.run_command(
            *retention_options, command="build-index", items=parquet(tag, items), index=job.index, output=None
        ).status

    build_tagged_version("monday", job.items[:150])
    build_tagged_version("tuesday", job.items[50:])
    assert not job.run_command(
        "--index-tag", "monday", command="recommend", index=job.index, items=None
    ).status
    assert_same(read_published_lists(job.output), search_brute_force(job.users, job.items[:150], 10))
    build_tagged_version("wednesday", job.items)
    assert sorted(path.name for path in job.index.glob("v*")) == ["v2", "v3"]


@pytest.mark.parametrize("rows", [20, 50])
def test_users_rewritten_during_the_run(job, parquet, before_stage, rng, rows):
    before_stage(
        "Searching and writing",
        lambda: parquet("users", make_vector_table(range(rows), generate_vectors(rng, rows, 4), "user_id")),
    )
    assert_input_error(job.run_command(index=job.index), "users")
    assert not job.output.exists()
    assert not list(job.index.glob("v*"))


@pytest.mark.parametrize(
    ("error", "status"), [(OSError(errno.ENOSPC, "No space left on device"), 2), (KeyboardInterrupt(), 130)]
)
def test_full_disk_or_interrupt_leaves_no_files(job, tmp_path, monkeypatch, error, status):
    from shortlist.storage.locations import Location

    def raise_error(*arguments):
        raise error

    assert not job.run_command(index=job.index).status
    before = read_all_files(tmp_path)
    monkeypatch.setattr(Location, "write_json", raise_error)
    result = job.run_command(index=job.index)
    assert (result.status, read_all_files(tmp_path)) == (status, before)
    assert str(error) in result.err.splitlines()[-1]


@pytest.mark.parametrize("option", ["summary", "report"])
def test_unwritable_auxiliary_file_is_rejected_before_any_work(job, tmp_path, option):
    (tmp_path / "file").touch()
    result = job.run_command(**{option: tmp_path / "file" / "inside"})
    assert_input_error(result, f"--{option}", "cannot be written")
    assert not job.output.exists()


def test_paths_may_contain_colons(job, tmp_path):
    directory = tmp_path / "2031-05-04T03:00 [a]"
    (directory / "users").mkdir(parents=True)
    pq.write_table(job.users, directory / "users/part 03:00.parquet")
    pq.write_table(job.items, directory / "items.parquet")
    (directory / "a:sibling").touch()
    paths = {
        "users": directory / "users",
        "items": directory / "items.parquet",
        "index": directory / "in:dex",
    }
    for _ in range(2):
        assert not job.run_command(**paths, output=directory / "top:10").status
    assert_same(
        get_lists_by_user(pq.read_table(directory / "top:10")), search_brute_force(job.users, job.items, 10)
    )


def test_partition_readers_skip_the_staging_directory(job, spark, monkeypatch, tmp_path):
    from shortlist.storage.staging import StagingDirectory

    counts, replace = [], StagingDirectory.replace
    assert not job.run_command(output=tmp_path / "recs/dt=2031-05-03").status

    def count_rows_and_replace(*arguments):
        counts.append(
            (spark.read.parquet(str(tmp_path / "recs")).count(), len(pq.read_table(tmp_path / "recs")))
        )
        replace(*arguments)

    monkeypatch.setattr(StagingDirectory, "replace", count_rows_and_replace)
    assert not job.run_command(output=tmp_path / "recs/dt=2031-05-04").status
    assert counts == [(50, 50)]


def test_output_extension_of_another_format_is_rejected(job, tmp_path):
    assert_input_error(job.run_command(output=tmp_path / "top.csv"), "top.csv", "--format")
    assert not (tmp_path / "top.csv").exists()


@spark_only
def test_an_undated_run_on_dated_delta_with_column_mapping(job, spark):
    spark.conf.set("spark.databricks.delta.properties.defaults.columnMapping.mode", "name")
    try:
        assert not job.run_command("--format", "delta", "--run-date", "2031-05-04").status
    finally:
        spark.conf.unset("spark.databricks.delta.properties.defaults.columnMapping.mode")
    assert not list(job.output.glob("run_date=*"))
    assert_input_error(job.run_command("--format", "delta"), "--run-date")


def test_row_group_larger_than_the_heap_is_read_in_batches(job, engine, monkeypatch):
    if engine == "spark":
        monkeypatch.setattr("shortlist.engines.spark.engine.get_executor_heap_bytes", lambda spark: 300)
    assert not job.run_command().status
    assert_same(read_published_lists(job.output), search_brute_force(job.users, job.items, 10))


@pytest.mark.only("local")
def test_match_on_many_values_uses_linear_memory(frame, rng):
    tags = rng.integers(20_000, size=(100_000, 8))
    items = frame(
        make_vector_table(range(100_000), vectors := generate_vectors(rng, 100_000, 4), tags=tags.tolist())
    )
    users = make_vector_table(range(20), user_vectors := generate_vectors(rng, 20, 4), tag=tags[:20, 0])
    tracemalloc.start()
    found = get_lists_by_user(api.recommend(frame(users), items, match="tag=tags"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # One bit for each item and value would take 250 MB.
    expected = select_top_k(
        range(100_000),
        compute_exact_scores(user_vectors[3], vectors),
        10,
        allowed=(tags == tags[3, 0]).any(axis=1),
    )
    assert_same({3: found[3]}, {3: expected})


@spark_only
def test_packed_indexes_are_freed_and_results_outlive_them(frame, rng, pytestconfig):
    from pyspark import SparkFiles

    if pytestconfig.option.spark == "connect":
        pytest.skip("A Connect server keeps a session's files until it ends.")

    def list_packed_files():
        gc.collect()
        return set(Path(SparkFiles.getRootDirectory()).glob("shortlist-*"))

    items, users, earlier = (
        make_vector_table(range(9_000), generate_vectors(rng, 9_000, 16)),
        make_vector_table(range(9), generate_vectors(rng, 9, 16)),
        list_packed_files(),
    )
    top = api.recommend(frame(users), frame(items)).where("user_id >= 0")
    assert list_packed_files() <= earlier
    index = Index.build(frame(items))
    index.recommend(frame(users))
    assert len(list_packed_files() - earlier) == 1
    del index
    assert list_packed_files() <= earlier
    assert_same(get_lists_by_user(top), search_brute_force(users, items, 10))


@spark_only
def test_evaluate_computes_a_lazy_table_once(frame, tmp_path):
    reads = tmp_path / "reads"

    def count_reads(batches):
        with reads.open("a") as exclusions:
            exclusions.write("x")
        yield from batches

    lists = frame(pa.table({"user_id": [1], "recommendations": [[7, 8]]}))
    result = api.evaluate(lists.mapInArrow(count_reads, lists.schema), frame(make_pair_table({1: [8]})), k=2)
    assert (result["precision"], reads.read_text()) == (0.5, "x")


def test_index_shrinkage_error_names_the_keyword(job, frame):
    Index.build(frame(job.items)).save(job.index)
    with pytest.raises(InputError, match=r"pass max_shrink=0\.99"):
        Index.build(frame(job.items[:2])).save(job.index)
