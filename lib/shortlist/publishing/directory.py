"""The destination at a path."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date

from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import Table
from shortlist.inputs.tables import open_location
from shortlist.publishing.destination import PreviousOutput, StagedOutput, format_column_types
from shortlist.publishing.output import OutputDirectory
from shortlist.publishing.record import read_summary, write_record
from shortlist.publishing.state import attach_state
from shortlist.results.summary import Summary
from shortlist.storage.delta_log import DELTA_LOG
from shortlist.storage.locations import Location


@dataclass(frozen=True)
class DirectoryDestination:
    engine: Engine
    output: OutputDirectory

    @classmethod
    def claim(
        cls,
        engine: Engine,
        location: Location,
        format: str | None,
        run_date: date | None,
        inputs: Sequence[Table | Location],
    ) -> "DirectoryDestination":
        input_locations = (each.location if isinstance(each, Table) else each for each in inputs)
        output = OutputDirectory.claim(location, format, run_date, input_locations)
        if output.format == "delta":
            engine.require_delta(location)
            if (location / DELTA_LOG).list_children("0"):
                output.check_date_partitioning(
                    "run_date" in open_location(engine, location, f"the output {location}").schema.names
                )
        return cls(engine, output)

    @property
    def format(self) -> str:
        return self.output.format

    def find_previous(self) -> PreviousOutput | None:
        if (output := self.output.find_previous()) is None:
            return None
        name = f"the output {output.location}" + (f" for {output.run_date}" if output.run_date else "")
        condition = f"run_date = DATE '{output.run_date}'" if output.run_date else None

        def open_rows() -> Table:
            return open_location(self.engine, output.location, name).where(self.engine, condition, "the date")

        return PreviousOutput(name, read_summary(output.record), open_rows)

    @contextmanager
    def stage_rows(self, rows: Frame) -> Iterator[StagedOutput]:
        output = self.output
        columns = format_column_types(rows.schema)
        output.check_columns(columns)
        states: list[Location] = []
        with output.begin_staging() as staging_directory:
            counters = rows.write(
                staging_directory.rows_directory, "jsonl" if output.format == "jsonl" else "parquet"
            )

            def open_rows() -> Table:
                return open_location(self.engine, staging_directory.rows_directory, "the new lists")

            def commit(summary: Summary, rejects: Frame | None) -> None:
                for state in states:  # Only now is `summary` final, to which a Delta state is bound.
                    attach_state(state, staging_directory.rows_directory, output.format, summary)
                write_record(staging_directory.rows_directory, output.format, columns, summary, rejects)
                output.commit(
                    staging_directory,
                    columns,
                    lambda: self.commit_delta(open_rows().read(list(columns)), summary),
                )

            yield StagedOutput(counters, open_rows, commit, states.append)

    def commit_delta(self, rows: Frame, summary: Summary) -> None:
        partition = ("run_date", self.output.run_date) if self.output.run_date else None
        self.engine.commit_delta(rows, self.output.location, partition, json.dumps(summary))
