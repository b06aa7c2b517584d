"""Runs a planned join, and replaces its lists with those that satisfy the list limit."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import (
    as_single_batch,
    compute_list_indices,
    compute_offsets,
    get_list_sizes,
    with_columns,
)
from shortlist.columnar.ids import compute_keys, compute_tie_ranks
from shortlist.dataflow.frame import Frame, collect_table
from shortlist.dataflow.progress import Progress
from shortlist.dataflow.tasks import TaskCounters
from shortlist.errors import InputError, format_option
from shortlist.indexing.placement import MB
from shortlist.joins.allocation.greedy import allocate_greedily
from shortlist.joins.allocation.refill import (
    DriverRefiller,
    ItemTable,
    Refiller,
    ShardedRefiller,
    get_refill_depth,
)
from shortlist.joins.allocation.tasks import Allocation, make_allocated_rows
from shortlist.joins.interface import JoinInput, JoinResult
from shortlist.joins.shard import Ranking
from shortlist.joins.tasks import TRUNCATED_LISTS
from shortlist.kernels.allocation import ItemState, UserLists
from shortlist.kernels.topk.sets import KeyIndex
from shortlist.limits import get_memory_budget
from shortlist.rules.columns import GROUPS, OWN_KEY, as_ragged
from shortlist.rules.list_limit import compute_limits

_MEMORY_SHARE = 0.4  # Of the driver's memory for data. The index may take half, and the pairs an eighth.
_CANDIDATE_BYTES = 12  # An item row and a score.
_ENTRY_BYTES = 64  # A list entry: as the join returns it, as a candidate, and as it is accepted.
_STATE_BYTES = 128  # The keys, hash table slots and counts of one user or one item.
_SEARCH_COUNTS = ("visits", "scanned", "work", TRUNCATED_LISTS)  # The final pass counts all the others.


def allocate_lists(
    join_input: JoinInput, join_result: JoinResult, progress: Progress
) -> tuple[JoinResult, dict[str, Any]]:
    """The result under the list limit, and the summary's `allocation`. Unlike a join, it searches at once."""
    context = join_input.context
    k = context.rules.k
    size_bytes = _check_memory(join_input, is_sharded=join_result.shard is None)
    with progress.track_stage("Searching"):
        items = _collect_items(join_input)
        users = as_single_batch(collect_table(join_input.requests.frame, size_bytes))
        user_rows, is_cold = _find_served_users(join_input, users)
        user_index = KeyIndex(compute_keys(users["id"].take(user_rows)))
        rows, counters = join_result.rows.materialize() or (join_result.rows, join_result.rows.run())
        initial = _collect_ranking(join_input, rows, size_bytes, user_index, len(user_rows), items)
        del rows
    counters = TaskCounters(
        Counter({name: counters.counts[name] for name in _SEARCH_COUNTS if name in counters.counts}),
        [each for each in counters.attachments if isinstance(each, pa.Table)],  # The validation users' lists.
    )

    state = _create_item_state(items, context.rules.cap)
    lists = UserLists.allocate(len(user_rows), k)
    summary: dict[str, Any] = {"rounds": 0, "refills": 0, "refill_recall": 1.0}
    with progress.track_stage("Allocating"):
        # Fallback scores are not comparable with the model's, so cold users get the capacity that is left.
        for is_fallback in (False, True) if context.fallback else (False,):
            indices = np.flatnonzero(is_cold == is_fallback)
            refiller = _create_refiller(join_input, join_result, users, items, is_fallback)
            sign = -1 if context.space.is_euclidean and not is_fallback else 1
            ranking = initial.take(indices)
            ranking = ranking._replace(scores=sign * ranking.scores)
            if context.rules.cap:
                ranking = _keep_first_entries(ranking)
            result = allocate_greedily(state, user_rows[indices], ranking, refiller, k, is_serial=is_fallback)
            _sort_lists(result.lists)
            lists.items[indices] = result.lists.items
            lists.scores[indices] = sign * result.lists.scores
            lists.sizes[indices] = result.lists.sizes
            summary["rounds"] += result.round_count
            summary["refills"] += result.search_count
            if not is_fallback:
                counters.add(refiller.counters)
                summary["refill_recall"] -= refiller.recall_loss / max(result.search_count, 1)

    entries = items.columns.select(
        [field.name for field in context.layout.entry_type if field.name != "score"]
    )
    shared = join_input.index.engine.share(
        Allocation(user_index, lists, lists.sizes < initial.sizes, entries)
    )
    task = partial(make_allocated_rows, context=context, shared=shared)
    output = join_input.requests.frame.map(task, context.layout.schema, has_counters=True)
    summary["items_at_limit"] = int(np.count_nonzero(items.remaining == 0))
    return replace(join_result, rows=output, counters=counters), summary


def _check_memory(join_input: JoinInput, is_sharded: bool) -> float:
    """Return the estimated bytes that the driver needs. Raises InputError if they exceed its budget."""
    requests = join_input.requests
    index = join_input.index
    k = join_input.context.rules.k
    sample = requests.sample.select(
        [name for name in requests.frame.schema.names if name in requests.sample.schema.names]
    )
    row_bytes = 2 * sample.nbytes / max(len(sample), 1)  # As read, and concatenated.
    user_bytes = (
        row_bytes + _STATE_BYTES + _ENTRY_BYTES * k + _CANDIDATE_BYTES * get_refill_depth(k, is_sharded)
    )
    item_bytes = _STATE_BYTES * index.metadata.item_count + join_input.rule_bytes
    size_bytes = requests.user_count * user_bytes + item_bytes + (0 if is_sharded else index.size_bytes)
    if size_bytes > (max_bytes := _MEMORY_SHARE * get_memory_budget().data_bytes):
        option = "max_lists_column" if join_input.options.max_lists_column else "max_lists_per_item"
        raise InputError(
            f"{format_option(option)} allocates all lists in one process. {requests.user_count:,} lists of "
            f"{k} items need about {size_bytes / MB:,.0f} MB there, and the limit is {max_bytes / MB:,.0f} "
            f"MB. Give the process more memory, lower {format_option('k')}, or use a smaller "
            f"{format_option('audience')}."
        )
    return size_bytes


def _collect_items(join_input: JoinInput) -> ItemTable:
    """The eligible items in id order, so that their rows break ties."""
    frame = join_input.index.scan_bucket_assignments().select({"item_id": "id", "key": "key"})
    if join_input.attributes:
        frame = frame.join(join_input.attributes.frame, "key", "inner")
    columns = as_single_batch(collect_table(frame, join_input.rule_bytes))
    columns = columns.take(np.argsort(compute_tie_ranks(columns["item_id"])))
    return ItemTable(columns, compute_limits(columns, join_input.options.max_lists_per_item))


def _find_served_users(join_input: JoinInput, users: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the valid `users` in id order, and whether each is cold."""
    context = replace(join_input.context, lookups={})
    users = with_columns(users, row=np.arange(len(users)))
    users = users.select([name for name in users.schema.names if name != OWN_KEY])  # It needs the lookups.
    rows = np.full(len(users), -1)
    is_cold = np.zeros(len(users), bool)
    for batch in context.slice_batches(iter([users])):
        requests = context.prepare_requests(batch, TaskCounters())
        indices = requests["row"].to_numpy()
        rows[indices] = indices
        is_cold[indices] = context.get_user_vectors(requests).counts == 0
    rows = rows[rows >= 0]
    rows = rows[np.argsort(compute_tie_ranks(users["id"].take(rows)))]
    return rows, is_cold[rows]


def _collect_ranking(
    join_input: JoinInput,
    rows: Frame,
    size_bytes: float,
    user_index: KeyIndex,
    user_count: int,
    items: ItemTable,
) -> Ranking:
    """The join's output `rows`, in either layout, ordered by `user_index`."""
    layout = join_input.context.layout
    k = join_input.context.rules.k
    lists = UserLists.allocate(user_count, k)
    for batch in rows.stream(size_bytes):
        users = user_index.find(compute_keys(batch[layout.query_id_field.name]))
        if layout.is_long:
            ranks = batch["rank"].to_numpy() - 1
            ids = batch[layout.item_id_field.name]
            scores = batch["score"]
        else:
            sizes = get_list_sizes(batch["recommendations"])
            users = np.repeat(users, sizes)
            ranks = compute_list_indices(sizes)
            entries = batch["recommendations"].flatten()
            ids = entries.field("item_id")
            scores = entries.field("score")
        lists.items[users, ranks] = items.find_rows(ids)
        lists.scores[users, ranks] = scores.to_numpy()
        np.add.at(lists.sizes, users, 1)
    is_filled = np.arange(k) < lists.sizes[:, None]
    return Ranking(lists.sizes, lists.items[is_filled], lists.scores[is_filled], lists.sizes == k)


def _keep_first_entries(ranking: Ranking) -> Ranking:
    """Under a cap, the later entries hold only if the earlier ones are accepted."""
    has_entry = ranking.sizes > 0
    first = compute_offsets(ranking.sizes)[:-1][has_entry]
    return Ranking(has_entry.astype(np.int64), ranking.rows[first], ranking.scores[first], has_entry)


def _create_item_state(items: ItemTable, cap: int) -> ItemState:
    offsets = groups = np.zeros(0, np.int64)
    if cap:
        lists = as_ragged(items.columns[GROUPS])
        offsets = lists.offsets
        groups = lists.values.copy()  # Writable, so that the kernel has one signature.
    return ItemState(items.remaining, offsets, groups, cap)


def _create_refiller(
    join_input: JoinInput, join_result: JoinResult, users: pa.RecordBatch, items: ItemTable, is_fallback: bool
) -> Refiller:
    fallback = join_input.context.fallback
    source = fallback.get() if fallback and is_fallback else join_result.shard
    if source is None:
        return ShardedRefiller(join_input, users, items)
    return DriverRefiller(join_input, users, items, source, is_fallback)


def _sort_lists(lists: UserLists) -> None:
    """Restore the rank order where a refill found an item that an approximate search had missed."""
    scores = np.where(np.arange(lists.scores.shape[1]) < lists.sizes[:, None], lists.scores, -np.inf)
    is_tied = (scores[:, 1:] == scores[:, :-1]) & (scores[:, 1:] > -np.inf)
    is_misplaced = (scores[:, 1:] > scores[:, :-1]) | (is_tied & (lists.items[:, 1:] < lists.items[:, :-1]))
    users = np.flatnonzero(is_misplaced.any(axis=1))
    order = np.lexsort((lists.items[users], -scores[users]))
    for matrix in (lists.items, lists.scores):
        matrix[users] = np.take_along_axis(matrix[users], order, axis=1)
