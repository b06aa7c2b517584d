"""What each command, rule and form of table costs, through the command and through Python, on one engine.

Everything runs in this process, so neither Python's nor Spark's start hides a cost. Nor does building, as the
indexes are built beforehand.
"""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import write_deltalake
from pyarrow import csv, feather

from benchmarks import results
from benchmarks.running import measure_best_seconds, run_command
from benchmarks.tables import Tables
from shortlist import Index, evaluate
from shortlist.columnar.arrays import as_lists, make_list_array
from shortlist.engines.spark.launch.session import local_session

Jobs = dict[str, Callable[[], object]]
VECTORS_PER_USER = 3
CANDIDATES_PER_USER = 50


def make_rule_options(tables: Tables, work_directory: Path) -> dict[str, dict]:
    """The options of each way to run `recommend`. A path is a table."""
    items = {"items": tables.items}
    rule_tables = {"items": work_directory / "items", "users": work_directory / "users"}
    return {
        "plain": {},
        "exclude": {"exclude": tables.seen},
        "exclude, two logs": {"exclude": [work_directory / "log-0", work_directory / "log-1"]},
        "filter": items | {"item_filter": "draw < 0.1"},
        "match": items | {"match": "market_10=market_10"},
        "match, two": items | {"match": ["market_2=market_2", "market_100=market_100"]},
        "match, arrays": rule_tables | {"match": "likes=genres"},
        "match, negated": rule_tables | {"match": "blocked!=brand"},
        "cap": items | {"cap": 2, "cap_by": "author"},
        "cap, arrays": rule_tables | {"cap": 2, "cap_by": "genres"},
        "min-score": {"min_score": 0.2},
        f"candidates, {CANDIDATES_PER_USER} each": {"candidates": work_directory / "candidates"},
        "users-where": {"users_where": "market_1000 > 0"},
        "copied columns": rule_tables | {"item_columns": "brand", "user_columns": "likes"},
        "audience and fallback": {
            "audience": work_directory / "audience",
            "fallback": work_directory / "fallback",
        },
        "bias and boost": {"index": work_directory / "boosted"},
        f"{VECTORS_PER_USER} vectors a user": {"users": work_directory / "several"},
        "float16": {"users": work_directory / "float16"},
        "a column a dimension": {"users": work_directory / "flat"},
    }


def write_inputs(tables: Tables, work_directory: Path, engine: str) -> None:
    rng = np.random.default_rng(0)
    vectors = np.asarray(tables.user_vectors)
    ids = {"user_id": np.arange(len(vectors))}
    items = np.arange(len(tables.item_vectors))

    def draw_value_lists(rows: int, list_size: int, value_count: int) -> pa.Array:
        return as_lists(rng.integers(value_count, size=(rows, list_size)))

    multi_vectors = np.stack([np.roll(vectors, shift, axis=0) for shift in range(VECTORS_PER_USER)], axis=1)
    seen = pq.read_table(tables.seen)
    plain = pa.table(ids | {"vector": as_lists(vectors)})
    written = {
        "users": plain.append_column("likes", draw_value_lists(len(vectors), 2, 20)).append_column(
            "blocked", draw_value_lists(len(vectors), 3, 100)
        ),
        "items": pa.table(
            {"item_id": items, "genres": draw_value_lists(len(items), 2, 20), "brand": items % 100}
        ),
        "log-0": seen[: len(seen) // 2],
        "log-1": seen[len(seen) // 2 :],
        "candidates": pa.table(
            {
                "user_id": ids["user_id"].repeat(CANDIDATES_PER_USER),
                "item_id": rng.choice(items, len(vectors) * CANDIDATES_PER_USER),
            }
        ),
        "audience": pa.table({"user_id": np.arange(int(1.1 * len(vectors)))}),  # One in eleven has no vector.
        "fallback": pa.table({"item_id": items[:1000], "score": rng.random(1000)}),
        "several": pa.table(
            ids
            | {
                "vector": make_list_array(
                    np.full(len(vectors), VECTORS_PER_USER),
                    as_lists(multi_vectors.reshape(-1, vectors.shape[1])),
                )
            }
        ),
        "float16": pa.table(ids | {"vector": as_lists(vectors.astype(np.float16))}),
        "flat": pa.table(ids | {f"emb_{n}": column.copy() for n, column in enumerate(vectors.T)}),
    }
    for name, table in written.items():  # As many row groups as the plain users have files.
        pq.write_table(table, work_directory / name, row_group_size=len(table) // 4 + 1, use_dictionary=False)
    feather.write_feather(plain, work_directory / "users.arrow")
    csv.write_csv(written["flat"], work_directory / "users.csv")
    np.save(work_directory / "users.npy", vectors)
    write_deltalake(work_directory / "delta", plain)
    build = partial(run_command, "build-index", items=tables.items, users=tables.users, engine=engine)
    build(index=work_directory / "index")
    build(index=work_directory / "boosted", bias_column="bias", boost_column="boost")
    run_command(
        "recommend",
        index=work_directory / "index",
        users=tables.users,
        output=work_directory / "lists",
        engine=engine,
    )


def make_command_jobs(tables: Tables, work_directory: Path, engine: str) -> Jobs:
    run = partial(run_command, engine=engine)
    recommend = partial(
        run,
        "recommend",
        index=work_directory / "index",
        users=tables.users,
        output=work_directory / "top",
        max_shrink=1,
    )
    forms = {"Arrow": "users.arrow", ".npy": "users.npy", "Delta": "delta", "CSV": "users.csv"}
    return {
        **{
            name: partial(recommend, **options)
            for name, options in make_rule_options(tables, work_directory).items()
        },
        **{f"{name} in": partial(recommend, users=work_directory / path) for name, path in forms.items()},
        **{
            f"{format} out": partial(recommend, output=work_directory / f"top-{format}", format=format)
            for format in ("delta", "jsonl")
        },
        "report": partial(recommend, report=work_directory / "report.html"),
        "similar-items": partial(
            run, "similar-items", index=work_directory / "index", output=work_directory / "similar"
        ),
        "evaluate": partial(
            run, "evaluate", recommendations=work_directory / "lists", truth=tables.seen, items=tables.items
        ),
        "explain": partial(run, "explain", index=work_directory / "index", users=tables.users),
        "build-index": partial(
            run, "build-index", items=tables.items, users=tables.users, index=work_directory / "new"
        ),
        "update-index": partial(run, "update-index", items=tables.items, index=work_directory / "new"),
    }


def make_python_jobs(tables: Tables, work_directory: Path, spark: Any) -> Jobs:
    def read_tables(value: object) -> Any:
        if isinstance(value, list):
            return [read_tables(entry) for entry in value]
        if not isinstance(value, Path):
            return value
        return spark.read.parquet(str(value)) if spark else pq.read_table(value)

    def recommend(
        index: Path = work_directory / "index", users: Path = tables.users, **options: object
    ) -> None:
        Index.load(spark, index).recommend(
            read_tables(users), **{name: read_tables(value) for name, value in options.items()}
        )

    # A Spark DataFrame cannot hold float16.
    supported = {
        name: options
        for name, options in make_rule_options(tables, work_directory).items()
        if not (spark and name == "float16")
    }
    return {name: partial(recommend, **options) for name, options in supported.items()} | {
        "similar-items": lambda: Index.load(spark, work_directory / "index").similar_items(),
        "evaluate": lambda: evaluate(
            read_tables(work_directory / "lists"), read_tables(tables.seen), items=read_tables(tables.items)
        ),
        "build-index": lambda: Index.build(read_tables(tables.items), users=read_tables(tables.users)),
    }


def measure_features(
    tables: Tables, options: argparse.Namespace, work_directory: Path, spark: Any
) -> list[dict]:
    write_inputs(tables, work_directory, options.engine)
    rows: dict[str, dict] = {}
    for interface, jobs in {
        "command": make_command_jobs(tables, work_directory, options.engine),
        "python": make_python_jobs(tables, work_directory, spark),
    }.items():
        jobs = {name: job for name, job in jobs.items() if name.startswith(("plain", *options.features))}
        seconds = measure_best_seconds(jobs, options.rounds)
        # Spark keeps warming up, so time the baseline again: a slow first run would lower every ratio.
        seconds["plain"] = min(seconds["plain"], measure_best_seconds({"plain": jobs["plain"]}, 1)["plain"])
        for name in jobs:
            row = rows.setdefault(name, {"set": tables.name, "feature": name})
            row |= {
                f"{interface}_seconds": seconds[name],
                f"{interface}_times_plain": seconds[name] / seconds["plain"],
            }
    return list(rows.values())


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("--engine", choices=("local", "spark"), default="local")
    parser.add_argument("--sets", nargs="+", default=["gowalla-als", "goodreads-als"])
    parser.add_argument("--features", nargs="+", default=[""], help="only those that begin with these words")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    rows = []
    with local_session({}, delta=True) if options.engine == "spark" else nullcontext() as spark:
        for name in options.sets:
            with tempfile.TemporaryDirectory() as work_directory:
                rows += measure_features(
                    Tables(options.data, options.cache, name), options, Path(work_directory), spark
                )
    results.write_report(options.out, f"features-{options.engine}", rows)


if __name__ == "__main__":
    main()
