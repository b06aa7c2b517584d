"""Drivers that are killed, overlap, or have their inputs changed. Executors die in `test_cluster`."""

import json
import sys
from datetime import date
from itertools import count, groupby

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from integration.cluster import kill_tree, running, spark_environment, wait_for
from integration.drivers import (
    add_version,
    is_driver_killed,
    kill_at_step,
    measure_run,
    publish,
    run_command,
    start_driver,
)
from integration.nightly import Tables, read
from shortlist.dataflow.progress import Progress
from shortlist.engines.local.engine import LocalEngine
from shortlist.indexing.versions import VersionStore
from shortlist.publishing.output import OutputDirectory
from shortlist.publishing.record import read_summary
from shortlist.storage.locations import Location

pytestmark = pytest.mark.integration
both_formats = pytest.mark.parametrize("format", ["parquet", "delta"])
MONDAY, TUESDAY = date(2026, 3, 2), date(2026, 3, 3)
LOCAL = LocalEngine()


def read_values(path):
    """The values in a published table, by run date."""
    found = {}
    for row in read(path).to_pylist():
        found.setdefault(row.get("run_date"), []).append(row["value"])
    return found


@pytest.mark.parametrize(("format", "run_date"), [("parquet", None), ("parquet", MONDAY), ("delta", MONDAY)])
def test_a_driver_killed_at_each_step_of_publishing(tmp_path, format, run_date):
    """With a date, each run is a backfill, and the later date must never change."""
    path = tmp_path / "output"
    options = {"format": format, "run_date": run_date}
    if run_date:
        publish(LOCAL, path, -1, format=format, run_date=TUESDAY)
    publish(LOCAL, path, 0, **options)
    latest = 0
    outcomes = []
    for step in count(1):
        was_killed = is_driver_killed(None, kill_at_step, step, publish, path, step, **options)
        absent = not (path / f"run_date={run_date}" if run_date else path).exists()
        output = OutputDirectory.claim(Location.local(path), **options)  # The next run's first step.

        found = read_values(path)
        assert found.pop(TUESDAY, None) == ([-1] * 4 if run_date else None)
        assert found in ({run_date: [latest] * 4}, {run_date: [step] * 4})
        assert list(tmp_path.iterdir()) == [path]
        latest = found[run_date][0]
        assert read_summary(output.find_previous().record) == {"value": latest}
        outcomes.append("restored" if absent else "new" if latest == step else "old")
        if not was_killed:
            break
    between = ["restored"] if format == "parquet" else []
    assert [outcome for outcome, _ in groupby(outcomes)] == ["old", *between, "new"]
    assert min(outcomes.count("old"), outcomes.count("new")) > 1


def test_a_driver_killed_at_each_step_of_saving_an_index(tmp_path):
    versions = VersionStore(Location.local(tmp_path))
    add_version(LOCAL, tmp_path, "old")
    seen = set()
    for step in count(1):
        was_killed = is_driver_killed(None, kill_at_step, step, add_version, tmp_path, "new")
        for version in map(versions.open_version, versions.list_version_numbers()):
            assert (version.directory / "data").read_json() == version.manifest["value"]
        seen.add(versions.open_version().manifest["value"])

        add_version(LOCAL, tmp_path, "old")
        assert sorted(path.name for path in tmp_path.iterdir()) == [
            "_shortlist_index",
            versions.open_version().directory.name,
        ]
        if not was_killed:
            break
    assert seen == {"old", "new"}


@both_formats
def test_incremental_run_is_correct_after_a_kill_at_each_step(command, tmp_path, format):
    """The killed run and the next have different inputs. The loader follows docs/incremental.md."""
    tables = Tables.generate(tmp_path, users=40, items=100)
    summary_path = tmp_path / "summary.json"
    arguments = ["run", *tables.get_arguments("items", "users", "output"), "--format", format]
    arguments += ["--incremental", "--changes-output", tmp_path / "changes", "--summary", summary_path]
    rng = np.random.default_rng(0)
    loaded_lists = {}
    loaded_id = None
    had_finished = False

    def change_inputs():
        for vectors in (tables.items, tables.users):
            vectors[rng.choice(len(vectors), 2)] = rng.standard_normal((2, vectors.shape[1]))
        tables.write_tables()

    for step in count(1):
        assert command(*arguments).status == 0
        expected_ids = tables.compute_expected_ids()
        np.testing.assert_array_equal(tables.read_published_ids(), expected_ids)
        assert tables.list_staging_directories() == []
        summary = json.loads(summary_path.read_text())
        assert (summary["incremental"]["reused"] > 0) == (step > 1)

        has_gap = loaded_id not in summary["changes_output"]["base_ids"]
        assert had_finished or not has_gap
        for row in read(tmp_path / ("output" if has_gap else "changes")).to_pylist():
            loaded_lists[row["user_id"]] = [entry["item_id"] for entry in row["recommendations"]]
        loaded_id = summary["changes_output"]["id"]
        assert [loaded_lists[user] for user in range(40)] == expected_ids.tolist()

        change_inputs()
        summary_path.unlink()
        if not is_driver_killed(None, kill_at_step, step, run_command, arguments):
            break
        had_finished = summary_path.exists()
        change_inputs()
    assert step > 40


@pytest.mark.parametrize(
    ("format", "writing"), [("parquet", "index/v2/*/_temporary"), ("delta", "output/part-*")]
)
def test_a_whole_driver_killed_while_spark_writes(command, tmp_path, format, writing):
    old = Tables.generate(tmp_path)
    arguments = ["run", *old.get_arguments("items", "users", "index", "output"), "--format", format]
    arguments += ["--min-agreement", "0"]  # The new vectors are unrelated to the old.
    assert command(*arguments).status == 0
    new = Tables.generate(tmp_path, seed=1, users=3000)

    earlier = set(tmp_path.glob(writing))
    log = tmp_path / "driver.log"
    on_spark = [sys.executable, "-m", "shortlist", *arguments, "--engine", "spark"]
    with running(on_spark, log, env=spark_environment()) as driver:
        wait_for(lambda: set(tmp_path.glob(writing)) - earlier, driver, log)
        kill_tree(driver)
    assert old.list_staging_directories()
    np.testing.assert_array_equal(old.read_published_ids(), old.compute_expected_ids())
    assert command("explain", *old.get_arguments("index", "users")).status == 0

    assert command(*arguments).status == 0
    np.testing.assert_array_equal(new.read_published_ids(), new.compute_expected_ids())
    assert new.list_staging_directories() == []
    assert all((version / "manifest.json").exists() for version in tmp_path.glob("index/v*"))


@both_formats
def test_a_retry_overlaps_the_first_attempt(tmp_path, format):
    path = tmp_path / "output"
    with start_driver(None, publish, path, 1, format=format, freeze=True) as first:
        process = psutil.Process(first.pid)
        while process.status() != psutil.STATUS_STOPPED:
            first.join(0.05)
        staged_paths = set(tmp_path.rglob("*"))

        publish(LOCAL, path, 2, format=format)
        assert read_values(path) == {None: [2] * 4}
        assert staged_paths < set(tmp_path.rglob("*"))

        process.resume()
        first.join()
        assert first.exitcode == 0
    assert read_values(path) == {None: [1] * 4}
    assert list(tmp_path.iterdir()) == [path]


@both_formats
def test_inputs_change_during_the_run(shortlist, tmp_path, monkeypatch, format):
    def fill_inputs(source):
        for role in ("items", "users"):
            write_deltalake(tmp_path / role, pq.read_table(source.directory / role), mode="overwrite")

    def change_inputs_first(progress, name):
        if not progress.seconds:
            fill_inputs(Tables.generate(tmp_path / "second", seed=1, users=200))
        return stage(progress, name)

    first = Tables.generate(tmp_path / "first")
    fill_inputs(first)
    stage = Progress.track_stage
    monkeypatch.setattr(Progress, "track_stage", change_inputs_first)
    tables = Tables(tmp_path, first.items, first.users)
    summary = tmp_path / "summary.json"
    arguments = [*tables.get_arguments("items", "users", "output"), "--format", format, "--summary", summary]
    assert shortlist("run", *arguments).status == 0

    np.testing.assert_array_equal(tables.read_published_ids(), first.compute_expected_ids())
    assert [entry["version"] for entry in json.loads(summary.read_text())["inputs"].values()] == [0, 0]
    assert DeltaTable(tmp_path / "users").version() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@both_formats
def test_ten_times_the_users_take_the_same_memory(spark, tmp_path, format):
    """Python's memory only: the JVM's is capped by its heap setting."""

    def measure_peak_memory(users):
        tables = Tables.generate(tmp_path / str(users), users=users, items=200, dimension=32)
        arguments = ["run", *tables.get_arguments("items", "users", "output"), "--format", format]
        result = tables.directory / "peaks"
        with start_driver(
            spark, measure_run, arguments, spark.sparkContext._gateway.proc.pid, result
        ) as process:
            process.join()
        return np.array(result.read_text().split(), dtype=int)

    # The added users' vectors are 138 MB. The driver checks a table this small for repeated ids itself, and
    # holds their hashes and a few batches meanwhile.
    driver, worker = measure_peak_memory(1_200_000) - measure_peak_memory(120_000)
    assert driver < 90
    assert worker < 40
