"""Scores recommendations against held-out interactions, and against another job's recommendations."""

import logging
from collections.abc import Mapping
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import combine_chunks, flatten_if_list
from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame, collect_table, keep_columns
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import MapBatches
from shortlist.errors import InputError, format_option
from shortlist.evaluation import tasks
from shortlist.evaluation.rankings import Rankings, read_rankings
from shortlist.inputs.columns import select_id_column
from shortlist.inputs.id_columns import scan_with_ids
from shortlist.inputs.id_conversion import compute_key_batch
from shortlist.inputs.interactions import InteractionTable, open_interaction_table
from shortlist.options import EvaluateOptions

logger = logging.getLogger(__name__)

_KEYS = pa.schema({"key": pa.int64()})
_CONFIDENCE_LEVEL = 0.95


def compute_metrics(
    engine: Engine, tables: Mapping[str, Table], options: EvaluateOptions
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The result of `shortlist evaluate` for the `tables` by role, and the selected columns."""
    if not tables.keys() & {"truth", "baseline"}:
        raise InputError(
            f"There is nothing to evaluate against. Give {format_option('truth')}, "
            f"{format_option('baseline')} or both."
        )
    rankings = read_rankings(engine, tables["recommendations"], "recommendations", options)
    result: dict[str, Any] = {"k": options.k, "users": _count_lists(rankings, options)}
    columns = {"recommendations": rankings.columns}
    listed = _collect_distinct_keys(rankings.frame.map(MapBatches(tasks.extract_item_keys), _KEYS))
    catalogue = listed
    if table := tables.get("items"):
        name = select_id_column(table, "item", "item_id_column", options.item_id_column, rankings.items.name)
        columns["items"] = {"id": name}
        ids = scan_with_ids(table, name, {}, rankings.items)
        keys = ids.map(MapBatches(compute_key_batch), pa.schema({"id": pa.int64()}))
        catalogue = _collect_distinct_keys(keys.select({"key": "id"}))
        if not len(catalogue):
            raise InputError(f"There are no items in {table.label}. Check the job that fills it.")
        if len(listed) and not np.isin(listed, catalogue).any():
            raise InputError(
                f"No item of {rankings.table.label} is in {table.label}. Check the table and "
                f"{format_option('item_id_column')}."
            )
    baseline = None
    if "baseline" in tables:
        baseline = read_rankings(engine, tables["baseline"], "baseline", options, reference=rankings)
        columns["baseline"] = baseline.columns
        result |= {"baseline_users": _count_lists(baseline, options), **_compute_overlap(rankings, baseline)}
    if "truth" in tables:
        given = options.truth_user_column, options.truth_item_column
        truth = open_interaction_table(tables["truth"], "truth", given, rankings.users, rankings.items)
        columns["truth"] = truth.columns
        result |= _compute_accuracy(rankings, baseline, truth, options.k)
        held_out = truth.reader(truth.sample)["key"].drop_null().to_numpy()
        if "items" not in tables or not np.isin(held_out, catalogue).any():  # Otherwise the sample suffices.
            held_out = _collect_distinct_keys(keep_columns(truth.scan_pairs(), "key"))
        if not np.isin(held_out, catalogue).any():
            _check_truth_items(truth, rankings)
        catalogue = catalogue if "items" in tables else np.union1d(catalogue, held_out)
    if not len(catalogue):
        raise InputError(f"There are no items in {rankings.table.label}. Check the job that fills it.")
    covered = int(np.isin(listed, catalogue).sum())
    result |= {
        "catalogue_items": len(catalogue),
        "recommended_items": covered,
        "coverage": covered / len(catalogue),
    }
    return result, columns


def _collect_distinct_keys(keys: Frame) -> np.ndarray:
    return collect_table(keys.group_by("key"))["key"].to_numpy()


def _check_truth_items(truth: InteractionTable, rankings: Rankings) -> None:
    """Raise InputError if no item in the first rows of `truth` is in any list, at any rank."""
    items = truth.reader.item(flatten_if_list(combine_chunks(truth.raw_frame.head(10_000)["item"])))
    if not len(rankings.items.filter_known_ids(items.drop_null().unique())):
        raise truth.make_unmatched_error("item", f"an item of the lists, or of {format_option('items')}")


def _count_lists(rankings: Rankings, options: EvaluateOptions) -> int:
    """The number of users. Raises InputError if a user has two lists, or a list has a duplicate item."""
    label = rankings.table.label
    profile = keep_columns(rankings.frame, "id").compute_profile(0, "id")
    counters = rankings.frame.map(tasks.profile_lists, _KEYS, has_counters=True).run()
    if not profile.row_count:
        when = f" for {rankings.run_date}" if rankings.run_date else ""
        raise InputError(f"There are no recommendations{when} in {label}. Check the table.")
    if repeated := profile.duplicate_count + counters.counts["repeated"]:
        example = min([*profile.duplicates["id"].to_pylist(), *counters.attachments])
        raise InputError(
            f"In {label}, {repeated:,} users, such as {example}, have more than one list or the same item "
            f"twice. If the table holds several dates, choose one with "
            f"{format_option(rankings.run_date_option)}."
        )
    if (longest := int(max(counters.get_counts_by_name("length")))) < options.k:
        logger.warning("No list in %s has %d items. Consider a k of %d.", label, options.k, max(longest, 1))
    return profile.row_count


def _compute_accuracy(
    rankings: Rankings, baseline: Rankings | None, truth: InteractionTable, k: int
) -> dict[str, Any]:
    """Return the means over the users of the truth. A user with no list scores zero."""
    read_pairs = partial(tasks.read_truth_pairs, reader=truth.reader)
    users = truth.raw_frame.map(MapBatches(read_pairs), truth.schema).group_by("id")
    tables = {"list": rankings} | ({"baseline": baseline} if baseline else {})
    for column, source in tables.items():
        users = users.join(source.frame.select({"id": "id", column: "list"}), "id", "left")
    sums = users.map(partial(tasks.sum_accuracy, k=k), _KEYS, has_counters=True).run().counts
    user_count = sums["truth_users"]
    means = {}
    for column, source in tables.items():
        missing_count = sums[column, "truth_users_without_list"]
        if missing_count == user_count:
            raise InputError(
                f"None of the {user_count:,} users in {truth.table.label} is in {source.table.label}. "
                f"Check the table, or name its columns with {format_option('truth_user_column')} and "
                f"{format_option('truth_item_column')}."
            )
        means[column] = {"truth_users_without_list": missing_count} | {
            name: sums[column, name] / user_count for name in tasks.ACCURACY_METRICS
        }
    result = {"truth_users": user_count, **means["list"]}
    if baseline:
        result["baseline"] = means["baseline"]
        result["differences"] = {
            name: _summarize_difference(
                means["list"][name] - means["baseline"][name], sums["squared_difference", name], user_count
            )
            for name in tasks.ACCURACY_METRICS
        }
    return result


def _summarize_difference(mean: float, sum_of_squares: float, user_count: int) -> dict[str, Any]:
    """Return the mean paired difference with its Student's t interval, clipped to the range [-1, 1]."""
    margin = np.inf  # One user gives no estimate of the variance.
    if user_count > 1:
        variance = max(sum_of_squares - user_count * mean**2, 0) / (user_count - 1)
        margin = _estimate_t_quantile(user_count - 1) * np.sqrt(variance / user_count)
    return {"mean": mean, "confidence_interval": np.clip([mean - margin, mean + margin], -1, 1).tolist()}


def _estimate_t_quantile(degrees_of_freedom: int) -> float:
    """Return Student's t critical value by its Cornish-Fisher expansion: within 1% from 5 degrees up."""
    z = NormalDist().inv_cdf((1 + _CONFIDENCE_LEVEL) / 2)
    first_term = (z**3 + z) / (4 * degrees_of_freedom)
    second_term = (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees_of_freedom**2)
    return z + first_term + second_term


def _compute_overlap(rankings: Rankings, baseline: Rankings) -> dict[str, Any]:
    """Means over the users of both tables."""
    baseline_lists = baseline.frame.select({"id": "id", "theirs": "list"})
    both = keep_columns(rankings.frame, "id", "list").join(baseline_lists, "id", "inner")
    sums = both.map(tasks.sum_overlap, _KEYS, has_counters=True).run().counts
    if not (shared := sums["shared_users"]):
        raise InputError(
            f"No user is in both {rankings.table.label} and {baseline.table.label}. Check the tables, "
            f"or name the id column with {format_option('baseline_user_column')}."
        )
    return {
        "shared_users": shared,
        "overlap": sums["overlap"] / shared,
        "identical_lists": sums["identical_lists"] / shared,
    }
