"""Portable types: the column types that every engine and table format supports."""

import uuid

import pyarrow as pa

from shortlist.columnar.arrays import compute_offsets, get_list_sizes

_PORTABLE_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),  # As Spark reads it.
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_list(data_type: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    return isinstance(data_type, lists) and not pa.types.is_map(data_type)


def is_number(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)


def get_portable_type(data_type: pa.DataType) -> pa.DataType:
    if isinstance(data_type, pa.BaseExtensionType):
        return pa.string() if _is_uuid(data_type) else get_portable_type(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return get_portable_type(data_type.value_type)
    if pa.types.is_map(data_type):
        return pa.map_(get_portable_type(data_type.key_type), get_portable_type(data_type.item_type))
    if is_list(data_type):
        return pa.list_(get_portable_type(data_type.value_type))
    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, get_portable_type(field.type)) for field in data_type])
    if is_text(data_type) or pa.types.is_null(data_type) or pa.types.is_time(data_type):
        return pa.string()
    if data_type in (pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(data_type):
        return pa.binary()
    if pa.types.is_timestamp(data_type):
        return pa.timestamp("us", data_type.tz and "UTC")
    if pa.types.is_decimal(data_type):
        precision = data_type.precision
        return pa.decimal128(precision, data_type.scale) if precision <= 38 else pa.float64()
    return pa.int64() if pa.types.is_duration(data_type) else _PORTABLE_TYPES.get(data_type, data_type)


def cast_to_portable(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Cast to the portable type `target`. A cast that would change a number raises `ArrowInvalid`."""
    if array.type == target:
        return array
    if isinstance(array.type, pa.BaseExtensionType):
        if not _is_uuid(array.type):
            return cast_to_portable(array.storage, target)
        return pa.array([raw and str(uuid.UUID(bytes=raw)) for raw in array.storage.to_pylist()], target)
    if pa.types.is_dictionary(array.type):
        return cast_to_portable(array.dictionary_decode(), target)
    nulls = array.is_null() if array.null_count else None
    if is_list(array.type) and is_list(target):
        offsets = pa.array(compute_offsets(get_list_sizes(array)), pa.int32())
        values = cast_to_portable(array.flatten(), target.value_type)
        return pa.ListArray.from_arrays(offsets, values, target, mask=nulls)
    if pa.types.is_map(array.type) and pa.types.is_map(target):
        entries = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
        offsets = pa.array(compute_offsets(get_list_sizes(entries)), pa.int32())
        keys, items = map(cast_to_portable, entries.flatten().flatten(), (target.key_type, target.item_type))
        return pa.MapArray.from_arrays(offsets, keys, items, target, mask=nulls)
    if all(map(pa.types.is_struct, (array.type, target))) and array.type.names == target.names != []:
        children = list(map(cast_to_portable, array.flatten(), (field.type for field in target)))
        return pa.StructArray.from_arrays(children, fields=list(target), mask=nulls)
    return array.cast(target, safe=not pa.types.is_timestamp(target))  # Drops nanoseconds, as Spark does.


def conform_to_schema(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The schema's columns, in its order and of its types. One that the batch lacks is null."""
    names = set(batch.schema.names)
    columns = [
        cast_to_portable(batch[field.name], field.type)
        if field.name in names
        else pa.nulls(len(batch), field.type)
        for field in schema
    ]
    return pa.record_batch(columns, schema=schema)


def format_type(data_type: pa.DataType) -> str:
    """The type as Spark SQL writes it. Published records and messages use these names."""
    if is_list(data_type):
        return f"array<{format_type(data_type.value_type)}>"
    if pa.types.is_struct(data_type):
        return f"struct<{','.join(f'{field.name}:{format_type(field.type)}' for field in data_type)}>"
    if pa.types.is_decimal(data_type):
        return f"decimal({data_type.precision},{data_type.scale})"
    names = {"int8": "tinyint", "int16": "smallint", "int32": "int", "int64": "bigint", "bool": "boolean"}
    names |= {"date32[day]": "date", "halffloat": "float16"}
    return "string" if is_text(data_type) else names.get(str(data_type), str(data_type))


def _is_uuid(data_type: pa.BaseExtensionType) -> bool:
    return bool(data_type.extension_name == "arrow.uuid")
