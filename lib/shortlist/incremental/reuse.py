"""Plans the reuse of a previous run's lists, or raises `FullRunRequired` with the reason not to."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import with_columns
from shortlist.dataflow.progress import Progress
from shortlist.dataflow.tasks import TaskCounters
from shortlist.incremental.fingerprints import compute_item_fingerprints, compute_user_fingerprints
from shortlist.incremental.state import PreviousState, StoredLists
from shortlist.incremental.tasks import ItemChanges, ListUpdater, truncate_lists
from shortlist.indexing.item_index import ItemIndex
from shortlist.ivf.search.request import Plan
from shortlist.ivf.tuning.planner import SAMPLE_USERS, PlanOptions, TuningResult
from shortlist.joins import broadcast
from shortlist.joins.interface import JoinInput, check_eligible_items
from shortlist.joins.shard import Shard, select_eligible_items
from shortlist.kernels.parallel import map_in_threads
from shortlist.publishing.state import FullRunRequired
from shortlist.results.recall import add_measured_recall

MAX_CHANGED_ITEM_SHARE = 0.25  # Above this, most lists lose more entries than they have spares.
MAX_SEARCHED_USER_SHARE = 0.6  # Above this, merging costs about as much as it saves.
MIN_USERS_FOR_COST_CHECK = 20_000  # With fewer users, the state costs under a tenth of a second.
# Recall is measured on at least `_MIN_RECALL_USERS`, and on enough to expect `_MIN_MISSES` at the target.
_MIN_RECALL_USERS = 200
_MIN_MISSES = 20
_CHANGED_BUCKET_SIZE = (
    256  # Measured: scanning the changed items in their own, small buckets takes 55% longer.
)


# Fits the same items, in the same order, for a number of queries, or with None for all of them.
IndexRefitter = Callable[[int | None], ItemIndex]


class ReusePlan(NamedTuple):
    join_input: JoinInput  # With the index that is searched.
    updater: ListUpdater
    planned: TuningResult  # For the users that are searched, with the recall of all final lists.
    lists: StoredLists
    items: pa.Table  # The new state's: see `fingerprint_items`.


def is_search_cheaper(join_input: JoinInput, reuse_work: float, search_work: float) -> bool:
    return join_input.requests.user_count >= MIN_USERS_FOR_COST_CHECK and search_work < reuse_work


def refit_index(join_input: JoinInput, refit: IndexRefitter | None, query_count: int | None) -> JoinInput:
    """Replace a provisional index, which is one that has a `refit`."""
    if refit is None:
        return join_input
    index = refit(query_count)
    return replace(
        join_input, index=index, context=replace(join_input.context, space=index.partitioner.space)
    )


def fingerprint_items(join_input: JoinInput) -> tuple[pa.Table, np.ndarray, pa.RecordBatch]:
    """The eligible items, in a shard's row order: `key` and `fingerprint`, stored rows, and columns."""
    index = join_input.index
    attributes = join_input.attributes and join_input.attributes.in_memory
    rows, columns = select_eligible_items(index.load_items(), attributes)
    check_eligible_items(len(columns))
    fingerprints = compute_item_fingerprints(rows, columns, index.engine.resources.threads)
    return pa.table({"key": columns["key"], "fingerprint": fingerprints}), rows, columns


def plan_reuse(
    join_input: JoinInput, previous: PreviousState, refit: IndexRefitter | None, progress: Progress
) -> ReusePlan:
    exact = Plan.exact(join_input.options.k)
    with progress.track_stage("Finding changes"):
        items, changes = _compare_items(join_input, previous)
        lists = previous.open_lists(join_input)
    shard = _pack_index(join_input, progress)
    sample = lists.lookup.add_lists(join_input.sample)
    updater = ListUpdater.from_plan(join_input.context, shard, exact, changes)
    searched_count = _estimate_searched_count(join_input, updater, sample)
    exact_reason = replace(PlanOptions(**join_input.planner_options), total_users=searched_count).exact_reason
    if refit and searched_count > SAMPLE_USERS:  # For fewer, a fit has no cells.
        join_input = refit_index(join_input, refit, searched_count)
        shard = _pack_index(join_input, progress)
    with progress.track_stage("Planning"):
        if exact_reason:  # No trial search is needed.
            planned = TuningResult(exact, exact_reason, 1.0, previous.exact_work, previous.exact_work)
        else:
            requests = replace(join_input.requests, user_count=searched_count)
            planned = broadcast.choose_plan(replace(join_input, requests=requests), shard)
        updater = ListUpdater.from_plan(join_input.context, shard, planned.plan, changes)
        if len(sample) and not (previous.is_exact and planned.plan.search == "exact"):
            # The seed differs after every change, so each run validates on other users.
            planned = _measure_recall(join_input, updater, sample, planned, previous.lists_checksum)
    planned = replace(planned, reason=f"For the lists that were searched again: {planned.reason}")
    return ReusePlan(join_input, updater, planned, lists, items)


def _pack_index(join_input: JoinInput, progress: Progress) -> Shard:
    return replace(broadcast.share_packed_index(join_input, progress).get(), rules=join_input.context.rules)


def _compare_items(join_input: JoinInput, previous: PreviousState) -> tuple[pa.Table, ItemChanges]:
    context = join_input.context
    items, stored_rows, columns = fingerprint_items(join_input)
    rows = pc.index_in(previous.items["key"], columns["key"]).fill_null(-1).to_numpy().astype(np.int64)
    is_unchanged = items["fingerprint"].to_numpy()[rows] == previous.items["fingerprint"].to_numpy()
    is_unchanged &= rows >= 0
    is_changed = np.ones(len(items), bool)
    is_changed[rows[is_unchanged]] = False
    changed_rows = np.flatnonzero(is_changed)
    share = max(is_changed.mean(), 1 - is_unchanged.mean())
    reuse_work = len(changed_rows) * context.space.width
    if share > MAX_CHANGED_ITEM_SHARE or is_search_cheaper(join_input, reuse_work, previous.full_run_work):
        raise FullRunRequired(f"{share:.1%} of the items changed, so a full run costs less.")
    shard = None
    if len(changed_rows):
        labels = columns["bucket"].to_numpy()
        changed_rows = changed_rows[np.argsort(labels[changed_rows], kind="stable")]
        bucket_starts = np.arange(len(changed_rows)) // _CHANGED_BUCKET_SIZE * _CHANGED_BUCKET_SIZE
        changed = with_columns(columns.take(changed_rows), bucket=labels[changed_rows[bucket_starts]])
        vectors = context.format.fold_items(stored_rows[changed_rows])
        shard = Shard.pack(context.space, vectors, changed, context.rules)
    return items, ItemChanges(np.where(is_unchanged, rows, -1), changed_rows, shard)


def _estimate_searched_count(join_input: JoinInput, updater: ListUpdater, sample: pa.RecordBatch) -> int:
    """The number of users whose stored list cannot be merged. `sample` has its stored lists."""
    if not len(sample):
        return 1
    _, is_valid = updater.merge_lists(sample, compute_user_fingerprints(sample), TaskCounters())
    share = 1 - is_valid.mean()
    if share > MAX_SEARCHED_USER_SHARE:
        raise FullRunRequired(
            f"About {share:.0%} of the users changed or lost listed items, so a full run costs less."
        )
    return math.ceil(max(share, 1 / len(sample)) * join_input.requests.user_count)


def _measure_recall(
    join_input: JoinInput, updater: ListUpdater, sample: pa.RecordBatch, planned: TuningResult, seed: int
) -> TuningResult:
    """Compare the final lists of random users of `sample` with exact ones, and require the target."""
    options = join_input.options
    entry = join_input.context.layout.entry_type
    shard = updater.shard
    user_count = max(_MIN_RECALL_USERS, round(_MIN_MISSES / (options.k * max(1 - options.recall, 1e-9))))
    indices = np.random.default_rng(seed).permutation(len(sample))[:user_count]
    sample = sample.take(indices)

    def search_exactly(block: np.ndarray) -> pa.ListArray:
        ranking = updater.search_lists(shard, sample.take(block), Plan.exact(options.k), TaskCounters())
        return shard.make_lists(ranking, entry)

    threads = min(join_input.index.engine.resources.threads, len(sample))
    blocks = np.array_split(np.arange(len(sample)), threads)
    truth = pa.concat_arrays(map_in_threads(search_exactly, blocks, threads))
    ranking = updater.update_lists(sample, compute_user_fingerprints(sample), TaskCounters())
    found = shard.make_lists(truncate_lists(ranking, options.k), entry)
    # `recalls` and `recall` remain if every true list is empty.
    planned = replace(planned, validation_indices=indices, recalls=np.zeros(0), recall=1.0)
    planned = add_measured_recall(planned, found, truth, join_input.context.space.metric)
    recalls = planned.recalls
    if len(recalls) and recalls.mean() + 2 * recalls.std() / np.sqrt(len(recalls)) < options.recall:
        raise FullRunRequired(
            f"The reused lists had a recall of {recalls.mean():.4f}, below the target of {options.recall:g}."
        )
    return planned
