"""The workflow that measures recommendations."""

from typing import Any, NamedTuple

from shortlist.evaluation.evaluate import compute_metrics
from shortlist.workflows import commands
from shortlist.workflows.job import Job


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    columns: dict[str, Any]  # The columns that were selected in each table.


def evaluate(job: Job, options: commands.Evaluate) -> Evaluation:
    with job.progress.track_stage("Evaluating"):
        metrics, columns = compute_metrics(job.engine, job.tables, options)
    job.write_summary(metrics | {"columns": columns})
    return Evaluation(metrics, columns)
