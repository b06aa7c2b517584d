"""Commands through `--remote`, from a client process that cannot see the server's directory."""

import json
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest

from compat.servers import start_connect_server
from integration.cluster import find_free_port, spark_environment
from integration.nightly import K, Tables

pytestmark = pytest.mark.compat
SERVER_SETTINGS = {"spark.master": "local[2]", "spark.databricks.delta.snapshotPartitions": "1"}
# A client that hangs is aborted, and prints the stack of each thread.
PYTHON_WITH_TIMEOUT = ["timeout", "--signal=ABRT", "600", sys.executable, "-X", "faulthandler"]
# In a mount namespace of the client's own, an empty tmpfs hides the server's directory.
MOUNT_OVER_DIRECTORY = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs none "$0" && exec "$@"',
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # Wide enough that the index is uploaded, and is not pickled with its tasks.
    tables = Tables.generate(tmp_path_factory.mktemp("server"), dimension=64)
    with start_connect_server(tables.directory, SERVER_SETTINGS) as url:
        yield url, tables


@pytest.fixture
def client(server, tmp_path):
    """Runs Python. Where namespaces are not allowed, only the working directory differs from the server's."""
    url, tables = server
    prefix = [*MOUNT_OVER_DIRECTORY, tables.directory]
    if sys.platform != "linux" or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        warnings.warn("The client can see the server's directory: unshare is not allowed here.", stacklevel=1)
        prefix = []

    def run_python(*arguments, status=0):
        command = list(map(str, [*prefix, *PYTHON_WITH_TIMEOUT, *arguments]))
        environment = spark_environment(JAVA_HOME="/absent", URL=url)
        completed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert completed.returncode == status, re.sub(r"\n\tat .*", "", completed.stderr)[-20_000:]
        return completed

    return run_python


def test_both_joins_on_the_servers_directories(server, client, tmp_path):
    url, tables = server
    common = ["--remote", url, "--users", "users", "--index", "index", "--output", "output", "--k", K]
    common += ["--recall", 1, "--summary", "summary.json"]
    runs = {"broadcast": ["run", "--items", "items"], "sharded": ["recommend", "--shard-mb", 0.4]}
    for day, (join, arguments) in enumerate(runs.items(), 1):
        client("-m", "shortlist", *arguments, *common, "--join", join, "--run-date", f"2031-05-0{day}")
        np.testing.assert_array_equal(
            tables.read_published_ids(f"2031-05-0{day}"), tables.compute_expected_ids()
        )
        assert json.loads((tmp_path / "summary.json").read_text())["join"] == join
    assert [path.name for path in tmp_path.iterdir()] == ["summary.json"]
    assert tables.list_staging_directories() == []


API_SCRIPT = """
import os, sys
import shortlist
from pyspark.errors import PySparkNotImplementedError
from pyspark.sql import SparkSession
from pyspark.sql.connect.dataframe import DataFrame

def raise_unsupported(*arguments, **keywords):
    raise PySparkNotImplementedError("Caching is not supported here.")

if sys.argv[2] == "sharded":  # An open-source server has no setting that disables caching.
    DataFrame.localCheckpoint = DataFrame.checkpoint = DataFrame.cache = DataFrame.persist = raise_unsupported
spark = SparkSession.builder.remote(os.environ["URL"]).getOrCreate()
users = spark.read.parquet("users")
items = spark.read.parquet("items")
top = shortlist.recommend(users, items, k=int(sys.argv[1]), recall=1, join=sys.argv[2])
print([row.item_id for row in top.orderBy("user_id").select("recommendations.item_id").collect()])
"""


@pytest.mark.parametrize("join", ["broadcast", "sharded"])
def test_the_api_with_caching_and_without(server, client, join):
    assert json.loads(client("-c", API_SCRIPT, K, join).stdout) == server[1].compute_expected_ids().tolist()


CATALOG_SCRIPT = """
import json, os, sys
from pyspark.sql import SparkSession
from shortlist.cli import main

url = os.environ["URL"]
spark = SparkSession.builder.remote(url).create()
for role in ("items", "users"):
    spark.read.parquet(role).write.format("delta").saveAsTable(role)
spark.stop()
tables = ["--items", "table:items", "--users", "table:users", "--output", "table:top", "--format", "delta"]
run = ["run", "--remote", url, *tables, "--run-date", "2031-05-05", *sys.argv[1:]]
statuses = [main(run), main(run), main([*run, "--users-where", "id < 5"])]
spark = SparkSession.builder.remote(url).create()
print(json.dumps([statuses, sorted(row.tableName for row in spark.sql("SHOW TABLES").collect())]))
"""


def test_delta_tables_of_the_servers_catalog(server, client):
    tables = server[1]
    completed = client("-c", CATALOG_SCRIPT, "--k", K, "--recall", 1)
    assert json.loads(completed.stdout.splitlines()[-1]) == [[0, 0, 2], ["items", "top", "users"]], (
        completed.stderr
    )
    assert "--max-shrink" in completed.stderr
    actual = tables.read_published_ids("2031-05-05", tables.directory / "spark-warehouse/top")
    np.testing.assert_array_equal(actual, tables.compute_expected_ids())


TIME_ZONE_SCRIPT = """
import os
import shortlist
from pyspark.sql import SparkSession

spark = SparkSession.builder.remote(os.environ["URL"]).create()
spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
items = spark.read.parquet("items").selectExpr("*", "current_timestamp() AS added")
shortlist.recommend(spark.read.parquet("users"), items, item_filter="added > '2001-01-01'")
"""


def test_a_timestamp_condition_requires_a_utc_session(client):
    assert "Set spark.sql.session.timeZone to UTC" in client("-c", TIME_ZONE_SCRIPT, status=1).stderr


def test_an_unreachable_server_gives_a_short_error(client):
    url = f"sc://127.0.0.1:{find_free_port()}"
    completed = client(
        "-m", "shortlist", "build-index", "--items", "a", "--index", "b", "--remote", url, status=2
    )
    assert url in completed.stderr
    assert len(completed.stderr.splitlines()) <= 3


FINALIZER_SCRIPT = """
import gc, os, weakref
from pyspark.sql.connect.client import SparkConnectClient
from shortlist.engines.spark.launch import session

close_calls = []
close = SparkConnectClient.close
SparkConnectClient.close = lambda client: close_calls.append(close(client))
with session._connect_to_server(os.environ["URL"]) as spark:
    reference = weakref.ref(spark)
del spark
gc.collect()
print(reference() is None, len(close_calls))
"""


def test_a_garbage_collected_session_is_not_closed_again(client):
    assert client("-c", FINALIZER_SCRIPT).stdout.split() == ["True", "1"]
