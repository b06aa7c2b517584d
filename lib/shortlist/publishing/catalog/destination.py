"""Selects how an output that is addressed as `table:db.name` is written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from typing import Any

from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import Table
from shortlist.engines.spark.catalog_table import METADATA_OPTIONS, SESSION_CATALOG, CatalogTable
from shortlist.engines.spark.compat import get_setting, is_connect
from shortlist.engines.spark.launch.session import require_delta
from shortlist.errors import InputError, format_option
from shortlist.publishing.catalog.output import OWNERSHIP_PROPERTY, CatalogOutput
from shortlist.publishing.destination import Destination, StagedOutput, format_column_types
from shortlist.publishing.directory import DirectoryDestination
from shortlist.results.summary import Summary
from shortlist.storage.locations import Location
from shortlist.storage.ownership import check_no_input_overlap


def claim_catalog_destination(
    engine: Any,
    address: str,
    format: str | None,
    run_date: date | None,
    inputs: Sequence[Table | Location],
) -> Destination:
    """Validate the output `address`. `engine` is a `SparkEngine`.

    The session catalog cannot replace a table's files atomically, so its tables are published as directories.
    The exceptions are Iceberg, and a new Delta table through Spark Connect, whose tasks may lack access to
    the warehouse. Those, and the tables of any other catalog, are written through the catalog.
    """
    table = CatalogTable.parse(engine.spark, address)
    in_session_catalog = table.catalog == SESSION_CATALOG
    if exists := table.exists():
        provider, location = table.describe_storage()
        provider = "jsonl" if provider == "json" else provider
        writable = [*METADATA_OPTIONS, *(["parquet", "jsonl"] if in_session_catalog and location else [])]
        if provider != (format := format or provider) or format not in writable:
            raise InputError(
                f"The table {table.name} is {provider or 'a view'}, which this run does not write. Change "
                f"{format_option('format')}, or choose another {format_option('output')}."
            )
        is_directory = (
            in_session_catalog and format != "iceberg" and OWNERSHIP_PROPERTY not in table.get_properties()
        )
    else:
        namespace_uri = table.get_namespace_uri()
        format = _resolve_new_table_format(table, format)
        is_connect_delta = format == "delta" and is_connect(engine.spark)
        is_directory = in_session_catalog and format != "iceberg" and not is_connect_delta
        location = engine.resolve_location(namespace_uri) / table.short_name.lower() if is_directory else None
    if not is_directory or location is None:
        if location is not None:
            input_locations = (source.location if isinstance(source, Table) else source for source in inputs)
            check_no_input_overlap(location, input_locations, format_option("output"))
        output = CatalogOutput(engine, table, format, run_date)
        output.check_replaceable()
        return output
    destination = DirectoryDestination.claim(engine, location, format, run_date, inputs)
    if exists and not location.list_children():
        raise InputError(
            f"The table {table.name} was not created by Shortlist, or its files are missing. Drop it, or "
            f"choose another {format_option('output')}."
        )
    return _RegisteredDirectory(engine, destination.output, table)


def _resolve_new_table_format(table: CatalogTable, format: str | None) -> str:
    catalog = table.catalog
    is_iceberg = "iceberg" in get_setting(table.spark, f"spark.sql.catalog.{catalog}").lower()
    if catalog == SESSION_CATALOG:
        if format == "iceberg" and not is_iceberg:
            raise InputError(
                f"The table {table.name} would be in the session catalog, which is not set up for Iceberg. "
                f"Name an Iceberg catalog, as in {format_option('output', 'table:catalog.db.name')}."
            )
        if format == "delta":
            require_delta(table.spark, f"the table {table.name}")
        return format or "parquet"
    formats = ["iceberg"] if is_iceberg else ["delta", "iceberg"]
    if format not in (None, *formats):
        raise InputError(
            f"The catalog {catalog} supports {' or '.join(formats)}, not {format}. Change "
            f"{format_option('format')}."
        )
    return format or formats[0]


@dataclass(frozen=True)
class _RegisteredDirectory(DirectoryDestination):
    """An output directory that is registered in the session catalog as an external table."""

    table: CatalogTable

    @contextmanager
    def stage_rows(self, rows: Frame) -> Iterator[StagedOutput]:
        self.output.check_columns(format_column_types(rows.schema), fixed=self.format != "delta")
        with super().stage_rows(rows) as staged:

            def commit(summary: Summary, rejects: Frame | None) -> None:
                staged.commit(summary, rejects)
                self._register_table()

            yield staged._replace(commit=commit)

    def _register_table(self) -> None:
        """Create or refresh the catalog entry. Idempotent."""
        spark = self.table.spark
        name = self.table.name
        path = self.output.location.uri.replace("\\", "\\\\").replace("'", "\\'")
        spark.sql(
            f"CREATE TABLE IF NOT EXISTS {name} USING {self.format.removesuffix('l')} LOCATION '{path}'"
        )
        if self.format != "delta" and "run_date" in spark.table(name).columns:
            spark.catalog.recoverPartitions(name)
        spark.catalog.refreshTable(name)
