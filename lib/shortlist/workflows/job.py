"""The state of one run of a workflow: its engine, pinned input tables, progress and summary."""

from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import keep_columns
from shortlist.dataflow.progress import Progress
from shortlist.dataflow.table import CATALOG_PREFIX, Table
from shortlist.errors import InputError, format_option
from shortlist.inputs.tables import apply_row_conditions, open_table
from shortlist.inputs.vectors import get_nesting_depth
from shortlist.joins.requests import make_role_names
from shortlist.options import ItemVectorOptions, SearchOptions
from shortlist.results.summary import Summary, describe_input, summarize_timing
from shortlist.storage.locations import Location, get_scheme
from shortlist.storage.ownership import check_auxiliary_file
from shortlist.workflows.commands import CallerTable, Command, Evaluate, SimilarityJoin


class Job:
    """Construction opens every input table, and rejects a summary or report path that would damage one."""

    def __init__(self, engine: Engine, engine_reason: str, options: Command, *, quiet: bool = False) -> None:
        self.engine = engine
        self.options = options
        self.progress = Progress(engine.get_task_progress, quiet=quiet)
        self.tables_by_role = self._open_inputs()
        self.tables = {
            name: table
            for role, tables in self.tables_by_role.items()
            for name, table in zip(make_role_names(role, len(tables)), tables, strict=True)
        }
        if options.as_of and all(table.version is None for table in self.tables.values()):
            raise InputError(
                f"{format_option('as_of')} would do nothing, as no input is a Delta or Iceberg table. "
                "Leave it out."
            )
        self.check_auxiliary_files(
            engine.resolve_location(address)
            for _, address in options.list_addresses()
            if (options.summary or getattr(options, "report", None))
            and not address.startswith(CATALOG_PREFIX)
        )
        self.summary_fields: Summary = {
            "command": options.command,
            "engine": engine.name,
            "engine_reason": engine_reason,
            "inputs": {
                name: describe_input(table) | {"table": table.address or "(in memory)"}
                for name, table in self.tables.items()
            },
        }

    def check_auxiliary_files(self, protected: Iterable[Location]) -> None:
        """Raise if the summary or the report overlaps a `protected` location, or cannot be written."""
        locations = list(protected)
        for option in ("summary", "report"):
            if path := getattr(self.options, option, None):
                check_auxiliary_file(self.resolve_auxiliary_file(path), locations, format_option(option))

    def resolve_auxiliary_file(self, path: str) -> Location:
        """The location of a summary or a report. A Spark Connect client writes a plain path locally."""
        if self.options.get_remote() and not get_scheme(path):
            return Location.local(path)
        return self.engine.resolve_location(path)

    def complete_summary(self, summary: Summary) -> Summary:
        return summary | self.summary_fields | summarize_timing(self.progress)

    def write_summary(self, summary: Summary) -> Summary:
        """Return the completed `summary`, and write it to the file that the options name, if any."""
        summary = self.complete_summary(summary)
        if self.options.summary:
            self.resolve_auxiliary_file(self.options.summary).write_json(summary)
        return summary

    def _open_inputs(self) -> dict[str, list[Table]]:
        sources = self.options.get_sources()
        tables = {
            role: [
                source.open(self.engine)
                if isinstance(source, CallerTable)
                else open_table(self.engine, source, role, self.options.as_of)
                for source in sources[role]
            ]
            for role in sources
            if role not in ("index", "output", "changes_output", "clusters_output")
        }
        return {
            role: [
                self._checkpoint_table(table, role)
                if isinstance(source, CallerTable) and source.session
                else table
                for source, table in zip(sources[role], filtered_tables, strict=True)
            ]
            for role, filtered_tables in apply_row_conditions(self.engine, tables, self.options).items()
        }

    def _checkpoint_table(self, table: Table, role: str) -> Table:
        """Pin a Spark DataFrame, which is read several times and may be nondeterministic."""
        # Other workflows return an index or a lazy result, which may outlive the files.
        is_eager = isinstance(self.options, SearchOptions | SimilarityJoin | Evaluate)
        if table.is_file_scan and not table.conditions and is_eager:
            return table
        fields = list(table.schema)
        if role == "items" and not isinstance(self.options, ItemVectorOptions):  # The vectors are not read.
            option_text = str([value for _, value in self.options]).lower()
            fields = [
                field
                for field in fields
                if not get_nesting_depth(field.type) or field.name.lower() in option_text
            ]
        if (checkpoint := table.scan({field.name: field.name for field in fields}).materialize()) is None:
            return table
        return replace(
            table,
            get_schema=lambda: pa.schema(fields),
            read=lambda columns: keep_columns(checkpoint[0], *columns),
        )
