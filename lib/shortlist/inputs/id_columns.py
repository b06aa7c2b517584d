"""Reference ids, of the users or the items, and conversion of other tables' ids to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import as_numpy_mask, combine_chunks, with_columns
from shortlist.columnar.ids import are_comparable, as_ids_like, get_id_type
from shortlist.columnar.types import get_portable_type
from shortlist.columnar.values import get_element_type
from shortlist.dataflow.frame import Frame, FrameProfile, collect_table
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import MapBatches
from shortlist.errors import InputError
from shortlist.inputs.id_conversion import IdConversion
from shortlist.inputs.id_spelling import IdFormat, find_rounded_numbers, select_examples
from shortlist.inputs.validation import MAX_EXAMPLE_COUNT
from shortlist.storage.formats.text_types import is_id_name


@dataclass(frozen=True)
class IdColumn:
    label: str  # Describes the table in messages.
    name: str | None  # The column name to look for in other tables.
    type: pa.DataType
    scan_ids: Callable[[], Frame]  # Returns a frame with the column `id`.
    array: pa.Array | None = None  # All of the ids, if the driver holds them.

    def make_conversion(self, table: Table, column: str, field: str | None = None) -> IdConversion:
        """The conversion of `column` of `table`, or of its struct `field`, to these ids."""
        native = make_native_id_conversion(table, column, field)
        spelling = self._spelling if self.type == pa.string() else IdFormat()
        if spelling.width < 0 and native.target_type != pa.string():
            raise InputError(
                f"{native.description} holds numbers, but the ids of {self.label} are text in which only "
                "some numbers have leading zeros. Save that column as text, spelt the same way."
            )
        if are_comparable(native.target_type, self.type):
            return replace(native, spelling=spelling)
        target_type = pa.int64() if pa.types.is_integer(self.type) else self.type
        return replace(native, target_type=target_type, spelling=spelling)

    def check_rounding(self, sample: pa.Array, conversion: IdConversion) -> None:
        """Raise InputError if `sample`, converted ids of another table, has numbers that were rounded."""
        if not pa.types.is_integer(sample.type):
            sample = as_ids_like(sample, pa.int64())
        if not len(rounded := find_rounded_numbers(sample)):
            return
        if 2 * len(self.filter_known_ids(as_ids_like(rounded, self.type).drop_null())) >= len(rounded):
            return
        # An unknown round number, such as a sentinel, is harmless unless some id could have become it.
        select = partial(_select_near, numbers=np.sort(rounded.to_numpy()))
        if len(nearby := self.scan_ids().map(MapBatches(select), pa.schema({"id": pa.int64()})).head(1)):
            raise InputError(
                f"{conversion.description} has ids such as {rounded[0].as_py()}, which a spreadsheet has "
                f"rounded: {self.label} has ids such as {nearby['id'][0].as_py()}. Export the table again "
                "with this column as text."
            )

    def filter_known_ids(self, ids: pa.Array) -> pa.Array:
        """The subset of a few distinct `ids` that this column contains."""
        if self.array is not None:
            return _filter_ids(pa.record_batch({"id": self.array}), ids)["id"]
        found = self.scan_ids().map(MapBatches(partial(_filter_ids, ids=ids)), pa.schema({"id": self.type}))
        return combine_chunks(collect_table(found)["id"])

    @cached_property
    def _spelling(self) -> IdFormat:
        if self.array is not None:
            examples = select_examples(self.array)
        else:
            frame = self.scan_ids().map(MapBatches(_select_examples), pa.schema({"id": pa.string()}))
            examples = combine_chunks(collect_table(frame)["id"])
        spelling = IdFormat.from_examples(examples)
        if not spelling.aliases:
            return spelling
        ids = self.filter_known_ids(pa.array(spelling.aliases)).to_pylist()
        return replace(spelling, aliases=tuple({*spelling.aliases} - {*ids}))


def _select_examples(batch: pa.RecordBatch) -> pa.RecordBatch:
    return pa.record_batch({"id": select_examples(batch["id"].drop_null())})


def _select_near(batch: pa.RecordBatch, numbers: np.ndarray) -> pa.RecordBatch:
    """The ids that equal one of the sorted `numbers` in their first 6 significant digits."""
    ids = as_ids_like(batch["id"], pa.int64()).drop_null().cast(pa.int64()).to_numpy()
    lower, upper = (np.searchsorted(numbers, ids * factor) for factor in (1 - 1e-5, 1 + 1e-5))
    return pa.record_batch({"id": ids[lower < upper]})


def _filter_ids(batch: pa.RecordBatch, ids: pa.Array) -> pa.RecordBatch:
    return batch.select(["id"]).filter(as_numpy_mask(pc.is_in(batch["id"], ids)))


def scan_with_ids(
    table: Table, id_name: str, extra_columns: Mapping[str, str], reference: IdColumn | None = None
) -> Frame:
    """Scan column `id_name` as `id`, converted to match `reference`, and `extra_columns` under new names."""
    if reference is None:
        conversion = make_native_id_conversion(table, id_name)
    else:
        _check_header(table, id_name, reference)
        conversion = reference.make_conversion(table, id_name)
    frame = table.scan({"id": id_name, **extra_columns})
    may_change_spelling = reference is not None and conversion.target_type == pa.string()
    if frame.schema.field("id").type == conversion.target_type and not may_change_spelling:
        return frame
    schema = frame.schema.set(0, pa.field("id", conversion.target_type))
    return frame.map(MapBatches(partial(_convert_ids, conversion=conversion)), schema)


def _check_header(table: Table, id_name: str, reference: IdColumn) -> None:
    """Raise InputError if the name of a text file's only column is one of the `reference` ids."""
    is_single_text_column = table.files and table.files.text_forms and len(table.schema) == 1
    may_be_id = is_single_text_column and reference.type == pa.string() and not is_id_name(id_name)
    if may_be_id and len(reference.filter_known_ids(pa.array([id_name]))):
        raise InputError(
            f"The first line of {table.label}, {id_name!r}, is an id of {reference.label}. Add a header line."
        )


def make_native_id_conversion(table: Table, column: str, field: str | None = None) -> IdConversion:
    """The conversion of `column`, which holds ids or lists of ids or structs, to its natural id type."""
    data_type = get_element_type(get_portable_type(table.schema.field(column).type))
    id_type = get_id_type(data_type if field is None else data_type.field(field).type)
    return IdConversion(f"The column {column!r} of {table.label}", id_type, field=field)


def _convert_ids(batch: pa.RecordBatch, conversion: IdConversion) -> pa.RecordBatch:
    return with_columns(batch, id=conversion(batch["id"]))


def check_no_duplicate_ids(profile: FrameProfile, label: str, where_option: str | None = None) -> None:
    if profile.duplicate_count:
        rows = profile.duplicates.sort_by("id")[:MAX_EXAMPLE_COUNT].to_pylist()
        examples = ", ".join(f"{row['id']} ({row['count']} times)" for row in rows)
        hint = f" If the table holds several dates or models, choose one with {where_option}."
        raise InputError(
            f"Ids are repeated in {label} ({profile.duplicate_count:,} in all), such as {examples}. Keep "
            f"one row for each id.{hint if where_option else ''}"
        )
