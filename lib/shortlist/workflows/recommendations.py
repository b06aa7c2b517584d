"""The workflows that search an index.

Those with a `handle` parameter search that index, which a Python caller holds, or else load `options.index`.
"""

from contextlib import nullcontext
from dataclasses import replace

from shortlist.dataflow.frame import collect_table
from shortlist.dataflow.table import Table, create_in_memory_table
from shortlist.incremental.join import IncrementalJoin
from shortlist.indexing.item_index import ItemIndex
from shortlist.joins.requests import read_users
from shortlist.options import SearchOptions, list_item_rule_columns
from shortlist.results.planned_run import PlannedRun
from shortlist.results.summary import Summary
from shortlist.rules.attributes import RuleTables
from shortlist.workflows import commands, indexes, planning
from shortlist.workflows.delivery import Delivery, SearchResult
from shortlist.workflows.indexes import IndexHandle
from shortlist.workflows.job import Job


def build_and_recommend(job: Job, options: commands.Run) -> SearchResult:
    delivery = Delivery(job, options)
    index_format = "delta" if delivery.destination and delivery.destination.format == "delta" else "parquet"
    versions = indexes.claim_index(job, options.index, index_format) if options.index else None
    built = indexes.build_index(
        job, options, is_temporary=versions is None, is_provisional=delivery.may_reuse_lists
    )
    assert built.users is not None
    tables = replace(_get_rule_tables(job), indexed=job.tables["items"], items=None)
    # The index version is committed after the lists, so that a failed run leaves no version.
    with (
        indexes.stage_index(job, options, built.index, built.items, versions, index_format)
        if versions
        else nullcontext(built.index) as index,
        delivery.begin_incremental(built.refit) as incremental,
    ):
        run = planning.plan_recommendations(index, built.users, tables, options, job.progress, incremental)
        delivery.execute(run, built.items)
    return delivery.finish()


def recommend(job: Job, options: commands.Recommend, handle: IndexHandle | None = None) -> SearchResult:
    delivery = Delivery(job, options, handle)
    with delivery.begin_incremental() as incremental:
        run, handle = _plan_for_users(job, options, handle, incremental)
        delivery.execute(run)
    return delivery.finish(handle.version)


def find_similar_items(
    job: Job, options: commands.SimilarItems, handle: IndexHandle | None = None
) -> SearchResult:
    delivery = Delivery(job, options, handle)
    if isinstance(options, commands.SimilarItemsCommand) and not options.index:
        built = indexes.build_index(job, options, is_temporary=True, is_provisional=delivery.may_reuse_lists)
        refit = built.refit
        handle = IndexHandle(built.index)
        items = built.items
        tables = replace(_get_rule_tables(job, job.tables["items"]), items=None)
    else:
        handle = handle or indexes.load_index(job, options)
        refit = None
        items = None
        tables = _get_rule_tables(job, _get_indexed_table(job, options, handle))
    index = _prepare_index(job, options, handle)
    with delivery.begin_incremental(refit) as incremental:
        run = planning.plan_similar_items(index, tables, options, job.progress, incremental)
        delivery.execute(run, items)
    return delivery.finish(handle.version)


def explain(job: Job, options: commands.Explain, handle: IndexHandle | None = None) -> Summary:
    """Return the plan's summary, with the Arrow type of each output column in `output_schema`."""
    if handle:
        job.check_auxiliary_files(handle.list_locations())
    run, _ = _plan_for_users(job, options, handle)
    schema = {field.name: str(field.type) for field in run.rows.schema}
    return job.write_summary(run.explain() | {"output_schema": schema})


def _plan_for_users(
    job: Job,
    options: commands.Recommend | commands.Explain,
    handle: IndexHandle | None,
    incremental: IncrementalJoin | None = None,
) -> tuple[PlannedRun, IndexHandle]:
    def open_index() -> tuple[IndexHandle, ItemIndex]:
        opened = handle or indexes.load_index(job, options)
        return opened, _prepare_index(job, options, opened)

    with job.progress.track_stage("Reading"):
        prepared, users = planning.run_concurrently(
            open_index, lambda: read_users(job.tables["users"], options, job.tables.get("audience"))
        )
    opened, index = prepared
    tables = _get_rule_tables(job, _get_indexed_table(job, options, opened))
    return planning.plan_recommendations(index, users, tables, options, job.progress, incremental), opened


def _prepare_index(job: Job, options: SearchOptions, handle: IndexHandle) -> ItemIndex:
    """Return the index, in memory if it will be broadcast. `handle` keeps that copy for later searches."""
    if handle.version:
        job.summary_fields["index_version"] = handle.version.number
    index = planning.prepare_index_for_search(handle.bind_engine(job.engine), options)
    if handle.index.in_memory is None:
        handle.index = replace(handle.index, in_memory=index.in_memory)
    return index


def _get_indexed_table(job: Job, options: SearchOptions, handle: IndexHandle) -> Table | None:
    """The table that the index was built from, on the job's engine."""
    if handle.items is None:
        return None
    table = handle.items.table
    if table.files and "items" not in job.tables and (options.item_filter or list_item_rule_columns(options)):
        table.files.check_unchanged()
    if job.engine.name == handle.index.engine.name:
        return table
    copy = create_in_memory_table(
        job.engine, table.label, table.schema, lambda columns: collect_table(table.read(columns))
    )
    return replace(copy, conditions=table.conditions)


def _get_rule_tables(job: Job, indexed: Table | None = None) -> RuleTables:
    tables = {role: job.tables.get(role) for role in ("items", "candidates", "audience", "fallback")}
    return RuleTables(indexed, exclude=tuple(job.tables_by_role.get("exclude", ())), **tables)
