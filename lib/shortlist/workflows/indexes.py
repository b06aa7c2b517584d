"""The workflows that build, update, save and load an index."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from shortlist.dataflow.engine import Engine
from shortlist.incremental.reuse import IndexRefitter
from shortlist.indexing import build, store, update
from shortlist.indexing.item_index import ItemIndex
from shortlist.indexing.item_table import ItemTable, read_item_table
from shortlist.indexing.versions import IndexVersion, VersionStore
from shortlist.inputs.embeddings import EmbeddingTable
from shortlist.joins.requests import read_users
from shortlist.options import BuildOptions, RecommendOptions
from shortlist.results.summary import Summary, summarize_index
from shortlist.storage.locations import Location
from shortlist.workflows import commands
from shortlist.workflows.job import Job
from shortlist.workflows.planning import run_concurrently


@dataclass
class IndexHandle:
    """An index with its origin: the item table that it was built from, or the version that was loaded."""

    index: ItemIndex
    items: EmbeddingTable | None = None
    version: IndexVersion | None = None

    def list_locations(self) -> list[Location]:
        """The locations that the index reads from, which no output may overwrite."""
        if self.version:
            return [self.version.directory.parent]
        return [self.items.table.location] if self.items and self.items.table.location else []

    def bind_engine(self, engine: Engine) -> ItemIndex:
        """Return the index on `engine`. It moves between engine types through memory."""
        is_same_type = engine.name == self.index.engine.name
        return replace(self.index if is_same_type else self.index.load_into_memory(), engine=engine)


@dataclass(frozen=True)
class BuiltIndex:
    index: ItemIndex
    items: EmbeddingTable
    users: EmbeddingTable | None
    update: dict[str, Any] | None = None  # The summary's field of that name.
    refit: IndexRefitter | None = None  # If `index` is provisional.


def build_stored_index(job: Job, options: commands.BuildIndex) -> Summary:
    versions = claim_index(job, options.index, options.format)
    built = build_index(job, options)
    with stage_index(job, options, built.index, built.items, versions, options.format) as index:
        summary = summarize_index(index, built.users)
    return job.write_summary(summary)


def update_stored_index(job: Job, options: commands.UpdateIndex) -> Summary:
    versions = claim_index(job, options.index, options.format)
    previous = load_index(job, options).index
    built = update_index(job, options, previous)
    changes = built.update or {}
    with stage_index(job, options, built.index, built.items, versions, options.format) as index:
        if "changed" not in changes:
            with job.progress.track_stage("Counting changes"):
                changes |= update.count_changes(previous, index)
    return job.write_summary(summarize_index(index, built.users) | {"update": changes})


def build_index(
    job: Job, options: BuildOptions, *, is_temporary: bool = False, is_provisional: bool = False
) -> BuiltIndex:
    """Index the job's items. A temporary index serves one search.

    With `is_provisional`, it is fitted for one query, until that search knows its count and calls `refit`.
    """
    items, users = _read_vectors(job, options)

    def fit_index(query_count: int | None) -> ItemIndex:
        with job.progress.track_stage("Building the index"):
            return build.build_index(
                job.engine, items, users, options, one_run=is_temporary, query_count=query_count
            )

    if is_temporary and is_provisional and items.rows is not None:
        return BuiltIndex(fit_index(1), items.table, users, refit=fit_index)
    return BuiltIndex(fit_index(None), items.table, users)


def update_index(job: Job, options: commands.UpdateIndex, previous: ItemIndex) -> BuiltIndex:
    build_options = update.inherit_build_options(previous, options)
    items, users = _read_vectors(job, build_options, previous.metadata.columns)
    with job.progress.track_stage("Building the index"):
        index, details = update.update_index(previous, items, users, build_options)
    return BuiltIndex(index, items.table, users, details)


def load_index(job: Job, options: commands.ReadsIndex | commands.UpdateIndex) -> IndexHandle:
    selector = (options.index_version, options.index_tag) if isinstance(options, commands.ReadsIndex) else ()
    version = VersionStore(job.engine.resolve_location(options.index)).open_version(*selector)
    return IndexHandle(store.read_index(job.engine, version), version=version)


def save_index(job: Job, options: commands.WritesIndex, handle: IndexHandle) -> int:
    """Store an index that a Python caller holds, and return its version number."""
    versions = claim_index(job, options.index, options.format)
    rejected_items = handle.items if handle.items and handle.items.rejected_counts else None
    with stage_index(job, options, handle.bind_engine(job.engine), rejected_items, versions, options.format):
        return int(job.summary_fields["index_version"])


def claim_index(job: Job, path: str, format: str) -> VersionStore:
    """Check, before any work, that an index in `format` can be written at `path`."""
    versions = VersionStore(job.engine.resolve_location(path))
    versions.check_ownership(table.location for table in job.tables.values())
    if format == "delta":
        job.engine.require_delta(versions.root)
    return versions


@contextmanager
def stage_index(
    job: Job,
    options: commands.Run | commands.WritesIndex,
    index: ItemIndex,
    items: EmbeddingTable | None,
    versions: VersionStore,
    format: str,
) -> Iterator[ItemIndex]:
    """Write a new version and yield it. It is committed only if the block exits without an exception."""
    with ExitStack() as stack:
        with job.progress.track_stage("Writing the index"):
            staging = store.stage_index_version(
                index,
                versions,
                format=format,
                keep_versions=options.keep_versions,
                max_shrink=options.max_shrink,
                rejects=items.scan_rejects() if items and items.rejected_counts else None,
                inputs=job.summary_fields["inputs"],
                tag=getattr(options, "index_tag", None),
                holders=getattr(options, "hold_for", ()),
            )
            stored_index, job.summary_fields["index_version"] = stack.enter_context(staging)
        if items and items.table.files:
            items.table.files.check_unchanged()
        yield stored_index


def _read_vectors(
    job: Job, options: BuildOptions, previous_columns: Mapping[str, str] | None = None
) -> tuple[ItemTable, EmbeddingTable | None]:
    """Users that only tune the index are validated here, because no search will read them."""
    tables = job.tables
    with job.progress.track_stage("Reading"):
        items, users = run_concurrently(
            lambda: read_item_table(job.engine, tables["items"], options, previous_columns),
            lambda: (
                read_users(tables["users"], options, tables.get("audience")) if "users" in tables else None
            ),
        )
        if users and not isinstance(options, RecommendOptions):
            users.require_dimension(items.format.dimension)
            users.validate_rows()
    return items, users
