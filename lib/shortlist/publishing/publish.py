"""Publishing a run: stage the rows, check them, and commit. Nothing is visible before the commit."""

from collections.abc import Callable, Sequence
from datetime import date

from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import CATALOG_PREFIX, Table
from shortlist.errors import InputError, SparkRequiredError, format_option
from shortlist.publishing.destination import Destination
from shortlist.publishing.directory import DirectoryDestination
from shortlist.publishing.gate.quality_gate import GateError, GateOptions, GateOutcome, QualityGate
from shortlist.results.planned_run import PlannedRun
from shortlist.results.summary import Summary
from shortlist.storage.locations import Location


def claim_destination(
    engine: Engine,
    address: str,
    format: str | None,
    run_date: date | None,
    inputs: Sequence[Table | Location],
) -> Destination:
    if address.startswith(CATALOG_PREFIX):
        if engine.name != "spark":
            raise SparkRequiredError(f"Only Spark has a catalog, for {address}.")
        from shortlist.publishing.catalog.destination import claim_catalog_destination  # Imports PySpark.

        return claim_catalog_destination(engine, address, format, run_date, inputs)
    if format == "iceberg":
        raise InputError(
            "An Iceberg table is written through its catalog. Name it as "
            f"{format_option('output', 'table:catalog.db.name')}."
        )
    return DirectoryDestination.claim(engine, engine.resolve_location(address), format, run_date, inputs)


def publish(
    run: PlannedRun,
    destination: Destination,
    options: GateOptions,
    *,
    inputs: Sequence[Table],
    rejects: Callable[[], Frame | None],
    complete_summary: Callable[[Summary], Summary],
    state_directory: Location | None = None,
) -> GateOutcome:
    """Search, and replace the output. Raises `GateError`, with the output unchanged, if a gate fails."""
    gate = QualityGate(run, options, complete_summary)
    with destination.stage_rows(gate.rows) as staged:
        for table in inputs:
            if table.files:
                table.files.check_unchanged()
        summary = run.verify_and_summarize(staged.counters)
        if destination.format != "jsonl":  # Counting its rows would mean parsing them all.
            table = staged.open_table()
            expected_count = summary["recommendations" if run.join_input.context.layout.is_long else "users"]
            if (row_count := table.read(table.schema.names[:1]).count()) != expected_count:
                raise OSError(
                    f"Wrote {row_count:,} rows instead of {expected_count:,}, so nothing was published"
                )
        outcome = gate.evaluate(summary, staged.counters, staged.open_table, destination.find_previous())
        if outcome.error:
            error = GateError(outcome.error)
            error.outcome = outcome
            raise error
        if state_directory and staged.attach_state:
            staged.attach_state(state_directory)
        staged.commit(outcome.record, rejects())
    return outcome
