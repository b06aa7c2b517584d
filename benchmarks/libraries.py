"""How each peer library builds, stores and searches an index. Each is imported only when it is used."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from benchmarks.recipes import Recipe, SearchParameters

POINTS_PER_LIST = 64
SOAR_LAMBDA = 1.5

Found = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Library(ABC):
    recipe: Recipe
    by_distance: bool

    module: ClassVar[str]
    least_width: ClassVar[int] = 1

    def width(self, dimension: int) -> int:
        """To which vectors are padded with zeros."""
        return max(dimension, self.least_width)

    @property
    def api(self) -> Any:
        return import_module(self.module)

    @abstractmethod
    def store(self, vectors: np.ndarray, directory: Path) -> float:
        """Build an index and write it to `directory`. Returns the CPU seconds of the building alone."""

    @abstractmethod
    def load(self, directory: Path) -> Any: ...

    @abstractmethod
    def search(self, index: Any, users: np.ndarray, k: int, parameters: SearchParameters) -> Found:
        """Rows and scores."""


class Faiss(Library):
    module = "faiss"

    def width(self, dimension: int) -> int:
        """Float scans are a little faster over whole registers."""
        return dimension if self.recipe.rotates else -(-dimension // 8) * 8

    def make_factory_string(self, dimension: int) -> str:
        lists = self.recipe.lists
        return {
            "flat": "Flat",
            "hnsw": "HNSW32",
            "ivf-flat": f"IVF{lists},Flat",
            "ivf-rabitq": f"IVF{lists},RaBitQfs,RFlat",
            **{f"ivf-pq{width}": f"IVF{lists},PQ{dimension // width}x4fs,RFlat" for width in (1, 2, 4)},
        }[self.recipe.kind]

    @property
    def api(self) -> Any:
        faiss = super().api
        faiss.cvar.distance_compute_blas_threshold = 1  # By default, small products are made without BLAS.
        return faiss

    def store(self, vectors: np.ndarray, directory: Path) -> float:
        faiss = self.api
        dimension = vectors.shape[1]
        seconds = 0.0
        measure = faiss.METRIC_L2 if self.by_distance else faiss.METRIC_INNER_PRODUCT
        index = faiss.index_factory(dimension, self.make_factory_string(dimension), measure)
        if self.recipe.lists:
            centroids, seconds = self._train_centroids(vectors, directory.parent)
            faiss.extract_index_ivf(index).quantizer.add(centroids)
        start = time.thread_time()
        index.train(vectors)
        index.add(vectors)
        seconds += time.thread_time() - start
        faiss.write_index(index, str(directory / "index.faiss"))
        return seconds

    def load(self, directory: Path) -> Any:
        return self.api.read_index(str(directory / "index.faiss"))

    def search(self, index: Any, users: np.ndarray, k: int, parameters: SearchParameters) -> Found:
        if self.recipe.kind == "hnsw":
            index.hnsw.efSearch = parameters.effort
        elif self.recipe.lists:
            self.api.extract_index_ivf(index).nprobe = parameters.effort
        if self.recipe.refines:
            index.k_factor = parameters.k_factor
        scores, rows = index.search(users, k)
        return rows, scores

    def _train_centroids(self, vectors: np.ndarray, cache: Path) -> tuple[np.ndarray, float]:
        """The coarse quantiser, which IVF kinds share, and the seconds that it took."""
        path = cache / f"{replace(self.recipe, kind='rotated' if self.recipe.rotates else 'plain')}.npz"
        if not path.exists():
            start = time.thread_time()
            means = self.api.Kmeans(
                vectors.shape[1],
                self.recipe.lists,
                niter=10,
                spherical=not self.by_distance,
                max_points_per_centroid=POINTS_PER_LIST,
                min_points_per_centroid=1,
            )
            means.train(vectors)
            np.savez(path, centroids=means.centroids, seconds=time.thread_time() - start)
        with np.load(path) as stored:
            return stored["centroids"], float(stored["seconds"])


class Scann(Library):
    module = "scann"

    def store(self, vectors: np.ndarray, directory: Path) -> float:
        builder_of = self.api.scann_ops_pybind.builder
        start = time.process_time()
        builder = builder_of(vectors, 10, "squared_l2" if self.by_distance else "dot_product")
        builder.tree(
            self.recipe.lists,
            1,
            training_sample_size=POINTS_PER_LIST * self.recipe.lists,
            spherical=not self.by_distance,
            quantize_centroids=True,
            soar_lambda=SOAR_LAMBDA if self.recipe.kind == "scann-soar" else None,
        )
        # The published threshold of 0.2 is for unit vectors, and the anisotropic loss for inner products.
        typical_length = float(np.median(np.linalg.norm(vectors[::16], axis=1)))
        threshold = float("nan") if self.by_distance else 0.2 * typical_length
        builder.score_ah(2, anisotropic_quantization_threshold=threshold, training_sample_size=20_000)
        builder.reorder(100).set_n_training_threads(1)
        searcher = builder.build()
        seconds = time.process_time() - start
        searcher.serialize(str(directory), relative_path=True)
        return seconds

    def load(self, directory: Path) -> Any:
        return self.api.scann_ops_pybind.load_searcher(str(directory))

    def search(self, index: Any, users: np.ndarray, k: int, parameters: SearchParameters) -> Found:
        return index.search_batched(users, k, k * parameters.k_factor, parameters.effort)


class Rabitq(Library):
    """IVF with one-bit codes and exact re-scoring, and the SymphonyQG graph of degree 32."""

    module = "rabitqlib"
    least_width = 64

    def store(self, vectors: np.ndarray, directory: Path) -> float:
        api = self.api
        options = {"nbits": 32, "metric": "l2" if self.by_distance else "ip", "seed": 0}
        start = time.process_time()
        if self.recipe.lists:
            index = api.IvfIndex(vectors.shape[1], self.recipe.lists, **options)
            index.cp.max_points_per_centroid = POINTS_PER_LIST
            index.train(vectors, num_threads=1)
        else:
            index = api.SymqgIndex(vectors.shape[1], **options)
        index.add(vectors, num_threads=1)
        seconds = time.process_time() - start
        index.save(directory / "index.rabitq")
        return seconds

    def load(self, directory: Path) -> Any:
        return (self.api.IvfIndex if self.recipe.lists else self.api.SymqgIndex).load(
            directory / "index.rabitq"
        )

    def search(self, index: Any, users: np.ndarray, k: int, parameters: SearchParameters) -> Found:
        return index.search(users, k, parameters.effort, num_threads=1)


class Lorann(Library):
    """With 8-bit models of rank 32."""

    module = "lorann"
    least_width = 64

    def store(self, vectors: np.ndarray, directory: Path) -> float:
        api = self.api
        start = time.process_time()
        distance = api.L2 if self.by_distance else api.IP
        index = api.LorannIndex(vectors, self.recipe.lists, self.recipe.axes or None, distance=distance)
        index.build(n_threads=1)
        seconds = time.process_time() - start
        index.save(str(directory / "index.lorann"))
        return seconds

    def load(self, directory: Path) -> Any:
        return self.api.LorannIndex.load(str(directory / "index.lorann"))

    def search(self, index: Any, users: np.ndarray, k: int, parameters: SearchParameters) -> Found:
        return index.search(
            users, k, parameters.effort, k * parameters.k_factor, return_distances=True, n_threads=1
        )


def create_library(recipe: Recipe, metric: str) -> Library:
    kinds = {"scann": Scann, "rabitq": Rabitq, "symphonyqg": Rabitq, "lorann": Lorann}
    return kinds.get(recipe.kind.split("-")[0], Faiss)(recipe, recipe.by_distance(metric))
