"""The changes output: the lists that a run inserts, updates or deletes, for a loader of a key-value store.

The changes and the output are separate commits, so these rules keep a loader from missing a change:

1. The changes are committed first, so a published output always has its changes.
2. They are marked complete only at the end of the command. The next run carries over the ids of changes
   that are incomplete or that it replaces for the same date, since a loader may or may not have applied them.
3. One lock covers the comparison and both commits, so overlapping runs form a sequence.
4. The summary has the run's `id`, and the `base_ids` of the runs to whose lists the changes can be applied.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import Any

import pyarrow as pa

from shortlist.columnar.types import format_type
from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame, keep_columns
from shortlist.dataflow.table import CATALOG_PREFIX, Table
from shortlist.dataflow.tasks import MapBatches
from shortlist.errors import InputError, SparkRequiredError, format_option
from shortlist.inputs.tables import open_location
from shortlist.publishing.destination import Destination, PreviousOutput, StagedOutput, format_column_types
from shortlist.publishing.directory import DirectoryDestination
from shortlist.publishing.list_diff import CHANGE_TYPE, find_changed_ids, make_delete_rows
from shortlist.publishing.record import STATE_KEY, read_contents
from shortlist.results.summary import Summary
from shortlist.storage.locations import Location
from shortlist.storage.staging import StagingDirectory

SUMMARY_KEY = "changes_output"
_OPTION = format_option("changes_output")
_GAP_WARNING = (
    "The previous output is not the one that the last changes describe, so applying these changes is not "
    "enough. Load the whole output once."
)
_COMPLETE_PREFIX = "complete-"  # With the run's id, the name of an empty file in the changes' record.


@dataclass(frozen=True)
class ChangePublisher:
    """Pass `wrap_destination`'s result to `publish`, and call `mark_complete` when the command succeeds."""

    changes: DirectoryDestination
    summary_fields: Summary  # The job's, to which the commit adds `SUMMARY_KEY`.
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def claim(
        cls,
        engine: Engine,
        address: str,
        destination: Destination,
        run_date: date | None,
        inputs: Sequence[Table | Location],
        summary_fields: Summary,
    ) -> "ChangePublisher":
        """Check, before any work, that the changes of `destination` can be published at `address`."""
        if address.startswith(CATALOG_PREFIX):
            raise InputError(f"{_OPTION} {address} is a catalog table. Name a directory.")
        if isinstance(destination, DirectoryDestination):
            inputs = [*inputs, destination.output.location]
        format = "delta" if destination.format == "iceberg" else destination.format
        with _rename_option_in_errors():
            changes = DirectoryDestination.claim(
                engine, engine.resolve_location(address), format, run_date, inputs
            )
        return cls(changes, summary_fields)

    def wrap_destination(self, destination: Destination) -> Destination:
        return _DestinationWithChanges(destination, self)

    def mark_complete(self) -> None:
        with self._acquire_lock():
            (self.changes.output.record / f"{_COMPLETE_PREFIX}{self.run_id}").write_bytes(b"")

    def check_schema(self, schema: pa.Schema) -> None:
        """Reject lists of `schema` if the directory holds an ordinary output, or changes of other lists."""
        if CHANGE_TYPE in map(str.lower, schema.names):
            raise InputError(
                f"{_OPTION} adds the column {CHANGE_TYPE}. Rename the input column of that name."
            )
        earlier = self.changes.output.find_previous()
        if earlier and list(read_contents(earlier.record).columns)[:2] != [CHANGE_TYPE, schema.names[0]]:
            raise InputError(
                f"{_OPTION} {earlier.location} holds an output other than changes by {schema.names[0]}, so "
                f"it is unchanged. Choose another {_OPTION}."
            )

    def commit_both(
        self, destination: Destination, staged: StagedOutput, schema: pa.Schema, summary: Summary, *args: Any
    ) -> None:
        """Commit the changes, and then `staged`, whose rows have `schema`. `args` go to its commit."""
        with self._acquire_lock() as scratch_directory:
            previous = destination.find_previous()
            base_ids, carried = self._resolve_base(previous, schema.field(0))
            new_table = staged.open_table()
            new_rows = _scan_lists(new_table, schema)
            old_rows = previous and _scan_previous(destination, previous, new_table, schema)
            ids_directory = scratch_directory / "ids"
            counts = find_changed_ids(new_rows, old_rows, carried).write(ids_directory, "parquet").counts
            changed_ids = open_location(self.changes.engine, ids_directory, "the changed ids")
            details = {
                "path": str(self.changes.output.location),
                "id": self.run_id,
                "base_ids": base_ids,
                "inserted": counts["insert"],
                "updated": counts["update"],
                "deleted": counts["delete"],
            }
            fields = {
                SUMMARY_KEY: details,
                "warnings": summary["warnings"] + ([] if base_ids else [_GAP_WARNING]),
            }
            self.summary_fields.update(fields)
            summary = summary | fields
            rows = _attach_lists(changed_ids.read([schema.names[0], CHANGE_TYPE]), new_rows)
            with _rename_option_in_errors(), self.changes.stage_rows(rows) as staged_changes:
                staged_changes.commit({key: summary[key] for key in summary if key != STATE_KEY}, None)
            staged.commit(summary, *args)

    def _resolve_base(
        self, previous: PreviousOutput | None, id_field: pa.Field
    ) -> tuple[list[str | None], Frame | None]:
        """Return `base_ids`, in which None is the empty output, and the earlier changes to carry over."""
        previous_id = previous and (previous.summary.get(SUMMARY_KEY) or {"id": ""})["id"]
        earlier = self.changes.find_previous()
        if earlier is None or (directory := self.changes.output.find_previous()) is None:
            return [] if previous_id == "" else [previous_id], None
        details = earlier.summary[SUMMARY_KEY]
        base_ids = [details["id"]]
        carried = None
        is_same_date = directory.run_date is not None and directory.run_date == self.changes.output.run_date
        if is_same_date or not (directory.record / f"{_COMPLETE_PREFIX}{details['id']}").exists():
            base_ids += details["base_ids"]
            if details["inserted"] or details["updated"] or details["deleted"]:
                carried = _scan_lists(earlier.open_table(), pa.schema([id_field, (CHANGE_TYPE, pa.string())]))
        return base_ids if previous_id in base_ids else [], carried

    @contextmanager
    def _acquire_lock(self) -> Iterator[Location]:
        """Exclude other runs, and yield a scratch directory. A commit's lock can be nested in this one."""
        with self.changes.output.begin_staging() as staging:
            prefix = staging.directory.name.rpartition("-")[0] + "-lock-"
            with StagingDirectory.create(staging.directory.parent, prefix) as lock_holder, lock_holder.lock():
                with staging.lock():  # Rolls back the partial commit of a run that was killed meanwhile.
                    pass
                yield staging.directory


@dataclass(frozen=True)
class _DestinationWithChanges:
    """Implements `Destination`."""

    destination: Destination
    publisher: ChangePublisher

    @property
    def format(self) -> str:
        return self.destination.format

    def find_previous(self) -> PreviousOutput | None:
        return self.destination.find_previous()

    @contextmanager
    def stage_rows(self, rows: Frame) -> Iterator[StagedOutput]:
        self.publisher.check_schema(rows.schema)
        with self.destination.stage_rows(rows) as staged:
            commit = partial(self.publisher.commit_both, self.destination, staged, rows.schema)
            yield staged._replace(commit=commit)


@contextmanager
def _rename_option_in_errors() -> Iterator[None]:
    """The checks of an output directory name the option `output`."""
    try:
        yield
    except SparkRequiredError:
        raise
    except InputError as error:
        raise InputError(error.template.replace(format_option("output"), _OPTION)) from None


def _scan_lists(table: Table, schema: pa.Schema) -> Frame:
    """Read the columns of `schema`. JSON Lines stores no types, so it is read with those of `schema`."""
    if table.files and table.files.data_files[0].file.name.endswith(".json"):
        files = replace(table.files, declared_schema=pa.schema(_replace_binary_with_text(pa.struct(schema))))
        # The only condition is on the run date, and it has already selected that date's files.
        table = replace(table.replace_files(files), conditions=())
    return table.scan({name: name for name in schema.names})


def _replace_binary_with_text(data_type: pa.DataType) -> pa.DataType:
    """The engines encode bytes in JSON differently, so the encoded text is copied unchanged."""
    if pa.types.is_struct(data_type):
        return pa.struct([(child.name, _replace_binary_with_text(child.type)) for child in data_type])
    if pa.types.is_list(data_type):
        return pa.list_(_replace_binary_with_text(data_type.value_type))
    if pa.types.is_map(data_type):
        return pa.map_(*map(_replace_binary_with_text, (data_type.key_type, data_type.item_type)))
    return pa.string() if data_type == pa.binary() else data_type


def _scan_previous(
    destination: Destination, previous: PreviousOutput, new_table: Table, schema: pa.Schema
) -> Frame:
    """The previous lists. If their columns differ from `schema`, only their ids, so that all are updated."""
    old_table = previous.open_table()
    if isinstance(destination, DirectoryDestination) and (output := destination.output.find_previous()):
        old_types = read_contents(output.record).columns
        new_types = format_column_types(schema)
    else:  # A catalog may widen types, in both tables alike.
        old_types = format_column_types(old_table.schema)
        old_types.pop("run_date", None)
        new_types = format_column_types(new_table.schema)
    if old_types == new_types:
        return _scan_lists(old_table, schema)
    id_field = schema.field(0)
    old_type = old_types[id_field.name]
    if old_type != new_types[id_field.name] and not (
        old_type.endswith("int") and id_field.type == pa.int64()
    ):
        raise InputError(
            f"{_OPTION} cannot compare {id_field.name} of type {format_type(id_field.type)} with {old_type} "
            f"in {previous.name}. Run once without {_OPTION}, and reload the whole output."
        )
    return _scan_lists(old_table, pa.schema([id_field]))


def _attach_lists(changed_ids: Frame, new_rows: Frame) -> Frame:
    """The rows of the changed lists, and one row, of nulls but for the id, for each deleted list."""
    # `change_type` is first, so that `check_columns` keeps lists and changes from replacing each other.
    schema = pa.schema([(CHANGE_TYPE, pa.string()), *new_rows.schema])
    upserts = keep_columns(new_rows.join(changed_ids, new_rows.schema.names[0], "inner"), *schema.names)
    return upserts.union(changed_ids.map(MapBatches(partial(make_delete_rows, schema=schema)), schema))
