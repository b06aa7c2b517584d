"""Generated tables for whole runs, and their right answer by brute force."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shortlist.columnar.arrays import as_lists
from shortlist.dataflow.frame import collect_table
from shortlist.engines.local.engine import LocalEngine
from shortlist.inputs.tables import open_table

K = 5


def read(address, engine=None, day=None):
    """A whole table, or one run date of it."""
    engine = engine or LocalEngine()
    table = open_table(engine, str(address), "output").where(
        engine, day and f"run_date = DATE '{day}'", "day"
    )
    return collect_table(table.scan({name: name for name in table.schema.names}))


@dataclass(frozen=True)
class Tables:
    """`items` and `users` in a directory, whose ids are their rows. Runs add `index` and `output`."""

    directory: Path
    items: np.ndarray
    users: np.ndarray

    @classmethod
    def generate(cls, directory, *, users=300, items=2000, dimension=8, seed=0):
        rng = np.random.default_rng(seed)
        vectors = [rng.standard_normal((count, dimension), np.float32) for count in (items, users)]
        tables = cls(directory, *vectors)
        tables.write_tables()
        return tables

    def write_tables(self):
        directory = self.directory
        for name, matrix in (("items", self.items), ("users", self.users)):
            (directory / name).mkdir(parents=True, exist_ok=True)
            table = pa.table({"id": np.arange(len(matrix)), "vector": as_lists(matrix)})
            half = len(table) // 2
            pq.write_table(table[:half], directory / name / "0.parquet")
            pq.write_table(table[half:], directory / name / "1.parquet")

    def get_arguments(self, *roles):
        """Flags for an exact run on the named tables."""
        paths = [part for role in roles for part in (f"--{role}", str(self.directory / role))]
        return [*paths, "--k", str(K), "--recall", "1"]

    def compute_expected_ids(self):
        blocks = np.array_split(self.users.astype(np.float64), len(self.users) // 2000 + 1)
        return np.concatenate([np.argsort(-block @ self.items.T, axis=1)[:, :K] for block in blocks])

    def read_published_ids(self, day=None, address=None, engine=None):
        """The output's items, (users, K). Every user must be there once."""
        table = read(address or self.directory / "output", engine, day).sort_by("user_id")
        assert table["user_id"].to_pylist() == list(range(len(self.users)))
        return np.array([[entry["item_id"] for entry in top] for top in table["recommendations"].to_pylist()])

    def list_staging_directories(self):
        return [path.name for path in self.directory.rglob("*attempt-*")]
