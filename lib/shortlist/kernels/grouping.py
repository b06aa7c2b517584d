"""Kernels that group (user, item) pairs by user, and merge each user's ranked lists."""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import kernel
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.simd.operations import prefetch_row

_PARTITION_BITS = 6
PARTITION_COUNT = 1 << _PARTITION_BITS
_MAX_RUN_LENGTH = 255
_PREFETCH_DISTANCE = 8
_HASH_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)  # Odd, so distinct keys have distinct hashes.


class PairRuns(NamedTuple):
    """(user, item) pairs. A run is a sequence of consecutive pairs of one user."""

    hashes: np.ndarray  # (runs,) uint64, from `hash_user_keys`
    lengths: np.ndarray  # (runs,) uint8
    item_indices: np.ndarray  # (pairs,) int32

    @classmethod
    def allocate(cls, run_count: int, pair_count: int) -> "PairRuns":
        return cls(
            np.empty(run_count, np.uint64), np.empty(run_count, np.uint8), np.empty(pair_count, np.int32)
        )


def hash_user_keys(keys: np.ndarray) -> np.ndarray:
    """A bijection from int64 to uint64. The highest bits of a hash are its partition index."""
    return keys.view(np.uint64) * _HASH_MULTIPLIER


@kernel
def partition_pairs(
    user_keys: np.ndarray,
    item_indices: np.ndarray,
    run_cursors: np.ndarray,
    pair_cursors: np.ndarray,
    out: PairRuns,
) -> None:
    """Write each pair with an item index >= 0 at its partition's cursors. An empty `out` only counts."""
    is_writing = len(out.hashes) > 0
    index = 0
    while index < len(user_keys):
        key = user_keys[index]
        user_hash = np.uint64(key) * _HASH_MULTIPLIER
        partition = np.int64(user_hash >> np.uint64(64 - _PARTITION_BITS))
        start = pair_cursors[partition]
        cursor = start
        stop = min(index + _MAX_RUN_LENGTH, len(user_keys))
        while index < stop and user_keys[index] == key:
            if is_writing and item_indices[index] >= 0:
                out.item_indices[cursor] = item_indices[index]
            cursor += item_indices[index] >= 0
            index += 1
        if is_writing and cursor > start:
            out.hashes[run_cursors[partition]] = user_hash
            out.lengths[run_cursors[partition]] = cursor - start
        run_cursors[partition] += cursor > start
        pair_cursors[partition] = cursor


@kernel
def scatter_runs(user_indices: np.ndarray, runs: PairRuns, cursors: np.ndarray, out: np.ndarray) -> None:
    """Copy each run's item indices to `out` at its user's cursor. An empty `out` only advances `cursors`."""
    source = np.int64(0)
    for run in range(len(user_indices)):
        target = cursors[user_indices[run]]
        length = np.int64(runs.lengths[run])
        for offset in range(length if len(out) else 0):
            out[target + offset] = runs.item_indices[source + offset]
        cursors[user_indices[run]] = target + length
        source += length


@kernel
def find_hashes(
    hashes: np.ndarray, sorted_hashes: np.ndarray, directory: np.ndarray, shift: int, out: np.ndarray
) -> None:
    """Write the index of each hash in `sorted_hashes` to `out`, or `len(sorted_hashes)` if it is absent.

    `directory[hash >> shift]` is the index of the first sorted hash with these leading bits or higher ones.
    """
    for row in range(len(hashes)):  # A separate loop, so that the cache misses overlap.
        out[row] = directory[hashes[row] >> np.uint64(shift)]
    for row in range(len(hashes)):
        prefetch_row(sorted_hashes, out[min(row + _PREFETCH_DISTANCE, len(hashes) - 1)], 1)
        low = out[row]
        high = directory[np.int64(hashes[row] >> np.uint64(shift)) + 1]
        while low < high:
            middle = (low + high) // 2
            is_below = sorted_hashes[middle] < hashes[row]
            low = middle + 1 if is_below else low
            high = high if is_below else middle
        is_found = low < len(sorted_hashes) and sorted_hashes[low] == hashes[row]
        out[row] = low if is_found else len(sorted_hashes)


@kernel
def gather_item_keys(
    starts: np.ndarray, offsets: np.ndarray, item_indices: np.ndarray, item_keys: np.ndarray, out: np.ndarray
) -> None:
    """Fill each `out[offsets[i]:offsets[i + 1]]` with the keys of `item_indices[starts[i]:]`."""
    for user in range(len(starts)):
        prefetch_row(item_indices, starts[min(user + _PREFETCH_DISTANCE, len(starts) - 1)], 1)
        shift = starts[user] - offsets[user]
        for index in range(offsets[user], offsets[user + 1]):
            out[index] = item_keys[item_indices[index + shift]]


@kernel
def scatter(row_indices: np.ndarray, values: np.ndarray, cursors: np.ndarray, out: np.ndarray) -> None:
    """The last step of a counting sort: `cursors` holds where each row's values start in `out`."""
    for index in range(len(values)):
        out[cursors[row_indices[index]]] = values[index]
        cursors[row_indices[index]] += 1


class RankedRuns(NamedTuple):
    """Ranked lists to merge. A user has several runs, and a run has several entries, best first."""

    user_offsets: np.ndarray  # (users + 1,) into the runs
    run_offsets: np.ndarray  # (runs + 1,) into the entries
    scores: np.ndarray  # (entries,) float64; higher is better
    items: np.ndarray  # (entries,) indices into `MergeItems`


class MergeItems(NamedTuple):
    ranks: np.ndarray  # (items,): the lower wins a tie
    group_offsets: np.ndarray  # (items + 1,) into `groups`; empty without a cap
    groups: np.ndarray  # Numbered from 0.


class MergeLimits(NamedTuple):
    k: int  # Stop after accepting this many.
    cap: int  # The maximum number of accepted items in a group, or 0.
    depth: int  # A run of this length may be truncated, so the merge stops at its end.
    keep_blocked: bool  # Also write out the entries that the cap blocks.


class MergeBuffers(NamedTuple):
    entries: np.ndarray  # The selected entries, concatenated by user.
    sizes: np.ndarray  # (users,): the number of entries of each
    accepted: np.ndarray  # (users,): how many of those the cap allows; -1 if a truncated run ended the merge
    cursors: np.ndarray  # (runs,) scratch
    last_user: np.ndarray  # (items,) scratch, filled with -1
    counts: np.ndarray  # (groups,) scratch, filled with 0


@kernel
def merge_runs(runs: RankedRuns, items: MergeItems, limits: MergeLimits, out: MergeBuffers) -> None:
    """Take each user's entries best first, skipping an item seen before or with a group that is full."""
    written = 0
    for user in range(len(out.sizes)):
        first, last = runs.user_offsets[user], runs.user_offsets[user + 1]
        for run in range(first, last):
            out.cursors[run] = runs.run_offsets[run]
        start = written
        accepted = 0
        is_complete = True
        while accepted < limits.k and is_complete:
            best = entry = -1
            for run in range(first, last):
                head = out.cursors[run]
                if head == runs.run_offsets[run + 1]:
                    is_complete &= head - runs.run_offsets[run] < limits.depth
                elif (
                    best < 0
                    or runs.scores[head] > runs.scores[entry]
                    or (
                        runs.scores[head] == runs.scores[entry]
                        and items.ranks[runs.items[head]] < items.ranks[runs.items[entry]]
                    )
                ):
                    best = run
                    entry = head
            if best < 0 or not is_complete:
                break
            out.cursors[best] += 1
            item = runs.items[entry]
            fits = True
            if out.last_user[item] == user:
                continue
            out.last_user[item] = user
            if limits.cap:
                for index in range(items.group_offsets[item], items.group_offsets[item + 1]):
                    fits &= out.counts[items.groups[index]] < limits.cap
                for index in range(items.group_offsets[item], items.group_offsets[item + 1]):
                    out.counts[items.groups[index]] += fits
            out.entries[written] = entry
            written += fits or limits.keep_blocked
            accepted += fits
        for position in range(start, written if limits.cap else start):
            item = runs.items[out.entries[position]]
            for index in range(items.group_offsets[item], items.group_offsets[item + 1]):
                out.counts[items.groups[index]] = 0
        out.sizes[user] = written - start
        out.accepted[user] = accepted if is_complete else -1


def compile_grouping_kernels() -> None:
    """Call each kernel on no rows, with the argument types that the pipeline uses."""
    longs = np.zeros(0, np.int64)
    ints = np.zeros(0, np.int32)
    readonly = as_readonly_array(longs)
    partition_pairs(readonly, readonly, longs, longs, PairRuns.allocate(0, 0))
    scatter_runs(longs, PairRuns.allocate(0, 0), longs, ints)
    hashes = as_readonly_array(longs, np.uint64)
    find_hashes(hashes, hashes, readonly, 0, longs)
    gather_item_keys(longs, longs, as_readonly_array(ints), readonly, longs)
    scatter(as_readonly_array(ints), as_readonly_array(ints), longs, ints)
    merge_runs(
        RankedRuns(readonly, readonly, as_readonly_array(longs, np.float64), readonly),
        MergeItems(readonly, readonly, readonly),
        MergeLimits(1, 0, 1, False),
        MergeBuffers(longs, longs, longs, longs, ints, ints),
    )
