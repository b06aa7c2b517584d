"""The whole jobs on which Shortlist is compared with scripts, and the evaluation of their lists."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from scipy import sparse

from benchmarks import ground_truth
from benchmarks.script_tables import K
from benchmarks.tables import Tables

SAMPLE_SIZE = 2_000
SETTINGS_PATH = Path(__file__).with_name("peer_settings.json")


class Job(NamedTuple):
    part: str
    data_set: str
    metric: str
    recall: float

    def __str__(self) -> str:
        return f"{self.part} {self.data_set} {self.recall}"


JOBS = [
    *(Job("plain", f"goodreads-{model}", "dot", 0.95) for model in ("als", "bpr")),
    *(Job("exclusions", f"goodreads-{model}", "dot", 0.99) for model in ("als", "bpr", "1m-als")),
    *(Job("wide", f"wordnet-{model}", "cosine", 0.95) for model in ("minilm", "mpnet")),
    Job("wide", "fashion-mnist", "euclidean", 0.95),
    *(
        Job("similar", data_set, "cosine", recall)
        for data_set in ("wordnet-minilm", "wordnet-mpnet", "spacy-lg")
        for recall in (0.95, 0.99)
    ),
]
PARTS = list(dict.fromkeys(job.part for job in JOBS))


def select_jobs(parts: list[str], data_sets: list[str] | None) -> list[Job]:
    return [job for job in JOBS if job.part in parts and job.data_set in (data_sets or [job.data_set])]


class QuerySample:
    """A job's random non-zero queries and their true scores. The "tuning" and "test" splits are disjoint."""

    def __init__(self, job: Job, tables: Tables, split: str) -> None:
        self._job = job
        self._tables = tables
        self._truth_path = tables.items.with_name(f"truth-{job.part}-{split}.npy")
        queries = tables.item_vectors if job.part == "similar" else tables.user_vectors
        self.query_count = len(queries)
        drawn = np.random.default_rng(0).permutation(len(queries))[("tuning", "test").index(split) :: 2]
        self.rows = drawn[:SAMPLE_SIZE][queries[drawn[:SAMPLE_SIZE]].any(axis=1)]
        self.vectors = queries[self.rows]

    @cached_property
    def excluded(self) -> sparse.csr_array | None:
        """The (queries, items) pairs that must not be returned."""
        if self._job.part == "exclusions":
            pairs = tuple(column.to_numpy() for column in pq.read_table(self._tables.seen).columns)
        elif self._job.part == "similar":
            pairs = (self.rows, self.rows)
        else:
            return None
        shape = (self.query_count, len(self._tables.item_vectors))
        return sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape)[self.rows]

    @cached_property
    def true_scores(self) -> np.ndarray:
        if not self._truth_path.exists():
            arguments = (self.vectors, self._tables.item_vectors, K, self._job.metric, self.excluded)
            np.save(self._truth_path, ground_truth.compute_top_scores(*arguments))
        return np.load(self._truth_path)

    def compute_recall(self, rows: np.ndarray) -> float:
        """Return the mean recall of the (queries, K) item `rows`, which are padded with -1."""
        queries, ranks = np.nonzero(rows >= 0)
        if self.excluded is not None and self.excluded[queries, rows[queries, ranks]].any():
            raise AssertionError(f"A list of job '{self._job}' holds an excluded item.")
        arguments = (self.vectors, self._tables.item_vectors, rows, self.true_scores, self._job.metric)
        return float(ground_truth.compute_recalls(*arguments).mean())

    def evaluate_output(self, output: Path) -> float:
        """Return the mean recall of a nested Parquet `output`."""
        id_column = "item_id" if self._job.part == "similar" else "user_id"
        table = pq.read_table(output, filters=[(id_column, "in", self.rows)])
        lists = dict(zip(table[0].to_pylist(), table[1].to_pylist(), strict=True))
        rows = np.full((len(self.rows), K), -1)
        for row, query in zip(rows, self.rows, strict=True):
            row[: len(lists[query])] = [entry["item_id"] for entry in lists[query]]
        return self.compute_recall(rows)
