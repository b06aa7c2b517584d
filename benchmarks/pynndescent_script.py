"""The PyNNDescent script for similar items. It runs in the benchmark's process, so compiling is not timed."""

from pathlib import Path

import numpy as np
from pynndescent import NNDescent

from benchmarks.faiss_script import drop_excluded
from benchmarks.script_tables import read_vectors, write_lists

WARM_UP_ITEM_COUNT = 10_000


def find_neighbours(vectors: np.ndarray, settings: dict) -> tuple[np.ndarray, np.ndarray]:
    """Return each vector's (n, K) nearest other rows under the cosine metric, and their distances."""
    rows, distances = NNDescent(vectors, "cosine", random_state=0, n_jobs=-1, **settings).neighbor_graph
    return drop_excluded(rows, distances, rows == np.arange(len(rows))[:, None])


def compile_kernels(vectors: np.ndarray, settings: dict) -> None:
    """Run on the first of the (n, d) `vectors`, since kernels are specialised to the data and settings."""
    find_neighbours(np.asarray(vectors[:WARM_UP_ITEM_COUNT]), settings)


def run_script(items_path: Path, output: Path, settings: dict) -> None:
    item_ids, items = read_vectors(items_path, "item_id")
    write_lists(output, "item_id", item_ids, item_ids, *find_neighbours(items, settings))
