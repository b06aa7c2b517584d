"""The values that `--match` and `--cap-by` compare. Equal values become the same hash."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import as_numpy_mask, get_list_sizes, get_parent_indices, make_list_array
from shortlist.columnar.ids import compute_hashes
from shortlist.columnar.types import is_list

HASH_LIST_TYPE = pa.list_(pa.int64())

# Replacements that give numbers, booleans and dates one canonical text form.
_NORMALIZATIONS = {
    r"^\s*\+?(-?)0*(\d+)(?:(\.\d*[1-9])0*|\.0*)?\s*$": r"\1\2\3",
    r"^(?i)true$": "1",
    r"^(?i)false$": "0",
    r"^(\d{4}-\d\d-\d\d)[ T]00:00:00(\.0*)?Z?$": r"\1",
}


def get_element_type(data_type: pa.DataType) -> pa.DataType:
    """The value type of a list type, or a scalar type itself."""
    return data_type.value_type if is_list(data_type) else data_type


def hash_values(column: pa.Array, as_text: bool) -> pa.ListArray:
    """The hashes of each row's values, without nulls and NaNs.

    With `as_text`, "01" and "1" differ. Otherwise 1, 1.0, "01" and true are all equal.
    """
    sizes = np.ones(len(column), np.int64)
    values = column
    if is_list(column.type):
        sizes = get_list_sizes(column)
        values = column.flatten()
    missing = as_numpy_mask(pc.is_null(values, nan_is_null=True))
    if missing.any():
        sizes = np.bincount(get_parent_indices(sizes)[~missing], minlength=len(column))
        values = values.filter(~missing)
    encoded = values.dictionary_encode()
    hashes = compute_hashes(_normalize_values(encoded.dictionary, as_text))
    return make_list_array(sizes, hashes[encoded.indices.to_numpy()])


def _normalize_values(values: pa.Array, as_text: bool) -> pa.Array:
    if as_text or values.type == pa.binary():
        return values
    text = values.cast(pa.string())
    if pa.types.is_floating(values.type):  # Large floats would be written with an exponent.
        is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
        numbers = pc.if_else(is_whole, values, 0).cast(pa.int64(), safe=False)
        text = pc.if_else(is_whole, numbers.cast(pa.string()), text)
    for pattern, replacement in _NORMALIZATIONS.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def deduplicate_lists(lists: pa.ListArray) -> pa.ListArray:
    """Sort each list, and remove its duplicates."""
    parent_indices = get_parent_indices(get_list_sizes(lists))
    values = lists.flatten().to_numpy()
    values = values[np.lexsort((values, parent_indices))]
    is_first = np.ones(len(values), bool)
    is_first[1:] = (values[1:] != values[:-1]) | (parent_indices[1:] != parent_indices[:-1])
    return make_list_array(np.bincount(parent_indices[is_first], minlength=len(lists)), values[is_first])


_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"


def parse_numbers(text: pa.Array) -> pa.Array:
    """Doubles, and null for what is not a number."""
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        text = pc.replace_substring(pc.utf8_trim_whitespace(text), "\N{MINUS SIGN}", "-")
        return pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())
