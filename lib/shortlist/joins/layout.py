"""The schema and rows of the output, in the nested or long layout."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import compute_offsets, get_list_sizes, get_parent_indices, make_list_array
from shortlist.rules.columns import COPIED_COLUMNS


@dataclass(frozen=True)
class OutputLayout:
    is_long: bool
    query_id_field: pa.Field  # The id of the user, or of the query item.
    item_id_field: pa.Field  # The listed item's id. A nested entry calls it `item_id`.
    item_columns: tuple[pa.Field, ...] = ()
    user_columns: tuple[pa.Field, ...] = ()
    marks_fallback: bool = False

    @property
    def entry_type(self) -> pa.StructType:
        """The internal type of a list entry, in which copied columns are numbered."""
        copied = [(COPIED_COLUMNS.get_name(n), field.type) for n, field in enumerate(self.item_columns)]
        return pa.struct([("item_id", self.item_id_field.type), ("score", pa.float64()), *copied])

    @property
    def schema(self) -> pa.Schema:
        item = self.item_id_field if self.is_long else self.item_id_field.with_name("item_id")
        lists = [item, pa.field("score", pa.float64()), *self.item_columns]
        if self.is_long:
            lists.insert(0, pa.field("rank", pa.int32()))
        else:
            lists = [pa.field("recommendations", pa.list_(pa.struct(lists)))]
        fallback_fields = [pa.field("fallback", pa.bool_())] if self.marks_fallback else []
        return pa.schema([self.query_id_field, *lists, *fallback_fields, *self.user_columns])

    def make_rows(self, requests: pa.RecordBatch, lists: pa.ListArray, is_cold: np.ndarray) -> pa.RecordBatch:
        schema = self.schema
        sizes = get_list_sizes(lists)
        entries = lists.flatten()
        fields = [entries.field(field.name) for field in self.entry_type]
        user_columns = [requests["id"], *([pa.array(is_cold)] if self.marks_fallback else [])]
        user_columns += [requests[COPIED_COLUMNS.get_name(n)] for n in range(len(self.user_columns))]
        if self.is_long:
            user_indices = get_parent_indices(sizes)
            ranks = np.arange(1, len(user_indices) + 1) - compute_offsets(sizes)[user_indices]
            fields.insert(0, ranks.astype(np.int32))
            user_columns = [column.take(user_indices) for column in user_columns]
        else:
            entry = schema.field("recommendations").type.value_type
            fields = [make_list_array(sizes, pa.StructArray.from_arrays(fields, fields=list(entry)))]
        return pa.record_batch([user_columns[0], *fields, *user_columns[1:]], schema=schema)
