"""`--cap N --cap-by COLUMN`: at most N items of one group in a list. An item may have several groups."""

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import get_list_sizes
from shortlist.columnar.values import deduplicate_lists, hash_values
from shortlist.errors import InputError, format_option
from shortlist.ivf.index.packed_index import NO_GROUP
from shortlist.rules.columns import as_ragged

BYTES_PER_GROUP_VALUE = 24  # A group's index in the merge, and temporary arrays while sets are hashed.


def hash_groups(column: pa.Array) -> pa.ListArray:
    """The distinct group hashes of each item."""
    groups = hash_values(column, as_text=True)
    return deduplicate_lists(groups) if get_list_sizes(groups).max(initial=0) > 1 else groups


def check_groups_exist(max_groups_per_item: int, column: str, table_label: str) -> None:
    if not max_groups_per_item:
        raise InputError(
            f"The column {column!r} of {table_label} is empty, so {format_option('cap')} would do nothing. "
            "Check it."
        )


def compute_group_set_keys(groups: pa.ListArray) -> np.ndarray:
    """An (items,) key of each item's set of groups, which the searcher caps.

    That is the whole cap if no item has two groups. Otherwise it is a lossless prefilter for the merge.
    """
    lists = as_ragged(groups)
    return np.where(lists.sizes > 0, lists.sum_rows(lists.values), NO_GROUP)
