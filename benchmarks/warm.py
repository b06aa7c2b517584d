"""In a running Spark session: `recommend` against the tuned peer in mapInArrow, and both index builds."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from benchmarks import peers, results
from benchmarks.running import measure_best_seconds, run_command
from benchmarks.spark_baselines import K, load_worker_peer, make_random_results, map_users
from benchmarks.sweep import get_best_settings
from benchmarks.tables import Tables
from benchmarks.workloads import CASES, EVALUATED_USER_COUNT, Workload
from shortlist import Index
from shortlist.engines.spark.launch.session import local_session


def measure_jobs(
    spark: SparkSession, name: str, options: argparse.Namespace, work_directory: Path
) -> list[dict]:
    tables = Tables(options.data, options.cache, name, options.users)
    recipe, parameters = get_best_settings(Workload(options.data, options.cache, name), options.case)[0]
    recall = CASES[options.case].recall
    index = work_directory / "index"
    peer_directory = work_directory / "peer-0" / str(recipe)
    users, items = (spark.read.parquet(str(path)) for path in (tables.users, tables.items))
    build_directories = (work_directory / f"peer-{number}" for number in range(options.rounds))

    def build_peer() -> None:
        """Collect the items, then build on the driver with all its cores."""
        column = items.select("item_id", "vector").toArrow().sort_by("item_id")["vector"]
        vectors = pc.list_flatten(column).to_numpy().reshape(len(column), -1)
        peers.build_index(recipe, vectors, "dot", next(build_directories))

    def search_peer(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return load_worker_peer(peer_directory).search(vectors, K, parameters)

    builds = {
        "build-index": lambda: run_command(
            "build-index", items=tables.items, users=tables.users, index=index, engine="spark"
        ),
        "peer build": build_peer,
    }
    seconds = measure_best_seconds(builds, options.rounds)
    rows = [
        {
            "set": name,
            "job": job,
            "seconds": seconds[job],
            "speed_over_peer": seconds["peer build"] / seconds[job],
        }
        for job in builds
    ]

    loaded = Index.load(spark, index)
    frames = {
        "Index.recommend": lambda: loaded.recommend(users, recall=recall),
        # Any DataFrame but a plain scan is checkpointed, counted and sampled by Spark jobs.
        "Index.recommend, derived": lambda: loaded.recommend(users.where("user_id >= 0"), recall=recall),
        "peer": lambda: map_users(users, search_peer),
        "floor": lambda: map_users(users, make_random_results),
    }
    searches = {
        "recommend": lambda: run_command(
            "recommend",
            index=index,
            users=tables.users,
            output=work_directory / "recommend",
            recall=recall,
            engine="spark",
        )
    }
    for job, frame in frames.items():
        searches[job] = lambda job=job, frame=frame: frame().write.parquet(
            str(work_directory / job), mode="overwrite"
        )
    seconds = measure_best_seconds(searches, options.rounds)
    evaluated_users = np.random.default_rng(0).permutation(tables.user_count)[:EVALUATED_USER_COUNT]
    for job in searches:
        row = {
            "set": name,
            "job": job,
            "seconds": seconds[job],
            "speed_over_peer": seconds["peer"] / seconds[job],
        }
        row["users_per_second"] = tables.user_count / seconds[job]
        if job != "floor":
            row["recall"] = tables.compute_recalls(work_directory / job, evaluated_users).mean()
        rows.append(row)
    return rows


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("--sets", nargs="+", default=["goodreads-als", "goodreads-bpr"])
    parser.add_argument("--case", choices=("k10-95", "k10-99"), default="k10-95")
    parser.add_argument("--users", type=int, help="use only the first users")
    parser.add_argument("--rounds", type=int, default=3, help="the first warms Spark up")
    options = parser.parse_args()
    rows = []
    with local_session({}) as spark:
        for name in options.sets:
            with tempfile.TemporaryDirectory() as work_directory:
                rows += measure_jobs(spark, name, options, Path(work_directory))
    results.write_report(options.out, "warm", rows, case=options.case)


if __name__ == "__main__":
    main()
