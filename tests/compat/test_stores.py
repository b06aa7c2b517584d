"""Inputs, index and output on S3, on HDFS and in Iceberg, with the JVM that a direct run would start."""

import json
import os
import shlex
import uuid
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from compat.servers import HAS_ICEBERG, get_iceberg_settings, start_hdfs_cluster, start_s3_server
from integration.drivers import create_engine, is_driver_killed, kill_at_method
from integration.nightly import K, Tables
from shortlist.publishing.catalog.output import CatalogOutput
from shortlist.publishing.directory import DirectoryDestination
from shortlist.storage.locations import Location
from shortlist.workflows import commands, engine_selection

pytestmark = pytest.mark.compat
needs_iceberg = pytest.mark.skipif(not HAS_ICEBERG, reason="Iceberg has no runtime for this Spark")
MONDAY = "2031-05-05"
TUESDAY = "2031-05-06"
EXACT = ("--k", K, "--recall", 1)


@pytest.fixture(scope="module", autouse=True)
def s3(tmp_path_factory):
    with start_s3_server(tmp_path_factory.mktemp("s3")) as variables, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        import boto3

        boto3.client("s3", endpoint_url=variables["AWS_ENDPOINT_URL"]).create_bucket(Bucket="shop")
        yield


@pytest.fixture(scope="module")
def hdfs(tmp_path_factory):
    with start_hdfs_cluster(tmp_path_factory.mktemp("hdfs")) as address:
        yield address


@pytest.fixture(scope="module")
def spark(s3, tmp_path_factory):
    """The user names only Iceberg's jar. Those for Delta and S3 are fetched for the command's addresses."""
    user_settings = get_iceberg_settings(tmp_path_factory.mktemp("lake")) if HAS_ICEBERG else {}
    user_settings |= {
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m"
    }
    options = commands.BuildIndex(items="s3://shop/items", index="s3a://shop/index")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "PYSPARK_SUBMIT_ARGS", shlex.join(f"--conf={key}={value}" for key, value in user_settings.items())
        )
        with engine_selection.start_spark(options, "") as engine:
            patch.undo()
            yield engine.spark


@pytest.fixture
def datasets(tmp_path):
    """Two sets of users for the same items."""
    first = Tables.generate(tmp_path, users=40, items=300)
    second = Tables.generate(tmp_path / "second", users=40, items=300, seed=1)
    return first, Tables(second.directory, first.items, second.users)


def run_successfully(command, engine, *arguments):
    result = command(*arguments, "--engine", engine.name)
    assert result.status == 0, result.err


def upload_directory(engine, directory, address):
    for file in directory.iterdir():
        (engine.resolve_location(address) / file.name).write_bytes(file.read_bytes())
    return address


def assert_published(engine, output, expected):
    for day, tables in expected.items():
        np.testing.assert_array_equal(
            tables.read_published_ids(day, output, engine), tables.compute_expected_ids()
        )


@pytest.mark.parametrize(
    ("store", "engine_name", "format"),
    [
        ("s3", "local", "delta"),
        ("s3", "spark", "delta"),
        ("hdfs", "spark", "parquet"),
        ("hdfs", "spark", "delta"),
    ],
)
def test_a_date_is_rerun_after_a_kill_while_publishing(
    request, command, datasets, store, engine_name, format
):
    spark = request.getfixturevalue("spark") if engine_name == "spark" else None
    engine = create_engine(spark)
    first, second = datasets
    root = f"{'s3://shop' if store == 's3' else request.getfixturevalue('hdfs')}/{uuid.uuid4().hex}"
    items, users = (
        upload_directory(engine, first.directory / role, f"{root}/{role}") for role in ("items", "users")
    )
    output = f"{root}/top"
    common = ["--index", f"{root}/index", "--output", output, "--format", format, *EXACT]
    common += ["--min-agreement", 0]  # The rerun has unrelated users.
    run_successfully(
        command, engine, "run", "--items", items, "--users", users, *common, "--run-date", MONDAY
    )
    run_successfully(command, engine, "recommend", "--users", users, *common, "--run-date", TUESDAY)

    new_users = upload_directory(engine, second.directory / "users", f"{root}/new_users")
    rerun = ["recommend", "--users", new_users, *common, "--run-date", MONDAY]
    if format == "delta":
        assert is_driver_killed(spark, kill_at_method, "before", DirectoryDestination, "commit_delta", rerun)
        assert_published(engine, output, {MONDAY: first})
        assert is_driver_killed(spark, kill_at_method, "after", DirectoryDestination, "commit_delta", rerun)
        assert_published(engine, output, {MONDAY: second})
    else:  # Between the two renames. A run that then fails has restored the previous output.
        assert is_driver_killed(spark, kill_at_method, "after", Location, "rename", rerun)
        assert command(*rerun, "--user-id-column", "absent", "--engine", engine_name).status == 2
        assert_published(engine, output, {MONDAY: first})

    run_successfully(command, engine, *rerun)
    assert_published(engine, output, {MONDAY: second, TUESDAY: first})
    names = [child.name for child in engine.resolve_location(root).list_children()]
    assert names == ["index", "items", "new_users", "top", "users"]


@pytest.mark.parametrize(("engine_name", "scheme"), [("local", "s3"), ("spark", "s3a")])
def test_parquet_on_s3_is_written_once_and_delta_is_recognised(
    request, command, datasets, engine_name, scheme
):
    from deltalake import write_deltalake

    engine = create_engine(request.getfixturevalue("spark") if engine_name == "spark" else None)
    first, second = datasets
    root = f"{scheme}://shop/{(name := uuid.uuid4().hex)}"
    for tables in (second, first):  # Read as plain files, this table would have each user twice.
        write_deltalake(
            f"s3://shop/{name}/users", pq.read_table(tables.directory / "users"), mode="overwrite"
        )
    items = upload_directory(engine, first.directory / "items", f"{root}/items")
    run_successfully(command, engine, "build-index", "--items", items, "--index", f"{root}/index")
    arguments = ["--index", f"{root}/index", "--users", f"{root}/users", "--output", f"{root}/top", *EXACT]
    run_successfully(command, engine, "recommend", *arguments)
    rejected = command("recommend", *arguments, "--engine", engine_name)
    assert (rejected.status, "--format delta" in rejected.err) == (2, True)
    assert_published(engine, f"{root}/top", {None: first})


@pytest.mark.parametrize("role", ["items", "output"])
def test_a_missing_bucket_gives_a_short_error(shortlist, datasets, role):
    other_arguments = datasets[0].get_arguments(*{"items", "users", "output"} - {role})
    result = shortlist("run", *other_arguments, f"--{role}", "s3://absent/table")
    assert result.status == 2
    assert "absent" in result.err
    assert len(result.err.splitlines()) <= 3


@pytest.fixture
def lake(spark):
    spark.sql(f"CREATE NAMESPACE {(name := f'lake.n{uuid.uuid4().hex}')}")
    return name


def list_tables(spark, namespace):
    return sorted(row.tableName for row in spark.sql(f"SHOW TABLES IN {namespace}").collect())


@needs_iceberg
def test_iceberg_inputs_are_pinned_and_a_date_is_rerun_after_a_kill(spark, command, lake, datasets, tmp_path):
    engine = create_engine(spark)
    first, second = datasets
    output = f"table:{lake}.top"
    for role in ("items", "users"):
        spark.read.parquet(str(first.directory / role)).writeTo(f"{lake}.{role}").create()
    snapshot_time = datetime.now(UTC).isoformat()
    pinned = engine.open_catalog_table(f"table:{lake}.users", None, "users")
    spark.read.parquet(str(second.directory / "users")).writeTo(f"{lake}.users").overwritePartitions()
    assert (
        pinned.read_first_rows(["id", "vector"]).sort_by("id")["vector"].to_pylist() == first.users.tolist()
    )

    arguments = ["run", "--items", f"table:{lake}.items", "--users", f"table:{lake}.users", *EXACT]
    arguments += ["--output", output, "--summary", tmp_path / "summary.json"]
    run_successfully(
        command, engine, *arguments, "--as-of", snapshot_time, "--run-date", MONDAY, "--format", "iceberg"
    )
    assert json.loads((tmp_path / "summary.json").read_text())["inputs"]["users"]["version"] == pinned.version
    run_successfully(command, engine, *arguments, "--as-of", snapshot_time, "--run-date", TUESDAY)

    rerun = [*arguments, "--run-date", MONDAY, "--min-agreement", 0]  # The users are now unrelated.
    assert is_driver_killed(spark, kill_at_method, "before", CatalogOutput, "_replace_rows", rerun)
    assert_published(engine, output, {MONDAY: first})
    assert len(list_tables(spark, lake)) == 4
    run_successfully(command, engine, *rerun, "--join", "sharded")
    assert_published(engine, output, {MONDAY: second, TUESDAY: first})
    assert list_tables(spark, lake) == ["items", "top", "users"]
    assert spark.table(f"{lake}.top.snapshots").count() == 3

    invalid_arguments = {
        "fewer than the 40": [*arguments, "--run-date", "2031-05-07", "--users-where", "id < 5"],
        "would replace them all": arguments,
        "before the earliest version": [*rerun, "--as-of", "2001-01-01"],
        "is iceberg": [*rerun, "--format", "delta"],
    }
    for message, rejected in invalid_arguments.items():
        assert message in command(*rejected, "--engine", "spark").err
    assert spark.table(f"{lake}.top.snapshots").count() == 3
    assert list_tables(spark, lake) == ["items", "top", "users"]


@needs_iceberg
def test_an_undated_iceberg_output_and_its_rejects(spark, command, lake, datasets):
    engine = create_engine(spark)
    first = datasets[0]
    output = f"table:{lake}.top"
    invalid_file = first.directory / "users/2.parquet"
    pq.write_table(pa.table({"id": [99], "vector": pa.array([None], pa.list_(pa.float32()))}), invalid_file)
    arguments = ["run", *first.get_arguments("items", "users"), "--max-invalid", 0.1, "--output"]
    run_successfully(command, engine, *arguments, output, "--layout", "long")
    assert spark.table(f"{lake}.top").count() == len(first.users) * K
    assert [row.id for row in spark.table(f"{lake}.top__rejects").collect()] == ["99"]

    invalid_file.unlink()
    run_successfully(command, engine, *arguments, output)
    assert_published(engine, output, {None: first})
    assert spark.table(f"{lake}.top__rejects").count() == 0

    spark.range(2).writeTo(f"{lake}.theirs").create()
    invalid_arguments = {
        "not created by Shortlist": [f"table:{lake}.theirs"],
        "has no run dates": [output, "--run-date", MONDAY],
        "does not exist": ["table:lake.absent.top"],
        "set up for its catalog": ["table:unknown.db.top"],
        "not parquet": [f"table:{lake}.new", "--format", "parquet"],
        "not set up for Iceberg": ["table:default.new", "--format", "iceberg"],
    }
    for message, rejected in invalid_arguments.items():
        assert message in command(*arguments, *rejected, "--engine", "spark").err
    assert spark.table(f"{lake}.theirs").count() == 2


@needs_iceberg
@pytest.mark.parametrize(("layout", "dates"), [("nested", []), ("long", [MONDAY, TUESDAY])])
def test_gates_apply_after_the_previous_commit_has_expired(spark, command, lake, tmp_path, layout, dates):
    tables = Tables.generate(tmp_path, users=200, items=300)
    unrelated = Tables.generate(tmp_path / "unrelated", users=200, items=300, seed=1)
    table = f"{lake}.top"
    arguments = ["run", *tables.get_arguments("items"), "--output", f"table:{table}", "--layout", layout]
    first_date, next_date = [["--run-date", day] for day in dates] or ([], [])
    run_successfully(command, create_engine(spark), *arguments, "--users", tmp_path / "users", *first_date)
    spark.table(table).writeTo(table).overwritePartitions()  # Like a compaction, it has no summary.
    iceberg_table = spark._jvm.org.apache.iceberg.spark.Spark3Util.loadIcebergTable(
        spark._jsparkSession, table
    )
    iceberg_table.expireSnapshots().expireOlderThan(2**62).commit()
    spark.catalog.refreshTable(table)
    assert [row.summary.get("shortlist") for row in spark.table(f"{table}.snapshots").collect()] == [None]

    def get_error(source, *options):
        result = command(
            *arguments, "--users", source.directory / "users", *next_date, *options, "--engine", "spark"
        )
        assert result.status == 2
        return result.err

    assert "fewer than the 300" in get_error(tables, "--items-where", "id < 100")
    spark.sql(f"ALTER TABLE {table} UNSET TBLPROPERTIES ('shortlist.counts')")
    error = get_error(tables, "--users-where", "id < 5")
    assert "fewer than the 200" in error
    assert "counted from its rows" in error
    assert "--min-agreement" in get_error(unrelated)
    run_successfully(command, create_engine(spark), *arguments, "--users", tmp_path / "users", *next_date)
