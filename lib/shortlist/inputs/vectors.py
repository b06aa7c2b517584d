"""Decodes vectors of any supported column type into a matrix, with a reason for each invalid row.

A batch has the column `vector`, or one column per dimension: `vector_0`, `vector_1` and so on.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import (
    as_numpy_mask,
    compute_list_indices,
    compute_offsets,
    get_list_sizes,
    get_parent_indices,
    get_string_buffers,
    make_list_array,
)
from shortlist.columnar.types import is_list, is_number, is_text
from shortlist.columnar.values import parse_numbers
from shortlist.limits import MAX_MAGNITUDE

_ML_FIELDS = ["type", "size", "indices", "values"]
_DECIMAL_COMMA_VECTOR = r"^\[?\s*-?\d+(,\d+)?([eE][-+]?\d+)?(\s+-?\d+(,\d+)?([eE][-+]?\d+)?)+\s*\]?$"


def get_nesting_depth(data_type: pa.DataType) -> int | None:
    """The list depth of a type's numbers: 1 for a vector, 2 for a list of vectors, None if it has none."""
    depth, leaf_type = _unwrap_type(data_type)
    return depth if is_number(leaf_type) else None


def get_number_type(data_type: pa.DataType) -> pa.DataType:
    """The type of the numbers in a vector column. Text is parsed as float64."""
    leaf_type = _unwrap_type(data_type)[1]
    return leaf_type if is_number(leaf_type) else pa.float64()


def _unwrap_type(data_type: pa.DataType, depth: int = 0) -> tuple[int, pa.DataType]:
    """The list depth and the leaf type, ignoring extension types and wrapper structs."""
    if isinstance(data_type, pa.BaseExtensionType):
        return _unwrap_type(data_type.storage_type, depth)
    if pa.types.is_struct(data_type):
        if data_type.names == _ML_FIELDS:
            return depth + 1, pa.float64()
        if (index := _find_payload_field(data_type)) is not None:
            return _unwrap_type(data_type[index].type, depth)
    return _unwrap_type(data_type.value_type, depth + 1) if is_list(data_type) else (depth, data_type)


def _find_payload_field(data_type: pa.StructType) -> int | None:
    """The index of the field that a struct wraps, as in a BigQuery list or a Spark NLP annotation."""
    if data_type.num_fields == 1:
        return 0
    indices = [index for index, field in enumerate(data_type) if get_nesting_depth(field.type)]
    return indices[0] if len(indices) == 1 else None


def is_vector_column(name: str) -> bool:
    return name.partition("_")[0] == "vector"


def parse_vector_text(text: pa.Array) -> pa.ListArray:
    """Vectors written as JSON, as NumPy or PostgreSQL prints them, or as bare separated numbers."""
    # Python reprs, such as `[np.float64(0.5)]`, `array([0.5], dtype=float32)` and `tensor([0.5])`.
    if (get_string_buffers(text)[0] == ord("(")).any():
        text = pc.replace_substring_regex(text, r"(?:np|numpy)\.\w+\(([^()]*)\)", r"\1")
        text = pc.replace_substring_regex(text, r"^(?:array|tensor)\((\[[^\]]*\])[^\[\]]*\)$", r"\1")
    has_decimal_commas = pc.match_substring_regex(text, _DECIMAL_COMMA_VECTOR)
    if pc.any(has_decimal_commas).as_py():
        text = pc.if_else(has_decimal_commas, pc.replace_substring(text, ",", "."), text)
    is_truncated = pc.and_not(pc.starts_with(text, "["), pc.match_substring(text, "]"))
    if pc.any(is_truncated).as_py():
        text = pc.if_else(is_truncated, "truncated", text)
    spaced = pc.replace_substring(pc.ascii_trim(text, "[]{}() \t\r\n"), ",", " ")
    words = pc.ascii_split_whitespace(spaced)
    return _replace_values(words, parse_numbers(words.flatten()))


def _replace_values(lists: pa.Array, values: pa.Array) -> pa.ListArray:
    return make_list_array(get_list_sizes(lists), values, lists.is_null() if lists.null_count else None)


def _unwrap_vectors(array: pa.Array) -> pa.Array:
    """Convert text, structs and Spark ML vectors to plain lists of numbers."""
    if is_text(array.type):
        return parse_vector_text(array)
    if pa.types.is_struct(array.type):
        if array.type.names == _ML_FIELDS:
            return _densify_ml_vectors(*array.flatten())
        return _unwrap_vectors(array.flatten()[_find_payload_field(array.type)])
    if is_list(array.type) and not is_number(array.type.value_type):
        convert = parse_numbers if is_text(array.type.value_type) else _unwrap_vectors
        return _replace_values(array, convert(array.flatten()))
    return array


def _densify_ml_vectors(codes: pa.Array, sizes: pa.Array, indices: pa.Array, values: pa.Array) -> pa.Array:
    """Dense lists from the fields of Spark ML vectors. The type code 0 denotes a sparse vector."""
    is_sparse = as_numpy_mask(pc.equal(codes, 0))
    if not is_sparse.any():
        return values
    value_counts = get_list_sizes(values)
    lengths = np.where(is_sparse, sizes.fill_null(0).to_numpy(), value_counts)
    rows = get_parent_indices(value_counts)
    columns = compute_list_indices(value_counts)
    columns[is_sparse[rows]] = indices.filter(is_sparse).flatten().to_numpy()
    dense = np.zeros(lengths.sum())
    dense[compute_offsets(lengths)[rows] + columns] = values.flatten().to_numpy(zero_copy_only=False)
    return make_list_array(lengths, dense, values.is_null())


def _stack_dimension_columns(columns: list[pa.Array]) -> pa.ListArray:
    numbers = [
        parse_numbers(pc.replace_substring(column, ",", ".")) if is_text(column.type) else column
        for column in columns
    ]
    is_float32 = all(column.type == pa.float32() for column in numbers)
    matrix = np.empty((len(numbers), len(numbers[0])), np.float32 if is_float32 else np.float64)
    for row, column in zip(matrix, numbers, strict=True):
        row[:] = column.to_numpy(zero_copy_only=False)
    nulls = None
    if any(column.null_count for column in numbers):
        nulls = np.column_stack([as_numpy_mask(column.is_null()) for column in numbers]).ravel()
    return make_list_array(np.full(matrix.shape[1], len(matrix)), pa.array(matrix.T.ravel(), mask=nulls))


def _extract_vector_lists(batch: pa.RecordBatch) -> tuple[pa.Array, pa.Array | None]:
    """One list per vector and, if the column holds lists of vectors, that column."""
    if "vector" not in batch.schema.names:
        columns = [batch[name] for name in batch.schema.names if is_vector_column(name)]
        return _stack_dimension_columns(columns), None
    lists = _unwrap_vectors(batch["vector"])
    return (lists.flatten(), lists) if is_list(lists.type.value_type) else (lists, None)


def get_vector_lengths(batch: pa.RecordBatch) -> np.ndarray:
    return get_list_sizes(_extract_vector_lists(batch)[0])


class DecodedVectors(NamedTuple):
    vectors: np.ndarray  # (counts.sum(), dimension): the vectors of the valid rows, in row order.
    counts: np.ndarray  # (row_count,): vectors per row, and 0 for an invalid row.
    reject_reasons: np.ndarray | None  # (row_count,), with None for a valid row. None if all rows are valid.


def decode_vectors(
    batch: pa.RecordBatch, dimension: int, dtype: str, is_multi_vector: bool = False
) -> DecodedVectors:
    """Decode and validate a batch with `id` and vectors. `is_multi_vector` allows any number per row."""
    lists, rows = _extract_vector_lists(batch)
    values = lists.flatten()
    sizes = get_list_sizes(lists)
    numbers = values.cast(pa.float64()) if pa.types.is_decimal(values.type) else values
    numbers = numbers.to_numpy(zero_copy_only=False)
    counts = np.ones(len(batch), np.int64) if rows is None else get_list_sizes(rows).astype(np.int64)
    if (
        (sizes == dimension).all()
        and not (batch["id"].null_count or (rows is not None and rows.null_count))
        and (is_multi_vector or (counts == 1).all())
        and float(numbers.min(initial=0)) >= -MAX_MAGNITUDE
        and float(numbers.max(initial=0)) <= MAX_MAGNITUDE
    ):
        return DecodedVectors(numbers.reshape(len(lists), dimension).astype(dtype, copy=False), counts, None)

    # A later assignment overwrites an earlier one, so reasons are in ascending precedence.
    reasons = np.full(len(batch), None, object)
    row_indices = get_parent_indices(counts)
    value_rows = np.repeat(row_indices, sizes)
    reasons[row_indices[sizes != dimension]] = f"length other than {dimension}"
    if not is_multi_vector:
        reasons[counts > 1] = "several vectors"
        reasons[counts == 0] = "empty vector"
    nulls = as_numpy_mask(values.is_null())
    is_text_form = any(is_text(field.type) for field in batch.schema if is_vector_column(field.name))
    reasons[value_rows[np.abs(numbers) > np.float64(MAX_MAGNITUDE)]] = f"value beyond {MAX_MAGNITUDE:g}"
    reasons[value_rows[nulls]] = "text that is not a number" if is_text_form else "null value"
    reasons[value_rows[np.isinf(numbers)]] = "infinite value"
    reasons[value_rows[np.isnan(numbers) & ~nulls]] = "NaN value"
    reasons[row_indices[sizes == 0]] = "empty vector"
    reasons[row_indices[as_numpy_mask(lists.is_null())]] = "null vector"
    if rows is not None:
        reasons[as_numpy_mask(rows.is_null())] = "null vector"
    reasons[as_numpy_mask(batch["id"].is_null())] = "null id"
    valid = ~reasons.astype(bool)
    vectors = numbers[valid[value_rows]].reshape(-1, dimension).astype(dtype)
    return DecodedVectors(vectors, counts * valid, reasons)
