"""Items packed for searching, with their ids and attributes. A broadcast index is a single shard.

`rules.columns` defines the attribute columns, and `joins.tasks` the requests.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import (
    compute_offsets,
    find_run_bounds,
    get_parent_indices,
    make_list_array,
    with_columns,
)
from shortlist.columnar.ids import compute_tie_ranks
from shortlist.dataflow.tasks import TaskCounters
from shortlist.indexing.tasks import IndexedItems
from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.search.request import Match, Plan, QueryBatch, RaggedArray, SearchResult
from shortlist.ivf.search.router import Router
from shortlist.ivf.search.searcher import Searcher
from shortlist.joins.merging import make_merge_items, select_entries
from shortlist.kernels import grouping
from shortlist.rules import cap, match
from shortlist.rules.columns import CANDIDATES, EXCLUDED, GROUPS, MATCH_COLUMNS, as_ragged

MAX_ENTRIES_PER_BATCH = 2_000_000  # Vectors times the depth of one search, which bounds memory at any k.
_DEPTH_FACTOR = 3  # A merge searches this many times as many items as it needs.
_MAX_RULE_VALUES = 500_000  # Exclusions, candidates and match values that are copied for one search.


@dataclass(frozen=True)
class ListRules:
    """The rule parameters that are the same for every user."""

    k: int
    cap: int = 0
    max_groups_per_item: int = 1  # Over all shards.
    negated: tuple[bool, ...] = ()  # One for each match.
    threshold: float = np.nan  # The worst score or distance that is kept.

    @property
    def has_overlapping_groups(self) -> bool:
        """If so, the searcher has one more negated match, by which a user skips its full groups."""
        return bool(self.cap) and self.max_groups_per_item > 1

    def make_thresholds(self, user_count: int) -> np.ndarray | None:
        return None if np.isnan(self.threshold) else np.full(user_count, self.threshold)


class UserVectors(NamedTuple):
    """Users' folded vectors: user i has ``vectors[offsets[i]:offsets[i + 1]]``, and none if it is cold."""

    vectors: np.ndarray
    offsets: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.offsets)


class Ranking(NamedTuple):
    """Users' lists, concatenated."""

    sizes: np.ndarray  # (users,)
    rows: np.ndarray  # (entries,) item rows of the shard
    scores: np.ndarray  # (entries,)
    is_full: np.ndarray  # (users,) whether no item worse than the last entry can enter the final list

    def raise_thresholds(self, thresholds: np.ndarray) -> np.ndarray:
        """The last score of each full list, and the value in (users,) `thresholds` for the others."""
        return np.where(self.is_full, np.append(np.nan, self.scores)[np.cumsum(self.sizes)], thresholds)

    def take(self, users: np.ndarray) -> "Ranking":
        entries = RaggedArray.from_sizes(self.sizes, np.arange(len(self.rows))).take(users).values
        return Ranking(self.sizes[users], self.rows[entries], self.scores[entries], self.is_full[users])


def select_eligible_items(
    items: IndexedItems, attributes: pa.RecordBatch | None
) -> tuple[np.ndarray, pa.RecordBatch]:
    """The stored rows of the items that `attributes` lists, and their `item_id`, `bucket` and attributes."""
    columns = {"item_id": items.ids, "key": items.keys, "bucket": items.labels}
    if attributes is None:
        return items.rows, pa.record_batch(columns)
    attribute_indices = pc.index_in(pa.array(items.keys), attributes["key"])
    table = with_columns(attributes.take(attribute_indices), **columns)
    if not attribute_indices.null_count:
        return items.rows, table
    is_eligible = attribute_indices.is_valid().to_numpy(zero_copy_only=False)
    return items.rows[is_eligible], table.filter(is_eligible)


@dataclass(frozen=True)
class Shard:
    searcher: Searcher
    entries: pa.RecordBatch  # For each item row, the fields of a list entry other than the score.
    items: grouping.MergeItems
    rules: ListRules

    @classmethod
    def pack(
        cls,
        space: VectorSpace,
        vectors: np.ndarray,
        items: pa.RecordBatch,
        rules: ListRules,
        *,
        router: Router | None = None,
        threads: int = 1,
    ) -> Self:
        """Pack (items, folded dimension) `vectors`. `router` covers the buckets of all shards."""
        tie_ranks = compute_tie_ranks(items["item_id"])
        keys = items["key"].to_numpy()
        groups = cap.compute_group_set_keys(items[GROUPS]) if rules.cap else None
        labels = items["bucket"].to_numpy()
        packed_index = PackedIndex.pack(
            space, vectors, labels, keys=keys, ranks=tie_ranks, groups=groups, threads=threads
        )
        hashes = match.get_hashes(items, len(rules.negated))
        matches = [*map(Match, hashes, rules.negated)]
        table = make_merge_items(tie_ranks, items[GROUPS] if rules.cap else None)
        if rules.has_overlapping_groups:
            matches.append(Match(RaggedArray(table.group_offsets, table.groups), negated=True))
        searcher = Searcher(packed_index, matches=matches, cap=rules.cap, router=router)
        entries = items.drop_columns(["key", *MATCH_COLUMNS.filter_names(items.schema.names)])
        return cls(searcher, entries, table, rules)

    def make_query_batch(self, requests: pa.RecordBatch, queries: UserVectors) -> QueryBatch:
        """The queries of `requests` that have exactly one vector each."""
        return replace(self._read_user_rules(requests, None), vectors=queries.vectors)

    def _read_user_rules(self, requests: pa.RecordBatch, thresholds: np.ndarray | None) -> QueryBatch:
        """One query for each request, without vectors."""
        if thresholds is None:
            thresholds = self.rules.make_thresholds(len(requests))
        excluded, candidates = (
            as_ragged(requests[name]) if name in requests.schema.names else None
            for name in (EXCLUDED, CANDIDATES)
        )
        values = match.get_hashes(requests, len(self.rules.negated))
        if self.rules.has_overlapping_groups:
            values += (RaggedArray(np.zeros(len(requests) + 1, np.int64), np.zeros(0, np.int64)),)
        return QueryBatch(np.empty((len(requests), 0)), excluded, values, candidates, thresholds)

    def rank_items(
        self,
        requests: pa.RecordBatch,
        queries: UserVectors,
        plan: Plan,
        counters: TaskCounters,
        *,
        thresholds: np.ndarray | None = None,
        partial: bool = False,
    ) -> Ranking:
        """Each user's best items in this shard. `partial` lists will be merged with other shards' lists."""
        users = self._read_user_rules(requests, thresholds)
        counts = queries.counts
        if counts.max(initial=0) <= 1 and self.rules.max_groups_per_item == 1:
            sizes = np.zeros(len(counts), np.int64)
            sizes[counts > 0], rows, scores = self._search(users, queries, plan, counters)
            return Ranking(sizes, rows, scores, sizes == self.rules.k)

        # An item of another shard can block one item here for each of its groups. A partial list therefore
        # has `k * max_groups_per_item` accepted items, and also keeps the items that the cap blocks here.
        length = self.rules.k * self.rules.max_groups_per_item if partial else self.rules.k
        depth = length if self.rules.max_groups_per_item == 1 else _DEPTH_FACTOR * length
        # A search that skips all full groups always extends the list, so its depth need not grow.
        growth = 1 if self.rules.has_overlapping_groups and not partial else _DEPTH_FACTOR
        vector_indices = RaggedArray(queries.offsets, np.arange(len(queries.vectors)))
        empty = Ranking(np.zeros_like(counts), counts[:0], np.zeros(0), np.zeros(len(counts), bool))
        pending = [(np.arange(len(counts)), empty, depth)]
        finished_users = []
        rankings = []
        while pending:
            indices, prefixes, depth = pending.pop()
            block_count = min(len(indices), 1 + int(counts[indices].sum()) * depth // MAX_ENTRIES_PER_BATCH)
            for block in np.array_split(np.arange(len(indices)), block_count):
                user_indices = indices[block]
                vectors = vector_indices.take(user_indices)
                ranking, is_final = self._extend_lists(
                    prefixes.take(block),
                    users if len(user_indices) == len(users) else users.take(user_indices),
                    UserVectors(queries.vectors[vectors.values], vectors.offsets),
                    replace(plan, k=depth),
                    grouping.MergeLimits(length, self.rules.cap, depth, partial),
                    counters,
                )
                finished_users.append(user_indices[is_final])
                rankings.append(ranking.take(np.flatnonzero(is_final)))
                if not is_final.all():
                    pending.append(
                        (user_indices[~is_final], ranking.take(np.flatnonzero(~is_final)), growth * depth)
                    )
        merged = Ranking(*map(np.concatenate, zip(*rankings, strict=True)))
        return merged.take(np.argsort(np.concatenate(finished_users)))

    def make_lists(self, ranking: Ranking, entry: pa.StructType) -> pa.ListArray:
        rows = pa.array(ranking.rows)
        fields = [
            ranking.scores if field.name == "score" else self.entries[field.name].take(rows)
            for field in entry
        ]
        return make_list_array(ranking.sizes, pa.StructArray.from_arrays(fields, fields=list(entry)))

    def _extend_lists(
        self,
        prefixes: Ranking,
        users: QueryBatch,
        queries: UserVectors,
        plan: Plan,
        limits: grouping.MergeLimits,
        counters: TaskCounters,
    ) -> tuple[Ranking, np.ndarray]:
        """Append the merged results of one more search to `prefixes`. Also returns which lists are final."""
        if self.rules.has_overlapping_groups and len(prefixes.rows):
            users = replace(users, values=(*users.values[:-1], self._find_full_groups(prefixes, limits)))
        lengths, rows, scores = self._search(users, queries, plan, counters)
        sign = -1 if self.searcher.packed_index.space.metric == "euclidean" else 1
        priorities = sign * scores
        run_offsets = queries.offsets
        if len(prefixes.rows):  # Each prefix is one more run of its user, which is merged first.
            parent_indices = np.append(np.arange(len(users)), get_parent_indices(queries.counts))
            runs = RaggedArray.from_sizes(
                np.append(prefixes.sizes, lengths), np.arange(len(prefixes.rows) + len(rows))
            )
            runs = runs.take(np.argsort(parent_indices, kind="stable"))
            run_offsets = compute_offsets(queries.counts + 1)
            lengths = runs.sizes
            priorities = np.append(np.full(len(prefixes.rows), np.inf), priorities)[runs.values]
            rows = np.append(prefixes.rows, rows)[runs.values]
            scores = np.append(prefixes.scores, scores)[runs.values]
        merged = select_entries(
            grouping.RankedRuns(run_offsets, compute_offsets(lengths), priorities, rows),
            self.items,
            limits,
        )
        entries = merged.entries
        if len(prefixes.rows) and plan.search != "exact":  # This search may have found a better item.
            keys = (
                self.items.ranks[rows[entries]],
                -sign * scores[entries],
                get_parent_indices(merged.sizes),
            )
            entries = entries[np.lexsort(keys)]
        ranking = Ranking(merged.sizes, rows[entries], scores[entries], merged.accepted == limits.k)
        return ranking, merged.accepted >= 0

    def _find_full_groups(self, ranking: Ranking, limits: grouping.MergeLimits) -> RaggedArray:
        """For each list, the groups in which no later item can be accepted.

        In a partial list only items with a single group count: another shard cannot block one of those
        without filling its group.
        """
        groups = RaggedArray(self.items.group_offsets, self.items.groups).take(ranking.rows)
        group_count = int(groups.values.max(initial=0)) + 1
        pairs = np.repeat(get_parent_indices(ranking.sizes), groups.sizes) * group_count + groups.values
        if limits.keep_blocked:
            pairs = pairs[np.repeat(groups.sizes == 1, groups.sizes)]
        pairs, item_counts = np.unique(pairs, return_counts=True)
        parent_indices, full_groups = np.divmod(pairs[item_counts >= limits.cap], group_count)
        return RaggedArray.from_sizes(np.bincount(parent_indices, minlength=len(ranking.sizes)), full_groups)

    def _search(
        self, users: QueryBatch, queries: UserVectors, plan: Plan, counters: TaskCounters
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The length of each vector's list, and the rows and scores of all of them."""
        if (queries.counts == 1).all():
            result = self.searcher.search(replace(users, vectors=queries.vectors), plan)
        else:  # The searcher needs a user's rules once for each vector, so they are copied block by block.
            result = SearchResult.empty(len(queries.vectors), plan.k)
            parent_indices = get_parent_indices(queries.counts)
            rule_sizes = np.zeros(len(users), np.int64)
            for lists in (users.excluded, users.candidates, *users.values):
                rule_sizes += 0 if lists is None else lists.sizes
            block_indices = np.cumsum(rule_sizes[parent_indices]) // _MAX_RULE_VALUES
            for start, stop in pairwise(find_run_bounds(block_indices)):
                block = slice(start, stop)
                copies = replace(users.take(parent_indices[block]), vectors=queries.vectors[block])
                self.searcher.search(copies, plan, result.take(block))
        counters.counts.update(scanned=int(result.scanned.sum()), work=int(result.work.sum()))
        if (result.rows[:, -1] >= 0).all():
            return np.full(len(result.rows), plan.k), result.rows.ravel(), result.scores.ravel()
        is_filled = result.rows >= 0
        return is_filled.sum(axis=1), result.rows[is_filled], result.scores[is_filled]
