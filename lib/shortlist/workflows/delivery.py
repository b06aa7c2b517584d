"""Executing a planned run: into a published output with its report, or into rows for a Python caller."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

from shortlist.dataflow.frame import Frame
from shortlist.errors import render_flags
from shortlist.incremental.join import IncrementalJoin
from shortlist.incremental.reuse import IndexRefitter
from shortlist.indexing.versions import IndexVersion
from shortlist.inputs.embeddings import EmbeddingTable
from shortlist.publishing.changes import ChangePublisher
from shortlist.publishing.directory import DirectoryDestination
from shortlist.publishing.gate.quality_gate import GateError, GateOptions
from shortlist.publishing.publish import Destination, claim_destination, publish
from shortlist.publishing.state import STATE_DIRECTORY
from shortlist.results.planned_run import PlannedRun
from shortlist.results.report_data import ReportData
from shortlist.results.summary import Summary
from shortlist.workflows import commands
from shortlist.workflows.indexes import IndexHandle
from shortlist.workflows.job import Job


class SearchResult(NamedTuple):
    rows: Frame | None  # None if the rows were published.
    get_summary: Callable[[], Summary]


class Delivery:
    """Construction claims the output, if there is one, before any work. Call `execute`, then `finish`."""

    _result: SearchResult

    def __init__(
        self,
        job: Job,
        options: commands.Run | commands.Recommend | commands.SimilarItems,
        handle: IndexHandle | None = None,
    ) -> None:
        self._job = job
        self._options = options
        self._report_data: ReportData | None = None
        self._is_lazy = False
        self._incremental: IncrementalJoin | None = None
        self._changes: ChangePublisher | None = None
        self.destination: Destination | None = None
        locations = [job.engine.resolve_location(options.index)] if options.index else []
        if handle:
            locations = handle.list_locations()
            job.check_auxiliary_files(locations)
        if options.output:
            job.summary_fields["output"] = options.output
            self.destination = claim_destination(
                job.engine,
                options.output,
                options.format,
                options.run_date,
                [*job.tables.values(), *locations],
            )
            if options.changes_output:
                self._changes = ChangePublisher.claim(
                    job.engine,
                    options.changes_output,
                    self.destination,
                    options.run_date,
                    [*job.tables.values(), *locations],
                    job.summary_fields,
                )

    @property
    def may_reuse_lists(self) -> bool:
        """Whether the run is incremental, and the previous output has a state."""
        destination = self.destination
        if not (self._options.incremental and isinstance(destination, DirectoryDestination)):
            return False
        previous = destination.output.find_previous()
        return previous is not None and (previous.record / STATE_DIRECTORY).exists()

    def begin_incremental(
        self, refit: IndexRefitter | None = None
    ) -> AbstractContextManager[IncrementalJoin | None]:
        """The context in which to plan and `execute`. It deletes an unpublished state on exit."""
        if self.destination and self._options.incremental:
            self._incremental = IncrementalJoin(self.destination, refit)
        return self._incremental or nullcontext()

    def execute(self, run: PlannedRun, items: EmbeddingTable | None = None) -> None:
        """Search. The rejected rows of `items` are published with those of the users."""
        run = run.apply_list_limit(self._job.progress)
        if self.destination:
            summary = self._publish_run(run, self.destination, items)
            self._result = SearchResult(None, lambda: summary)
            return
        with self._job.progress.track_stage("Searching"):
            checkpoint = run.rows.materialize()
        self._is_lazy = checkpoint is None
        if checkpoint is None:  # The server stores nothing, so each action on the rows searches again.
            run.explain()
            self._result = SearchResult(run.rows, lambda: run.verify_and_summarize(run.rows.run()))
        else:
            summary = run.verify_and_summarize(checkpoint[1])
            self._result = SearchResult(checkpoint[0], lambda: summary)

    def finish(self, version: IndexVersion | None = None) -> SearchResult:
        """Write the summary and the report, and release this command's hold on the index `version`."""
        rows, get_summary = self._result
        if self._is_lazy and not self._options.summary:
            return SearchResult(rows, cache(lambda: self._job.complete_summary(get_summary())))
        summary = self._job.write_summary(get_summary())
        self._write_report(summary, self._report_data)
        if version and getattr(self._options, "index_tag", None):
            version.release_hold(self._options.command)
        if self._changes:
            self._changes.mark_complete()
        return SearchResult(rows, lambda: summary)

    def _publish_run(
        self, run: PlannedRun, destination: Destination, items: EmbeddingTable | None
    ) -> Summary:
        job = self._job
        options = self._options
        gate_options = GateOptions(
            options.max_shrink,
            options.min_agreement,
            options.require,
            job.tables.get("truth"),
            (getattr(options, "truth_user_column", None), getattr(options, "truth_item_column", None)),
            report=options.report is not None,
            items=job.tables.get("items"),
        )
        try:
            with job.progress.track_stage("Searching and writing"):
                outcome = publish(
                    run,
                    self._changes.wrap_destination(destination) if self._changes else destination,
                    gate_options,
                    inputs=list(job.tables.values()),
                    rejects=lambda: run.scan_rejects(items),
                    complete_summary=job.complete_summary,
                    state_directory=self._incremental.state_directory if self._incremental else None,
                )
        except GateError as error:  # This report replaces that of the last successful run.
            self._write_report(error.outcome.summary, error.outcome.report_data, render_flags(error.template))
            raise
        self._report_data = outcome.report_data
        return outcome.summary

    def _write_report(self, summary: Summary, data: ReportData | None, error: str | None = None) -> None:
        if self._options.report and data:
            from shortlist.report.page import render_run_report  # Matplotlib is slow to import.

            self._job.resolve_auxiliary_file(self._options.report).write_bytes(
                render_run_report(summary, data, error).encode()
            )
