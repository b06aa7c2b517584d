"""Tests that take `shortlist` or `frame` run once on each engine. Mark one `only("spark")` to restrict it.

One that also takes `join` runs on each join that the engine has.
"""

import uuid
from typing import NamedTuple

import pyarrow.parquet as pq
import pytest

ENGINES = ("local", "spark")
JOINS = ("broadcast", "sharded")


def pytest_addoption(parser):
    session_types = ("classic", "switched", "connect", "iceberg")
    parser.addoption("--spark", choices=session_types, default="classic", help="see tests/compat/sessions.py")


def pytest_configure(config):
    config.addinivalue_line("markers", "spark: needs a JVM; added automatically by tests/conftest.py")


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only")
        engines = only.args if only else ENGINES
        if "join" in metafunc.fixturenames:  # Only Spark has both.
            pairs = [(engine, join) for engine in engines for join in JOINS[: 1 + (engine == "spark")]]
            metafunc.parametrize(("engine", "join"), pairs, scope="module")
        else:
            metafunc.parametrize("engine", engines, scope="module")


def needs_jvm(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    engine_name = parameters.get("engine", parameters.get("engine_name"))
    if "spark" in item.fixturenames or engine_name == "spark" or item.get_closest_marker("spark"):
        return True
    # These start Spark in a subprocess.
    is_slow = item.get_closest_marker("integration") or item.get_closest_marker("compat")
    return bool(is_slow) and item.path.parent.name in ("integration", "compat") and engine_name != "local"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that need a JVM, and assign xdist groups.

    The Spark tests are one group, so only one worker starts a JVM. Each file's other tests are a group, which
    goes to whichever worker is idle. xdist schedules the largest group first, and that is Spark's.
    """
    for item in items:
        if is_spark_test := needs_jvm(item):
            item.add_marker(pytest.mark.spark)
        item.add_marker(pytest.mark.xdist_group("jvm" if is_spark_test else item.path.stem))


def hide_driver_libraries(directory):
    """Shadow the libraries that `pack-environment` omits, so that a task which imports one fails."""
    for name in ("cyclopts", "deltalake", "jinja2", "matplotlib", "pydantic", "rich", "sqlglot"):
        (directory / f"{name}.py").write_text(f"raise ModuleNotFoundError('Executors do not have {name}.')")
    return directory


@pytest.fixture(scope="session")
def spark(tmp_path_factory, pytestconfig):
    """One Spark for the whole suite, with Delta, tuned for tiny tables."""
    from compat.sessions import start_session

    settings = {
        "spark.master": "local[2]",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("ware house")),
        "spark.sql.execution.arrow.pyspark.validateSchema.enabled": "true",
        "spark.sql.shuffle.partitions": "2",
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.sql.codegen.cache.maxEntries": "5000",
        "spark.executorEnv.PYTHONPATH": str(hide_driver_libraries(tmp_path_factory.mktemp("executor"))),
    }
    with start_session(pytestconfig.option.spark, settings, tmp_path_factory.mktemp("spark")) as session:
        yield session


@pytest.fixture(scope="session")
def to_spark(spark, tmp_path_factory, pytestconfig):
    """Converts an Arrow table to a DataFrame through Parquet, which every Spark version supports."""
    directory = tmp_path_factory.mktemp("frames")

    def convert_table(table):
        pq.write_table(table, path := directory / f"{uuid.uuid4().hex}.parquet")
        if pytestconfig.option.spark == "iceberg":
            spark.read.parquet(str(path)).writeTo(name := f"lake.frames.t{path.stem}").create()
            return spark.table(name)
        if pytestconfig.option.spark == "switched":  # Unlike a plain scan, it is checkpointed.
            return spark.read.parquet(str(path)).where("true")
        return spark.read.parquet(str(path))

    return convert_table


@pytest.fixture(scope="module")
def session(engine, request):
    """The engine's Spark session, or None."""
    return request.getfixturevalue("spark") if engine == "spark" else None


@pytest.fixture(scope="module")
def frame(session, request):
    """Converts an Arrow table to the type for which the Python API selects the engine."""
    return request.getfixturevalue("to_spark") if session else lambda table: table


@pytest.fixture
def runner(session):
    """The `Engine` instance."""
    if session is None:
        from shortlist.engines.local.engine import LocalEngine

        return LocalEngine()
    from shortlist.engines.spark.engine import SparkEngine

    return SparkEngine(session)


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Run a command in this process: `command("run", "--k", 3, ...)`."""
    from shortlist.cli import main

    def run_command(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return run_command


@pytest.fixture
def shortlist(command, engine, session):
    """Run a command on the engine."""
    return lambda *arguments: command(*arguments, "--engine", engine)
