"""Searches for more candidates, among the items that are under their limit.

A refill applies no cap, since the item that fills a group may yet be rejected. It skips the groups that the
accepted items have filled, by one more negated match.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import get_list_sizes, make_list_array, with_columns
from shortlist.columnar.ids import compute_keys
from shortlist.dataflow.tasks import TaskCounters
from shortlist.ivf.search.request import Match, Plan, RaggedArray
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.tuning.planner import plan_search
from shortlist.joins.interface import JoinInput
from shortlist.joins.shard import MAX_ENTRIES_PER_BATCH, ListRules, Ranking, Shard, UserVectors
from shortlist.joins.sharded import SAMPLE_ENTRIES, search_all_shards
from shortlist.kernels.parallel import map_in_threads
from shortlist.kernels.topk.sets import KeyIndex
from shortlist.rules.attributes import ItemAttributes
from shortlist.rules.columns import EXCLUDED, GROUPS, MATCH_COLUMNS, as_ragged
from shortlist.rules.match import get_hashes

_PLANNING_USERS = 1_100  # Enough to tune pools. A round with fewer users is searched exactly.
_PLANNING_DEPTH_FACTOR = 1.5  # A plan must outlast the items that fill before the next one.
_ROUNDS_PER_PLAN = 8  # About as many as share one packed index.
_MAX_DRIVER_USERS = 8_192  # Of one round. More would fetch many items that fill before they are reached.
_MIN_USERS_PER_THREAD = 512  # Amortises the overhead of a search.
_EXCLUSIONS_PER_PACKED_ITEM = 32  # Passing this many exclusions costs about as much as packing one item.


def get_refill_depth(k: int, is_sharded: bool) -> int:
    """The candidates that a refill fetches. A sharded round is several Spark stages, so it fetches more."""
    return k + (4 if is_sharded else 1) * max(k, 10)


class ItemTable:
    """The eligible items, without vectors. `remaining` is their current (items,) capacity."""

    def __init__(self, columns: pa.RecordBatch, remaining: np.ndarray) -> None:
        self.columns = columns  # As `select_eligible_items` returns them.
        self.remaining = remaining
        self.keys = columns["key"].to_numpy()
        self._key_index = KeyIndex(self.keys)

    def find_rows(self, ids: pa.Array) -> np.ndarray:
        return self._key_index.find(compute_keys(ids))


class Refiller(ABC):
    """Searches for rows of `users`, which has the columns of `Requests.frame`. `counters` sums the work."""

    max_users: int

    def __init__(
        self, join_input: JoinInput, users: pa.RecordBatch, items: ItemTable, rules: ListRules, depth: int
    ) -> None:
        self.depth = depth
        self.counters = TaskCounters()
        self.recall_loss = 0.0  # One minus the plan's recall, summed over the searched users.
        self._join_input = join_input
        self._users = users
        self._items = items
        self._cap = rules.cap
        self._rules = ListRules(
            depth, negated=rules.negated + (True,) * bool(rules.cap), threshold=rules.threshold
        )
        self._group_match_name = MATCH_COLUMNS.get_name(len(rules.negated))
        names = items.columns.schema.names
        self._columns = items.columns.select(["item_id", "key", *MATCH_COLUMNS.filter_names(names)])
        if rules.cap:
            self._columns = with_columns(self._columns, **{self._group_match_name: items.columns[GROUPS]})

    @abstractmethod
    def search(self, user_rows: np.ndarray, accepted: RaggedArray) -> Ranking:
        """The best items to add to each user's `accepted` item rows. Distances are negated."""

    def _make_requests(
        self, user_rows: np.ndarray, accepted: RaggedArray, full_rows: np.ndarray
    ) -> pa.RecordBatch:
        """Requests that also exclude each user's `accepted` items, and the item rows `full_rows`."""
        requests = self._join_input.context.prepare_requests(self._users.take(user_rows), TaskCounters())
        keys = self._items.keys
        user_count = len(requests)
        excluded = RaggedArray(accepted.offsets, keys[accepted.values])
        if EXCLUDED in requests.schema.names:
            excluded = excluded.concatenate_rows(as_ragged(requests[EXCLUDED]))
        is_own = np.ones(len(excluded.values) + user_count * len(full_rows), bool)
        ends = excluded.offsets[1:] + len(full_rows) * np.arange(user_count)
        is_own[ends[:, None] + np.arange(len(full_rows))] = False
        values = np.empty(len(is_own), np.int64)
        values[is_own] = excluded.values
        values[~is_own] = np.tile(keys[full_rows], user_count)
        columns = {EXCLUDED: make_list_array(excluded.sizes + len(full_rows), values)}
        if self._cap:
            columns[self._group_match_name] = self._find_full_groups(accepted)
        return with_columns(requests, **columns)

    def _find_full_groups(self, accepted: RaggedArray) -> pa.ListArray:
        groups = self._items.columns[GROUPS].take(accepted.values)
        users = np.repeat(accepted.parent_indices, get_list_sizes(groups))
        pairs = pa.table({"user": users, "group": groups.flatten()}).group_by(
            ["user", "group"], use_threads=False
        )
        full = pairs.aggregate([([], "count_all")]).filter(pc.field("count_all") >= self._cap).sort_by("user")
        sizes = np.bincount(full["user"].to_numpy(), minlength=len(accepted))
        return make_list_array(sizes, full["group"].to_numpy())


class DriverRefiller(Refiller):
    """Searches `source`, a shard that the driver holds. Full items are excluded until it is packed again."""

    def __init__(
        self, join_input: JoinInput, users: pa.RecordBatch, items: ItemTable, source: Shard, is_fallback: bool
    ) -> None:
        depth = get_refill_depth(source.rules.k, is_sharded=False)
        super().__init__(join_input, users, items, source.rules, depth)
        self.max_users = min(_MAX_DRIVER_USERS, MAX_ENTRIES_PER_BATCH // depth)
        self._source = source
        self._is_fallback = is_fallback
        self._threads = join_input.index.engine.resources.threads
        self._source_rows = items.find_rows(source.entries["item_id"])
        self._packed_rows = self._source_rows  # The rows of `items` that `_shard` can return.
        hashes = get_hashes(self._columns.take(self._source_rows), len(self._rules.negated))
        self._matches = [*map(Match, hashes, self._rules.negated)]
        self._shard: Shard | None = None
        self._plan: Plan | None = None  # For `_shard`, once a round is large enough to tune one.
        self._recall = 1.0  # Of `_plan`, as measured when it was chosen.
        self._exclusion_count = 0  # Of full items, since `_shard` was packed.

    def search(self, user_rows: np.ndarray, accepted: RaggedArray) -> Ranking:
        full_rows = self._packed_rows[(self._items.remaining == 0)[self._packed_rows]]
        self._exclusion_count += len(full_rows) * len(user_rows)
        max_exclusions = min(_EXCLUSIONS_PER_PACKED_ITEM * len(self._packed_rows), 8 * MAX_ENTRIES_PER_BATCH)
        if self._shard is None or self._exclusion_count > max_exclusions:
            self._shard = self._pack_available_items()
            self._exclusion_count = 0
            full_rows = full_rows[:0]
            self._plan = None
        if self._plan is None and len(user_rows) >= _PLANNING_USERS and not self._is_fallback:
            self._plan, self._recall = self._choose_plan(self._shard, user_rows, accepted, full_rows)
        plan = self._plan or Plan.exact(self.depth)
        self.recall_loss += len(user_rows) * (1 - self._recall) if self._plan else 0
        shard = self._shard

        def search_block(block: np.ndarray) -> tuple[Ranking, TaskCounters]:
            requests = self._make_requests(user_rows[block], accepted.take(block), full_rows)
            queries = self._join_input.context.get_user_vectors(requests)
            if self._is_fallback:
                queries = UserVectors(np.ones((len(block), 1)), np.arange(len(block) + 1))
            counters = TaskCounters()
            return shard.rank_items(requests, queries, plan, counters), counters

        block_count = min(self._threads, -(-len(user_rows) // _MIN_USERS_PER_THREAD))
        blocks = np.array_split(np.arange(len(user_rows)), block_count)
        rankings, all_counters = zip(*map_in_threads(search_block, blocks, self._threads), strict=True)
        for counters in all_counters:
            self.counters.add(counters)
        ranking = Ranking(*map(np.concatenate, zip(*rankings, strict=True)))
        sign = -1 if shard.searcher.packed_index.space.is_euclidean else 1
        return ranking._replace(rows=self._source_rows[ranking.rows], scores=sign * ranking.scores)

    def _choose_plan(
        self, shard: Shard, user_rows: np.ndarray, accepted: RaggedArray, full_rows: np.ndarray
    ) -> tuple[Plan, float]:
        """A plan for the run's recall target and its recall, if this round's users have one vector each."""
        options = self._join_input.options
        indices = np.random.default_rng(0).permutation(len(user_rows))[:_PLANNING_USERS]
        requests = self._make_requests(user_rows[indices], accepted.take(indices), full_rows)
        queries = self._join_input.context.get_user_vectors(requests)
        if len(queries.vectors) != len(requests):
            return Plan.exact(self.depth), 1.0
        planned = plan_search(
            shard.searcher,
            shard.make_query_batch(requests, queries),
            threads=self._threads,
            k=round(_PLANNING_DEPTH_FACTOR * self.depth),
            recall=options.recall,
            search=options.search,
            total_users=_ROUNDS_PER_PLAN * len(user_rows),
            spill=False,
        )
        pools = planned.plan.pools and replace(planned.plan.pools, k=self.depth)
        return replace(planned.plan, k=self.depth, pools=pools), planned.recall or 0.0

    def _pack_available_items(self) -> Shard:
        """A shard with the rows of `_source`, of which only those with capacity are in its buckets."""
        self._shard = None  # Frees the previous copy first.
        index = self._source.searcher.packed_index
        item_rows = self._source_rows[index.arrays.rows]
        positions = np.flatnonzero(self._items.remaining[item_rows])
        self._packed_rows = item_rows[positions]
        labels = np.repeat(index.bucket_stats.labels, index.bucket_stats.sizes)[positions]
        index = index.repack(positions, labels, np.array([0, len(positions)]), self._threads)
        return replace(self._source, searcher=Searcher(index, matches=self._matches), rules=self._rules)


class ShardedRefiller(Refiller):
    """Searches every shard exactly, in one Spark job. Its attributes list the items with capacity."""

    def __init__(self, join_input: JoinInput, users: pa.RecordBatch, items: ItemTable) -> None:
        rules = join_input.context.rules
        super().__init__(join_input, users, items, rules, get_refill_depth(rules.k, is_sharded=True))
        self.max_users = SAMPLE_ENTRIES // self.depth

    def search(self, user_rows: np.ndarray, accepted: RaggedArray) -> Ranking:
        join_input = self._join_input
        context = join_input.context
        columns = self._columns.drop_columns("item_id").filter(self._items.remaining > 0)
        frame = join_input.index.engine.create_frame([columns], columns.schema)
        refill_input = replace(
            join_input,
            attributes=ItemAttributes("", "key", frame, None, (), (), 1, {}),
            context=replace(context, rules=self._rules, layout=replace(context.layout, item_columns=())),
        )
        lists = search_all_shards(refill_input, self._make_requests(user_rows, accepted, user_rows[:0]))
        entries = lists.flatten()
        sizes = get_list_sizes(lists)
        scores = (-1 if context.space.is_euclidean else 1) * entries.field("score").to_numpy()
        return Ranking(sizes, self._items.find_rows(entries.field("item_id")), scores, sizes == self.depth)
