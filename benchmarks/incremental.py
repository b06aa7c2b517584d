"""Incremental runs: `speed` against full runs, true `recall` after many nights, and peak `memory`.

A night replaces a share of the rows: a third each are deleted, added and changed. New vectors are real ones,
held out from the first night's table.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import ground_truth
from benchmarks.index_update import measure_command
from benchmarks.running import format_flags, monitor_process, run_command
from shortlist.columnar.arrays import as_lists

SAMPLE_SIZE = 4_000
ROWS_PER_GROUP = 30_000


class ChangingTable:
    """A Parquet file of `vectors`, with enough of them held out for `night_count` nights."""

    def __init__(self, path: Path, vectors: np.ndarray, share: float, night_count: int) -> None:
        self.path = path
        self.random = np.random.default_rng(len(vectors))
        self.step = int(share * len(vectors) / 3)
        shuffled = self.random.permutation(vectors)
        self.reserve, self.vectors = np.split(shuffled, [2 * self.step * night_count])
        self.ids = np.arange(len(self.vectors))
        self.is_original = np.ones(len(self.ids), bool)
        self.write_file()

    def advance_night(self) -> None:
        rows = self.random.choice(len(self.ids), 2 * self.step, replace=False)
        self.vectors[rows], self.reserve = np.split(self.reserve, [len(rows)])
        self.ids[rows[: self.step]] = self.ids.max() + 1 + np.arange(self.step)
        self.is_original[rows] = False
        self.write_file()

    def write_file(self, sign: int = 1, row_count: int | None = None) -> None:
        """Write the first `row_count` rows. Negating all vectors changes no score."""
        table = pa.table({"id": self.ids[:row_count], "vector": as_lists(sign * self.vectors[:row_count])})
        pq.write_table(table, self.path, ROWS_PER_GROUP, use_dictionary=False, compression="none")


def measure_speed(arguments: argparse.Namespace, directory: Path) -> None:
    """Similar items, or with `--users` a whole `run`. Each replaces an output. The best round counts."""
    data = arguments.data / arguments.set
    roles = ["items", "users"] if arguments.users else ["items"]
    paths = {role: directory / f"{role}.parquet" for role in roles}
    index = directory / "index"
    output = directory / "lists"
    summary = directory / "summary.json"
    inputs = paths | {"metric": arguments.metric}
    name, options = ("run", inputs) if arguments.users else ("similar-items", {"index": index})
    timings = {}
    tables = [
        ChangingTable(path, np.load(data / f"{role}.npy")[: arguments.row_count], arguments.share, 1)
        for role, path in paths.items()
    ]

    def write_inputs(sign: int, row_count: int | None) -> None:
        for table in tables:
            table.write_file(sign, row_count)
        if not arguments.users:
            run_command("build-index", **inputs, index=index)

    def measure_run(label: str, incremental: bool, previous: Path) -> None:
        rounds = []
        for _ in range(arguments.rounds):
            shutil.rmtree(output, ignore_errors=True)
            shutil.copytree(previous, output)
            rounds.append(
                measure_command(name, **options, output=output, summary=summary, incremental=incremental)
            )
        timings[label] = np.min(rounds, axis=0)
        fields = json.loads(summary.read_text())
        print(label, {key: fields[key] for key in ("incremental", "recall_measured", "stages")}, flush=True)

    # Any earlier state of other vectors shows that everything changed, and a small one is quick to make.
    write_inputs(-1, SAMPLE_SIZE)
    run_command(name, **options, output=directory / "other", incremental=True)
    write_inputs(1, None)
    measure_run("everything changed", True, directory / "other")
    previous = output.rename(directory / "previous")
    for table in tables:
        table.advance_night()
    if not arguments.users:
        run_command("update-index", **inputs, index=index)
    measure_run(f"{arguments.share:.0%} changed", True, previous)
    measure_run("full", False, previous)
    for label, seconds in timings.items():
        speedups = timings["full"] / seconds
        print(
            f"{label}: {seconds[0]:.2f} s, {seconds[1]:.2f} CPU s; "
            f"speed-up {speedups[0]:.2f}, in CPU time {speedups[1]:.2f}"
        )


def measure_recall(arguments: argparse.Namespace, directory: Path) -> None:
    """Brute-force recall of the queries that never changed, and of their true items that are new."""
    data = arguments.data / arguments.set
    limits = {"items": arguments.item_count} | ({"users": arguments.user_count} if arguments.users else {})
    tables = {}
    for role, limit in limits.items():
        vectors = np.load(data / f"{role}.npy", mmap_mode="r")[:limit]
        if arguments.metric == "cosine":  # The ground truth uses dot products.
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
        tables[role] = ChangingTable(
            directory / f"{role}.parquet", vectors, arguments.share, arguments.nights
        )
    output = directory / "lists"
    options = {role: table.path for role, table in tables.items()} | {"metric": arguments.metric}
    for night in range(arguments.nights + 1):
        for table in tables.values() if night else ():
            table.advance_night()
        name = "run" if arguments.users else "similar-items"
        summary = run_command(name, **options, output=output, incremental=True)
        print(night, summary["incremental"], summary["search"], summary["recall_measured"], flush=True)
        if night in (0, arguments.nights):
            print_true_recall(output, tables["items"], tables.get("users", tables["items"]))


def print_true_recall(output: Path, items: ChangingTable, users: ChangingTable, k: int = 10) -> None:
    """For similar items, `users` is `items`, and each query's best item is the query itself."""
    sample = np.flatnonzero(users.is_original & users.vectors.any(axis=1))[:SAMPLE_SIZE]
    table = pq.read_table(output)
    lists = dict(zip(table.column(0).to_pylist(), table["recommendations"].to_pylist(), strict=True))
    item_rows = {item_id: row for row, item_id in enumerate(items.ids)}
    rows = np.array([[item_rows[entry["item_id"]] for entry in lists[user]] for user in users.ids[sample]])
    vectors = users.vectors[sample]
    truth = ground_truth.compute_top_scores(vectors, items.vectors, k + (users is items))[:, -k:]
    recalls = ground_truth.compute_recalls(vectors, items.vectors, rows, truth)
    print(f"Old users: {recalls.mean():.4f}, standard error {recalls.std() / len(recalls) ** 0.5:.4f}")
    if len(new_rows := np.flatnonzero(~items.is_original)):
        scores = vectors.astype(np.float64) @ items.vectors[new_rows].T.astype(np.float64)
        user_indices, columns = np.nonzero(scores >= truth[:, -1:] - 1e-12)
        is_found = (rows[user_indices] == new_rows[columns, None]).any(axis=1)
        print(f"New items: {is_found.mean():.4f} of {len(is_found):,} true entries")


def measure_memory(arguments: argparse.Namespace, directory: Path) -> None:
    """Peak memory with `--user-count` users and with ten times as many, which are perturbed real ones."""
    data = arguments.data / arguments.set
    vectors = np.load(data / "items.npy")[: arguments.item_count]
    real_users = np.load(data / "users.npy")
    random = np.random.default_rng(0)
    for user_count in (arguments.user_count, 10 * arguments.user_count):
        users = real_users[np.arange(user_count) % len(real_users)]
        users *= random.uniform(0.9, 1.1, (user_count, 1)).astype(np.float32)
        tables = {
            role: ChangingTable(directory / f"{role}.parquet", rows, arguments.share, 1)
            for role, rows in (("items", vectors), ("users", users))
        }
        paths = {role: table.path for role, table in tables.items()}
        summary = directory / "summary.json"
        flags = format_flags(**paths, output=directory / "lists", summary=summary, incremental=True)
        # Cheap searches keep this quick, so the cost check that would reject their state is disabled.
        program = (
            "import sys, shortlist.cli, shortlist.incremental.reuse as reuse;"
            "reuse.MIN_USERS_FOR_COST_CHECK = float('inf'); sys.exit(shortlist.cli.main(sys.argv[1:]))"
        )
        plain_flags = format_flags(**paths, output=directory / "full")
        peak = monitor_process([sys.executable, "-m", "shortlist", "run", *plain_flags])["driver_python_mb"]
        print(f"{user_count:,} users: {peak:.0f} MB without --incremental")
        shutil.rmtree(directory / "full")
        for _ in range(2):
            peak = monitor_process([sys.executable, "-c", program, "run", *flags])["driver_python_mb"]
            print(f"{user_count:,} users: {peak:.0f} MB", json.loads(summary.read_text())["incremental"])
            for table in tables.values():
                if len(table.reserve):
                    table.advance_night()
        shutil.rmtree(directory / "lists")


def main() -> None:
    measurements = {"speed": measure_speed, "recall": measure_recall, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--set", default="wordnet-minilm")
    parser.add_argument("--metric", default="cosine", choices=["dot", "cosine"])
    parser.add_argument("--users", action="store_true", help="measure `run`, not `similar-items`")
    parser.add_argument("--share", type=float, default=0.01, help="of the rows that change each night")
    parser.add_argument("--rounds", type=int, default=1, help="for speed")
    parser.add_argument("--row-count", type=int, help="for speed: use only the first rows of each table")
    parser.add_argument("--nights", type=int, default=30)
    parser.add_argument("--item-count", type=int, default=40_000, help="for recall and memory")
    parser.add_argument("--user-count", type=int, default=15_000, help="for recall and memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        measurements[arguments.measurement](arguments, Path(directory))


if __name__ == "__main__":
    main()
