"""Drivers in processes of their own, on the local engine or on the tests' JVM, so that each starts at once.

Shortlist makes every change to a file system from Python, and the engine is idle in between. So to kill
such a process between two changes is to kill a driver there.
"""

import multiprocessing
import os
import resource
import signal
from contextlib import contextmanager

import psutil
import pyarrow as pa
from pyspark import SparkConf, SparkContext
from pyspark.sql import SparkSession

from shortlist.cli import main
from shortlist.engines.local.engine import LocalEngine
from shortlist.engines.spark.engine import SparkEngine
from shortlist.indexing.versions import VersionStore
from shortlist.publishing.publish import claim_destination
from shortlist.storage.locations import Location

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["shortlist.workflows.recommendations", "shortlist.engines.spark.engine", "pytest"]
)


def create_engine(spark):
    return SparkEngine(spark) if spark else LocalEngine()


@contextmanager
def start_driver(spark, function, *arguments, **keywords):
    """Call `function(engine, ...)` in a new process. Without `spark`, the engine is the local one."""
    variables = dict(os.environ)
    if spark:
        gateway = spark.sparkContext._gateway.gateway_parameters
        variables |= {"PYSPARK_GATEWAY_PORT": str(gateway.port), "PYSPARK_GATEWAY_SECRET": gateway.auth_token}
    process = _processes.Process(target=_call_with_engine, args=(variables, function, arguments, keywords))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def is_driver_killed(spark, function, *arguments, **keywords):
    """Whether the process is killed before it returns."""
    with start_driver(spark, function, *arguments, **keywords) as process:
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return process.exitcode != 0


def _call_with_engine(variables, function, arguments, keywords):
    os.environ.update(variables)
    function(
        create_engine(_attach_to_jvm() if "PYSPARK_GATEWAY_PORT" in variables else None),
        *arguments,
        **keywords,
    )


def _attach_to_jvm():
    SparkContext._ensure_initialized()
    jvm = SparkContext._jvm
    session = jvm.org.apache.spark.sql.SparkSession.getDefaultSession().get()
    context = jvm.JavaSparkContext(session.sparkContext())
    return SparkSession(SparkContext(conf=SparkConf(_jconf=context.getConf()), jsc=context), session)


def kill_at_step(engine, step, function, *arguments, **keywords):
    """Call the function, and die by SIGKILL just before its change number `step` to the file system."""
    remaining = [step]

    def count_changes(change):
        def call(location, *rest):
            has_no_effect = change.__name__ == ("create_directory" if location.exists() else "delete")
            if location.name != "heartbeat" and not has_no_effect:
                remaining[0] -= 1
                if not remaining[0]:
                    os.kill(os.getpid(), signal.SIGKILL)
            return change(location, *rest)

        return call

    for name in ("write_bytes", "create_directory", "rename", "delete"):
        setattr(Location, name, count_changes(getattr(Location, name)))
    function(engine, *arguments, **keywords)


def kill_at_method(engine, when, target_class, method, arguments):
    """Run a command, and die by SIGKILL "before" or "after" its first call of a class's method."""
    original = getattr(target_class, method)

    def call_and_kill(*given):
        if when == "after":
            original(*given)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(target_class, method, call_and_kill)
    run_command(engine, arguments)


def run_command(engine, arguments):
    assert main([*map(str, arguments), "--engine", engine.name]) == 0


def publish(engine, path, value, *, format, run_date=None, freeze=False):
    """Publish four rows that hold `value`. With `freeze`, stop just before the commit."""
    rows = pa.table({"user_id": range(4), "value": [value] * 4})
    destination = claim_destination(engine, str(path), format, run_date, [])
    with destination.stage_rows(engine.create_frame(rows.to_batches(2), rows.schema)) as staged:
        if freeze:
            os.kill(os.getpid(), signal.SIGSTOP)
        staged.commit({"value": value}, None)


def add_version(engine, path, value):
    versions = VersionStore(engine.resolve_location(str(path)))
    with versions.begin_draft() as draft:
        (draft.directory / "data").write_json(value)
        draft.commit({"value": value})
    versions.prune_versions(1)


def measure_run(engine, arguments, jvm_pid, result):
    """Run a command on fresh Python workers, and write the driver's and the largest worker's peak MB."""
    jvm = psutil.Process(jvm_pid)
    earlier = set(jvm.children(recursive=True))
    # Spark pools workers by environment.
    engine.spark.sparkContext.environment["SHORTLIST_TEST_RUN"] = str(result)
    assert main([*arguments, "--engine", "spark"]) == 0
    workers = max(_read_peak_kilobytes(process) for process in set(jvm.children(recursive=True)) - earlier)
    result.write_text(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} {workers >> 10}")


def _read_peak_kilobytes(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
