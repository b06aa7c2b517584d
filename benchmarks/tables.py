"""A data set as the Parquet tables that the Spark benchmarks read, and the evaluation of their output."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from benchmarks import ground_truth
from shortlist.columnar.arrays import as_lists

MARKET_COUNTS = (2, 10, 100, 1000)
ITEMS_PER_AUTHOR = 20
MIN_FILE_COUNT = 4
MAX_ROWS_PER_FILE = 100_000


class Tables:
    """The paths `items`, `users` and `seen`, written under `cache` on first use. Ids are row numbers.

    `limit` keeps only the first users. The columns that rules use are random: `draw` is uniform from
    0 to 1, and `market_N` is one of N markets.
    """

    def __init__(self, data: Path, cache: Path, name: str, limit: int | None = None) -> None:
        self.name = name
        self.item_vectors = np.load(data / name / "items.npy", mmap_mode="r")
        self.user_vectors = np.load(data / name / "users.npy", mmap_mode="r")[:limit]
        self.user_count = len(self.user_vectors)
        directory = cache.resolve() / f"{name}-tables"
        self.items = directory / "items"
        self.users = directory / f"users-{self.user_count}"
        self.seen = directory / f"seen-{self.user_count}"
        if not self.items.exists():
            _write_parts(self.items, _make_item_columns(len(self.item_vectors)), self.item_vectors)
        if not self.users.exists():
            _write_parts(self.users, _make_user_columns(self.user_count), self.user_vectors)
        if not self.seen.exists() and (data / name / "seen.parquet").exists():
            _write_parts(
                self.seen,
                pq.read_table(data / name / "seen.parquet", filters=[("user_id", "<", self.user_count)]),
            )

    def compute_recalls(
        self, output: Path, users: np.ndarray, k: int = 10, *, unseen: bool = False
    ) -> np.ndarray:
        """The recall of those `users` in a nested `output` that are not cold, by brute force."""
        users = users[self.user_vectors[users].any(axis=1)]
        table = pq.read_table(output, filters=[("user_id", "in", users)])
        lists = dict(zip(table["user_id"].to_pylist(), table["recommendations"].to_pylist(), strict=True))
        rows = np.full((len(users), k), -1)
        for row, user in zip(rows, users, strict=True):
            row[: len(lists[user])] = [entry["item_id"] for entry in lists[user]]
        seen = None
        if unseen:
            pairs = tuple(column.to_numpy() for column in pq.read_table(self.seen).columns)
            shape = (self.user_count, len(self.item_vectors))
            seen = sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape)[users]
            if any(np.isin(row, seen[[position]].indices).any() for position, row in enumerate(rows)):
                raise AssertionError(f"{output} recommends an item that its user has seen")
        vectors = self.user_vectors[users]
        truth = ground_truth.compute_top_scores(vectors, self.item_vectors, k, seen=seen)
        return ground_truth.compute_recalls(vectors, self.item_vectors, rows, truth)


def _make_user_columns(count: int) -> pa.Table:
    ids = np.arange(count, dtype=np.int32)
    return pa.table({"user_id": ids} | {f"market_{markets}": ids % markets for markets in MARKET_COUNTS})


def _make_item_columns(count: int) -> pa.Table:
    rng = np.random.default_rng(0)
    columns = {
        "item_id": np.arange(count, dtype=np.int32),
        "draw": rng.random(count),
        "author": rng.integers(count // ITEMS_PER_AUTHOR, size=count),
        "bias": rng.normal(0, 0.01, count),
        "boost": rng.uniform(0.8, 1.25, count),
    }
    for markets in MARKET_COUNTS:
        columns[f"market_{markets}"] = as_lists(rng.integers(markets, size=(count, 1), dtype=np.int32))
    return pa.table(columns)


def _write_parts(directory: Path, table: pa.Table, vectors: np.ndarray | None = None) -> None:
    """Write several part files, as a Spark job would, and rename `directory` into place atomically."""
    staging_directory = directory.with_suffix(".partial")
    staging_directory.mkdir(parents=True, exist_ok=True)
    step = -(-len(table) // MIN_FILE_COUNT)
    if vectors is not None:
        step = min(step, MAX_ROWS_PER_FILE)
    for start in range(0, len(table), step):
        part = table.slice(start, step)
        if vectors is not None:
            part = part.append_column("vector", as_lists(vectors[start : start + step]))
        pq.write_table(part, staging_directory / f"part-{start:09}.parquet", use_dictionary=False)
    staging_directory.rename(directory)
