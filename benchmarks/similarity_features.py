"""Wall-clock seconds of the similarity join and the list rules, through the command and through Python.

Every job runs in this process, and on Spark in a running session. The command reads and writes Parquet.
Python is given an Arrow table or a DataFrame, and its result is computed but not published.
"""

import itertools
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import shortlist
from benchmarks import results
from benchmarks.running import measure_best_seconds, run_command
from benchmarks.similarity import load_vectors, make_table
from shortlist.engines.spark.launch.session import local_session

TABLE_OPTIONS = ("users", "items", "audience", "exclude")


def write_features(vectors: np.ndarray, directory: Path) -> dict[str, tuple[str, dict[str, Any]]]:
    """Write the input tables. Returns each feature's command and options."""
    table = make_table(vectors).append_column("market", [np.arange(len(vectors)) % 10])
    paths = {name: directory / f"{name}.parquet" for name in TABLE_OPTIONS}
    ids = table.select(["id"]).rename_columns(["item_id"])
    pq.write_table(table, paths["items"])
    pq.write_table(table[: len(table) // 2], paths["users"])
    pq.write_table(ids[: len(table) // 2], paths["audience"])
    pq.write_table(ids.append_column("similar_item_id", [np.arange(len(table))[::-1]]), paths["exclude"])
    one_table = {"items": paths["items"], "metric": "cosine"}
    two_tables = one_table | {"users": paths["users"]}
    rules = {"match": "market=market", "audience": paths["audience"], "exclude": paths["exclude"]}
    return {
        "self-join": ("similarity-join", one_table | {"min_score": 0.8}),
        "clusters": (
            "similarity-join",
            one_table | {"min_score": 0.8, "clusters_output": directory / "clusters"},
        ),
        "matching": ("similarity-join", two_tables | {"min_score": 0.8, "match": "market=market"}),
        "truncated lists": ("run", two_tables | {"min_score": 0.3}),
        "list limit": ("run", two_tables | {"max_lists_per_item": 10}),
        "similar items with rules": ("similar-items", one_table | rules),
    }


def make_python_job(command: str, options: dict[str, Any], spark: Any) -> Callable[[], object]:
    read_table = spark.read.parquet if spark else pq.read_table
    keywords = {
        name: read_table(str(value)) if name in TABLE_OPTIONS else value for name, value in options.items()
    }
    tables = [keywords.pop(name) for name in ("users", "items") if name in keywords]

    def run_job() -> None:
        if command == "similar-items":
            result = shortlist.Index.build(*tables, metric=keywords["metric"]).similar_items(**keywords)
        else:
            result = (shortlist.recommend if command == "run" else shortlist.similarity_join)(
                *tables, **keywords
            )
        if spark:
            result.write.format("noop").mode("overwrite").save()

    return run_job


def measure_size(vectors: np.ndarray, spark: Any, rounds: int) -> list[dict]:
    engine = "spark" if spark else "local"
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        outputs = (Path(directory, f"output-{n}") for n in itertools.count())
        for name, (command, options) in write_features(vectors, Path(directory)).items():

            def run_job(command: str = command, options: dict = options) -> None:
                run_command(command, **options, engine=engine, output=next(outputs))

            jobs = {"command": run_job, "python": make_python_job(command, options, spark)}
            seconds = measure_best_seconds(jobs, rounds)
            rows.append({"engine": engine, "items": len(vectors), "feature": name, **seconds})
    return rows


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("--set", default="wordnet-minilm")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 100_000], help="item counts")
    parser.add_argument("--engine", choices=["local", "spark"], default="local")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    rows = []
    with local_session({}) if options.engine == "spark" else nullcontext() as spark:
        for index, size in enumerate([min(options.sizes), *options.sizes]):
            size_rows = measure_size(load_vectors(options.data / options.set, size), spark, options.rounds)
            rows += size_rows if index else []  # The first pass only loads code.
    results.write_report(options.out, f"similarity_features_{options.engine}", rows)


if __name__ == "__main__":
    main()
