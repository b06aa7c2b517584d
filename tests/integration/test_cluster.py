"""The built package on a standalone cluster, which loses a Python worker and an executor during a run."""

import json
import re
import subprocess
import tarfile

import numpy as np
import psutil
import pytest

from integration.cluster import kill_tree, running, spark_environment, wait_for
from integration.nightly import Tables

pytestmark = pytest.mark.integration


def list_python_workers(executor):
    """An executor starts one Python daemon, which forks the workers. Before that, it runs tar.

    A worker that has only just been forked is omitted: it could be replaced without a task failing.
    """
    try:
        daemons = [child for child in executor.children() if "pyspark.daemon" in child.cmdline()]
        return [
            worker for daemon in daemons for worker in daemon.children() if worker.cpu_times().user > 0.05
        ]
    except psutil.NoSuchProcess:
        return []


@pytest.mark.parametrize(("format", "join"), [("parquet", "sharded"), ("delta", "broadcast")])
def test_a_python_worker_and_an_executor_are_killed(cluster, package, tmp_path, format, join):
    # A broadcast index of wide vectors is too large to be pickled with its tasks.
    tables = Tables.generate(tmp_path, users=40_000, dimension=64 if join == "broadcast" else 8)
    options = ["--format", format, "--join", join, "--summary", tmp_path / "summary.json"]
    options += ["--shard-mb", 0.05] if join == "sharded" else []
    command = cluster.submit_command(
        "run", *tables.get_arguments("items", "users", "output"), *options, delta=format == "delta"
    )
    log = tmp_path / "driver.log"
    with running(command, log, env=spark_environment(PYTHONPATH=str(package)), cwd=tmp_path) as driver:
        # Suspended workers block their executors during the search, at any machine speed.
        wait_for(lambda: "Searching and writing..." in log.read_text(), driver, log)
        log_offset = len(log.read_text())
        wait_for(
            lambda: sum(bool(list_python_workers(executor)) for executor in cluster.executors()) == 2,
            driver,
            log,
        )
        first, second = cluster.executors()
        suspended_workers = list_python_workers(first)
        for worker in suspended_workers + list_python_workers(second):
            worker.suspend()
        wait_for(lambda: is_idle(first) and is_idle(second), driver, log)
        assert all(worker.net_connections("tcp") for worker in suspended_workers)  # The default transport.

        kill_tree(second)
        wait_for(lambda: "Lost executor" in log.read_text()[log_offset:] and is_idle(first), driver, log)
        for worker in suspended_workers:
            worker.kill()
        assert driver.wait(600) == 0, log.read_text()[-5000:]

    assert "Python worker exited unexpectedly" in log.read_text()[log_offset:]
    assert join == "sharded" or re.search(r"Added file \S*/shortlist-", log.read_text())
    np.testing.assert_array_equal(tables.read_published_ids(), tables.compute_expected_ids())
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["users"], summary["join"]) == (len(tables.users), join)
    assert tables.list_staging_directories() == []


def is_idle(executor):
    return executor.cpu_percent(interval=1) < 3


def test_the_archive_contains_every_kernel(cluster, tmp_path):
    with tarfile.open(cluster.archive) as archive:
        archive.extractall(tmp_path, filter="tar")
    cache = tmp_path / "cache"
    search = "import numpy, shortlist; v = numpy.eye(64); shortlist.ArrayIndex.build(v).search(v, k=3)"
    environment = spark_environment(NUMBA_CACHE_DIR=str(cache))
    subprocess.run([tmp_path / "bin/python", "-c", f"import duckdb; {search}"], env=environment, check=True)
    assert not list(cache.rglob("*.kernel"))
