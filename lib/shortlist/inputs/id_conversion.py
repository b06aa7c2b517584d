"""Conversion of one table's ids to the id type of another."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import flatten_if_list
from shortlist.columnar.ids import as_ids, as_ids_like, compute_keys
from shortlist.columnar.types import is_list
from shortlist.inputs.id_spelling import IdFormat


@dataclass(frozen=True)
class IdConversion:
    """Converts an id column to `target_type` and to the `spelling` of the reference ids."""

    description: str
    target_type: pa.DataType
    spelling: IdFormat | None = None  # None if the column holds the reference ids.
    field: str | None = None  # The struct field with the ids, if the column holds structs.

    def __call__(self, column: pa.Array) -> pa.Array:
        column = column if self.field is None else pc.struct_field(column, [self.field])
        ids = as_ids(column, self.description)
        if self.spelling is None:
            return as_ids_like(ids, self.target_type)
        if ids.type != pa.string():
            return as_ids_like(ids, self.target_type, self.spelling.width)
        encoded = ids.dictionary_encode()  # Convert each distinct id once.
        distinct = self.spelling.restore_text(encoded.dictionary, self.description)
        return as_ids_like(distinct, self.target_type).take(encoded.indices)


@dataclass(frozen=True)
class PairReader:
    """Converts `user` and `item` (an id or a list of ids) to a user `id` and an item `key`."""

    user: IdConversion
    item: IdConversion

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """One row for each pair, with null for an id that is missing or cannot be converted."""
        users = self.user(batch["user"])
        items = self.item(flatten_if_list(batch["item"]))
        if is_list(batch["item"].type):
            users = users.take(pc.list_parent_indices(batch["item"]))
        if pa.types.is_integer(items.type):
            return pa.record_batch({"id": users, "key": items.cast(pa.int64())})
        keys = pa.array(compute_keys(items), mask=items.is_null().to_numpy(zero_copy_only=False))
        return pa.record_batch({"id": users, "key": keys})


def select_unconvertible_ids(batch: pa.RecordBatch, conversion: IdConversion) -> pa.RecordBatch:
    return batch.filter(pc.and_(batch["id"].is_valid(), conversion(batch["id"]).is_null()))


def compute_key_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    return pa.record_batch({"id": compute_keys(batch["id"].drop_null())})
