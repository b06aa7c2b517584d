"""`--match USER_COLUMN=ITEM_COLUMN` and `!=`: both sides' values are hashed, and compared as integer sets."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import (
    Batches,
    compute_offsets,
    find_in_sorted,
    get_list_sizes,
    get_parent_indices,
    with_columns,
)
from shortlist.columnar.values import deduplicate_lists, get_element_type, hash_values
from shortlist.dataflow.frame import Frame, keep_columns
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import Shared, TaskCounters, TaskOutputs
from shortlist.errors import InputError, format_option
from shortlist.inputs.columns import has_column
from shortlist.ivf.search.matching import estimate_match_bytes
from shortlist.ivf.search.request import RaggedArray
from shortlist.rules.columns import MATCH_COLUMNS, as_ragged, resolve_compared_column

MatchSpec = tuple[str, str, bool]  # The user column, the item column, and whether the match is negated.


def select_item_columns(items: Table, matches: Sequence[MatchSpec]) -> dict[str, str]:
    return MATCH_COLUMNS.assign_names(resolve_compared_column(items, name, "match") for _, name, _ in matches)


def select_audience_columns(audience: Table, matches: Sequence[MatchSpec]) -> dict[str, str]:
    """The user columns that `audience` has. They take precedence over those of the user table."""
    return {
        MATCH_COLUMNS.get_name(index): resolve_compared_column(audience, column, "match")
        for index, (column, _, _) in enumerate(matches)
        if has_column(audience, column)
    }


def select_user_columns(users: Table, matches: Sequence[MatchSpec], audience: Table | None) -> dict[str, str]:
    return {
        MATCH_COLUMNS.get_name(index): resolve_compared_column(users, column, "match")
        for index, (column, _, _) in enumerate(matches)
        if not (audience and has_column(audience, column))
    }


def merge_audience_values(batch: pa.RecordBatch, label: str) -> pa.RecordBatch:
    """Reduce the audience's rows, grouped by user, to one value per match. A user's rows must agree."""
    columns = {}
    for name in MATCH_COLUMNS.filter_names(batch.schema.names):
        rows = batch[name].flatten()
        sizes = get_list_sizes(batch[name])
        hashes = as_ragged(deduplicate_lists(hash_values(rows, as_text=True)))
        digests = hashes.sum_rows(hashes.values)
        starts = compute_offsets(sizes)[:-1]
        if len(differing := np.flatnonzero(digests != np.repeat(digests[starts], sizes))):
            example = batch["id"][get_parent_indices(sizes)[differing[0]]].as_py()
            raise InputError(
                f"Users such as {example} have two values to match in {label}. Keep one row for each."
            )
        columns[name] = rows.take(starts)
    return with_columns(batch, **columns)


def find_text_matches(users: pa.Schema, items: pa.Schema) -> tuple[bool, ...]:
    """For each match, whether both columns are text. Otherwise text is parsed, so that "01" equals 1."""
    return tuple(
        all(get_element_type(schema.field(name).type) == pa.string() for schema in (users, items))
        for name in MATCH_COLUMNS.filter_names(items.names)
    )


def hash_columns(batch: pa.RecordBatch, text_matches: Sequence[bool]) -> dict[str, pa.ListArray]:
    """The match columns of a batch of users or items, as lists of hashes."""
    flags = MATCH_COLUMNS.assign_names(text_matches)
    return {name: hash_values(batch[name], as_text) for name, as_text in flags.items()}


def merge_hashes(parts: Sequence[tuple[str, np.ndarray]], names: Sequence[str]) -> dict[str, np.ndarray]:
    """The sorted distinct hashes of each column in `names`, from the tasks' (name, hashes) `parts`."""
    empty = np.zeros(0, np.int64)
    return {name: np.unique(np.concatenate([empty, *(v for n, v in parts if n == name)])) for name in names}


def get_hashes(batch: pa.RecordBatch, match_count: int) -> tuple[RaggedArray, ...]:
    """The hashed match columns of `batch`, in the form that the searcher takes."""
    return tuple(as_ragged(batch[MATCH_COLUMNS.get_name(index)]) for index in range(match_count))


def estimate_index_bytes(
    matches: Sequence[MatchSpec], value_counts: Counter[str], item_count: int, dimension: int
) -> int:
    """The searcher's memory for matching. `value_counts` covers the match columns and the cap's groups."""
    specs = MATCH_COLUMNS.assign_names(matches)
    positive_count = sum(value_counts[name] for name, (_, _, negated) in specs.items() if not negated)
    return estimate_match_bytes(item_count, dimension, value_counts.total(), positive_count)


def check_overlap(
    match: MatchSpec,
    name: str,
    as_text: bool,
    users: Frame,
    sample: pa.RecordBatch,
    item_hashes: Shared[np.ndarray],
    items_label: str,
) -> None:
    """Raise InputError if no user has one of the sorted `item_hashes`. `sample` is checked first."""
    if _count_shared_values(sample[name], as_text, item_hashes):
        return
    values = keep_columns(users, name)
    task = partial(_count_in_batches, as_text=as_text, item_hashes=item_hashes)
    if not values.map(task, values.schema, has_counters=True).run().counts["shared"]:
        user_column, item_column, negated = match
        raise InputError(
            f"No user's {user_column!r} is the {item_column!r} of any eligible item in {items_label}, so "
            f"{format_option('match')} would {'do nothing' if negated else 'leave every list empty'}. "
            f"Users have values such as {values.head(3)[name].to_pylist()}. Check both columns."
        )


def _count_shared_values(column: pa.Array, as_text: bool, item_hashes: Shared[np.ndarray]) -> int:
    hashes = hash_values(column, as_text).flatten().to_numpy()
    return int(np.count_nonzero(find_in_sorted(hashes, item_hashes.get()) >= 0))


def _count_in_batches(batches: Batches, as_text: bool, item_hashes: Shared[np.ndarray]) -> TaskOutputs:
    counters = TaskCounters()
    counters.counts["shared"] = sum(_count_shared_values(batch[0], as_text, item_hashes) for batch in batches)
    yield counters
