"""A planned search, and the checks that turn its task counters into a summary."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import combine_chunks
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.progress import Progress
from shortlist.dataflow.tasks import TaskCounters
from shortlist.errors import InputError, format_option
from shortlist.inputs.embeddings import EmbeddingTable
from shortlist.joins.allocation.join import allocate_lists
from shortlist.joins.interface import JoinInput, JoinResult
from shortlist.results.recall import add_measured_recall
from shortlist.results.summary import Summary, summarize_counters, summarize_plan
from shortlist.results.warnings import list_warnings


@dataclass(frozen=True)
class PlannedRun:
    """Nothing is searched until an action computes `rows`. Pass its counters to `verify_and_summarize`."""

    join_input: JoinInput
    join_result: JoinResult
    summary_fields: Summary

    @property
    def rows(self) -> Frame:
        return self.join_result.rows

    def apply_list_limit(self, progress: Progress) -> "PlannedRun":
        """The run under its limit on lists for each item, if it has one. That searches at once."""
        if not self.join_input.options.has_list_limit:
            return self
        join_result, allocation = allocate_lists(self.join_input, self.join_result, progress)
        return PlannedRun(self.join_input, join_result, self.summary_fields | {"allocation": allocation})

    def explain(self) -> Summary:
        """Validate the users, and return the summary fields that planning determines."""
        if users := self.join_input.requests.users:
            users.validate_rows()
        return self.summarize_plan()

    def summarize_plan(self) -> Summary:
        return self._merge_summary_fields(
            summarize_plan(self.join_input, self.join_result, self.join_result.planned)
        )

    def verify_and_summarize(self, counters: TaskCounters) -> Summary:
        """Verify the user count and the measured recall, and return the summary."""
        join_input = self.join_input
        requests = join_input.requests
        planned = self.join_result.planned
        counters = TaskCounters(counters.counts.copy(), [*counters.attachments])
        counters.add(self.join_result.counters)
        if requests.users and not requests.has_audience:
            requests.users.check_invalid_rows(counters)
        if self.join_result.truth is not None and len(self.join_result.truth):
            sampled_lists = pa.concat_tables(
                each for each in counters.attachments if isinstance(each, pa.Table)
            )
            indices = pc.index_in(
                join_input.sample["hash"].take(planned.validation_indices),
                combine_chunks(sampled_lists["hash"]),
            )
            planned = add_measured_recall(
                planned,
                combine_chunks(sampled_lists["list"].take(indices)),
                self.join_result.truth,
                join_input.context.space.metric,
            )
            recalls = planned.recalls
            target = join_input.options.recall
            if (
                planned.plan.search != "exact"
                and recalls.mean() + 2 * recalls.std() / np.sqrt(len(recalls)) < target
            ):
                raise InputError(
                    f"Recall was {recalls.mean():.4f} on sampled users, significantly below the target of "
                    f"{target:g}, so the lists were not kept. Run again with a higher "
                    f"{format_option('recall')}, or with {format_option('search', 'exact')}."
                )
        summary = summarize_plan(join_input, self.join_result, planned)
        if counters.counts["users"] != summary["users"]:
            raise InputError(
                f"There were {summary['users']:,} users to serve, but {counters.counts['users']:,} got a "
                "list, so the lists were not kept. An input must have changed during the run: run again."
            )
        summary = self._merge_summary_fields(
            summary | summarize_counters(join_input, counters, summary["eligible_items"])
        )
        return summary | {"warnings": list_warnings(summary)}

    def scan_rejects(self, *others: EmbeddingTable | None) -> Frame | None:
        """The rejected rows of the users and of `others`."""
        frames = [
            table.scan_rejects()
            for table in (*others, self.join_input.requests.users)
            if table and table.rejected_counts
        ]
        return reduce(lambda left, right: left.union(right), frames) if frames else None

    def _merge_summary_fields(self, summary: Summary) -> Summary:
        return (
            summary | self.summary_fields | {"columns": summary["columns"] | self.summary_fields["columns"]}
        )
