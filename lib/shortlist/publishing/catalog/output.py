"""An Iceberg or Delta output that is written through its catalog, with no access to its files.

Rows are staged in a table of the same namespace, and copied in as one commit, whose metadata is the run's
summary. A table property marks the output as Shortlist's.
"""

import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, cast

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import Table
from shortlist.engines.spark.catalog_table import METADATA_OPTIONS, CatalogTable
from shortlist.engines.spark.engine import SparkEngine
from shortlist.engines.spark.errors import replace_spark_errors, translate_spark_errors
from shortlist.engines.spark.frame import SparkFrame
from shortlist.errors import InputError, format_option
from shortlist.publishing.catalog.baseline import load_summary, store_counts
from shortlist.publishing.destination import (
    PreviousOutput,
    StagedOutput,
    check_columns,
    check_run_date,
    format_column_types,
)
from shortlist.results.summary import Summary
from shortlist.storage.locations import Location
from shortlist.storage.staging import StagingDirectory

OWNERSHIP_PROPERTY = "shortlist.output"
_STAGING_INFIX = "__staging_"
_STAGING_TIMEOUT_SECONDS = 2 * 86_400  # The liveness of a run on another machine cannot be checked.


@dataclass(frozen=True)
class CatalogOutput:
    """Implements `Destination`."""

    engine: SparkEngine
    table: CatalogTable
    format: str
    run_date: date | None

    def check_replaceable(self, columns: dict[str, str] | None = None) -> None:
        """Raise unless the table is absent, or is an earlier output that fits `run_date` and `columns`."""
        if not self.table.exists():
            return
        name = self.table.name
        if OWNERSHIP_PROPERTY not in self.table.get_properties():
            raise InputError(
                f"The table {name} was not created by Shortlist, so it is unchanged. Drop it, or choose "
                f"another {format_option('output')}."
            )
        published = self._get_column_types(self.table)
        is_dated = bool(published.pop("run_date", None))
        check_run_date(name, self.run_date, is_dated)
        if columns:
            check_columns(name, published, columns, is_dated)

    def find_previous(self) -> PreviousOutput | None:
        if not self.table.exists() or not (baseline := load_summary(self.table, self.format, self.run_date)):
            return None
        summary, is_derived = baseline
        run_date = summary.pop("run_date", None)
        name = f"the output {self.table.name}" + (f" for {run_date}" if run_date else "")
        if is_derived:
            name += " (counted from its rows, as its summary has expired)"

        def open_table() -> Table:
            table = self.engine.open_catalog_table(self.table.name, None, name)
            return table.where(self.engine, run_date and f"run_date = DATE '{run_date}'", "the date")

        return PreviousOutput(name, summary, open_table)

    @contextmanager
    def stage_rows(self, rows: Frame) -> Iterator[StagedOutput]:
        short_name = self.table.short_name
        name_hash = hashlib.sha256(short_name.lower().encode()).hexdigest()[:16]
        # The staging directory stays empty. It provides the lock and the liveness of runs on this machine.
        parent = Location.local(tempfile.gettempdir())
        prefix = f"shortlist-table-{os.getuid()}-{name_hash}-"
        with StagingDirectory.create(parent, prefix) as directory:
            started = {*StagingDirectory.list_directories(parent, prefix)}
            self._drop_abandoned_tables(
                [*map(_get_run_id, started - {directory, *directory.list_active_writers()})]
            )
            staging = self.table.get_sibling(
                f"{short_name}{_STAGING_INFIX}{int(time.time())}_{_get_run_id(directory)}"
            )
            columns: dict[str, str] = {}

            def write_staging_table(frame: DataFrame) -> DataFrame:
                # Created empty, so that the files of a killed run belong to a table.
                self._create_staging_table(staging, frame.limit(0))
                stored_types = self._get_column_types(staging)  # The catalog may widen some types.
                columns.update({name: stored_types[name] for name in rows.schema.names})
                self.check_replaceable(columns)
                frame.writeTo(staging.name).append()
                return staging.spark.table(staging.name)

            def commit_rows(summary: Summary, rejects: Frame | None) -> None:
                with directory.lock(), translate_spark_errors():
                    self.check_replaceable(columns)
                    self._replace_rows(self.table, staged_rows, summary)
                    if self.format == "iceberg":  # In Delta, setting a property would add a commit.
                        store_counts(self.table, summary, self.run_date)
                    self._write_rejects(rejects)

            try:
                staged, counters = cast(Any, rows).materialize(write_staging_table)
                staged_rows = staged.to_dataframe()
                yield StagedOutput(
                    counters, lambda: self.engine.wrap_dataframe(staged_rows, "the new lists"), commit_rows
                )
            finally:
                _drop_table(staging)

    def _get_column_types(self, table: CatalogTable) -> dict[str, str]:
        return format_column_types(
            self.engine.wrap_dataframe(table.spark.table(table.name), table.name).schema
        )

    def _create_staging_table(self, table: CatalogTable, frame: DataFrame) -> None:
        def create_error(cause: str) -> InputError:
            return InputError(
                f"Cannot create a table of format {self.format} in the database of {self.table.name}: "
                f"{cause.partition(' SQLSTATE')[0].rstrip('.')}. Check {format_option('format')}, and the "
                "catalog's permissions."
            )

        with replace_spark_errors(create_error):
            frame.writeTo(table.name).using(self.format).tableProperty(OWNERSHIP_PROPERTY, "staging").create()

    def _replace_rows(self, table: CatalogTable, frame: DataFrame, metadata: Summary) -> None:
        """Replace the table's rows, or those of `run_date`, in one commit."""
        predicate = F.lit(True)
        if self.run_date:
            frame = frame.withColumn("run_date", F.lit(self.run_date))
            metadata = metadata | {"run_date": str(self.run_date)}
            predicate = F.col("run_date") == F.lit(self.run_date)

        def create_writer() -> Any:
            return frame.writeTo(table.name).option(METADATA_OPTIONS[self.format], json.dumps(metadata))

        new_table = create_writer().using(self.format).tableProperty(OWNERSHIP_PROPERTY, "true")
        if not table.exists():
            try:
                (new_table.partitionedBy(F.col("run_date")) if self.run_date else new_table).create()
                return
            except AnalysisException:
                if not table.exists():  # Otherwise a concurrent run on another machine created it.
                    raise
        if self.run_date or table.spark.table(table.name).dtypes == frame.dtypes:
            create_writer().overwrite(predicate)
        else:
            new_table.replace()

    def _write_rejects(self, rejects: Frame | None) -> None:
        table = self.table.get_sibling(f"{self.table.short_name}__rejects")
        replace(self, table=table).check_replaceable()
        if rejects is not None:
            self._replace_rows(table, cast(SparkFrame, rejects).to_dataframe(), {})
        elif table.exists():
            self._replace_rows(table, table.spark.table(table.name).drop("run_date").limit(0), {})

    def _drop_abandoned_tables(self, dead_run_ids: list[str]) -> None:
        pattern = re.escape(self.table.short_name + _STAGING_INFIX) + r"(\d+)_([0-9a-f]{8})"
        for name in self.table.list_sibling_names():
            match = re.fullmatch(pattern, name, re.IGNORECASE)
            if match and (match[2] in dead_run_ids or time.time() - int(match[1]) > _STAGING_TIMEOUT_SECONDS):
                _drop_table(self.table.get_sibling(name))


def _get_run_id(staging: StagingDirectory) -> str:
    return staging.directory.name[-8:]


def _drop_table(table: CatalogTable) -> None:
    """Also delete its files if the catalog supports that. After a failure, a later run retries."""
    for suffix in (" PURGE", ""):
        with suppress(Exception):
            table.spark.sql(f"DROP TABLE IF EXISTS {table.name}{suffix}").collect()
            return
