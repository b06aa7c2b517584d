"""Executor code. `joins.tasks` describes requests, and `joins.sharded_tasks` messages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import Batches, with_columns
from shortlist.columnar.ids import compute_hashes, compute_keys
from shortlist.columnar.types import conform_to_schema
from shortlist.dataflow.tasks import Shared, TaskCounters, TaskOutputs
from shortlist.ivf.search.pairs import search_pairs
from shortlist.ivf.search.request import Plan, QueryBatch, RaggedArray
from shortlist.ivf.tuning.pairs import FIRST_DEPTH, PairPlan, PairSample
from shortlist.ivf.tuning.planner import PlanOptions
from shortlist.joins.shard import Shard
from shortlist.joins.sharded_tasks import MessageType, RoundTasks, ShardReader
from shortlist.joins.tasks import TaskContext
from shortlist.kernels.topk.sets import KeyIndex

_PILOT_ROWS = 10
_PILOT_MARGIN = 4  # The multiple of `max_pairs` that the estimate from so few rows must exceed.


class PairEstimate(NamedTuple):
    """Sampled pairs. Pair i represents `weights[i]` pairs of the whole join."""

    gains: np.ndarray
    weights: np.ndarray


class ShardPlan(NamedTuple):
    shard_index: int
    item_count: int
    estimate: PairEstimate
    planned: PairPlan


@dataclass(frozen=True)
class PairSearch:
    context: TaskContext
    is_self_join: bool
    is_broadcast: bool
    options: PlanOptions
    max_pairs: int
    keeps_both_directions: bool = False  # Of a self-join's pairs. `similarity.distinct` then merges them.

    @property
    def schema(self) -> pa.Schema:
        layout = self.context.layout
        return pa.schema([layout.query_id_field, layout.item_id_field, pa.field("score", pa.float64())])

    def plan_shard(
        self, shard_index: int, shard: Shard, sample: pa.RecordBatch, weight: float, threads: int = 1
    ) -> ShardPlan:
        """Each request of `sample` represents `weight` left rows."""
        index = shard.searcher.packed_index
        query_rows = None
        if self.is_self_join and self.is_broadcast:  # Another shard's plan is not known here.
            query_rows = index.arrays.rows[KeyIndex(index.arrays.keys).find(compute_keys(sample["id"]))]
        queries = self._make_queries(shard, sample)
        full_sample = PairSample(shard.searcher, queries, self.context.rules.threshold, query_rows, threads)
        # Ties are slow to search, so a few rows that have many suffice to reject the run.
        pilot = replace(full_sample, queries=queries.take(slice(_PILOT_ROWS)), query_rows=None)
        for pair_sample in (pilot, full_sample) if pilot.has_many_ties else (full_sample,):
            # A self-join finds each pair from both of its rows.
            factor = weight * len(queries) / max(len(pair_sample.queries), 1) / (1 + self.is_self_join)
            estimate = PairEstimate(pair_sample.pairs.gains, factor * pair_sample.pairs.weights)
            if estimate.weights.sum() > self.max_pairs * (_PILOT_MARGIN if pair_sample is pilot else 1):
                return ShardPlan(shard_index, len(index), estimate, PairPlan(Plan.exact(FIRST_DEPTH), ""))
        return ShardPlan(shard_index, len(index), estimate, full_sample.choose_plan(self.options))

    def plan_shards(
        self, batches: Batches, shards: ShardReader, sample: Shared[pa.RecordBatch], weight: float
    ) -> TaskOutputs:
        for shard_index, shard, _ in shards.read_shards(batches, RoundTasks(np.ones_like(shards.sizes))):
            yield TaskCounters(attachments=[self.plan_shard(shard_index, shard, sample.get(), weight)])

    def search_broadcast(self, batches: Batches, shard: Shared[Shard], plan: Plan) -> TaskOutputs:
        counters = TaskCounters()
        for rows in batches:
            yield from self._search_shard(shard.get(), self._prepare_requests(rows, counters), plan, counters)
        yield counters

    def route_requests(self, batches: Batches, tasks: RoundTasks, message: pa.Schema) -> TaskOutputs:
        """Send each request to one task of every shard."""
        counters = TaskCounters()
        for rows in batches:
            requests = self._prepare_requests(rows, counters)
            hashes = compute_hashes(requests["id"])
            requests = with_columns(requests, message_type=np.full(len(requests), MessageType.QUERY))
            for shard_index in range(len(tasks.task_counts)):
                task_indices = tasks.assign_queries(shard_index, hashes)
                yield conform_to_schema(with_columns(requests, task=task_indices), message)
        yield counters

    def search_shards(
        self, batches: Batches, shards: ShardReader, tasks: RoundTasks, plans: Sequence[Plan]
    ) -> TaskOutputs:
        counters = TaskCounters()
        for shard_index, shard, message_groups in shards.read_shards(batches, tasks):
            for _, messages in message_groups:
                for requests in messages:
                    yield from self._search_shard(shard, requests, plans[shard_index], counters)
        yield counters

    def _prepare_requests(self, rows: pa.RecordBatch, counters: TaskCounters) -> pa.RecordBatch:
        """The requests that have exactly one vector. The others are counted."""
        requests = self.context.prepare_requests(rows, counters)
        vector_counts = self.context.get_user_vectors(requests).counts
        counters.counts.update(users=len(requests), multi_vector_rows=int((vector_counts > 1).sum()))
        return requests if (vector_counts == 1).all() else requests.filter(vector_counts == 1)

    def _make_queries(self, shard: Shard, requests: pa.RecordBatch) -> QueryBatch:
        queries = shard.make_query_batch(requests, self.context.get_user_vectors(requests))
        if not self.is_self_join:
            return queries
        excluded = RaggedArray(np.arange(len(requests) + 1), compute_keys(requests["id"]))
        if queries.excluded is not None:
            excluded = excluded.concatenate_rows(queries.excluded)
        return replace(queries, excluded=excluded)

    def _search_shard(
        self, shard: Shard, requests: pa.RecordBatch, plan: Plan, counters: TaskCounters
    ) -> Batches:
        index = shard.searcher.packed_index
        for block in search_pairs(shard.searcher, self._make_queries(shard, requests), plan):
            indices, rows, scores = block[:3]
            if self.is_self_join and index.space.metric == "dot" and not scores.all():
                # A zero vector is cold as a left row, so it has no pairs as a right row either.
                candidates = np.unique(rows[scores == 0])
                is_kept = ~np.isin(rows, candidates[index.space.find_cold_queries(index.vectors[candidates])])
                indices, rows, scores = (column[is_kept] for column in block[:3])
            left_ids = requests["id"].take(indices)
            right_ids = shard.entries["item_id"].take(rows)
            pairs = pa.record_batch([left_ids, right_ids, scores], schema=self.schema)
            if self.keeps_both_directions:
                is_ordered = pc.less(left_ids, right_ids)
                ids = pc.if_else(is_ordered, left_ids, right_ids), pc.if_else(is_ordered, right_ids, left_ids)
                pairs = pa.record_batch([*ids, scores], schema=self.schema)
            elif self.is_self_join:
                pairs = pairs.filter(pc.less(left_ids, right_ids))
            counters.counts.update(pairs=len(pairs), scanned=block.scanned, work=block.work)
            yield pairs
