"""Attribute matches: the tables that the kernels test, and inverted lists for users with few eligible items.

Memory is linear in the number of (item, value) pairs.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.search.request import Match, QueryBatch, RaggedArray
from shortlist.kernels.grouping import scatter
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.topk.rules import MATCH, NO_MASKS, SIGNATURE_BITS, RuleArrays, SlotMasks
from shortlist.kernels.topk.sets import NO_SETS, KeyIndex, build_key_sets

_MAX_DIRECT_ITEMS = 128  # Scoring this many items directly costs about as much as searching a copy.
_MAX_COPY_SHARE = 0.25  # Above this share of the items, a filtered scan is about as fast as a copy.
_MAX_COPY_FACTOR = 8  # Bounds the total size of the copies, as a multiple of the item count.
_FILTER_COST = 400  # A filtered scan costs about this many direct scores, over the root of its pass rate.
_BLOCK_VALUES = 1 << 18  # Values are processed in blocks, which bounds the temporary arrays.
_COPY_ENTRY_BYTES = 112  # Beside the int8 vector: row, key, rank, group and signature, twice while packing.
_VALUE_BYTES = 20  # Its code twice, its inverted list entry, and a sorted copy while encoding.


def estimate_match_bytes(item_count: int, dimension: int, value_count: int, positive_value_count: int) -> int:
    """An upper bound on the peak memory that matches with this many (item, value) pairs add to a search."""
    copy_count = min(positive_value_count, _MAX_COPY_FACTOR * item_count)
    return value_count * _VALUE_BYTES + copy_count * (_COPY_ENTRY_BYTES + 3 * dimension // 2)


class Matcher:
    """The items' attribute values for each match, dictionary-encoded."""

    def __init__(self, matches: Sequence[Match], row_count: int) -> None:
        self.table = np.zeros(len(matches), MATCH)
        self.item_values: list[RaggedArray] = []
        self._value_indexes: list[KeyIndex] = []
        for index, match in enumerate(matches):
            if len(match.item_values) != row_count:
                raise ValueError(f"A match has values for {len(match.item_values)} rows, not {row_count}.")
            lists = match.item_values.take(slice(None))
            distinct = _sort_distinct(lists.values)
            self._value_indexes.append(KeyIndex(distinct))
            codes = np.empty(len(lists.values), np.int32)
            for start in range(0, len(codes), _BLOCK_VALUES):
                block = slice(start, start + _BLOCK_VALUES)
                codes[block] = self._value_indexes[-1].find(lists.values[block])
            self.table[index] = match.negated, len(distinct) <= SIGNATURE_BITS, index * row_count
            self.item_values.append(RaggedArray(lists.offsets, codes))
        self._all_item_values = _concatenate(self.item_values)

    def encode_values(self, values: Sequence[RaggedArray]) -> tuple[RaggedArray, ...]:
        """Dictionary-encode the queries' `values`, dropping those that no item has."""
        if len(values) != len(self.table):
            raise ValueError(f"Users have values for {len(values)} matches, not {len(self.table)}.")
        return tuple(lists.lookup_in(index) for lists, index in zip(values, self._value_indexes, strict=True))

    def compute_item_signatures(self, index: PackedIndex) -> np.ndarray:
        return _compute_signatures(self.item_values, len(index.vectors))[index.arrays.rows]

    def make_rule_arrays(
        self, users: QueryBatch, item_signatures: np.ndarray, masks: SlotMasks = NO_MASKS
    ) -> RuleArrays:
        """`users.values` must be encoded. If it is empty, no match is tested."""
        values = RaggedArray.concatenate(users.values)
        return RuleArrays(
            NO_SETS
            if users.excluded is None
            else build_key_sets(users.excluded.offsets, users.excluded.values),
            masks,
            as_readonly_array(self.table[: len(users.values)]),
            as_readonly_array(item_signatures),
            _compute_signatures(users.values, len(users)),
            as_readonly_array(self._all_item_values.offsets),
            as_readonly_array(self._all_item_values.values, np.int32),
            build_key_sets(values.offsets, values.values),
        )


class MatchSources(NamedTuple):
    """A query's eligible items are in the union of its `sections` and `lists`, unless it `needs_scan`."""

    needs_scan: np.ndarray  # (m,) bool: the query needs a filtered scan of the whole index
    sections: RaggedArray  # Of `MatchPostingLists.copies`.
    lists: RaggedArray  # Of `MatchPostingLists.positions`.


class MatchPostingLists:
    """The item positions of each value of the positive matches. Medium-sized lists also get a packed copy."""

    def __init__(self, index: PackedIndex, matcher: Matcher) -> None:
        self._item_count = count = len(index)
        inverted = {
            int(match): _invert_lists(matcher.item_values[match], index.arrays.rows)
            for match in np.flatnonzero(~matcher.table["negated"])
        }
        self._first_list = dict(zip(inverted, np.cumsum([0, *map(len, inverted.values())]), strict=False))
        self.positions = _concatenate(list(inverted.values()))
        self.sizes = sizes = self.positions.sizes

        selected = np.flatnonzero((sizes > _MAX_DIRECT_ITEMS) & (sizes <= _MAX_COPY_SHARE * count))
        selected = selected[np.argsort(sizes[selected], kind="stable")]
        copied = selected[np.cumsum(sizes[selected]) <= _MAX_COPY_FACTOR * count]
        self._sections = np.full(len(sizes), -1)
        self._sections[copied] = np.arange(len(copied))
        self.copies: PackedIndex | None = None  # A section for each copied value, in the original's buckets.
        if len(copied):
            sections = self.positions.take(copied)
            buckets = index.arrays.buckets
            labels = np.repeat(buckets["label"], buckets["size"])[sections.values]
            self.copies = index.repack(sections.values, labels, sections.offsets)

    def select_sources(self, values: Sequence[RaggedArray]) -> MatchSources:
        """For each query, use the positive match with the fewest eligible items."""
        count = len(values[0])
        options = RaggedArray.concatenate(
            [
                RaggedArray(values[m].offsets, values[m].values + first)
                for m, first in self._first_list.items()
            ]
        )
        totals = options.sum_rows(self.sizes[options.values]).reshape(-1, count)
        lists = options.take(totals.argmin(axis=0) * count + np.arange(count))
        eligible = totals.min(axis=0)

        sections = self._sections[lists.values]
        cost = lists.sum_rows(np.where(sections >= 0, _MAX_DIRECT_ITEMS, self.sizes[lists.values]))
        needs_scan = cost * np.sqrt(eligible / self._item_count) > _FILTER_COST
        needs_scan |= eligible > max(_MAX_COPY_SHARE * self._item_count, _MAX_DIRECT_ITEMS)
        is_used = ~needs_scan[lists.parent_indices]
        sections_used = RaggedArray(lists.offsets, sections).filter_values(is_used & (sections >= 0))
        return MatchSources(needs_scan, sections_used, lists.filter_values(is_used & (sections < 0)))


def _concatenate(parts: Sequence[RaggedArray]) -> RaggedArray:
    """As `RaggedArray.concatenate`, without copying a single part."""
    return parts[0] if len(parts) == 1 else RaggedArray.concatenate(parts)


def _sort_distinct(values: np.ndarray) -> np.ndarray:
    values = np.sort(values)
    return np.append(values[:1], values[1:][values[1:] != values[:-1]])


def _split_into_blocks(sizes: np.ndarray) -> Iterator[slice]:
    """Consecutive slices of lists with these `sizes`, of about `_BLOCK_VALUES` values each."""
    ends = np.cumsum(sizes)
    starts = np.searchsorted(ends, np.arange(_BLOCK_VALUES, ends.max(initial=0), _BLOCK_VALUES))
    return (slice(*bounds) for bounds in pairwise([0, *starts, len(sizes)]))


def _compute_signatures(values: Sequence[RaggedArray], count: int) -> np.ndarray:
    signatures = np.zeros((count, len(values)), np.uint64)
    for column, all_lists in zip(signatures.T, values, strict=True):
        for block in _split_into_blocks(all_lists.sizes):
            lists = all_lists.take(block)
            bits = np.uint64(1) << (lists.values % SIGNATURE_BITS).astype(np.uint64)
            nonempty = np.flatnonzero(lists.sizes)
            column[block][nonempty] = np.bitwise_or.reduceat(bits, lists.offsets[nonempty])
    return signatures


def _invert_lists(values: RaggedArray, rows: np.ndarray) -> RaggedArray:
    """For each value, the distinct positions that have it, ascending. A counting sort, in two passes."""

    def list_pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block in _split_into_blocks(values.sizes[rows]):
            lists = values.take(rows[block])
            pairs = _sort_distinct((lists.parent_indices + block.start) << 32 | lists.values)
            yield as_readonly_array(pairs & 0xFFFFFFFF, np.int32), as_readonly_array(pairs >> 32, np.int32)

    sizes = np.zeros(values.values.max(initial=-1) + 1, np.int64)
    for codes, _ in list_pairs():
        np.add.at(sizes, codes, 1)
    inverted = RaggedArray.from_sizes(sizes, np.empty(sizes.sum(), np.int32))
    cursors = inverted.offsets.copy()
    for codes, positions in list_pairs():
        scatter(codes, positions, cursors, inverted.values)
    return inverted
