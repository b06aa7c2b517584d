"""Merging ranked lists: those of one user's several vectors, or those that several shards found."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import compute_offsets, get_list_sizes, make_list_array
from shortlist.columnar.ids import compute_tie_ranks
from shortlist.kernels.grouping import MergeBuffers, MergeItems, MergeLimits, RankedRuns, merge_runs
from shortlist.kernels.projection import as_readonly_array
from shortlist.rules.columns import GROUPS

UNLIMITED = np.iinfo(np.int64).max


class MergeResult(NamedTuple):
    entries: np.ndarray  # Indices of the selected entries, concatenated by user.
    sizes: np.ndarray  # (users,) entry counts.
    accepted: np.ndarray  # (users,) entries within the cap, or -1 if a truncated run ended the merge.


def make_merge_items(ranks: np.ndarray, groups: pa.ListArray | None) -> MergeItems:
    """From (items,) tie `ranks` and, under a cap, each item's distinct `groups`."""
    offsets = codes = np.zeros(0, np.int64)
    if groups is not None:
        offsets = compute_offsets(get_list_sizes(groups))
        codes = groups.flatten().dictionary_encode().indices.to_numpy()
    return MergeItems(*(as_readonly_array(array, np.int64) for array in (ranks, offsets, codes)))


def select_entries(runs: RankedRuns, items: MergeItems, limits: MergeLimits) -> MergeResult:
    """Each user's best entries, by score and then tie rank, with no item twice and within the cap."""
    user_count = len(runs.user_offsets) - 1
    out = MergeBuffers(
        np.empty(len(runs.scores) + 1, np.int64),
        np.empty(user_count, np.int64),
        np.empty(user_count, np.int64),
        np.empty(len(runs.run_offsets), np.int64),
        np.full(len(items.ranks), -1, np.int32),
        np.zeros(items.groups.max(initial=0) + 1, np.int32),
    )
    typed = RankedRuns(*map(as_readonly_array, runs, (np.int64, np.int64, np.float64, np.int64)))
    merge_runs(typed, items, limits, out)
    return MergeResult(out.entries[: out.sizes.sum()], out.sizes, out.accepted)


def merge_lists(parts: pa.ListArray, bounds: np.ndarray, k: int, cap: int, ascending: bool) -> pa.ListArray:
    """The best k of each user's lists from different shards, `parts[bounds[i]:bounds[i + 1]]`.

    Entries have `item_id`, `score` and, under a cap, `groups`.
    """
    entries = parts.flatten()
    scores = entries.field("score").to_numpy()
    offsets = compute_offsets(get_list_sizes(parts))
    runs = RankedRuns(bounds, offsets, -scores if ascending else scores, np.arange(len(scores)))
    items = make_merge_items(
        compute_tie_ranks(entries.field("item_id")), entries.field(GROUPS) if cap else None
    )
    result = select_entries(runs, items, MergeLimits(k, cap, UNLIMITED, False))
    return make_list_array(result.sizes, entries.take(result.entries))


def pad_lists(lists: pa.ListArray, values: pa.Array | np.ndarray, k: int, padding: float) -> np.ndarray:
    """One number for each entry of `lists`, as a (lists, k) matrix of the padding's type."""
    matrix = np.full((len(lists), k), padding)
    matrix[np.arange(k) < get_list_sizes(lists)[:, None]] = values
    return matrix


def get_padded_scores(lists: pa.ListArray, k: int) -> np.ndarray:
    return pad_lists(lists, lists.flatten().field("score"), k, np.nan)
