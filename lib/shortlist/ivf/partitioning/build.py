"""Partitions items that are in memory. `vectors` is (n, d), and `hashes` is (n,) int64 hashes of ids."""

from typing import Any

import numpy as np

from shortlist.ivf.partitioning.budget import Budget
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.ivf.partitioning.prefixes import assign_bucket_labels
from shortlist.kernels.parallel import map_in_threads, split_row_blocks


def fit_and_assign(
    vectors: np.ndarray,
    hashes: np.ndarray,
    *,
    users: np.ndarray | None = None,
    total_users: int | None = None,
    threads: int = 1,
    **options: Any,
) -> tuple[Partitioner, np.ndarray]:
    """Fit a partitioner to the items with the lowest id `hashes`, and give every item its bucket label.

    `total_users` is given only for an index that serves one run and is not stored. The result depends
    neither on the order of the rows nor on `threads`. `options` are those of `Partitioner.fit`.
    """
    rows = _find_lowest_hashes(hashes, Budget(len(vectors), vectors.shape[1], total_users).sample_size)
    sample = np.empty((len(rows), vectors.shape[1]), vectors.dtype)
    blocks = split_row_blocks(*sample.shape)
    map_in_threads(lambda block: np.copyto(sample[block], vectors[rows[block]]), blocks, threads)
    fitted = Partitioner.fit(
        sample, len(vectors), users=users, total_users=total_users, threads=threads, **options
    )
    return assign_buckets(fitted, vectors, hashes, threads=threads)


def assign_buckets(
    partitioner: Partitioner, vectors: np.ndarray, hashes: np.ndarray, *, threads: int = 1
) -> tuple[Partitioner, np.ndarray]:
    """Return the partitioner with φ raised to cover these items, and each item's bucket label."""
    if not partitioner.is_sorted_by_norm:  # Only codes depend on φ.
        partitioner = partitioner.with_max_norms(partitioner.compute_band_max_norms(vectors, threads))
    return partitioner, assign_bucket_labels(
        partitioner.compute_keys(vectors, hashes, threads), partitioner.bucket_size
    )


def _find_lowest_hashes(hashes: np.ndarray, count: int) -> np.ndarray:
    """Return the rows of the `count` lowest `hashes`, in hash order."""
    rows = np.flatnonzero(hashes <= np.partition(hashes, count - 1)[count - 1])
    return rows[np.argsort(hashes[rows])[:count]]
