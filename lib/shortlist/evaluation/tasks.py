"""Ranking metrics, as sums over a batch of users. Lists hold item keys, best first."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import (
    Batches,
    as_numpy_mask,
    compute_list_indices,
    flatten_if_list,
    get_list_sizes,
    get_parent_indices,
    make_list_array,
)
from shortlist.columnar.ids import compute_keys
from shortlist.columnar.values import deduplicate_lists
from shortlist.dataflow.tasks import TaskCounters, TaskOutputs
from shortlist.errors import InputError
from shortlist.inputs.id_conversion import IdConversion, PairReader

ACCURACY_METRICS = ("precision", "recall", "ndcg", "map", "hit_rate")
_NULL_KEY_BASE = np.iinfo(np.int64).min


@dataclass(frozen=True)
class ListReader:
    """From `id` and `items` to `id`, the keys of the first k items in `list`, and `repeated`.

    A long table's rows arrive grouped by user, with their ranks or scores in `order`.
    """

    item: IdConversion
    k: int
    highest_first: bool = False

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        ids = self.item(batch["items"].flatten())
        sizes = get_list_sizes(batch["items"])
        if "order" in batch.schema.names:
            columns = {"row": get_parent_indices(sizes), "order": batch["order"].flatten(), "id": ids}
            direction = "descending" if self.highest_first else "ascending"
            sort_keys = [("row", "ascending"), ("order", direction), ("id", "ascending")]
            ids = ids.take(pc.sort_indices(pa.record_batch(columns), sort_keys))
        # A null id keeps its rank, under a distinct key that matches no item.
        ranks = compute_list_indices(sizes)
        keys = _NULL_KEY_BASE + ranks
        keys[as_numpy_mask(ids.is_valid())] = compute_keys(ids.drop_null())
        has_duplicates = get_list_sizes(deduplicate_lists(make_list_array(sizes, keys))) < sizes
        top_k = make_list_array(np.minimum(sizes, self.k), keys[ranks < self.k])
        return pa.record_batch({"id": batch["id"], "list": top_k, "repeated": has_duplicates})


def read_truth_pairs(batch: pa.RecordBatch, reader: PairReader) -> pa.RecordBatch:
    """The non-null pairs. An id that cannot be converted is an error, as dropping it would bias the means."""
    for conversion, column in ((reader.user, batch["user"]), (reader.item, flatten_if_list(batch["item"]))):
        if conversion.field is None and (ids := conversion(column)).null_count:
            unconverted = column.filter(pc.and_not(ids.is_null(), pc.is_null(column, nan_is_null=True)))
            if len(unconverted):
                raise InputError(
                    f"{conversion.description} has ids such as {unconverted[0].as_py()!r}, but those of the "
                    "lists are numbers. Check the tables."
                )
    return reader(batch).drop_null()


def profile_lists(batches: Batches) -> TaskOutputs:
    """Record each list `length` that occurs, and count the lists with a duplicate item."""
    counters = TaskCounters()
    for batch in batches:
        counters.counts.update(("length", size) for size in np.unique(get_list_sizes(batch["list"])).tolist())
        repeated = batch["id"].filter(batch["repeated"])
        counters.counts["repeated"] += len(repeated)
        counters.attachments = [*counters.attachments, *repeated[:1].to_pylist()][:1]
    yield counters


def extract_item_ids(batch: pa.RecordBatch, conversion: IdConversion) -> pa.RecordBatch:
    return pa.record_batch({"id": conversion(batch["items"].flatten()).drop_null().unique()})


def extract_item_keys(batch: pa.RecordBatch) -> pa.RecordBatch:
    keys = np.unique(batch["list"].flatten().to_numpy())
    return pa.record_batch({"key": keys[keys > _NULL_KEY_BASE + (1 << 32)]})


def _compute_membership(lists: pa.ListArray, others: pa.ListArray) -> np.ndarray:
    """For each entry of `lists`, whether the same user's list in `others` holds it."""
    codes = pa.concat_arrays([lists.flatten(), others.flatten()]).dictionary_encode()
    parent_indices = np.concatenate([get_parent_indices(get_list_sizes(each)) for each in (lists, others)])
    pairs = pa.array(parent_indices * len(codes.dictionary) + codes.indices.to_numpy())
    count = len(lists.flatten())
    return as_numpy_mask(pc.is_in(pairs[:count], pairs[count:]))


def _compute_user_metrics(lists: pa.ListArray, relevant: pa.ListArray, k: int) -> dict[str, np.ndarray]:
    """Return each of `ACCURACY_METRICS` for each user, as Spark's RankingMetrics defines it."""
    gains = 1 / np.log2(np.arange(k) + 2)
    list_sizes = get_list_sizes(lists)
    relevant_counts = get_list_sizes(relevant)
    is_hit = _compute_membership(lists, relevant)
    hit_users = get_parent_indices(list_sizes)[is_hit]
    hit_ranks = compute_list_indices(list_sizes)[is_hit]
    hit_counts = np.bincount(hit_users, minlength=len(lists))
    max_hits = np.minimum(relevant_counts, k)
    precision_at_hits = (compute_list_indices(hit_counts) + 1) / (hit_ranks + 1)
    return {
        "precision": hit_counts / k,
        "recall": hit_counts / relevant_counts,
        "ndcg": np.bincount(hit_users, gains[hit_ranks], len(lists)) / np.cumsum(gains)[max_hits - 1],
        "map": np.bincount(hit_users, precision_at_hits, len(lists)) / max_hits,
        "hit_rate": (hit_counts > 0).astype(np.float64),
    }


def sum_accuracy(batches: Batches, k: int) -> TaskOutputs:
    """Sum each metric over the users with held-out items in `key`, keyed by (column, metric).

    The columns are `list` and, if present, `baseline`. With a baseline, the squares of the per-user
    differences are summed too, under `squared_difference`.
    """
    counters = TaskCounters()
    for batch in batches:
        relevant = deduplicate_lists(batch["key"])
        columns = [name for name in ("list", "baseline") if name in batch.schema.names]
        scores = {name: _compute_user_metrics(batch[name], relevant, k) for name in columns}
        if "baseline" in scores:
            scores["squared_difference"] = {
                metric: (scores["list"][metric] - scores["baseline"][metric]) ** 2
                for metric in ACCURACY_METRICS
            }
        counters.counts["truth_users"] += len(batch)
        for name in columns:
            counters.counts[name, "truth_users_without_list"] += batch[name].null_count
        for name, values in scores.items():
            counters.counts.update({(name, metric): float(values[metric].sum()) for metric in values})
    yield counters


def sum_overlap(batches: Batches) -> TaskOutputs:
    """Sum the overlap of each user's two lists, in the columns `list` and `theirs`. Two empty lists agree."""
    counters = TaskCounters()
    for batch in batches:
        lists, baseline = batch["list"], batch["theirs"]
        sizes, baseline_sizes = map(get_list_sizes, (lists, baseline))
        shared_rows = get_parent_indices(sizes)[_compute_membership(lists, baseline)]
        shared_counts = np.bincount(shared_rows, minlength=len(batch))
        max_sizes = np.maximum(sizes, baseline_sizes)
        is_same_size = sizes == baseline_sizes
        keys, baseline_keys = (each.filter(is_same_size).flatten().to_numpy() for each in (lists, baseline))
        different_rows = np.unique(get_parent_indices(sizes[is_same_size])[keys != baseline_keys])
        counters.counts.update(
            shared_users=len(batch),
            overlap=float(np.where(max_sizes > 0, shared_counts / np.maximum(max_sizes, 1), 1).sum()),
            identical_lists=int(is_same_size.sum()) - len(different_rows),
        )
    yield counters
