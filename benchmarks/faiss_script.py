"""The script that a user would write on one machine: PyArrow, and a Faiss index that was tuned beforehand.

    python -m benchmarks.faiss_script METRIC SETTINGS ITEMS OUTPUT [USERS [SEEN]]

SETTINGS is a JSON object with the fields of `Settings`. Without USERS, each item gets its most similar other
items. The script validates nothing and plans nothing, and it assumes that ids are row numbers.
"""

import json
import sys
from typing import Any, NamedTuple

import faiss
import numpy as np
import pyarrow.parquet as pq

from benchmarks.script_tables import K, read_vectors, write_lists

MIN_EXTRA_ITEMS = 4
MAX_EXTRA_ITEMS = 64


class Settings(NamedTuple):
    factory: str
    width: int  # The dimension to which vectors are padded with zeros.
    nprobe: int = 1
    k_factor: float = 1
    fetch_ratio: float = 0  # Extra items to fetch for each excluded item of a user.


def transform_vectors(vectors: np.ndarray, metric: str, width: int, *, are_items: bool) -> np.ndarray:
    """Reduce (n, d) `vectors` to (n, width) points. Under "dot", items are lifted onto the unit sphere."""
    dimension = vectors.shape[1]
    if metric == "euclidean" and width == dimension:
        return vectors
    points = np.zeros((len(vectors), width), np.float32)
    points[:, :dimension] = vectors
    if metric == "dot" and are_items:
        squared_norms = np.einsum("ij,ij->i", vectors, vectors)
        points[:, dimension] = np.sqrt(squared_norms.max() - squared_norms)
    if metric != "euclidean":
        faiss.normalize_L2(points)
    return points


def build_index(points: np.ndarray, metric: str, factory: str) -> Any:
    faiss.cvar.distance_compute_blas_threshold = 1  # By default, small products are computed without BLAS.
    uses_products = metric == "cosine" and "PCA" not in factory
    index = faiss.index_factory(
        points.shape[1], factory, faiss.METRIC_INNER_PRODUCT if uses_products else faiss.METRIC_L2
    )
    inverted_index = faiss.extract_index_ivf(index)
    inverted_index.cp.niter = 10
    inverted_index.cp.max_points_per_centroid = 64
    sample_size = min(64 * inverted_index.nlist, len(points))
    index.train(points[np.random.default_rng(0).choice(len(points), sample_size, replace=False)])
    index.add(points)
    return index


def search_index(
    index: Any, queries: np.ndarray, settings: Settings, excluded: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (m, K) rows and distances. `excluded` is a sparse (m, items) matrix or (m,) rows."""
    faiss.extract_index_ivf(index).nprobe = settings.nprobe
    if "RFlat" in settings.factory:
        index.k_factor = settings.k_factor
    if excluded is None:
        return index.search(queries, K)[::-1]
    if isinstance(excluded, np.ndarray):
        distances, rows = index.search(queries, K + 1)
        return drop_excluded(rows, distances, rows == excluded[:, None])
    extra_counts = np.clip(settings.fetch_ratio * np.diff(excluded.indptr), MIN_EXTRA_ITEMS, MAX_EXTRA_ITEMS)
    fetch_counts = K + 2 ** np.ceil(np.log2(extra_counts)).astype(int)
    top_rows = np.empty((len(queries), K), np.int64)
    top_distances = np.empty((len(queries), K), np.float32)
    for fetch_count in np.unique(fetch_counts).tolist():
        users = np.flatnonzero(fetch_counts == fetch_count)
        distances, rows = index.search(queries[users], fetch_count)
        is_excluded = excluded[np.repeat(users, fetch_count), rows.ravel()].reshape(rows.shape)
        top_rows[users], top_distances[users] = drop_excluded(rows, distances, is_excluded)
    return top_rows, top_distances


def drop_excluded(
    rows: np.ndarray, distances: np.ndarray, is_excluded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Keep the first K columns of each row that are not excluded. Missing rows are -1."""
    order = np.argsort(is_excluded, axis=1, kind="stable")[:, :K]
    rows = np.where(is_excluded, -1, rows)
    return np.take_along_axis(rows, order, 1), np.take_along_axis(distances, order, 1)


def main(
    metric: str, settings_json: str, items_path: str, output: str, users_path: str = "", seen_path: str = ""
) -> None:
    settings = Settings(**json.loads(settings_json))
    item_ids, items = read_vectors(items_path, "item_id")
    points = transform_vectors(items, metric, settings.width, are_items=True)
    index = build_index(points, metric, settings.factory)
    if not users_path:
        write_lists(output, "item_id", item_ids, item_ids, *search_index(index, points, settings, item_ids))
        return
    user_ids, users = read_vectors(users_path, "user_id")
    seen = None
    if seen_path:
        from scipy import sparse  # Only a run with exclusions pays for this import.

        pairs = tuple(column.to_numpy() for column in pq.read_table(seen_path).columns)
        seen = sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), (len(users), len(items)))
    queries = transform_vectors(users, metric, settings.width, are_items=False)
    write_lists(output, "user_id", user_ids, item_ids, *search_index(index, queries, settings, seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
