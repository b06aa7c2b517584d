"""The input and the result of both joins."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import encode_blobs, with_columns
from shortlist.columnar.ids import compute_hashes
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.tasks import TaskCounters
from shortlist.errors import InputError, format_option
from shortlist.indexing.item_index import ItemIndex
from shortlist.ivf.tuning.planner import SAMPLE_USERS, TuningResult
from shortlist.joins.requests import Requests
from shortlist.joins.shard import Shard
from shortlist.joins.tasks import TaskContext
from shortlist.options import SearchOptions
from shortlist.rules.attributes import ItemAttributes
from shortlist.rules.columns import CANDIDATES, MATCH_COLUMNS, RAW_MATCH_COLUMNS


@dataclass(frozen=True)
class JoinInput:
    index: ItemIndex
    attributes: ItemAttributes | None
    requests: Requests
    context: TaskContext
    options: SearchOptions
    rule_bytes: int = 0  # See `rules.attributes.estimate_rule_bytes`.

    @property
    def item_bytes(self) -> float:
        """The mean memory for one item while it is searched under the rules."""
        return (self.index.size_bytes + self.rule_bytes) / self.index.metadata.item_count

    @cached_property
    def sample(self) -> pa.RecordBatch:
        """Warm users' requests to plan on, with their id `hash`, and `RAW_MATCH_COLUMNS`."""
        sample = self.requests.sample
        context = replace(self.context, lookups={})  # The sample already has its pairs.
        values = [sample[MATCH_COLUMNS.get_name(n)] for n in range(len(context.text_matches))]
        raw_values = RAW_MATCH_COLUMNS.assign_names(values)
        requests = context.prepare_requests(with_columns(sample, **raw_values), TaskCounters())
        warm = requests.filter(self.context.get_user_vectors(requests).counts > 0)[:SAMPLE_USERS]
        return with_columns(warm, hash=compute_hashes(warm["id"]))

    @cached_property
    def single_vector_sample(self) -> pa.RecordBatch:
        """The sample with one vector of each user, since the planner works vector by vector."""
        queries = self.context.get_user_vectors(self.sample)
        if len(queries.vectors) == len(self.sample):
            return self.sample
        selected = queries.offsets[:-1] + self.sample["hash"].to_numpy() % queries.counts
        vectors = encode_blobs(queries.vectors[selected], np.arange(len(selected) + 1))
        return with_columns(self.sample, vector=vectors)

    @property
    def planner_options(self) -> dict[str, Any]:
        """Keyword arguments for the planner."""
        options = self.options.model_dump(include={"k", "recall", "search"})
        if CANDIDATES in self.sample.schema.names:
            options["search"] = "exact"
        if self.options.routing == "boosting":
            options["probe_override"] = self.index.partitioner.make_boosting_override()
        return options | {"total_users": self.requests.user_count}


@dataclass(frozen=True)
class JoinResult:
    """Lazy `rows` of the output, and their plan. `bucket_sizes` is (buckets,) eligible item counts.

    If the planner could not measure recall, `truth` has the exact lists of the sampled users at
    `planned.validation_indices`, and the join attaches its lists for them to its counters.
    """

    rows: Frame
    planned: TuningResult
    bucket_sizes: np.ndarray
    shard_count: int = 1
    truth: pa.ListArray | None = None
    shard: Shard | None = None  # The whole index, unless the join is sharded.
    counters: TaskCounters = field(default_factory=TaskCounters)  # Of searches that precede `rows`.


def check_eligible_items(eligible_count: int) -> None:
    if not eligible_count:
        raise InputError(
            f"No item of the index can be recommended: each is missing from {format_option('items')}, fails "
            "the item filter, or is a zero vector under the cosine metric. Check the items and the rules."
        )
