"""Executor code: the broadcast join's only pass, and the steps that the sharded join shares with it.

An input row has `id`, its vector columns, and the user's rule columns (see `rules.columns`).
`TaskContext.prepare_requests` converts it to a *request*, in which `vector` is the bytes of the folded
vectors (empty for a cold user), and match values are hashed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import (
    Batches,
    compute_offsets,
    decode_blobs,
    encode_blobs,
    get_list_sizes,
    get_parent_indices,
    make_list_array,
    with_columns,
)
from shortlist.dataflow.tasks import Shared, TaskCounters, TaskOutputs
from shortlist.indexing.vector_format import VectorFormat
from shortlist.inputs.validation import VectorDecoder, drop_vector_columns
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.search.request import Plan
from shortlist.joins.layout import OutputLayout
from shortlist.joins.shard import MAX_ENTRIES_PER_BATCH, ListRules, Shard, UserVectors
from shortlist.rules import match
from shortlist.rules.columns import CANDIDATES, EXCLUDED, MATCH_COLUMNS, OWN_KEY, as_ragged
from shortlist.rules.pair_lookup import PairLookup

SHORT_LIST_CAUSES = (
    "cold user",
    "no value to match",
    "fewer than k candidates",
    "too few items pass the rules",
    "eligible items are at their list limit",
)
COLD, _NO_VALUE, _FEW_CANDIDATES, _FEW_ITEMS, AT_LIST_LIMIT = range(len(SHORT_LIST_CAUSES))
TRUNCATED_LISTS = "truncated_lists"  # Counted only under `TaskContext.add_lookahead`.


@dataclass(frozen=True)
class TaskContext:
    """What every task of a run needs, besides the items."""

    format: VectorFormat
    space: VectorSpace
    rules: ListRules
    layout: OutputLayout
    decoder: VectorDecoder
    has_audience: bool  # Then a user with no valid vector is cold, and is not rejected.
    text_matches: tuple[bool, ...]  # For each match, whether both of its columns are text.
    lookups: Mapping[str, Shared[PairLookup]]  # Supply `excluded` or `candidates` where no join has.
    fallback: Shared[Shard] | None
    has_lookahead: bool = False  # Then `rules.k` is one more than the output's k.

    @property
    def output_k(self) -> int:
        return self.rules.k - self.has_lookahead

    def add_lookahead(self, plan: Plan) -> tuple["TaskContext", Plan]:
        """Under a threshold, search for one more item than k, which shows whether k truncates a list."""
        if np.isnan(self.rules.threshold):
            return self, plan
        k = self.rules.k + 1
        context = replace(self, rules=replace(self.rules, k=k), has_lookahead=True)
        return context, replace(plan, k=k, pools=plan.pools and replace(plan.pools, k=k))

    def drop_lookahead(self, lists: pa.ListArray) -> pa.ListArray:
        return pc.list_slice(lists, 0, self.output_k) if self.has_lookahead else lists

    def slice_batches(self, batches: Batches) -> Batches:
        size = max(1, MAX_ENTRIES_PER_BATCH // self.rules.k)
        return (batch[start : start + size] for batch in batches for start in range(0, len(batch), size))

    def prepare_requests(self, users: pa.RecordBatch, counters: TaskCounters) -> pa.RecordBatch:
        """Requests from users, who are validated here."""
        if self.has_audience:
            users, decoded = drop_vector_columns(users), self.decoder.decode(users)
        else:
            users, decoded = self.decoder.select_valid_rows(users, counters)
        vectors = self.format.fold_users(decoded.vectors)
        counts = decoded.counts
        counters.counts["cold", "no vector"] += int(np.count_nonzero(counts == 0))
        if (is_zero := self.space.find_cold_queries(vectors)).any():
            nonzero_counts = np.bincount(get_parent_indices(counts)[~is_zero], minlength=len(counts))
            counters.counts["cold", "zero vector"] += int(
                np.count_nonzero((nonzero_counts == 0) & (counts > 0))
            )
            vectors = vectors[~is_zero]
            counts = nonzero_counts
        columns = {name: lookup.get().get_item_lists(users["id"]) for name, lookup in self.lookups.items()}
        columns |= match.hash_columns(users, self.text_matches)
        requests = with_columns(users, vector=encode_blobs(vectors, compute_offsets(counts)), **columns)
        for name in {EXCLUDED, CANDIDATES} & {*requests.schema.names}:
            counters.counts[name] += int(get_list_sizes(requests[name]).sum())
        if OWN_KEY in requests.schema.names:
            keys = as_ragged(requests[EXCLUDED]).concatenate_rows(as_ragged(requests[OWN_KEY]))
            requests = with_columns(requests, **{EXCLUDED: make_list_array(keys.sizes, keys.values)})
        return requests

    def get_user_vectors(self, requests: pa.RecordBatch) -> UserVectors:
        return UserVectors(
            *decode_blobs(requests["vector"], self.decoder.dtype, self.format.folded_dimension)
        )

    def find_short_list_causes(self, requests: pa.RecordBatch) -> pa.Array:
        """Why each user's list would be short, as an index into `SHORT_LIST_CAUSES`."""
        causes = np.full(len(requests), _FEW_ITEMS, np.int8)
        if CANDIDATES in requests.schema.names:
            causes[get_list_sizes(requests[CANDIDATES]) < self.output_k] = _FEW_CANDIDATES
        for n, negated in enumerate(self.rules.negated):
            causes[(get_list_sizes(requests[MATCH_COLUMNS.get_name(n)]) == 0) & (not negated)] = _NO_VALUE
        causes[self.get_user_vectors(requests).counts == 0] = COLD
        return pa.array(causes)

    def make_fallback_lists(self, cold: pa.RecordBatch, entry: pa.StructType) -> pa.ListArray:
        """Cold users' lists. The fallback is a shard of one dimension, so it obeys the same rules."""
        if self.fallback is None:
            return make_list_array(np.zeros(len(cold), np.int64), pa.array([], entry))
        shard = self.fallback.get()
        queries = UserVectors(np.ones((len(cold), 1)), np.arange(len(cold) + 1))
        ranking = shard.rank_items(cold, queries, Plan.exact(self.output_k), TaskCounters())
        return shard.make_lists(ranking, entry)

    def make_output_rows(
        self, requests: pa.RecordBatch, lists: pa.ListArray, causes: pa.Array, counters: TaskCounters
    ) -> pa.RecordBatch:
        """The output's rows, counted."""
        if self.has_lookahead:
            counters.counts[TRUNCATED_LISTS] += int(np.count_nonzero(get_list_sizes(lists) > self.output_k))
        lists = self.drop_lookahead(lists)
        sizes = get_list_sizes(lists)
        reasons = causes.to_numpy()
        short = np.bincount(reasons[sizes < self.output_k], minlength=len(SHORT_LIST_CAUSES))
        counters.counts.update(
            {("short", cause): int(n) for cause, n in zip(SHORT_LIST_CAUSES, short, strict=True)}
        )
        empty = int(np.count_nonzero(sizes == 0))
        counters.counts.update(users=len(sizes), empty_lists=empty, recommendations=int(sizes.sum()))
        return self.layout.make_rows(requests, lists, reasons == COLD)


def search_batches(batches: Batches, context: TaskContext, index: Shared[Shard], plan: Plan) -> TaskOutputs:
    """The broadcast join's one pass."""
    counters = TaskCounters()
    entry = context.layout.entry_type
    for users in context.slice_batches(batches):
        requests = context.prepare_requests(users, counters)
        shard = replace(index.get(), rules=context.rules)
        queries = context.get_user_vectors(requests)
        lists = shard.make_lists(shard.rank_items(requests, queries, plan, counters), entry)
        cold = queries.counts == 0
        counters.counts["visits"] += int(np.count_nonzero(~cold))
        if context.fallback and cold.any():
            both = pa.concat_arrays([lists, context.make_fallback_lists(requests.filter(cold), entry)])
            lists = both.take(np.where(cold, len(cold) + np.cumsum(cold) - 1, np.arange(len(cold))))
        yield context.make_output_rows(requests, lists, context.find_short_list_causes(requests), counters)
    yield counters
