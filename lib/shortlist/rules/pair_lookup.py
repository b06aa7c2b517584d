"""(user, item) pairs grouped by user in memory, with a parallel counting sort."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import getitem
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import (
    as_numpy_mask,
    as_single_batch,
    compute_offsets,
    make_list_array,
)
from shortlist.columnar.ids import compute_keys
from shortlist.kernels.grouping import (
    PARTITION_COUNT,
    PairRuns,
    find_hashes,
    gather_item_keys,
    hash_user_keys,
    partition_pairs,
    scatter_runs,
)
from shortlist.kernels.parallel import map_in_threads
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.topk.sets import KeyIndex

_HASHES_PER_DIRECTORY_ENTRY = 8  # One cache line.


class PairChunk(NamedTuple):
    """One batch of pairs, run-length encoded by user and partitioned by user hash: 4 to 13 bytes a pair."""

    runs: PairRuns
    run_offsets: np.ndarray  # (PARTITION_COUNT + 1,) into `runs.hashes` and `runs.lengths`
    pair_offsets: np.ndarray  # (PARTITION_COUNT + 1,) into `runs.item_indices`
    read_count: int  # Includes the pairs with a null or unknown id, which `runs` omits.
    has_known_item: bool

    @classmethod
    def from_pairs(cls, pairs: pa.RecordBatch, item_index: KeyIndex) -> Self:
        """`pairs` has the columns that `PairReader` returns."""
        read_count = len(pairs)
        if pairs["key"].null_count:
            pairs = pairs.filter(pairs["key"].is_valid())
        item_indices = item_index.find(pairs["key"].to_numpy())
        has_known_item = bool(item_indices.max(initial=-1) >= 0)
        users = pairs["id"]
        if users.null_count:
            item_indices = item_indices[as_numpy_mask(users.is_valid())]
            users = users.drop_null()
        columns = (as_readonly_array(compute_keys(users)), as_readonly_array(item_indices, np.int64))
        run_counts, pair_counts = np.zeros((2, PARTITION_COUNT), np.int64)
        partition_pairs(*columns, run_counts, pair_counts, PairRuns.allocate(0, 0))
        run_offsets = compute_offsets(run_counts)
        pair_offsets = compute_offsets(pair_counts)
        runs = PairRuns.allocate(run_offsets[-1], pair_offsets[-1])
        partition_pairs(*columns, run_offsets.copy(), pair_offsets.copy(), runs)
        return cls(runs, run_offsets, pair_offsets, read_count, has_known_item)

    def contains_any_user(self, ids: pa.Array) -> bool:
        user_index = KeyIndex(hash_user_keys(compute_keys(ids)).view(np.int64))
        return bool(user_index.find(self.runs.hashes.view(np.int64)).max(initial=-1) >= 0)


@dataclass(frozen=True)
class PairLookup:
    """Each user's item keys. A lookup replaces the shuffle that a join to the users needs."""

    user_hashes: np.ndarray  # Sorted.
    directory: np.ndarray  # Into `user_hashes`, by a hash's leading bits: see `find_hashes`.
    directory_shift: int
    offsets: np.ndarray  # Into `item_indices`: a list for each user hash, and an empty one at the end.
    item_indices: np.ndarray  # int32, into `item_keys`
    item_keys: np.ndarray

    @classmethod
    def from_pairs(cls, pairs: pa.Table) -> Self:
        """From `id` and `key`, without nulls."""
        item_keys = pairs["key"].unique().to_numpy()
        chunk = PairChunk.from_pairs(as_single_batch(pairs), KeyIndex(item_keys))
        return cls.from_chunks([chunk], item_keys, threads=1)

    @classmethod
    def from_chunks(cls, chunks: Sequence[PairChunk], item_keys: np.ndarray, threads: int) -> Self:
        """A counting sort of each partition, on `threads` threads. `chunks` must not be empty."""
        columns = list(zip(*(chunk.runs for chunk in chunks), strict=True))
        run_bounds = np.column_stack([chunk.run_offsets for chunk in chunks])
        pair_bounds = np.column_stack([chunk.pair_offsets for chunk in chunks])
        pair_offsets = pair_bounds.sum(axis=1)
        item_indices = np.empty(pair_offsets[-1], np.int32)

        def group_partition(index: int) -> tuple[np.ndarray, np.ndarray]:
            run_slices = list(map(slice, *run_bounds[index : index + 2].tolist()))
            pair_slices = list(map(slice, *pair_bounds[index : index + 2].tolist()))
            runs = PairRuns(
                *(
                    np.concatenate(list(map(getitem, arrays, slices)))
                    for arrays, slices in zip(columns, (run_slices, run_slices, pair_slices), strict=True)
                )
            )
            hashes = np.sort(runs.hashes)
            hashes = np.append(hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]])
            user_indices = KeyIndex(hashes.view(np.int64)).find(runs.hashes.view(np.int64))
            sizes = np.zeros(len(hashes), np.int64)
            scatter_runs(user_indices, runs, sizes, item_indices[:0])
            starts = pair_offsets[index] + compute_offsets(sizes)[:-1]
            scatter_runs(user_indices, runs, starts.copy(), item_indices)
            return hashes, starts

        partitions = map_in_threads(group_partition, range(PARTITION_COUNT), threads)
        user_offsets = compute_offsets(np.array([len(hashes) for hashes, _ in partitions]))
        user_count = int(user_offsets[-1])
        bit_count = max(user_count // _HASHES_PER_DIRECTORY_ENTRY, PARTITION_COUNT).bit_length()
        entry_count = (1 << bit_count) // PARTITION_COUNT  # Of the directory, for each partition.
        user_hashes = np.empty(user_count, np.uint64)
        offsets = np.empty(user_count + 2, np.int64)
        directory = np.empty((1 << bit_count) + 1, np.int64)
        offsets[-2:] = len(item_indices)
        directory[-1] = user_count

        def index_partition(index: int) -> None:
            users = slice(*user_offsets[index : index + 2])
            user_hashes[users], offsets[users] = partitions[index]
            entries = np.arange(index * entry_count, (index + 1) * entry_count)
            prefixes = entries.astype(np.uint64) << np.uint64(64 - bit_count)
            directory[entries] = users.start + np.searchsorted(user_hashes[users], prefixes)

        map_in_threads(index_partition, range(PARTITION_COUNT), threads)
        return cls(user_hashes, directory, 64 - bit_count, offsets, item_indices, item_keys)

    def get_item_lists(self, ids: pa.Array) -> pa.ListArray:
        hashes = as_readonly_array(hash_user_keys(compute_keys(ids)))
        user_indices = np.empty(len(ids), np.int64)
        directory = as_readonly_array(self.directory)
        find_hashes(
            hashes, as_readonly_array(self.user_hashes), directory, self.directory_shift, user_indices
        )
        starts = self.offsets.take(user_indices)
        sizes = self.offsets[1:].take(user_indices) - starts
        keys = np.empty(sizes.sum(), np.int64)
        items = (as_readonly_array(self.item_indices), as_readonly_array(self.item_keys))
        gather_item_keys(starts, compute_offsets(sizes), *items, keys)
        return make_list_array(sizes, keys)
