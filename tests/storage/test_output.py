"""Which outputs publishing replaces, and which it rejects."""

import json
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.oracle import read_all_files
from shortlist.dataflow.frame import collect_table
from shortlist.errors import InputError
from shortlist.indexing.versions import VersionStore
from shortlist.inputs.tables import open_table
from shortlist.publishing.publish import claim_destination
from shortlist.storage.locations import Location
from storage.publisher import publish_value

MONDAY, TUESDAY = date(2026, 3, 2), date(2026, 3, 3)
both_formats = pytest.mark.parametrize("format", ["parquet", "delta"])


@pytest.fixture
def output_path(tmp_path, engine):
    """The local engine falls back to Spark for a Delta path that contains brackets."""
    return tmp_path / ("top [10] o'clock 5%" if engine == "spark" else "top {10}* o'clock 5%")


@pytest.fixture
def publish_output(runner):
    return lambda address, value, **options: publish_value(runner, address, value, **options)


def read_rows(engine, address):
    table = open_table(engine, str(address), "output")
    return sorted(tuple(row.values()) for row in collect_table(table.read(table.schema.names)).to_pylist())


@pytest.mark.parametrize("format", ["parquet", "delta", "jsonl"])
def test_a_run_replaces_the_output_and_its_record(runner, publish_output, output_path, format):
    first = publish_output(output_path, 1, format=format, rejects=2).output
    assert len(read_rows(runner, first.record / "rejects")) == 2
    assert read_rows(runner, output_path) == [(0, 1), (1, 1), (2, 1)]

    second = publish_output(output_path, 2).output  # It keeps its format.
    assert (second.format, read_rows(runner, output_path)) == (format, [(0, 2), (1, 2), (2, 2)])
    assert (second.record / "summary.json").read_json() == {"value": 2}
    assert not (second.record / "rejects").exists()
    assert list(output_path.parent.iterdir()) == [output_path]


@both_formats
def test_a_backfill_replaces_its_date_and_no_other(runner, publish_output, output_path, format):
    publish_output(output_path, 1, format=format, run_date=MONDAY)
    tuesday = publish_output(output_path, 2, format=format, run_date=TUESDAY).output
    publish_output(output_path, 3, format=format, run_date=MONDAY)
    assert read_rows(runner, output_path) == [
        (user, *rest) for user in range(3) for rest in [(2, TUESDAY), (3, MONDAY)]
    ]
    assert (tuesday.record / "summary.json").read_json() == {"value": 2}

    before = read_all_files(output_path.parent)
    with pytest.raises(InputError, match="holds 2 run dates"):
        publish_output(output_path, 4, format=format)
    with pytest.raises(InputError, match=f"Pass format='{format}'"):
        publish_output(
            output_path, 4, format={"parquet": "delta", "delta": "parquet"}[format], run_date=MONDAY
        )
    with pytest.raises(InputError, match="has the columns"):
        publish_output(output_path, "text", format=format, run_date=TUESDAY)
    assert read_all_files(output_path.parent) == before


@pytest.mark.parametrize("run_date", [None, MONDAY])
def test_parquet_opens_directly(spark, publish_output, tmp_path, run_date):
    publish_output(tmp_path / "top", 1, run_date=run_date, rejects=1)
    names = ["user_id", "value", "run_date"][: 3 if run_date else 2]
    table, frame = pq.read_table(tmp_path / "top"), spark.read.parquet(str(tmp_path / "top"))
    assert (table.column_names, table.num_rows) == (frame.columns, frame.count()) == (names, 3)


@pytest.mark.only("spark")
@pytest.mark.parametrize(("format", "run_date"), [("parquet", None), ("parquet", MONDAY), ("delta", MONDAY)])
def test_catalog_tables(spark, runner, publish_output, format, run_date):
    spark.sql("CREATE DATABASE IF NOT EXISTS shop")
    name = f"shop.top_{format}_{bool(run_date)}"
    publish_output(f"table:{name}", 1, format=format, run_date=run_date)
    publish_output(f"table:{name}", 2, format=format, run_date=run_date and TUESDAY)
    assert (
        sorted(row.value for row in spark.table(name).collect()) == [1, 1, 1, 2, 2, 2][0 if run_date else 3 :]
    )
    table = open_table(runner, f"table:{name}", "output")
    assert table.version == (1 if format == "delta" else None)
    with pytest.raises(InputError, match="this run also uses"):
        publish_output(f"table:{name}", 3, format=format, run_date=run_date, inputs=[table])


@pytest.mark.only("spark")
def test_foreign_catalog_tables_are_rejected(spark, runner, publish_output):
    spark.range(2).write.saveAsTable("foreign_table")
    spark.sql("CREATE TABLE unfilled (id INT) USING parquet")
    spark.sql("CREATE VIEW foreign_view AS SELECT * FROM foreign_table")
    expected_errors = {
        "foreign_table": "did not write",
        "unfilled": "not created by Shortlist",
        "foreign_view": "a view",
        "absent.top": "does not exist",
    }
    for name, expected in expected_errors.items():
        with pytest.raises(InputError, match=expected):
            publish_output(f"table:{name}", 1)
    assert read_rows(runner, "table:foreign_view") == [(0,), (1,)]


@both_formats
def test_foreign_tables_are_rejected(runner, publish_output, output_path, format):
    foreign_rows = pa.record_batch({"id": [0, 1]})
    runner.create_frame([foreign_rows], foreign_rows.schema).write(Location.local(output_path), format)
    before = read_all_files(output_path.parent)
    for run_date in (None, MONDAY):
        with pytest.raises(InputError, match="did not write"):
            publish_output(output_path, 1, format=format, run_date=run_date)
    assert read_all_files(output_path.parent) == before


def test_incompatible_outputs_are_rejected(runner, publish_output, output_path):
    publish_output(output_path, 1)
    with pytest.raises(InputError, match="has no run dates"):
        publish_output(output_path, 2, run_date=MONDAY)
    with pytest.raises(InputError, match="this run writes item_id"):
        publish_output(output_path, 2, id_column="item_id")
    (output_path / "_notes").write_text("mine")
    with pytest.raises(InputError, match="_notes"):
        publish_output(output_path, 2)
    (file := output_path.parent / "notes").write_text("mine")
    with pytest.raises(InputError, match="is a file"):
        publish_output(file, 2)
    with pytest.raises(InputError, match="Cannot write in"):
        publish_output(file / "top", 2)
    assert read_rows(runner, output_path) == [(0, 1), (1, 1), (2, 1)]


@pytest.mark.parametrize("path", ["data/users", "data/users/", "data/users/top", "data", "data/../link"])
def test_output_that_overlaps_an_input_is_rejected(runner, publish_output, tmp_path, path):
    (tmp_path / "data/users").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "data/users")
    inputs = [runner.resolve_location((tmp_path / "data/users").as_uri())]
    with pytest.raises(InputError, match="this run also uses"):
        publish_output(f"{tmp_path}/{path}", 1, inputs=inputs)
    publish_output(f"{tmp_path}/data/users2", 1, inputs=inputs)


def test_delta_is_read_at_one_version_and_never_as_parquet(runner, publish_output, output_path):
    publish_output(output_path, 1, format="delta")
    table = open_table(runner, str(output_path), "users")
    publish_output(output_path, 2, format="delta")
    assert (table.version, set(collect_table(table.read(["value"]))["value"].to_pylist())) == (0, {1})
    with pytest.raises(InputError, match=r"part of the Delta table.*users.where"):
        open_table(runner, str(next(output_path.glob("*.parquet"))), "users")
    with pytest.raises(InputError, match="is a Delta table"):
        open_table(runner, str(output_path.parent), "users")
    commit = json.loads((output_path / "_delta_log" / f"{1:020}.json").read_text().splitlines()[0])
    assert json.loads(commit["commitInfo"]["userMetadata"]) == {"value": 2}


class SimulatedKill(BaseException):
    """No handler for `Exception` runs."""


@pytest.mark.parametrize("run_date", [None, MONDAY])
def test_record_is_recovered_after_a_kill_that_follows_the_delta_commit(
    runner, publish_output, output_path, monkeypatch, run_date
):
    commit_delta = runner.commit_delta

    def commit_and_kill(*arguments):
        commit_delta(*arguments)
        raise SimulatedKill

    monkeypatch.setattr(runner, "commit_delta", commit_and_kill)
    with pytest.raises(SimulatedKill):
        publish_output(output_path, 1, format="delta", run_date=run_date, rejects=2)
    destination = claim_destination(runner, str(output_path), None, run_date and TUESDAY, [])
    assert destination.find_previous().summary == {"value": 1}
    assert len(read_rows(runner, destination.output.find_previous().record / "rejects")) == 2


@pytest.mark.only("local")
@pytest.mark.parametrize("run_date", [None, MONDAY])
def test_a_missing_delta_record_is_restored_from_the_commit(runner, output_path, run_date):
    summary = {"command": "run", "users": 3}
    batch = pa.record_batch({"user_id": [0, 1, 2]})
    destination = claim_destination(runner, str(output_path), "delta", run_date, [])
    with destination.stage_rows(runner.create_frame([batch], batch.schema)) as staged:
        staged.commit(summary, None)
    destination.output.record.delete()
    assert claim_destination(runner, str(output_path), None, run_date, []).find_previous().summary == summary


@pytest.mark.only("local")
@pytest.mark.parametrize("relative_path", ["similar", "a/b"])
@pytest.mark.parametrize("container", ["parquet", "dated", "delta", "index"])
def test_nested_outputs_and_indexes_are_rejected(publish_output, output_path, container, relative_path):
    if container == "index":
        with VersionStore(Location.local(output_path)).begin_draft() as draft:
            draft.commit({})
    elif container == "dated":
        publish_output(output_path, 1, run_date=MONDAY)
    else:
        publish_output(output_path, 1, format=container)
    before = sorted(output_path.rglob("*"))
    with pytest.raises(InputError, match="is inside the"):
        publish_output(output_path / relative_path, 2)
    with pytest.raises(InputError, match="is inside the"):
        VersionStore(Location.local(output_path / relative_path)).check_ownership()
    assert sorted(output_path.rglob("*")) == before


@pytest.mark.only("local")
def test_outputs_named_as_dates_are_siblings(runner, publish_output, output_path):
    for run_date in (MONDAY, TUESDAY):
        publish_output(output_path / f"run_date={run_date}", 1)
    assert len(read_rows(runner, output_path)) == 6
