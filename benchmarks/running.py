"""Runs jobs, in this process or as new ones, and measures them."""

import io
import json
import os
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import psutil

from shortlist.cli import main

POLL_SECONDS = 0.2
# A process takes the role of the first of these that its command line holds.
ROLES = {
    "deploy.master.Master": "master",
    "deploy.worker.Worker": "worker",
    "ExecutorBackend": "executor_jvm",
    "deploy.SparkSubmit": "driver_jvm",
    "spark.daemon": "python_worker",
    "": "driver_python",
}


def format_flags(**options: object) -> list[str]:
    """Format `options` as command-line flags. A list becomes a repeated flag."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in options.items()}
    return [f"--{name.replace('_', '-')}={value}" for name, values in lists.items() for value in values]


def run_command(name: str, **options: object) -> dict:
    """Run a Shortlist command, silently, in this process. Returns its summary."""
    with tempfile.TemporaryDirectory() as directory, io.StringIO() as log:
        summary = Path(directory, "summary.json")
        with redirect_stdout(log), redirect_stderr(log):
            status = main([name, *format_flags(**options, summary=summary)])
        if status:
            raise RuntimeError(f"shortlist {name} failed:\n{log.getvalue()}")
        return json.loads(summary.read_text())


def measure_best_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each job's shortest wall-clock time. The jobs are interleaved, so that noise affects all alike."""
    timings = defaultdict(list)
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            timings[name].append(time.perf_counter() - start)
            print(f"{name}: {timings[name][-1]:.2f} s", flush=True)
    return {name: min(seconds) for name, seconds in timings.items()}


def monitor_process(
    arguments: Sequence[object], environment: Mapping[str, str] | None = None
) -> dict[str, float]:
    """Run a program. Returns `seconds`, `cpu_seconds`, and as `ROLE_mb` the peak resident size by role.

    All descendants of this process are watched, so a cluster that it started counts too. Sizes are
    sampled, and include shared memory-mapped pages in each process that has touched them.
    """
    peaks: dict[str, float] = defaultdict(float)
    with tempfile.TemporaryFile("w+") as log:
        start_times = os.times()
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, arguments)), env=environment, stdout=log, stderr=log)
        ended = threading.Event()
        seconds = []

        def wait_for_exit() -> None:  # Waiting with a timeout would poll, and so end late.
            process.wait()
            seconds.append(time.perf_counter() - start)
            ended.set()

        threading.Thread(target=wait_for_exit).start()
        while not ended.is_set():
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    line = " ".join(child.cmdline())
                    role = next(role for marker, role in ROLES.items() if marker in line)
                    peaks[f"{role}_mb"] = max(peaks[f"{role}_mb"], child.memory_info().rss / 1e6)
            ended.wait(POLL_SECONDS)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{process.args} failed:\n{log.read()[-8000:]}")
    end_times = os.times()
    user_seconds = end_times.children_user - start_times.children_user
    system_seconds = end_times.children_system - start_times.children_system
    return {"seconds": seconds[0], "cpu_seconds": user_seconds + system_seconds, **peaks}
