"""End-to-end runs, including Python's startup, each against a baseline."""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import results
from benchmarks.running import format_flags, monitor_process
from benchmarks.tables import Tables
from shortlist.columnar.arrays import as_lists

RECALL = 0.95
RUN_COMMAND = [sys.executable, "-m", "shortlist", "run"]
LIBRARIES = "numba, numpy, pyarrow.parquet, pyarrow.compute, pydantic, cyclopts, rich.console"


def time_commands(jobs: dict[str, list], rounds: int) -> list[dict]:
    """Return each job's fastest round, and its ratio to the first job's. The jobs are interleaved."""
    measured = defaultdict(list)
    for name, arguments in list(jobs.items()) * rounds:
        measured[name].append(monitor_process(arguments))
        print(f"{name}: {measured[name][-1]['seconds']:.2f} s", flush=True)
    rows = [{"job": name, **min(runs, key=lambda run: run["seconds"])} for name, runs in measured.items()]
    return [row | {"times_first": row["seconds"] / rows[0]["seconds"]} for row in rows]


def make_run_command(tables: Tables, output: Path, **options: object) -> list:
    return [
        *RUN_COMMAND,
        *format_flags(items=tables.items, users=tables.users, output=output, recall=RECALL, **options),
    ]


def measure_small(options: argparse.Namespace, work_directory: Path) -> list[dict]:
    """A run on 300 users against importing the libraries, and the first run on a machine."""
    rng = np.random.default_rng(0)
    paths = {role: work_directory / f"{role}.parquet" for role in ("users", "items")}
    for path, count in zip(paths.values(), (300, 10_000), strict=True):
        pq.write_table(
            pa.table(
                {"id": np.arange(count), "vector": as_lists(rng.standard_normal((count, 64), np.float32))}
            ),
            path,
        )
    run = [*RUN_COMMAND, *format_flags(**paths, output=work_directory / "top")]
    rows = time_commands(
        {"imports": [sys.executable, "-c", f"import {LIBRARIES}"], "300 users": run}, 2 * options.rounds
    )
    return [
        *rows,
        {
            "job": "300 users, compiling",
            **monitor_process(run, os.environ | {"NUMBA_CACHE_DIR": str(work_directory / "kernels")}),
        },
    ]


def measure_spark(options: argparse.Namespace, work_directory: Path) -> list[dict]:
    """The Spark engine against a Spark job that only reads the users and writes random lists."""
    tables = Tables(options.data, options.cache, "goodreads-als")
    floor = [sys.executable, "-m", "benchmarks.spark_baselines", tables.users, work_directory / "floor"]
    return time_commands(
        {"floor": floor, "--engine spark": make_run_command(tables, work_directory / "top", engine="spark")},
        options.rounds,
    )


def measure_memory(options: argparse.Namespace, work_directory: Path) -> list[dict]:
    """The local engine's peak with ten times the users, and on 1.8 GB of vectors in one row group."""
    tables = Tables(options.data, options.cache, "goodreads-als")
    rng = np.random.default_rng(0)
    vectors = as_lists(np.asarray(tables.user_vectors))
    for copy in range(10):
        (work_directory / "many").mkdir(exist_ok=True)
        ids = np.arange(len(vectors)) + copy * len(vectors)
        pq.write_table(
            pa.table({"id": ids, "vector": vectors}),
            work_directory / f"many/{copy}.parquet",
            use_dictionary=False,
        )
    centres = rng.standard_normal((300, 1_536), np.float32)
    for name, count in (("wide", 300_000), ("few", 1_000)):
        wide = rng.standard_normal((count, 1_536), np.float32) + centres[rng.integers(300, size=count)]
        pq.write_table(pa.table({"id": np.arange(count), "vector": as_lists(wide)}), work_directory / name)
    del wide
    runs = {
        "430,917 users": (work_directory / "many/0.parquet", tables.items),
        "4,309,170 users": (work_directory / "many", tables.items),
        "300,000 × 1,536 as users": (work_directory / "wide", work_directory / "few"),
        "300,000 × 1,536 as items": (work_directory / "few", work_directory / "wide"),
    }
    jobs = {
        name: [
            *RUN_COMMAND,
            *format_flags(users=users, items=items, output=work_directory / f"top-{n}", recall=RECALL),
        ]
        for n, (name, (users, items)) in enumerate(runs.items())
    }
    return time_commands(jobs, 1)


def main() -> None:
    parts = {
        "small": measure_small,
        "spark": measure_spark,
        "memory": measure_memory,
    }
    parser = results.create_parser(__doc__)
    parser.add_argument(
        "part", choices=parts, help="; ".join(f"{name}: {part.__doc__}" for name, part in parts.items())
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        results.write_report(
            options.out, f"cold-{options.part}", parts[options.part](options, Path(work_directory))
        )


if __name__ == "__main__":
    main()
