"""The sharded join on a standalone cluster on loopback: its memory, its growth with users, and its cost."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from tests.integration.cluster import Cluster, spark_environment, standalone_cluster

import shortlist
from benchmarks import results
from benchmarks.running import format_flags, monitor_process
from benchmarks.tables import Tables

RECALL = 0.95
EVALUATED_USER_COUNT = 500
ITEMS_PER_CLUSTER = 1_000
BLOCK_ROWS = 100_000


def generate_clustered_dataset(cache: Path, items: int, users: int, dimension: int) -> str:
    """Write Gaussian clusters under `cache`, and return the set's name.

    Noise is as large as the centres' spread, so cosines within a cluster are about a half. Lengths
    are log-normal.
    """
    name = f"clustered-{items}-{users}-{dimension}"
    (cache / name).mkdir(parents=True, exist_ok=True)
    centres = np.random.default_rng(0).standard_normal((items // ITEMS_PER_CLUSTER, dimension), np.float32)
    for seed, (role, count) in enumerate((("items", items), ("users", users)), 1):
        path = cache / name / f"{role}.npy"
        rng = np.random.default_rng(seed)
        if not path.exists():
            vectors = open_memmap(path.with_suffix(".partial"), "w+", np.float32, (count, dimension))
            for block in np.array_split(vectors, -(-count // BLOCK_ROWS)):
                block[:] = rng.standard_normal(block.shape, np.float32) + rng.choice(centres, len(block))
                block *= rng.lognormal(0, 0.25, (len(block), 1))
            path.with_suffix(".partial").rename(path)
    return name


def submit_job(cluster: Cluster, library: Path, heap: str, command: str, **options: object) -> dict:
    """Run a job of `library` with spark-submit. Returns its time, memory, shuffle bytes and summary."""
    with tempfile.TemporaryDirectory() as directory:
        summary = Path(directory, "summary.json")
        events = Path(directory, "events")
        events.mkdir()
        settings = {
            "spark.driver.memory": heap,
            "spark.executor.memory": heap,
            "spark.driver.extraJavaOptions": "",
            "spark.executor.extraJavaOptions": "",
            "spark.eventLog.enabled": "true",
            "spark.eventLog.dir": events.as_uri(),
            "spark.eventLog.compress": "false",
            "spark.eventLog.rolling.enabled": "false",
        }
        arguments = cluster.submit_command(
            command, *format_flags(**options, summary=summary), settings=settings
        )
        measured = monitor_process(arguments, spark_environment(PYTHONPATH=str(library)))
        print(f"{command}: {measured['seconds']:.0f} s", flush=True)
        lines = next(events.glob("app-*")).read_text().splitlines()
        tasks = (event["Task Metrics"] for event in map(json.loads, lines) if "Task Metrics" in event)
        shuffled = sum(task["Shuffle Write Metrics"]["Shuffle Bytes Written"] for task in tasks)
        return measured | {"shuffle_bytes": shuffled, "summary": json.loads(summary.read_text())}


def measure_runs(
    cluster: Cluster, library: Path, heap: str, runs: list[tuple[Tables, dict]]
) -> Iterator[dict]:
    """Build one index, then recommend once for each of `runs`: the same items, some users, and options."""
    first = runs[0][0]
    with tempfile.TemporaryDirectory() as work_directory:
        index = Path(work_directory, "index")
        output = Path(work_directory, "top")
        built = submit_job(
            cluster, library, heap, "build-index", items=first.items, users=first.users, index=index
        )
        yield {"set": first.name, "job": "build-index", **built}
        for tables, options in runs:
            path_options = {"index": index, "users": tables.users, "output": output}
            run = submit_job(cluster, library, heap, "recommend", **path_options, recall=RECALL, **options)
            evaluated_users = np.random.default_rng(0).permutation(tables.user_count)[:EVALUATED_USER_COUNT]
            yield {
                "set": tables.name,
                "job": f"recommend, {run['summary']['join']}",
                **run,
                "users": tables.user_count,
                "shards": run["summary"]["shards"],
                "shuffle_bytes_per_user": run["shuffle_bytes"] / tables.user_count,
                "recall_judged": tables.compute_recalls(output, evaluated_users).mean(),
            }


def make_runs_for_growth(options: argparse.Namespace) -> list[tuple[Tables, dict]]:
    name = generate_clustered_dataset(options.cache, options.items, max(options.users), options.dimension)
    return [
        (Tables(options.cache, options.cache, name, count), {"join": options.join}) for count in options.users
    ]


def make_runs_for_joins(options: argparse.Namespace) -> list[tuple[Tables, dict]]:
    tables = Tables(options.data, options.cache, options.set)
    # The vectors alone fill this many shards.
    shard_mb = tables.item_vectors.nbytes / 2**20 / options.shards
    return [(tables, {"join": "broadcast"}), (tables, {"join": "sharded", "shard_mb": shard_mb})]


def main() -> None:
    parts = {"growth": make_runs_for_growth, "joins": make_runs_for_joins}
    parser = results.create_parser(__doc__)
    parser.add_argument("part", choices=parts, help="generated items against more users, or both joins")
    parser.add_argument("--heap", default="1g", help="of the driver and of each executor")
    parser.add_argument("--baseline", type=Path, help="another checkout's lib, to run the same jobs")
    parser.add_argument("--items", type=int, default=5_000_000, help="growth")
    parser.add_argument("--dimension", type=int, default=128, help="growth")
    parser.add_argument("--users", type=int, nargs="+", default=[200_000, 2_000_000], help="growth")
    parser.add_argument("--join", default="auto", help="growth")
    parser.add_argument("--set", default="goodreads-1m-als", help="joins")
    parser.add_argument("--shards", type=int, default=8, help="joins: the minimum shard count")
    options = parser.parse_args()
    runs = parts[options.part](options)
    rows = []
    for library in filter(None, [Path(shortlist.__file__).parents[1], options.baseline]):
        with tempfile.TemporaryDirectory() as directory:
            archive = Path(directory, "environment.tar.gz")
            command = [sys.executable, "-m", "shortlist", "pack-environment", archive]
            subprocess.run(command, env=os.environ | {"PYTHONPATH": str(library)}, check=True)
            with standalone_cluster(Path(directory), archive, memory=options.heap) as cluster:
                measured = measure_runs(cluster, library, options.heap, runs)
                rows += [{"library": str(library)} | row for row in measured]
    results.write_report(options.out, f"cluster-{options.part}", rows, heap=options.heap)


if __name__ == "__main__":
    main()
