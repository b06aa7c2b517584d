"""Many sets of int64 keys, each a short array or an open-addressing hash table."""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import inner, kernel
from shortlist.kernels.projection import as_readonly_array

_MIN_ENTRIES_PER_KEY = 2  # Of the hash table.
# A small `KeyIndex` has more, since a second probe is a mispredicted branch, and most of a lookup's cost.
_MAX_ENTRIES_PER_KEY = 16
_MAX_SPARSE_ENTRIES = 1 << 16
_MAX_DENSE_RANGE_PER_KEY = 4  # A direct-address table is then no larger than the hash table and its keys.
_SMALL_KEY_RANGE = 1 << 21  # Always addressed directly: filling that table takes about a millisecond.
_MAX_UNHASHED_KEYS = 96  # Comparing these in a vectorised loop costs less than inserting them.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class KeySets(NamedTuple):
    """Set i holds ``keys[offsets[i]:offsets[i + 1]]``."""

    offsets: np.ndarray
    keys: np.ndarray
    table: np.ndarray  # int32: one more than a key's index in its set, or 0
    entries_per_key: int


@inner
def _find_entry(sets: KeySets, start: int, stop: int, key: int) -> int:
    """Return the table index of `key` in the set ``keys[start:stop]``, or of the free entry for it."""
    mixed = np.uint64(key) * _HASH_MULTIPLIER
    mixed = (mixed ^ (mixed >> np.uint64(29))) * _HASH_MULTIPLIER
    scaled = (mixed >> np.uint64(32)) * np.uint64(sets.entries_per_key * (stop - start)) >> np.uint64(32)
    entry = sets.entries_per_key * start + int(np.int64(scaled))
    # One branch for both conditions, since hits and misses alternate unpredictably.
    while (sets.table[entry] != 0) & (sets.keys[start + max(sets.table[entry] - 1, 0)] != key):
        entry = entry + 1 if entry + 1 < sets.entries_per_key * stop else sets.entries_per_key * start
    return entry


@inner
def contains(sets: KeySets, set_index: int, key: int) -> bool:
    start = sets.offsets[set_index]
    stop = sets.offsets[set_index + 1]
    if stop - start > _MAX_UNHASHED_KEYS:
        return sets.table[_find_entry(sets, start, stop, key)] != 0
    match_count = 0
    for index in range(start, stop):
        match_count += sets.keys[index] == key
    return match_count > 0


@kernel
def _insert_keys(sets: KeySets, min_size: int) -> None:
    for set_index in range(len(sets.offsets) - 1):
        start = sets.offsets[set_index]
        stop = sets.offsets[set_index + 1]
        for index in range(start, stop if stop - start >= min_size else start):
            sets.table[_find_entry(sets, start, stop, sets.keys[index])] = index - start + 1


@kernel
def _find_keys(sets: KeySets, keys: np.ndarray, indices: np.ndarray) -> None:
    for index in range(len(keys)):
        indices[index] = sets.table[_find_entry(sets, 0, len(sets.keys), keys[index])] - 1


@kernel
def _find_dense_keys(table: np.ndarray, min_key: int, keys: np.ndarray, indices: np.ndarray) -> None:
    for index in range(len(keys)):  # A key below the minimum wraps around, past the range.
        indices[index] = table[min(np.uint64(keys[index] - min_key), np.uint64(len(table) - 1))]


def build_key_sets(
    offsets: np.ndarray,
    keys: np.ndarray,
    min_size: int = _MAX_UNHASHED_KEYS + 1,
    entries_per_key: int = _MIN_ENTRIES_PER_KEY,
) -> KeySets:
    """Sets of fewer than `min_size` keys are not hashed."""
    sets = KeySets(
        as_readonly_array(offsets, np.int64),
        as_readonly_array(keys, np.int64),
        np.zeros(entries_per_key * len(keys), np.int32),
        entries_per_key,
    )
    if len(keys):
        _insert_keys(sets, min_size)
    return sets._replace(table=as_readonly_array(sets.table))


class KeyIndex:
    """Finds keys in an array of distinct keys: by direct addressing if they are dense, else by hashing."""

    def __init__(self, keys: np.ndarray) -> None:
        keys = as_readonly_array(keys, np.int64)
        self._min_key = int(keys.min()) if len(keys) else 0
        key_range = int(keys.max(initial=self._min_key)) - self._min_key + 1
        self._dense_indices: np.ndarray | None = None
        if key_range <= max(_MAX_DENSE_RANGE_PER_KEY * len(keys), _SMALL_KEY_RANGE):
            self._dense_indices = np.full(key_range + 1, -1, np.int32)  # The last is for keys out of range.
            self._dense_indices[keys - self._min_key] = np.arange(len(keys))
            keys = keys[:0]
        entries_per_key = np.clip(
            _MAX_SPARSE_ENTRIES // max(len(keys), 1), _MIN_ENTRIES_PER_KEY, _MAX_ENTRIES_PER_KEY
        )
        self._sets = build_key_sets(np.array([0, len(keys)]), keys, 0, int(entries_per_key))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of each of the (n,) `keys`, or -1 if it is absent."""
        indices = np.empty(len(keys), np.int64)
        keys = as_readonly_array(keys, np.int64)
        if self._dense_indices is not None:
            _find_dense_keys(as_readonly_array(self._dense_indices), self._min_key, keys, indices)
        else:
            offsets, set_keys, table = map(as_readonly_array, self._sets[:-1])
            _find_keys(KeySets(offsets, set_keys, table, self._sets.entries_per_key), keys, indices)
        return indices


NO_SETS = build_key_sets(np.zeros(0), np.zeros(0))
