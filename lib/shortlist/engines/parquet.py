"""The choice of Parquet encodings, which both engines share."""

from collections.abc import Iterable, Iterator

import pyarrow as pa


def list_parquet_leaves(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[tuple[str, pa.DataType]]:
    """Yield the Parquet column path and the type of each leaf, except map keys."""
    for field in fields:
        path = prefix + field.name
        if pa.types.is_map(field.type):
            yield from list_parquet_leaves([pa.field("key_value.value", field.type.item_type)], f"{path}.")
        elif pa.types.is_list(field.type):
            yield from list_parquet_leaves([pa.field("list.element", field.type.value_type)], f"{path}.")
        elif pa.types.is_struct(field.type):
            yield from list_parquet_leaves(field.type, f"{path}.")
        else:
            yield path, field.type


def is_dictionary_encoded(data_type: pa.DataType) -> bool:
    """Scores and vectors seldom repeat, so a dictionary or compression wastes time on them."""
    return not (pa.types.is_floating(data_type) or pa.types.is_binary(data_type))
