"""The driver of an incremental run."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from shortlist.dataflow.frame import Frame
from shortlist.dataflow.progress import Progress
from shortlist.dataflow.tasks import TaskCounters
from shortlist.incremental import reuse, state, tasks
from shortlist.incremental.lookup import ListLookup, join_by_partition
from shortlist.inputs.tables import open_location
from shortlist.ivf.tuning.planner import TuningResult
from shortlist.joins.broadcast import distribute_users
from shortlist.joins.interface import JoinInput, JoinResult
from shortlist.publishing.destination import Destination
from shortlist.publishing.directory import DirectoryDestination
from shortlist.publishing.output import OutputDirectory
from shortlist.publishing.state import FullRunRequired, find_previous_state
from shortlist.results.planned_run import PlannedRun
from shortlist.results.summary import Summary
from shortlist.storage.locations import Location
from shortlist.storage.sql import create_spill_directory

# Reading, merging and writing one stored list takes about as long as this many multiply-adds of search.
REUSE_WORK = 300_000
PARTITION_BYTES = 8 << 20  # Of stored lists, which one thread of the local engine holds.


class _Search(NamedTuple):
    """The input of the first pass."""

    join_input: JoinInput
    updater: tasks.ListUpdater
    planned: TuningResult
    users: Frame  # With their stored lists, unless `lookup` has those.
    lookup: ListLookup | None
    items: pa.Table
    full_run_work: float
    is_exact: bool  # Of all lists, not only the searched ones.


class IncrementalJoin(ExitStack):
    """Call `plan_run` and publish its result, with `state_directory`, inside one `with` block."""

    def __init__(self, destination: Destination, refit: reuse.IndexRefitter | None = None) -> None:
        super().__init__()
        self._destination = destination
        self._refit = refit
        self.state_directory: Location | None = None

    def plan_run(
        self,
        join_input: JoinInput,
        summary_fields: Summary,
        progress: Progress,
        plan_full_join: Callable[[JoinInput, Progress], JoinResult],
    ) -> PlannedRun:
        """Search, and stage the state. `plan_full_join` plans a run that reuses no list."""
        reason = _explain_unsupported_run(join_input, summary_fields["join"], self._destination)
        is_supported = reason is None
        if is_supported:
            try:
                search = self._plan_reuse(join_input, progress)
            except FullRunRequired as error:
                reason = str(error)
        if reason:  # Outside the handler, whose traceback references a packed index.
            join_input = reuse.refit_index(join_input, self._refit, None)
            result = plan_full_join(join_input, progress)
            if not is_supported:
                return _make_stateless_run(join_input, result, summary_fields, reason)
            if reuse.is_search_cheaper(join_input, REUSE_WORK, result.planned.work):
                reason = "Searching a list costs less than reusing it, so no state is stored."
                return _make_stateless_run(join_input, result, summary_fields, reason)
            search = _plan_full_search(join_input, result)

        directory = self.enter_context(self._get_output().begin_staging()).rows_directory
        with progress.track_stage("Searching"):
            result = _write_state(search, directory)
        self.state_directory = directory
        counts = {name: result.counters.counts["lists", name] for name in ("reused", "merged", "searched")}
        summary_fields = summary_fields | {
            "incremental": counts | {"reason": reason},
            "search": "exact" if search.is_exact else "buckets",
        }
        return PlannedRun(search.join_input, result, summary_fields)

    def _get_output(self) -> OutputDirectory:
        assert isinstance(self._destination, DirectoryDestination)
        return self._destination.output

    def _plan_reuse(self, join_input: JoinInput, progress: Progress) -> _Search:
        engine = join_input.index.engine
        directory = find_previous_state(self._get_output())
        previous = state.PreviousState.read(directory, state.get_settings(join_input))
        join_input, updater, planned, lists, items = reuse.plan_reuse(
            join_input, previous, self._refit, progress
        )
        users = join_input.requests.frame
        if lists.frame is not None and engine.name == "local":
            spill_directory = Path(self.enter_context(create_spill_directory()))
            partition_count = math.ceil(lists.size_bytes / PARTITION_BYTES)
            with progress.track_stage("Searching"):
                users = join_by_partition(engine, users, lists.frame, partition_count, spill_directory)
        elif lists.frame is not None:
            users = users.join(lists.frame, "id", "left")
        lookup = lists.lookup if lists.frame is None else None
        is_exact = previous.is_exact and planned.plan.search == "exact"
        return _Search(join_input, updater, planned, users, lookup, items, previous.full_run_work, is_exact)


def _plan_full_search(join_input: JoinInput, result: JoinResult) -> _Search:
    assert result.shard is not None
    planned = result.planned
    updater = tasks.ListUpdater.from_plan(join_input.context, result.shard, planned.plan)
    items, _, _ = reuse.fingerprint_items(join_input)
    is_exact = planned.plan.search == "exact"
    return _Search(
        join_input, updater, planned, join_input.requests.frame, None, items, planned.work, is_exact
    )


def _write_state(search: _Search, directory: Location) -> JoinResult:
    """Run the first pass into `directory`. The result's rows are the second pass."""
    join_input = search.join_input
    engine = join_input.index.engine
    context, _ = join_input.context.add_lookahead(search.planned.plan)
    updater = engine.share(search.updater)
    lookup = search.lookup and engine.share(search.lookup)
    schema = tasks.make_state_schema(context)
    users = distribute_users(join_input, search.users, search.full_run_work)
    compute = partial(tasks.compute_state, context=context, updater=updater, lookup=lookup)
    counters = users.map(compute, schema, has_counters=True).write(
        directory / state.LISTS_DIRECTORY, "parquet"
    )
    state.write_manifest(
        directory,
        search.items,
        counters.counts["checksum"],
        state.get_settings(join_input),
        full_run_work=float(search.full_run_work),
        exact_work=float(search.planned.exact_work),
        is_exact=search.is_exact,
    )
    lists = open_location(engine, directory / state.LISTS_DIRECTORY, "the new state").read(schema.names)
    convert = partial(tasks.convert_to_output, context=context, updater=updater)
    rows = lists.map(convert, context.layout.schema, has_counters=True)
    bucket_sizes = search.updater.shard.searcher.packed_index.bucket_stats.sizes
    return JoinResult(rows, search.planned, bucket_sizes, counters=counters)


def _explain_unsupported_run(join_input: JoinInput, join_name: str, destination: Destination) -> str | None:
    if join_input.options.has_list_limit:
        return "Under a limit on the lists for each item, every list depends on all other users."
    if join_name != "broadcast":
        return "The sharded join stores no state."
    if not isinstance(destination, DirectoryDestination):
        return "An output that is written through a catalog has no directory for the state."
    return None


def _make_stateless_run(
    join_input: JoinInput, result: JoinResult, fields: Summary, reason: str
) -> PlannedRun:
    counts = {"reused": 0, "merged": 0, "searched": join_input.requests.user_count}
    return _StatelessRun(join_input, result, fields | {"incremental": counts | {"reason": reason}})


class _StatelessRun(PlannedRun):
    """A full run, whose number of lists is known only after the invalid users are counted."""

    def verify_and_summarize(self, counters: TaskCounters) -> Summary:
        summary = super().verify_and_summarize(counters)
        return summary | {"incremental": summary["incremental"] | {"searched": summary["users"]}}
