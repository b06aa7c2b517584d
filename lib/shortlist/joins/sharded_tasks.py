"""The executor side of the sharded join.

Items, requests and partial lists form one stream of messages, sorted by `task` and then by `message_type`.
A task therefore reads its shard first, and then holds only the shard and one batch of users.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import (
    Batches,
    as_single_batch,
    find_run_bounds,
    get_parent_indices,
    make_list_array,
    with_columns,
)
from shortlist.columnar.ids import compute_hashes
from shortlist.columnar.types import conform_to_schema
from shortlist.dataflow.frame import SplitReader
from shortlist.dataflow.tasks import Shared, TaskCounters, TaskOutputs
from shortlist.indexing.tasks import IndexedItems, split_by_column
from shortlist.ivf.index.packed_index import BucketStats
from shortlist.ivf.search.request import Plan, QueryBatch
from shortlist.ivf.search.router import Router
from shortlist.ivf.search.searcher import Searcher
from shortlist.joins.merging import merge_lists
from shortlist.joins.shard import Shard, UserVectors, select_eligible_items
from shortlist.joins.tasks import COLD, TaskContext
from shortlist.rules.columns import COPIED_COLUMNS


class MessageType(IntEnum):
    ATTRIBUTES = 0
    BUCKET = 1
    QUERY = 2
    LIST = 3


@dataclass(frozen=True)
class RoundTasks:
    """The tasks of one round. Shard s has `task_counts[s]` tasks, and its queries are assigned by id hash."""

    task_counts: np.ndarray

    @property
    def shards(self) -> np.ndarray:
        """Each task's shard."""
        return get_parent_indices(self.task_counts)

    def assign_queries(self, shards: np.ndarray | int, hashes: np.ndarray) -> np.ndarray:
        return (np.cumsum(self.task_counts) - self.task_counts)[shards] + hashes % self.task_counts[shards]


class ShardFiles(NamedTuple):
    """The splits of a stored index that hold the buckets of one shard, possibly among others."""

    splits: list[SplitReader]
    min_label: int
    max_label: int

    def read_buckets(self) -> Batches:
        for read_split in self.splits:
            for batch in read_split():
                labels = batch["bucket"].to_numpy()
                is_in_shard = (labels >= self.min_label) & (labels <= self.max_label)
                if is_in_shard.any():
                    yield batch if is_in_shard.all() else batch.filter(is_in_shard)


@dataclass(frozen=True)
class ShardReader:
    """Packs a task's shard from the message stream. Attribute columns have the prefix `item_`.

    With `files`, the stream has one empty message in place of a task's buckets.
    """

    context: TaskContext
    sizes: np.ndarray  # Each shard's number of items.
    attributes: pa.Schema | None
    files: Shared[list[ShardFiles]] | None

    def read_shards(
        self, batches: Batches, tasks: RoundTasks, router: Router | None = None
    ) -> Iterator[tuple[int, Shard, Iterator[tuple[int, Batches]]]]:
        """For each task: its shard index, the shard, and the remaining messages grouped by type."""
        context = self.context
        for task, messages in split_by_column(batches, "task"):
            shard_index = int(tasks.shards[task])
            message_groups = iter(split_by_column(messages, "message_type"))
            message_type, parts = next(message_groups)
            attributes = None
            if self.attributes is not None:
                table = self.attributes.empty_table()
                if message_type == MessageType.ATTRIBUTES:
                    names = [f"item_{name}" for name in self.attributes.names]
                    table = pa.Table.from_batches([part.select(names) for part in parts])
                    message_type, parts = next(message_groups)
                attributes = as_single_batch(table.rename_columns(self.attributes.names))
            if self.files:
                parts = self.files.get()[shard_index].read_buckets()
            rows, items = select_eligible_items(
                IndexedItems.from_bucket_rows(parts, context.format, self.sizes[shard_index]), attributes
            )
            vectors = context.format.fold_items(rows)
            shard = Shard.pack(context.space, vectors, items, context.rules, router=router)
            yield shard_index, shard, message_groups


@dataclass(frozen=True)
class ShardRouter:
    """The statistics of all shards' buckets, and the shard of each."""

    router: Router
    shard_of_bucket: np.ndarray
    shard_count: int

    def find_first_round_shards(self, queries: UserVectors, plan: Plan) -> np.ndarray:
        """The shard of the best bucket for each user's first vector."""
        buckets = self.router.find_best_buckets(queries.vectors[queries.offsets[:-1]], plan)
        return self.shard_of_bucket[buckets]

    def find_second_round_shards(
        self, queries: UserVectors, thresholds: np.ndarray, plan: Plan, first: np.ndarray | int
    ) -> np.ndarray:
        """(users, shards) bool: the shards other than `first` that may beat the (users,) `thresholds`."""
        vector_thresholds = np.repeat(thresholds, queries.counts)
        is_candidate = self.router.find_candidate_shards(
            queries.vectors, vector_thresholds, plan, self.shard_of_bucket, self.shard_count
        )
        is_candidate = np.logical_or.reduceat(is_candidate, queries.offsets[:-1], axis=0)
        is_candidate[np.arange(len(is_candidate)), first] = False
        return is_candidate


class ShardProfile(NamedTuple):
    """The planner's input from one shard."""

    shard_index: int
    stats: BucketStats
    deep_labels: np.ndarray  # (users, depth) buckets of the best items, under no rules.
    deep_scores: np.ndarray


def profile_shards(
    batches: Batches,
    shards: ShardReader,
    sample: Shared[pa.RecordBatch],
    entry: pa.StructType,
    deep_vectors: np.ndarray,
    depth: int,
) -> TaskOutputs:
    """The planning pass: yield the exact lists of `sample` in each shard, and attach a `ShardProfile`.

    The (users, folded dimension) `deep_vectors` are searched to `depth`.
    """
    context = shards.context
    requests = sample.get()
    for shard_index, shard, _ in shards.read_shards(batches, RoundTasks(np.ones_like(shards.sizes))):
        searcher = Searcher(shard.searcher.packed_index)
        result = searcher.search(QueryBatch(deep_vectors), Plan.exact(depth))
        stats = searcher.packed_index.bucket_stats
        labels = searcher.get_bucket_labels(result.rows)
        yield TaskCounters(attachments=[ShardProfile(shard_index, stats, labels, result.scores)])
        if len(requests):
            plan = Plan.exact(context.rules.k)
            ranking = shard.rank_items(
                requests, context.get_user_vectors(requests), plan, TaskCounters(), partial=True
            )
            yield pa.record_batch({"id": np.arange(len(requests)), "list": shard.make_lists(ranking, entry)})


def attach_ground_truth(batches: Batches, context: TaskContext) -> TaskOutputs:
    for parts in _align_batches_to_users(batches):
        users, lists = _merge_by_user(parts, context)
        yield TaskCounters(attachments=[pa.table({"id": users["id"], "list": lists})])


@dataclass(frozen=True)
class ShardedPasses:
    """Route each user to one shard, then to those that could still matter, then merge."""

    shards: ShardReader
    routes: Shared[ShardRouter]
    plan: Plan
    tasks: list[RoundTasks]  # One for each of the two rounds.
    message: pa.Schema
    validation_hashes: np.ndarray  # The final lists of these id hashes are attached, to measure recall.

    def route_users(self, batches: Batches) -> TaskOutputs:
        context = self.shards.context
        counters = TaskCounters()
        for users in context.slice_batches(batches):
            requests = context.prepare_requests(users, counters)
            causes = context.find_short_list_causes(requests)
            hashes = compute_hashes(requests["id"])
            requests = with_columns(requests, cause=causes, hash=hashes)
            is_cold = causes.to_numpy() == COLD
            if len(warm := requests.filter(~is_cold)):
                first = self.routes.get().find_first_round_shards(context.get_user_vectors(warm), self.plan)
                thresholds = np.full(len(warm), context.rules.threshold)
                tasks = self.tasks[0].assign_queries(first, hashes[~is_cold])
                yield self._make_messages(MessageType.QUERY, tasks, with_columns(warm, threshold=thresholds))
            if len(cold := requests.filter(is_cold)):
                lists = context.make_fallback_lists(cold, self._entry_type)
                yield self._make_list_messages(cold, lists, round_index=0)
        yield counters

    def search_round(self, batches: Batches, first_round: bool) -> TaskOutputs:
        context = self.shards.context
        counters = TaskCounters()
        tasks = self.tasks[0 if first_round else 1]
        router = self.routes.get().router
        for shard_index, shard, message_groups in self.shards.read_shards(batches, tasks, router):
            for message_type, parts in message_groups:
                for batch in context.slice_batches(parts):
                    if message_type == MessageType.LIST:
                        yield self._make_list_messages(batch, batch["list"])
                        continue
                    for requests, plan in [(batch, self.plan)] if first_round else self._split_by_plan(batch):
                        queries = context.get_user_vectors(requests)
                        thresholds = requests["threshold"].to_numpy()
                        ranking = shard.rank_items(
                            requests, queries, plan, counters, thresholds=thresholds, partial=True
                        )
                        counters.counts["visits"] += len(requests)
                        yield self._make_list_messages(requests, shard.make_lists(ranking, self._entry_type))
                        if first_round:
                            requests = with_columns(requests, threshold=ranking.raise_thresholds(thresholds))
                            yield from self._route_second_round(requests, shard_index)
        yield counters

    def merge_results(self, batches: Batches) -> TaskOutputs:
        context = self.shards.context
        counters = TaskCounters()
        for parts in _align_batches_to_users(batches):
            is_cold = parts["cause"].to_numpy() == COLD
            if len(cold := parts.filter(is_cold)):  # Fallback scores descend under every metric.
                yield context.make_output_rows(cold, cold["list"], cold["cause"], counters)
                parts = parts.filter(~is_cold)
            if len(parts):
                users, lists = _merge_by_user(parts, context)
                if (is_validation := np.isin(users["hash"].to_numpy(), self.validation_hashes)).any():
                    table = pa.table({"hash": users["hash"], "list": context.drop_lookahead(lists)})
                    counters.attachments.append(table.filter(is_validation))
                yield context.make_output_rows(users, lists, users["cause"], counters)
        yield counters

    @property
    def _entry_type(self) -> pa.StructType:
        return self.message.field("list").type.value_type

    def _split_by_plan(self, requests: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, Plan]]:
        """The second round's plans: exact for users whose first list the run's threshold left short."""
        is_short = requests["threshold"].to_numpy() == self.shards.context.rules.threshold
        if is_short.any():
            yield requests.filter(is_short), Plan.exact(self.plan.k)
            requests = requests.filter(~is_short)
        if len(requests):
            yield requests, replace(self.plan, complete_short_lists=False)

    def _route_second_round(self, batch: pa.RecordBatch, first_shard: int) -> Batches:
        for requests, plan in self._split_by_plan(conform_to_schema(batch, self.message)):
            queries = self.shards.context.get_user_vectors(requests)
            thresholds = requests["threshold"].to_numpy()
            is_candidate = self.routes.get().find_second_round_shards(queries, thresholds, plan, first_shard)
            users, shards = np.nonzero(is_candidate)
            tasks = self.tasks[1].assign_queries(shards, requests["hash"].to_numpy()[users])
            for start in range(0, len(users), len(batch)):
                part = slice(start, start + len(batch))
                yield self._make_messages(MessageType.QUERY, tasks[part], requests.take(users[part]))

    def _make_list_messages(
        self, users: pa.RecordBatch, lists: pa.Array, round_index: int = 1
    ) -> pa.RecordBatch:
        """Lists are only forwarded, so any task of the round can take them."""
        users = with_columns(users, list=lists).select(get_list_message_columns(self.message))
        tasks = users["hash"].to_numpy() % self.tasks[round_index].task_counts.sum()
        return self._make_messages(MessageType.LIST, tasks, users)

    def _make_messages(
        self, message_type: MessageType, tasks: np.ndarray, users: pa.RecordBatch
    ) -> pa.RecordBatch:
        if message_type == MessageType.QUERY:  # Empty lists cost Spark far less than null ones.
            empty_lists = make_list_array(np.zeros(len(users), np.int64), pa.array([], self._entry_type))
            users = with_columns(users, list=empty_lists)
        users = with_columns(users, task=tasks, message_type=np.full(len(users), message_type))
        return conform_to_schema(users, self.message)


def get_list_message_columns(message: pa.Schema) -> list[str]:
    """The columns of a message that holds a list."""
    return ["id", "hash", "cause", "list", *COPIED_COLUMNS.filter_names(message.names)]


def _align_batches_to_users(batches: Batches) -> Batches:
    """Batches sorted by `id`, split again so that no id is in two of them."""
    remainder = None
    for batch in batches:
        rows = batch if remainder is None else as_single_batch(pa.Table.from_batches([remainder, batch]))
        last = find_run_bounds(rows["id"])[-2]
        remainder = rows[last:]
        if last:
            yield rows[:last]
    if remainder is not None:
        yield remainder


def _merge_by_user(parts: pa.RecordBatch, context: TaskContext) -> tuple[pa.RecordBatch, pa.ListArray]:
    """One row for each user, and that user's merged list."""
    bounds = find_run_bounds(parts["id"])
    rules = context.rules
    lists = merge_lists(parts["list"], bounds, rules.k, rules.cap, context.space.metric == "euclidean")
    return parts.drop_columns("list").take(bounds[:-1]), lists
