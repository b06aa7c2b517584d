"""Id types, id hashes, and conversion between id types.

An id is an integer, a decimal with scale 0, or a string. Its *hash* orders rows for sampling. Its *key* is
the int64 that kernels use: the id itself if it is an integer, and otherwise its hash.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import combine_chunks, get_string_buffers
from shortlist.columnar.types import get_portable_type, is_number
from shortlist.errors import InputError
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.xxhash import hash_strings

_WHOLE_NUMBER = r"^\s*\+?(-?)0*(\d{1,38})(\.0*)?\s*$"


def get_id_type(data_type: pa.DataType) -> pa.DataType | None:
    """The type of the ids that a column of this type holds, or None if it cannot hold any."""
    if data_type == pa.float16():
        return None
    data_type = get_portable_type(data_type)
    if pa.types.is_floating(data_type) or (pa.types.is_decimal(data_type) and data_type.scale):
        return pa.int64()
    if is_number(data_type):
        return data_type
    return pa.string() if data_type in (pa.string(), pa.binary()) else None


def as_ids(column: pa.Array, description: str) -> pa.Array:
    """A portable column as ids, converted without loss. `description` names the column in messages."""
    data_type = get_id_type(column.type)
    if column.type == data_type:
        return column
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        limit = 2 ** (np.finfo(column.type.to_pandas_dtype()).nmant + 1)
        if (largest := pc.max(pc.abs(column)).as_py() or 0) >= limit:
            raise InputError(
                f"{description} holds floats as large as {largest:.0f}, and from {limit:,} on a float cannot "
                "tell ids apart. Save the ids as integers or text."
            )
    try:
        return column.cast(data_type)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{description} has values that are neither whole numbers nor text ({error}). Save the ids as "
            "integers or text, or name another column."
        ) from None


def are_comparable(data_type: pa.DataType, target_type: pa.DataType) -> bool:
    """Whether ids of the two types can be joined, and have the same keys, without conversion."""
    return data_type == target_type or (pa.types.is_integer(data_type) and pa.types.is_integer(target_type))


def as_ids_like(ids: pa.Array, target_type: pa.DataType, width: int = 0) -> pa.Array:
    """Convert `ids` to `target_type`, with null where that fails. Numbers are zero-padded to `width`."""
    if are_comparable(ids.type, target_type):
        return ids
    if target_type == pa.string():
        return pc.utf8_lpad(ids.cast(target_type), width, "0")
    if ids.type == pa.string() and not pc.all(pc.match_substring_regex(ids, r"^\d{1,38}$")).as_py():
        ids = pc.if_else(pc.match_substring_regex(ids, _WHOLE_NUMBER), ids, None)
        ids = pc.replace_substring_regex(ids, _WHOLE_NUMBER, r"\1\2")
    return _narrow_integers(ids.cast(pa.decimal128(38, 0)), target_type)


def _narrow_integers(numbers: pa.Array, target_type: pa.DataType) -> pa.Array:
    """Cast decimal `numbers`, with null for those outside the range of `target_type`."""
    if pa.types.is_decimal(target_type):
        bounds = 1 - 10**target_type.precision, 10**target_type.precision - 1
    else:
        bounds = -(2**63), 2**63 - 1
        target_type = pa.int64()
    low, high = (pa.scalar(bound, numbers.type) for bound in bounds)
    is_in_range = pc.and_(pc.greater_equal(numbers, low), pc.less_equal(numbers, high))
    return pc.if_else(is_in_range, numbers, None).cast(target_type)


def compute_hashes(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Spark's ``xxhash64(cast(value as string))``, which does not depend on an integer's width."""
    values = combine_chunks(values)
    data, offsets = get_string_buffers(values if values.type == pa.binary() else values.cast(pa.string()))
    hashes = np.empty(len(values), np.uint64)
    hash_strings(as_readonly_array(data), offsets, hashes)
    return hashes.view(np.int64)


def compute_keys(ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """The (n,) int64 keys of non-null `ids`."""
    if pa.types.is_integer(ids.type):
        return combine_chunks(ids).cast(pa.int64()).to_numpy()
    return compute_hashes(ids)


def compute_tie_ranks(ids: pa.Array) -> np.ndarray:
    """Integers that sort as the ids do."""
    return compute_keys(ids) if pa.types.is_integer(ids.type) else pc.rank(ids).to_numpy().astype(np.int64)


def find_duplicates(ids: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Each `id`, other than null, that appears more than once, with its `count`."""
    ids = ids.drop_null()
    if np.diff(np.sort(compute_keys(ids))).all():
        ids = ids[:0]
    counted = pc.value_counts(ids)
    table = pa.table({"id": counted.field("values"), "count": counted.field("counts")})
    return table.filter(pc.greater(table["count"], 1))
