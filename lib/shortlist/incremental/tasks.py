"""Executor code of an incremental run.

A *stored list* is a prefix of its user's ranking. It may have spare entries after the k-th, which replace
items that are deleted later. If it `is_complete`, no other item passes the user's rules.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import (
    Batches,
    as_numpy_mask,
    compute_list_indices,
    compute_offsets,
    decode_blobs,
    encode_blobs,
    get_parent_indices,
    with_columns,
)
from shortlist.columnar.ids import compute_hashes, compute_keys
from shortlist.dataflow.tasks import Shared, TaskCounters, TaskOutputs
from shortlist.incremental.fingerprints import compute_user_fingerprints
from shortlist.incremental.lookup import ListLookup
from shortlist.ivf.search.request import Plan, RaggedArray
from shortlist.joins.merging import UNLIMITED, select_entries
from shortlist.joins.shard import Ranking, Shard
from shortlist.joins.tasks import COLD, TaskContext
from shortlist.kernels.grouping import MergeLimits, RankedRuns
from shortlist.kernels.topk.sets import KeyIndex
from shortlist.publishing.list_diff import mix_bits
from shortlist.rules.columns import COPIED_COLUMNS

# Of k. With 1% of the items changed and k = 10, 1 list in 100,000 loses 4 of its 13 entries.
SPARE_SHARE = 0.3
# Beside `id`. `item_rows` is int32 indices into the state's items, and `scores` is float64.
LIST_COLUMNS = {
    "fingerprint": pa.int64(),
    "item_rows": pa.binary(),
    "scores": pa.binary(),
    "is_complete": pa.bool_(),
}


class ItemChanges(NamedTuple):
    row_map: np.ndarray  # (previous items,) each one's current row, or -1 if it was changed or removed.
    changed_rows: np.ndarray  # (changed items,) the current rows of the new and changed items.
    shard: Shard | None  # Those items, if there are any.


def decode_lists(batch: pa.RecordBatch) -> Ranking:
    """The stored lists of `batch`. A null list is empty. `is_full` is the negation of `is_complete`."""
    rows, offsets = decode_blobs(batch["item_rows"].fill_null(b""), "int32", 1)
    scores, _ = decode_blobs(batch["scores"].fill_null(b""), "float64", 1)
    return Ranking(np.diff(offsets), rows.ravel(), scores.ravel(), ~as_numpy_mask(batch["is_complete"]))


def filter_entries(ranking: Ranking, mask: np.ndarray) -> Ranking:
    """Keep the entries of the (entries,) `mask`."""
    sizes = RaggedArray.from_sizes(ranking.sizes, ranking.rows).sum_rows(mask)
    return Ranking(sizes, ranking.rows[mask], ranking.scores[mask], ranking.is_full)


def truncate_lists(ranking: Ranking, k: int) -> Ranking:
    return filter_entries(ranking, compute_list_indices(ranking.sizes) < k)


def compute_checksum(lists: pa.RecordBatch) -> int:
    """The sum over the stored `lists`, which is independent of their order and batching modulo 2**64."""
    hashes = lists["fingerprint"].fill_null(0).to_numpy() ^ as_numpy_mask(lists["is_complete"])
    for name in ("id", "item_rows", "scores"):
        hashes = mix_bits(mix_bits(hashes) + compute_hashes(lists[name]))
    return int(hashes.sum())


def select_stored_lists(batches: Batches, ids: pa.Array) -> TaskOutputs:
    """Attach the lists of the users `ids`, and count the `checksum` of all lists."""
    counters = TaskCounters()
    index = KeyIndex(compute_keys(ids))
    for lists in batches:
        counters.counts["checksum"] += compute_checksum(lists)
        counters.attachments.append(lists.filter(index.find(compute_keys(lists["id"])) >= 0))
    yield counters


@dataclass(frozen=True)
class ListUpdater:
    """Computes stored lists of up to `plan.k` entries. Without `changes`, every user is searched."""

    context: TaskContext  # Without shared objects, as the updater is itself shared.
    shard: Shard
    plan: Plan
    changes: ItemChanges | None

    @classmethod
    def from_plan(
        cls, context: TaskContext, shard: Shard, plan: Plan, changes: ItemChanges | None = None
    ) -> "ListUpdater":
        """`context` and `plan` have the output's k, to which this adds the lookahead or the spares."""
        context, plan = replace(context, lookups={}, fallback=None).add_lookahead(plan)
        rules = context.rules
        # Spares cannot refill a capped list, would make more thresholded lists short, and are not in a pool.
        has_spares = not rules.cap and np.isnan(rules.threshold) and plan.pools is None
        depth = rules.k + has_spares * math.ceil(SPARE_SHARE * rules.k)
        return cls(context, shard, replace(plan, k=depth), changes)

    def update_lists(
        self, requests: pa.RecordBatch, fingerprints: np.ndarray, counters: TaskCounters
    ) -> Ranking:
        """With `changes`, `requests` has the previous run's `LIST_COLUMNS`."""
        if self.changes is None:
            counters.counts["lists", "searched"] += len(requests)
            return self.search_lists(self.shard, requests, self.plan, counters)
        merged, is_valid = self.merge_lists(requests, fingerprints, counters)
        invalid = np.flatnonzero(~is_valid)
        counters.counts["lists", "searched"] += len(invalid)
        if not len(invalid):
            return merged
        searched = self.search_lists(self.shard, requests.take(invalid), self.plan, counters)
        indices = np.arange(len(requests))
        indices[invalid] = len(requests) + np.arange(len(invalid))
        return _concatenate_rankings(merged, searched).take(indices)

    def search_lists(
        self,
        shard: Shard,
        requests: pa.RecordBatch,
        plan: Plan,
        counters: TaskCounters,
        thresholds: np.ndarray | None = None,
    ) -> Ranking:
        shard = replace(shard, rules=replace(self.context.rules, k=plan.k))
        queries = self.context.get_user_vectors(requests)
        return shard.rank_items(requests, queries, plan, counters, thresholds=thresholds)

    def merge_lists(
        self, requests: pa.RecordBatch, fingerprints: np.ndarray, counters: TaskCounters
    ) -> tuple[Ranking, np.ndarray]:
        """Apply the item changes to the stored lists. Also returns a (users,) mask of the valid results."""
        assert self.changes is not None
        rules = self.context.rules
        stored = decode_lists(requests)
        stored = stored._replace(rows=self.changes.row_map[stored.rows])
        retained = filter_entries(stored, stored.rows >= 0)
        inserted = self._find_insertions(requests, retained, counters)
        merged = self._merge_rankings(retained, inserted)

        is_valid = as_numpy_mask(requests["fingerprint"].is_valid())
        is_valid = is_valid & (requests["fingerprint"].fill_null(0).to_numpy() == fingerprints)
        is_valid &= (merged.sizes >= rules.k) | ~stored.is_full
        if rules.cap:  # A removed item may have blocked an item that the list does not store.
            is_valid &= retained.sizes == stored.sizes
        if rules.has_overlapping_groups:  # So may an item that an insertion displaces.
            is_valid &= inserted.sizes == 0

        previous = truncate_lists(stored, self.context.output_k)
        current = truncate_lists(merged, self.context.output_k)
        is_inserted = np.isin(current.rows, self.changes.changed_rows, kind="table")
        is_modified = filter_entries(previous, previous.rows < 0).sizes > 0
        is_modified |= filter_entries(current, is_inserted).sizes > 0
        counters.counts["lists", "merged"] += int(np.count_nonzero(is_valid & is_modified))
        counters.counts["lists", "reused"] += int(np.count_nonzero(is_valid & ~is_modified))
        return merged, is_valid

    @property
    def _score_sign(self) -> int:
        return -1 if self.context.space.is_euclidean else 1

    def _find_insertions(
        self, requests: pa.RecordBatch, retained: Ranking, counters: TaskCounters
    ) -> Ranking:
        """The changed items that precede each list's last entry. After it, unchanged items are unknown."""
        assert self.changes is not None
        if self.changes.shard is None:
            return filter_entries(retained, np.zeros(len(retained.rows), bool))
        is_bounded = retained.is_full & (retained.sizes > 0)
        thresholds = retained._replace(is_full=is_bounded).raise_thresholds(
            np.full(len(requests), self.context.rules.threshold)
        )
        found = self.search_lists(self.changes.shard, requests, Plan.exact(self.plan.k), counters, thresholds)
        found = found._replace(rows=self.changes.changed_rows[found.rows])
        users = get_parent_indices(found.sizes)
        ranks = self.shard.items.ranks
        last_rows = np.append(0, retained.rows)[np.cumsum(retained.sizes)]
        loses_tie = (found.scores == thresholds[users]) & (ranks[found.rows] > ranks[last_rows[users]])
        is_unknown = retained.is_full & ~is_bounded
        return filter_entries(found, ~((is_bounded[users] & loses_tie) | is_unknown[users]))

    def _merge_rankings(self, retained: Ranking, inserted: Ranking) -> Ranking:
        user_count = len(retained.sizes)
        interleaved = np.arange(2 * user_count).reshape(2, -1).T.ravel()
        both = _concatenate_rankings(retained, inserted).take(interleaved)
        runs = RankedRuns(
            2 * np.arange(user_count + 1),
            compute_offsets(both.sizes),
            self._score_sign * both.scores,
            both.rows,
        )
        limits = MergeLimits(self.plan.k, self.context.rules.cap, UNLIMITED, False)
        entries, sizes, _ = select_entries(runs, self.shard.items, limits)
        return Ranking(
            sizes, both.rows[entries], both.scores[entries], retained.is_full | (sizes == limits.k)
        )


def _concatenate_rankings(first: Ranking, second: Ranking) -> Ranking:
    return Ranking(*map(np.concatenate, zip(first, second, strict=True)))


def make_state_schema(context: TaskContext) -> pa.Schema:
    """`id` and `LIST_COLUMNS`, then the columns that only `convert_to_output` reads."""
    layout = context.layout
    types = {"id": layout.query_id_field.type, **LIST_COLUMNS, "short_list_cause": pa.int8()}
    types |= COPIED_COLUMNS.assign_names(field.type for field in layout.user_columns)
    if context.fallback:
        types["fallback_list"] = pa.list_(layout.entry_type)
    return pa.schema(types)


def compute_state(
    batches: Batches, context: TaskContext, updater: Shared[ListUpdater], lookup: Shared[ListLookup] | None
) -> TaskOutputs:
    """The first pass, from users to state rows."""
    counters = TaskCounters()
    schema = make_state_schema(context)
    for users in context.slice_batches(batches):
        requests = context.prepare_requests(users, counters)
        if not len(requests):
            continue
        if lookup:
            requests = lookup.get().add_lists(requests)
        fingerprints = compute_user_fingerprints(requests)
        ranking = updater.get().update_lists(requests, fingerprints, counters)
        encode_lists = partial(encode_blobs, bounds=compute_offsets(ranking.sizes))
        causes = context.find_short_list_causes(requests)
        is_cold = causes.to_numpy() == COLD
        state = with_columns(
            requests,
            fingerprint=fingerprints,
            item_rows=encode_lists(ranking.rows.astype(np.int32)[:, None]),
            scores=encode_lists(ranking.scores[:, None]),
            is_complete=~ranking.is_full,
            short_list_cause=causes,
        )
        if context.fallback:
            entry = context.layout.entry_type
            lists = pa.array([[]], pa.list_(entry))
            if is_cold.any():
                cold_lists = context.make_fallback_lists(requests.filter(is_cold), entry)
                lists = pa.concat_arrays([lists, cold_lists])
            state = with_columns(state, fallback_list=lists.take(np.cumsum(is_cold) * is_cold))
        counters.counts["visits"] += int(np.count_nonzero(~is_cold))
        counters.counts["checksum"] += compute_checksum(state)
        yield state.select(schema.names)
    yield counters


def convert_to_output(batches: Batches, context: TaskContext, updater: Shared[ListUpdater]) -> TaskOutputs:
    """The second pass, from state rows to output rows."""
    counters = TaskCounters()
    for state in context.slice_batches(batches):
        ranking = truncate_lists(decode_lists(state), context.rules.k)
        lists = updater.get().shard.make_lists(ranking, context.layout.entry_type)
        causes = state["short_list_cause"]
        if context.fallback:
            both = pa.concat_arrays([lists, state["fallback_list"].cast(lists.type)])
            lists = both.take(np.arange(len(state)) + len(state) * (causes.to_numpy() == COLD))
        yield context.make_output_rows(state, lists, causes, counters)
    yield counters
