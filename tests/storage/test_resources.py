"""The memory budget, the container's limits, and DuckDB's use of them."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shortlist import limits
from shortlist.dataflow.frame import collect_table
from shortlist.engines.local import sql as local_sql
from shortlist.engines.local.engine import LocalEngine
from shortlist.storage import sql

GIB = 1 << 30
V1_MOUNTS = [("memory", "cgroup cgroup rw,memory"), ("cpu", "cgroup cgroup rw,cpu,cpuacct")]
V1_LIMITS = {"memory.limit_in_bytes": GIB, "cpu.cfs_quota_us": 250_000, "cpu.cfs_period_us": 100_000}


def get_v1_files(cgroup):
    return {f"{name.partition('.')[0]}/{cgroup}/{name}": value for name, value in V1_LIMITS.items()}


@pytest.mark.parametrize(
    ("memberships", "mount_root", "mounts", "files"),
    [
        ("4:memory:/pod/job\n2:cpu,cpuacct:/pod/job", "/", V1_MOUNTS, get_v1_files("pod/job")),
        ("4:memory:/docker/a\n2:cpu,cpuacct:/docker/a", "/docker/a", V1_MOUNTS, get_v1_files(".")),
        (
            "0::/pod/job",
            "/",
            [("v2", "cgroup2 cgroup2 rw")],
            {
                "v2/pod/memory.max": GIB,
                "v2/pod/cpu.max": "max 100000",
                "v2/pod/job/memory.max": "max",
                "v2/pod/job/cpu.max": "250000 100000",
            },
        ),
    ],
    ids=["v1 on the host", "v1 in a container", "nested v2"],
)
def test_resources_follow_the_cgroup(tmp_path, monkeypatch, memberships, mount_root, mounts, files):
    mountinfo = [f"1 0 0:1 {mount_root} {tmp_path / name} rw shared:1 - {suffix}" for name, suffix in mounts]
    for name, value in {**files, "cgroup": memberships, "mountinfo": "\n".join(mountinfo)}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(limits, "PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process_id: range(64), raising=False)
    resources = LocalEngine().resources
    assert (resources.threads, limits.get_memory_budget().total_bytes) == (3, GIB)
    assert resources.index_bytes <= GIB / 2


def test_grouping_spills_to_disk_under_a_small_budget(monkeypatch):
    spilled_bytes = []

    @contextmanager
    def connect_and_record(*arguments, **settings):
        with sql.connect(*arguments, **settings) as database:
            databases.append(database.cursor())
            yield database

    def record_spill(batches):
        for batch in batches:
            query = "SELECT coalesce(sum(size), 0) FROM duckdb_temporary_files()"
            spilled_bytes.extend([] if spilled_bytes else databases[0].sql(query).fetchall()[0])
            yield batch

    databases = []
    collect_groups = local_sql.collect_sorted_groups
    monkeypatch.setattr(local_sql, "connect", connect_and_record)
    monkeypatch.setattr(
        local_sql,
        "collect_sorted_groups",
        lambda batches, schema: collect_groups(record_spill(batches), schema),
    )
    monkeypatch.setattr(sql, "get_memory_budget", lambda: limits.MemoryBudget(0))
    monkeypatch.setattr(sql, "MIN_BYTES_PER_THREAD", 32 << 20)
    values = np.random.default_rng(0).permutation(2_000_000)
    keys = np.where(values < 200_000, 0, values % 50_000)  # The first group spans several batches.
    rows = pa.table({"key": keys, "value": values, "negated": -values})
    groups = collect_table(LocalEngine(2).create_frame(rows.to_batches(50_000), rows.schema).group_by("key"))

    assert spilled_bytes[0] > 0
    assert sorted(groups["key"].to_pylist()) == list(range(50_000))
    found = pc.list_flatten(groups["value"]).to_numpy()
    found_keys = np.repeat(groups["key"].to_numpy(), pc.list_value_length(groups["value"]).to_numpy())
    assert np.array_equal(found_keys[np.argsort(found)], keys[np.argsort(values)])
    assert np.array_equal(pc.list_flatten(groups["negated"]).to_numpy(), -found)


def test_sigterm_removes_the_spill_directory(tmp_path):
    script = """
import os, pathlib, signal
from shortlist.storage.sql import connect
with connect() as database:
    (directory,) = database.sql("SELECT current_setting('temp_directory')").fetchall()[0]
    pathlib.Path(directory, "block").touch()
    print(directory, flush=True)
    os.kill(os.getpid(), signal.SIGTERM)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout.startswith(str(tmp_path))) == (-signal.SIGTERM, True)
    assert not list(tmp_path.iterdir())
