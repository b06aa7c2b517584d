"""The workflow `similarity-join`: plans the join, and publishes its pairs and clusters."""

from contextlib import ExitStack
from dataclasses import replace
from functools import reduce

from shortlist.columnar.arrays import Batches
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import CATALOG_PREFIX, Table
from shortlist.errors import InputError, format_option, render_flags
from shortlist.options import RunOptions, parse_match
from shortlist.publishing.destination import Destination, StagedOutput
from shortlist.publishing.gate.guards import GateResult
from shortlist.publishing.gate.pair_guards import check_input_shrinkage
from shortlist.publishing.gate.requirements import evaluate_requirements
from shortlist.publishing.publish import claim_destination
from shortlist.results.summary import Summary
from shortlist.results.warnings import check_inputs
from shortlist.similarity.clusters import (
    CLUSTER_FIELDS,
    check_cluster_memory,
    compute_clusters,
    summarize_clusters,
)
from shortlist.similarity.inputs import ID_COLUMNS, prepare_input
from shortlist.similarity.join import PairJoin, plan_pair_join
from shortlist.workflows import commands
from shortlist.workflows.delivery import SearchResult
from shortlist.workflows.job import Job

_PAIR_BYTES = 32  # Two ids in transit to the driver.


def join_similar_rows(job: Job, options: commands.SimilarityJoin) -> SearchResult:
    """Both outputs are staged and checked before either is committed."""
    _check_options(options)
    destinations = _claim_destinations(job, options)
    join = _plan_join(job, options)
    rows = None
    with ExitStack() as stack:
        staged: dict[str, StagedOutput] = {}
        with job.progress.track_stage("Searching"):
            if "output" in destinations:
                staged["output"] = stack.enter_context(destinations["output"].stage_rows(join.rows))
                counters = staged["output"].counters
            else:
                rows, counters = join.rows.materialize() or (join.rows, join.rows.run())
        for table in job.tables.values():
            if table.files:
                table.files.check_unchanged()
        summary = join.verify_and_summarize(counters)
        if "clusters_output" in destinations:
            with job.progress.track_stage("Clustering"):
                batches: Batches = iter(())
                if summary["pairs"]:  # An empty JSON Lines output cannot be opened.
                    pairs = rows or _scan_staged_pairs(
                        job, join, staged["output"], destinations["output"].format
                    )
                    batches = pairs.stream(_PAIR_BYTES * summary["pairs"])
                clusters = compute_clusters(join.pair_input.join_input.index, batches)
                frame = job.engine.create_frame([clusters], clusters.schema)
                staged["clusters_output"] = stack.enter_context(
                    destinations["clusters_output"].stage_rows(frame)
                )
            summary["clusters"] = summarize_clusters(clusters)
        summary = job.complete_summary(summary | {"warnings": [*check_inputs(summary)]})
        gates = _evaluate_gates(summary, options, destinations)
        summary["gates"] = [gate.to_json() for gate in gates]
        if error := next((gate.error for gate in gates if gate.passed is False), None):
            _write_report(job, options, summary, render_flags(error))
            raise InputError(error)
        for output in staged.values():
            output.commit(summary, _scan_rejects(join))
    summary = job.write_summary(summary)
    _write_report(job, options, summary)
    return SearchResult(rows, lambda: summary)


def _check_options(options: commands.SimilarityJoin) -> None:
    names = ["min_score", "max_distance"]
    required, inapplicable = reversed(names) if options.metric == "euclidean" else names
    if getattr(options, required) is None or getattr(options, inapplicable) is not None:
        raise InputError(
            f"With {format_option('metric', options.metric)}, a similarity join needs "
            f"{format_option(required)}, and takes no {format_option(inapplicable)}."
        )
    if options.metric == "cosine" and (options.min_score or 0) > 1:
        raise InputError(
            f"No pair can pass {format_option('min_score', options.min_score)}, since a cosine is at most 1. "
            "Give a value such as 0.9."
        )
    if options.clusters_output and (options.users or options.clusters_output == options.output):
        raise InputError(
            f"{format_option('clusters_output')} needs a join of one table, without "
            f"{format_option('users')}, and an address other than {format_option('output')}."
        )
    if options.users:
        return
    asymmetric = [name for name in ("bias_column", "boost_column") if getattr(options, name)]
    asymmetric += [
        "match" for left, right, _ in map(parse_match, options.match) if left.lower() != right.lower()
    ]
    if asymmetric:
        raise InputError(
            f"A pair in one table has no direction, but this {format_option(asymmetric[0])} treats its two "
            f"rows differently. Remove it, or also give the table as {format_option('users')}."
        )


def _claim_destinations(job: Job, options: commands.SimilarityJoin) -> dict[str, Destination]:
    """The destination of each output option that is given. Neither output may overlap the other."""
    addresses = {
        name: address for name in ("output", "clusters_output") if (address := getattr(options, name))
    }
    job.summary_fields |= addresses
    destinations = {}
    for name, address in addresses.items():
        others = [
            job.engine.resolve_location(other)
            for other_name, other in addresses.items()
            if other_name != name and not other.startswith(CATALOG_PREFIX)
        ]
        try:
            destinations[name] = claim_destination(
                job.engine, address, options.format, options.run_date, [*job.tables.values(), *others]
            )
        except InputError as error:  # Its message names the option `output`.
            raise type(error)(error.template.replace(format_option("output"), format_option(name))) from None
    return destinations


def _plan_join(job: Job, options: commands.SimilarityJoin) -> PairJoin:
    shared_names = options.model_fields_set & RunOptions.model_fields.keys()
    pair_input = prepare_input(
        job.engine,
        job.tables.get("users"),
        job.tables["items"],
        job.tables_by_role.get("exclude", ()),
        RunOptions.parse(**{name: getattr(options, name) for name in shared_names}),
        job.progress,
    )
    if options.clusters_output:
        check_cluster_memory(pair_input.join_input.index)
    join = plan_pair_join(pair_input, options.max_pairs, job.progress)
    summary = job.complete_summary(join.summarize_plan())
    if options.clusters_output:
        summary["clusters"] = dict.fromkeys(CLUSTER_FIELDS, 0)
    evaluate_requirements(options.require, summary, has_truth=False)  # Validates them before the search.
    return join


def _scan_staged_pairs(job: Job, join: PairJoin, staged: StagedOutput, format: str) -> Frame:
    table = staged.open_table()
    if format == "jsonl" and table.files:  # JSON Lines stores no types.
        table = Table.from_files(job.engine, replace(table.files, declared_schema=join.rows.schema))
    return table.scan({name: name for name in ID_COLUMNS})


def _scan_rejects(join: PairJoin) -> Frame | None:
    _, _, left, right, is_self_join = join.pair_input
    tables = [right] if is_self_join else [right, left]
    frames = [table.scan_rejects() for table in tables if table.rejected_counts]
    return reduce(lambda first, second: first.union(second), frames) if frames else None


def _evaluate_gates(
    summary: Summary, options: commands.SimilarityJoin, destinations: dict[str, Destination]
) -> list[GateResult]:
    gates = []
    if previous := next(filter(None, (each.find_previous() for each in destinations.values())), None):
        summary["change"] = {"previous": previous.name}
        gates = check_input_shrinkage(summary, previous.summary, previous.name, options.max_shrink)
    return gates + evaluate_requirements(options.require, summary, has_truth=False)


def _write_report(
    job: Job, options: commands.SimilarityJoin, summary: Summary, error: str | None = None
) -> None:
    if options.report:
        from shortlist.report.page import render_join_report  # Matplotlib is slow to import.

        job.resolve_auxiliary_file(options.report).write_bytes(render_join_report(summary, error).encode())
