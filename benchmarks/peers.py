"""The indexes of other libraries behind one interface, built once and cached on disk."""

import json
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks.libraries import create_library
from benchmarks.recipes import Recipe, SearchParameters


class Peer:
    """An index that `build_index` has stored in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.metadata = json.loads((directory / "facts.json").read_text())
        self.recipe = Recipe(**self.metadata["recipe"])
        self.rotation = np.load(directory / "rotation.npy") if self.recipe.rotates else None
        self.library = create_library(self.recipe, self.metadata["metric"])
        self.index = self.library.load(directory)

    def search(
        self, users: np.ndarray, k: int, parameters: SearchParameters
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows and the peer's own scores, each (users, k). Preparing the users is part of the search."""
        if self.recipe.lifted or self.metadata["metric"] == "cosine":
            users = _scale_to_length(users, parameters.length)
        if self.rotation is None:
            users = _pad_to_width(users, self.metadata["width"])
        else:
            users = users @ self.rotation[: users.shape[1]]
        return self.library.search(self.index, users, k, parameters)


def build_index(recipe: Recipe, items: np.ndarray, metric: str, cache: Path) -> Peer:
    """Build the index under `cache`, unless it is there. Its seconds include k-means, even if shared."""
    directory = cache / str(recipe)
    if (directory / "facts.json").exists():
        return Peer(directory)
    directory.mkdir(parents=True, exist_ok=True)
    library = create_library(recipe, metric)
    start = time.thread_time()
    vectors = (
        _lift_to_sphere(items)
        if recipe.lifted
        else _scale_to_length(items, 1)
        if metric == "cosine"
        else items
    )
    if recipe.rotates:
        rotation = _draw_rotation(vectors.shape[1])
        np.save(directory / "rotation.npy", rotation)
        vectors = vectors @ rotation
    vectors = _pad_to_width(vectors, library.width(vectors.shape[1]))
    seconds = time.thread_time() - start + library.store(vectors, directory)
    metadata = {
        "recipe": asdict(recipe),
        "metric": metric,
        "width": vectors.shape[1],
        "build_seconds": seconds,
        "megabytes": sum(file.stat().st_size for file in directory.iterdir()) / 1e6,
    }
    (directory / "facts.json").write_text(json.dumps(metadata))
    return Peer(directory)


def _scale_to_length(vectors: np.ndarray, length: float) -> np.ndarray:
    lengths = np.sqrt(np.einsum("nd,nd->n", vectors, vectors))
    return vectors * (np.float32(length) / np.where(lengths > 0, lengths, 1))[:, None]


def _pad_to_width(vectors: np.ndarray, width: int) -> np.ndarray:
    return np.pad(vectors, ((0, 0), (0, width - vectors.shape[1]))) if width > vectors.shape[1] else vectors


def _lift_to_sphere(items: np.ndarray) -> np.ndarray:
    squares = np.einsum("nd,nd->n", items, items, dtype=np.float64)
    extra = np.sqrt(1 - squares / squares.max())
    return np.column_stack([items / np.float32(np.sqrt(squares.max())), extra.astype(np.float32)])


def _draw_rotation(dimension: int) -> np.ndarray:
    """A random isometry into the next multiple of four dimensions, which every code width divides."""
    padded = -(-dimension // 4) * 4
    basis, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((padded, padded)))
    return np.ascontiguousarray(basis[:dimension], np.float32)
