"""Finds the lists that differ between two outputs. Only an id and a 64-bit digest per list are shuffled."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import (
    Batches,
    as_numpy_mask,
    compute_list_indices,
    compute_offsets,
    find_run_bounds,
    get_list_sizes,
    get_parent_indices,
)
from shortlist.columnar.ids import compute_hashes
from shortlist.columnar.types import conform_to_schema
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.tasks import MapBatches, TaskCounters, TaskOutputs

CHANGE_TYPE = "change_type"
_CHANGE_TYPES = ("insert", "update", "delete")
_OLD, _NEW, _CARRIED, _CARRIED_INSERT = range(4)  # The values of a digest row's `source`.
_NULL_HASH = np.uint64(0x6A09E667F3BCC908)


def find_changed_ids(new_rows: Frame, old_rows: Frame | None, carried: Frame | None) -> Frame:
    """Return the id and `change_type` of each changed list. The counters have each type's count.

    The first column of every frame is the id of the list. Each id of `carried`, whose second column is a
    `change_type`, is included even if its list is unchanged.
    """
    id_field = new_rows.schema.field(0)
    schema = pa.schema({"id": id_field.type, "source": pa.int32(), "digest": pa.int64()})
    inputs: list[tuple[Frame | None, Callable[[pa.RecordBatch], pa.RecordBatch]]] = [
        (new_rows, partial(_compute_digests, source=_NEW)),
        (old_rows, partial(_compute_digests, source=_OLD)),
        (carried, _mark_carried),
    ]
    digests: Sequence[Frame] = [
        rows.map(MapBatches(function), schema) for rows, function in inputs if rows is not None
    ]
    groups = reduce(lambda left, right: left.union(right), digests).group_by("id")
    changes = pa.schema([id_field, (CHANGE_TYPE, pa.string())])
    return groups.map(partial(_classify_groups, schema=changes), changes, has_counters=True)


def make_delete_rows(changed_ids: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    return conform_to_schema(changed_ids.filter(pc.equal(changed_ids[CHANGE_TYPE], "delete")), schema)


def _compute_digests(rows: pa.RecordBatch, source: int) -> pa.RecordBatch:
    """A list's digest is the sum of its rows' hashes, so the rows of the long layout may be in any order."""
    ids = rows.column(0)
    starts = find_run_bounds(ids)[:-1]
    digests = np.add.reduceat(_hash_values(rows.to_struct_array()), starts)
    return pa.record_batch(
        {"id": ids.take(starts), "source": np.full(len(starts), source), "digest": digests.view(np.int64)}
    )


def _mark_carried(changes: pa.RecordBatch) -> pa.RecordBatch:
    sources = pc.if_else(pc.equal(changes.column(1), "insert"), _CARRIED_INSERT, _CARRIED)
    return pa.record_batch({"id": changes.column(0), "source": sources})


def _classify_groups(batches: Batches, schema: pa.Schema) -> TaskOutputs:
    counters = TaskCounters()
    for groups in batches:
        cells = (groups["source"].flatten().to_numpy(), get_parent_indices(get_list_sizes(groups["source"])))
        is_present = np.zeros((_CARRIED_INSERT + 1, len(groups)), bool)
        is_present[cells] = True
        digests = np.zeros(is_present.shape, np.int64)
        np.add.at(digests, cells, groups["digest"].flatten().fill_null(0).to_numpy())
        is_insert = ~is_present[_OLD] | is_present[_CARRIED_INSERT]
        is_changed = is_insert | is_present[_CARRIED] | ~is_present[_NEW] | (digests[_OLD] != digests[_NEW])
        types = np.select([~is_present[_NEW], is_insert], [2, 0], 1)[is_changed]  # In `_CHANGE_TYPES`.
        counters.counts.update(
            dict(zip(_CHANGE_TYPES, np.bincount(types, minlength=3).tolist(), strict=True))
        )
        yield pa.record_batch([groups["id"].filter(is_changed), pa.array(_CHANGE_TYPES).take(types)], schema)
    yield counters


def _hash_values(values: pa.Array) -> np.ndarray:
    """Return (n,) uint64 hashes of values of any portable type."""
    data_type = values.type
    if pa.types.is_map(data_type):
        return _hash_values(values.cast(pa.list_(pa.struct([data_type.key_field, data_type.item_field]))))
    if pa.types.is_struct(data_type):
        hashes = np.zeros(len(values), np.uint64)
        for child in values.flatten():
            hashes = mix_bits(hashes) ^ _hash_values(child)
    elif pa.types.is_list(data_type):
        sizes = get_list_sizes(values)
        entries = mix_bits(_hash_values(values.flatten()) + compute_list_indices(sizes).astype(np.uint64))
        hashes = np.diff(np.insert(np.cumsum(entries), 0, 0)[compute_offsets(sizes)])
    elif pa.types.is_floating(data_type):
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        hashes = np.where(np.isnan(numbers), np.nan, numbers).view(np.uint64)  # NaN has many bit patterns.
    elif pa.types.is_integer(data_type) or pa.types.is_timestamp(data_type):
        hashes = values.cast(pa.int64()).fill_null(0).to_numpy().view(np.uint64)
    else:
        hashes = compute_hashes(values).view(np.uint64)
    hashes = mix_bits(hashes)
    return np.where(as_numpy_mask(values.is_null()), _NULL_HASH, hashes) if values.null_count else hashes


def mix_bits(values: np.ndarray) -> np.ndarray:
    """SplitMix64 of 64-bit integers: a bijection in which every input bit affects every output bit."""
    bits = values.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (bits ^ bits >> np.uint64(31)).view(values.dtype)
