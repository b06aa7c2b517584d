"""The quality gate: completes the summary of a staged run, and decides whether the run is published."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import TaskCounters
from shortlist.errors import InputError, render_flags
from shortlist.evaluation.evaluate import compute_metrics
from shortlist.inputs.interactions import open_interaction_table
from shortlist.options import EvaluateOptions
from shortlist.publishing.destination import PreviousOutput
from shortlist.publishing.gate import guards
from shortlist.publishing.gate.agreement import Agreement, measure_agreements
from shortlist.publishing.gate.guards import GateResult
from shortlist.publishing.gate.requirements import evaluate_requirements
from shortlist.publishing.gate.state import deserialize_state, serialize_state
from shortlist.publishing.record import STATE_KEY
from shortlist.results.list_profile import (
    Baseline,
    ListProfile,
    can_collect_counts,
    create_profiler,
    declare_json_schema,
    merge_profile,
    read_profile,
)
from shortlist.results.planned_run import PlannedRun
from shortlist.results.report_data import ReportData, collect_report_data
from shortlist.results.statistics import summarize_change, summarize_items
from shortlist.results.summary import TRUTH_FIELDS, Summary
from shortlist.results.tasks import PartialProfile
from shortlist.results.warnings import list_warnings


@dataclass(frozen=True)
class GateOptions:
    max_shrink: float
    min_agreement: float
    require: Sequence[str] = ()
    truth: Table | None = None
    truth_columns: tuple[str | None, str | None] = (None, None)  # The user and item columns, if given.
    report: bool = False  # Whether to collect `ReportData`.
    items: Table | None = None  # The source of the report's titles.


class GateOutcome(NamedTuple):
    summary: Summary
    record: Summary  # The summary with `STATE_KEY`, to be committed with the rows.
    report_data: ReportData | None
    error: str | None  # The message of the first gate that failed.


class GateError(InputError):
    """A gate failed, and nothing was published."""

    outcome: GateOutcome


class QualityGate:
    """Construction validates the options, before any search. The caller stages `rows`, then calls `evaluate`.

    `complete_summary` adds the caller's own fields, such as `command`.
    """

    def __init__(
        self, run: PlannedRun, options: GateOptions, complete_summary: Callable[[Summary], Summary]
    ) -> None:
        self._run = run
        self._engine = run.join_input.index.engine
        self._options = options
        self._complete_summary = complete_summary
        self._profiler = create_profiler(run.join_input)
        self._profiles_while_serving = can_collect_counts(
            self._engine, run.join_input.requests.user_count * run.join_input.options.k
        )
        self._truth_columns: dict[str, str] = {}
        if options.truth and (users := run.join_input.requests.users):
            truth = open_interaction_table(
                options.truth, "truth", options.truth_columns, users.ids, run.join_input.index.ids
            )
            self._truth_columns = truth.columns
        if options.require:
            self._evaluate_requirements(complete_summary(run.summarize_plan()))

    @property
    def rows(self) -> Frame:
        rows = self._run.rows
        if not self._profiles_while_serving:
            return rows
        return rows.map(self._profiler.attach_profile, rows.schema, has_counters=True)

    def evaluate(
        self,
        summary: Summary,
        counters: TaskCounters,
        staged: Callable[[], Table],
        previous: PreviousOutput | None,
    ) -> GateOutcome:
        options = self._options
        join_input = self._run.join_input
        profile = self._get_profile(summary, counters, staged)
        summary = summary | summarize_items(profile, summary["eligible_items"])
        gates: list[GateResult] = []
        baseline = None
        if previous:
            gates += guards.check_shrinkage(summary, previous.summary, previous.name, options.max_shrink)
            try:
                baseline, reference = self._load_baseline(previous)
                change = summarize_change(profile.sample, summary["k"], baseline)
            except InputError as error:  # A damaged output must remain replaceable.
                change = {"unreadable": render_flags(error.template)}
            summary["change"] = {"previous": previous.name, **change}
        if options.max_shrink < 1:
            gates += guards.check_minimum_counts(join_input, summary, previous.summary if previous else {})
        if options.min_agreement:
            gates += guards.check_distinct_queries(join_input)

        samples = [profile.sample, baseline.sample] if baseline else [profile.sample]
        self_agreement, *previous_agreements = measure_agreements(join_input, samples)
        summary["self_agreement"] = self_agreement and self_agreement.value
        next_reference = self_agreement
        if previous and baseline:
            (agreement,) = previous_agreements
            # The vectors of an output without a reference are unknown, so the current ones are used instead.
            reference = reference or self_agreement
            gate = guards.check_agreement(
                join_input, agreement, reference, previous.name, options.min_agreement
            )
            gates.append(gate)
            summary["agreement"] = agreement and agreement.value
            # A value that was overridden, or is indistinguishable from chance, would disable the next gate.
            if gate.passed and agreement and self_agreement and guards.compute_margin(agreement) > 0:
                next_reference = min(agreement, self_agreement)
            if options.min_agreement:
                gates += guards.check_id_shift(profile.sample, baseline.sample, previous.name)

        guards_passed = all(gate.passed is not False for gate in gates)
        if options.truth and guards_passed:
            summary |= self._measure_accuracy(summary, staged(), options.truth)
        report_data = None
        if options.report:
            report_data = collect_report_data(join_input, summary, profile, baseline, options.items)
        summary["warnings"] = list_warnings(summary, report_data.titles if report_data else None)
        summary = self._complete_summary(summary)
        if guards_passed:
            gates += self._evaluate_requirements(summary)
        summary["gates"] = [gate.to_json() for gate in gates]
        state = serialize_state(profile.sample, next_reference)
        first_error = next((gate.error for gate in gates if gate.passed is False), None)
        return GateOutcome(summary, summary | {STATE_KEY: state}, report_data, first_error)

    def _get_profile(
        self, summary: Summary, counters: TaskCounters, staged: Callable[[], Table]
    ) -> ListProfile:
        if not self._profiles_while_serving and summary["recommendations"]:
            return read_profile(self._engine, self._profiler, staged(), summary["recommendations"])
        parts = (each.rows for each in counters.attachments if isinstance(each, PartialProfile))
        return merge_profile(self._profiler, parts)

    def _load_baseline(self, previous: PreviousOutput) -> tuple[Baseline, Agreement | None]:
        """The previous output and its reference agreement. Without a readable state, the lists are read."""
        with suppress(KeyError, TypeError, ValueError, OSError):
            sample, reference = deserialize_state(previous.summary[STATE_KEY])
            return Baseline(previous.summary, sample), reference
        profile = read_profile(
            self._engine, self._profiler, previous.open_table(), previous.summary["recommendations"]
        )
        summary = previous.summary | summarize_items(profile, previous.summary["eligible_items"])
        return Baseline(summary, profile.sample), None

    def _measure_accuracy(self, summary: Summary, staged: Table, truth: Table) -> Summary:
        layout = self._run.join_input.context.layout
        options = EvaluateOptions(
            k=summary["k"],
            recommendations_user_column=layout.query_id_field.name,
            recommendations_item_column=layout.item_id_field.name,
            truth_user_column=self._truth_columns["user"],
            truth_item_column=self._truth_columns["item"],
        )
        lists = declare_json_schema(self._engine, staged, layout.query_id_field, layout.item_id_field)
        metrics, _ = compute_metrics(self._engine, {"recommendations": lists, "truth": truth}, options)
        columns = summary["columns"] | {"truth": self._truth_columns}
        return {name: metrics[name] for name in TRUTH_FIELDS} | {"columns": columns}

    def _evaluate_requirements(self, summary: Summary) -> list[GateResult]:
        return evaluate_requirements(self._options.require, summary, self._options.truth is not None)
