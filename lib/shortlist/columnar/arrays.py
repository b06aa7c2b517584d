"""Conversion between Arrow columns and NumPy arrays, zero-copy where possible."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Batches = Iterator[pa.RecordBatch]


def combine_chunks(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column as one array. It is copied only if it has several chunks."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def as_single_batch(table: pa.Table) -> pa.RecordBatch:
    return pa.record_batch([combine_chunks(column) for column in table.columns], schema=table.schema)


def as_lists(matrix: np.ndarray) -> pa.ListArray:
    """An (n, d) matrix as variable-size lists, which Spark accepts."""
    return make_list_array(np.full(len(matrix), matrix.shape[1]), matrix.reshape(-1))


def take_rows(batch: pa.RecordBatch, indices: np.ndarray) -> pa.RecordBatch:
    """Like `batch.take`, which gathers a list's values one by one. Vectors are copied whole here."""

    def take_column(column: pa.Array) -> pa.Array:
        is_float_list = column.type in (pa.list_(pa.float32()), pa.list_(pa.float64()))
        if is_float_list and len(column) and not (column.null_count or column.values.null_count):
            sizes = np.diff(column.offsets.to_numpy())
            if (sizes == sizes[0]).all():
                return as_lists(column.flatten().to_numpy().reshape(len(column), sizes[0])[indices])
        return column.take(indices)

    return pa.record_batch([*map(take_column, batch.columns)], schema=batch.schema)


def compute_offsets(sizes: np.ndarray) -> np.ndarray:
    """The (n + 1,) offsets of lists with `sizes` (n,)."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def make_list_array(
    sizes: np.ndarray, values: np.ndarray | pa.Array, mask: pa.Array | None = None
) -> pa.ListArray:
    """Split flat `values` into lists of `sizes` (n,). Lists where `mask` is true are null."""
    return pa.ListArray.from_arrays(pa.array(compute_offsets(sizes), pa.int32()), values, mask=mask)


def get_list_sizes(lists: pa.Array) -> np.ndarray:
    """The length of each list, and 0 for a null."""
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def get_parent_indices(sizes: np.ndarray) -> np.ndarray:
    """The list index of each flattened value, for lists with `sizes` (n,)."""
    return np.repeat(np.arange(len(sizes)), sizes)


def compute_list_indices(sizes: np.ndarray) -> np.ndarray:
    """The index of each flattened value within its list, for lists with `sizes` (n,)."""
    return np.arange(sizes.sum()) - np.repeat(compute_offsets(sizes)[:-1], sizes)


def flatten_if_list(column: pa.Array) -> pa.Array:
    return column.flatten() if pa.types.is_list(column.type) else column


def as_numpy_mask(flags: pa.Array) -> np.ndarray:
    """A boolean column in NumPy, with False for null."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def encode_blobs(matrix: np.ndarray, bounds: np.ndarray) -> pa.Array:
    """One binary value per row range `bounds[i]:bounds[i + 1]` of `matrix` (n, d), without a copy."""
    offsets = pa.array(bounds * matrix.shape[1] * matrix.itemsize, pa.int32())
    data = pa.py_buffer(np.ascontiguousarray(matrix).reshape(-1))
    return pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, offsets.buffers()[1], data])


def get_string_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """All the bytes of a string or binary column, and each value's offset in them."""
    _, offsets, data = strings.buffers()
    if not len(strings):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    bounds = np.frombuffer(offsets, np.int32, len(strings) + 1, 4 * strings.offset).astype(np.int64)
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def decode_blobs(blobs: pa.Array, dtype: str, width: int) -> tuple[np.ndarray, np.ndarray]:
    """A read-only (n, width) view of all rows in `blobs`, and the row offset of each blob."""
    data, offsets = get_string_buffers(blobs)
    return data.view(dtype).reshape(-1, width), offsets // (width * np.dtype(dtype).itemsize)


def find_run_bounds(values: np.ndarray | pa.Array) -> np.ndarray:
    """The start index of each run of equal `values` (n,), followed by n."""
    values = pa.array(values)
    changes = np.flatnonzero(pc.not_equal(values[1:], values[:-1])) + 1
    return np.concatenate([[0], changes, [len(values)]]) if len(values) else np.zeros(1, np.int64)


def find_in_sorted(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """The index of each of `values` (n,) in `sorted_values` (m,), or -1 if it is absent."""
    if not len(sorted_values):
        return np.full(len(values), -1)
    indices = np.searchsorted(sorted_values, values)
    return np.where(sorted_values.take(indices, mode="clip") == values, indices, -1)


def with_columns(batch: pa.RecordBatch, /, **columns: pa.Array | np.ndarray) -> pa.RecordBatch:
    """The batch with these columns added or replaced."""
    return pa.record_batch(dict(zip(batch.schema.names, batch.columns, strict=True)) | columns)
