"""`--max-lists-per-item` and `--max-lists-column`: each item's limit on the number of lists that it is in."""

import numpy as np
import pyarrow as pa

from shortlist.columnar.types import format_type, is_number
from shortlist.columnar.values import parse_numbers
from shortlist.dataflow.table import Table
from shortlist.errors import InputError, format_option
from shortlist.inputs.columns import resolve_column
from shortlist.rules.columns import LIST_LIMIT

_NO_LIMIT = 2**62  # Exact as a float64, and within int64.


def resolve_limit_column(table: Table, name: str) -> str:
    name = resolve_column(table, name, "max_lists_column")
    data_type = table.schema.field(name).type
    if pa.types.is_nested(data_type) or pa.types.is_boolean(data_type) or pa.types.is_temporal(data_type):
        raise InputError(
            f"The column {name!r} of {table.label} is {format_type(data_type)}, but "
            f"{format_option('max_lists_column')} needs whole numbers. Name another column."
        )
    return name


def compute_limits(items: pa.RecordBatch, max_lists: int | None) -> np.ndarray:
    """The (items,) lower of `max_lists` and the column `LIST_LIMIT`, either of which may be absent."""
    upper_bound = min(max_lists or _NO_LIMIT, _NO_LIMIT)
    if LIST_LIMIT not in items.schema.names:
        return np.full(len(items), upper_bound)
    column = items[LIST_LIMIT]
    if is_number(column.type):
        numbers = column.cast(pa.float64(), safe=False)
    else:
        numbers = parse_numbers(column.cast(pa.string()))
    limits = numbers.to_numpy(zero_copy_only=False)
    if len(invalid := np.flatnonzero(~((limits >= 0) & (limits == np.floor(limits))))):
        raise InputError(
            f"{format_option('max_lists_column')} needs whole numbers from 0, but item "
            f"{items['item_id'][invalid[0]].as_py()} has {column[invalid[0]].as_py()!r} (invalid values: "
            f"{len(invalid):,}). Correct them, or drop those items with {format_option('item_filter')}."
        )
    return np.minimum(limits, upper_bound).astype(np.int64)
