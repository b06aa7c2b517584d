"""Limits on input sizes, and the memory and cores that this process may use."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

MAX_K = 10_000
MAX_DIMENSION = 4_096
METRICS = ("dot", "cosine", "euclidean")
MAX_MAGNITUDE = 1e100  # Squared distances must stay finite in float64.

RUNTIME_BYTES = 384 << 20  # The interpreter and its libraries take about 240 MB; the rest is for batches.
PROC_DIRECTORY = Path("/proc/self")


class MemoryBudget(NamedTuple):
    """The division of a process's memory. The remainder is for temporary copies and concurrent queries."""

    total_bytes: int

    @property
    def data_bytes(self) -> float:
        """What the runtime leaves. A very small limit still admits a small index."""
        return max(self.total_bytes - RUNTIME_BYTES, self.total_bytes / 4)

    @property
    def index_bytes(self) -> float:
        """For the index, together with the item attributes and the structures of the rules."""
        return self.data_bytes / 2

    @property
    def table_bytes(self) -> float:
        """For another table that is held in memory, such as the exclusions."""
        return self.data_bytes / 8

    @property
    def sql_bytes(self) -> float:
        """For one DuckDB query, which spills to disk beyond it."""
        return self.data_bytes / 8


def get_memory_budget() -> MemoryBudget:
    """The budget for the physical memory, or for the lowest cgroup limit if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += [limit for (limit,) in _read_cgroup_values("memory", name)]
    return MemoryBudget(min(limits))


def count_usable_cores() -> int:
    """The cores in this process's affinity mask, up to the lowest cgroup CPU quota, rounded up."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _read_cgroup_values("cpu", "cpu.max")
    quotas += _read_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([core_count, *(-(-quota // period) for quota, period in quotas if quota > 0)])


def _read_cgroup_values(controller: str, *file_names: str) -> list[list[int]]:
    """The integers in `file_names`, for each cgroup that has the files and sets a limit in them."""
    values = []
    for directory in _list_cgroup_directories(PROC_DIRECTORY, controller):
        with suppress(OSError, ValueError):  # cgroup v2 writes "max" for no limit.
            text = " ".join((directory / name).read_text() for name in file_names)
            values.append([int(field) for field in text.split()])
    return values


@cache
def _list_cgroup_directories(proc_directory: Path, controller: str) -> list[Path]:
    """The directories of this process's cgroup and of its visible ancestors, in cgroup v1 and v2."""
    try:
        memberships = (proc_directory / "cgroup").read_text(errors="replace").splitlines()
        mounts = (proc_directory / "mountinfo").read_text(errors="replace").splitlines()
    except OSError:  # Not Linux.
        return []
    cgroups = {}
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    directories = []
    for mount in mounts:
        fields = mount.split()
        root, mount_point = fields[3:5]
        filesystem_type = fields[fields.index("-") + 1]
        cgroup = cgroups.get(filesystem_type)
        if cgroup is None or (filesystem_type == "cgroup" and controller not in fields[-1].split(",")):
            continue
        # A container mounts its own cgroup as the root, while /proc may give the path on the host.
        relative_path = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
        directories += [Path(mount_point, path) for path in (relative_path, *relative_path.parents)]
    return directories
