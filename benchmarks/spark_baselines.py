"""The Spark baselines. As a program, runs the floor job: read and write, with no search."""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from shortlist.engines.spark.launch.session import local_session

K = 10
SCHEMA = "user_id int, recommendations array<struct<item_id: int, score: double>>"


def map_users(users: DataFrame, search: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]) -> DataFrame:
    """The usual hand-written job: `search` turns a batch of vectors into (users, K) rows and scores."""

    def search_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            rows, scores = search(pc.list_flatten(batch["vector"]).to_numpy().reshape(len(batch), -1))
            entries = pa.StructArray.from_arrays(
                [rows.astype(np.int32).ravel(), scores.astype(np.float64).ravel()], ["item_id", "score"]
            )
            lists = pa.ListArray.from_arrays(np.arange(len(batch) + 1, dtype=np.int32) * K, entries)
            yield pa.record_batch([batch["user_id"], lists], ["user_id", "recommendations"])

    # Buffered, because a worker that writes before it has read its input can deadlock its loopback socket.
    rows = users.select("user_id", "vector")
    return rows.mapInArrow(lambda batches: iter([*search_batches(batches)]), SCHEMA)


def make_random_results(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Random lists that cost about as much to write as real ones."""
    rng = np.random.default_rng(0)
    return rng.integers(10_000, size=(len(vectors), K)), rng.random((len(vectors), K))


@cache
def load_worker_peer(directory: Path) -> object:
    """A built peer index, read once by each Python worker and not shipped at all."""
    from benchmarks.peers import Peer  # The floor job must not pay for importing Faiss.

    return Peer(directory)


if __name__ == "__main__":
    source, output = sys.argv[1:]
    # Shortlist's own Spark settings, so that they do not count as its gain.
    with local_session({}, brief=True) as spark:
        map_users(spark.read.parquet(source), make_random_results).write.parquet(output, mode="overwrite")
