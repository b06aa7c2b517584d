"""Selects the vector column of an embedding table: by option, or else by type and name."""

import re
from collections.abc import Collection
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import get_list_sizes
from shortlist.columnar.types import format_type, get_portable_type, is_number, is_text
from shortlist.columnar.values import parse_numbers
from shortlist.dataflow.table import Table
from shortlist.errors import InputError, format_option
from shortlist.inputs.columns import has_column, peek_columns, require_single_column, resolve_column
from shortlist.inputs.vectors import get_nesting_depth, get_number_type, parse_vector_text
from shortlist.storage.formats.text_types import split_words

# One number, such as 1,5 or 1.250,5, and not two.
_DECIMAL_COMMA = r"(?i)^\s*-?\d+([.\p{Zs}]\d{3})*(,\d+)?(e[-+]?\d+)?\s*$"
_VECTOR_WORDS = {"vector", "vectors", "vec", "embedding", "embeddings", "emb", "features", "factors", "dim"}
_ENCODING_WORDS = {"v", "blob", "bytes", "bin", "binary", "b", "base", "json", "str", "text", "raw"}


def select_vector_columns(
    table: Table, option: str, given: str | None, reserved: Collection[str]
) -> list[str]:
    """The vector column, or the numbered column of each dimension in order. `given` is the option's value."""
    fields = [field for field in table.schema if field.name not in reserved]
    if given is None:
        candidates = _find_vector_candidates(table, fields, option)
        selected = require_single_column(table, list(candidates), "vector", option)
        return _require_consecutive(table, candidates[selected])
    groups = {} if has_column(table, given) else _find_numbered_groups(table, fields)
    if names := groups.get(given.removesuffix("*")):
        return _require_consecutive(table, names)
    field = table.schema.field(resolve_column(table, given, option))
    if (
        get_nesting_depth(field.type) in (1, 2)
        or is_text(field.type)
        or _find_numeric_string_lists(table, [field])
    ):
        return [field.name]
    raise InputError(
        f"The vector column {field.name!r} of {table.label} is {format_type(field.type)}, but must hold "
        f"lists of numbers. Cast it, or name another with {format_option(option)}."
    )


def _find_vector_candidates(table: Table, fields: list[pa.Field], option: str) -> dict[str, list[str]]:
    """The columns of each candidate, by its name. Weak candidates count only if there is no strong one.

    A candidate is strong if it is a list of floats or bytes, has a vector name, or has 8 or more columns.
    """
    lists = [field for field in fields if get_nesting_depth(field.type) in (1, 2)]
    strong = {f.name: [f.name] for f in lists if _has_vector_type(f) or _is_vector_name(f.name)}
    named_fields = list(filter(_is_named_as_vector, fields))
    texts = [f.name for f in fields if is_text(f.type) and (not strong or _is_vector_name(f.name))]
    names = [field.name for field in lists] + _find_vector_text_columns(table, texts)
    names += _find_numeric_string_lists(table, named_fields if strong else fields)
    groups = _find_numbered_groups(table, [field for field in fields if not strong or is_number(field.type)])
    weak = {name: [name] for name in names} | {f"{prefix}*": group for prefix, group in groups.items()}
    strong |= {name: group for name, group in weak.items() if _is_vector_name(name) or len(group) >= 8}
    if named_fields and not any(map(_is_vector_name, strong)):
        raise InputError(
            f"The column {named_fields[0].name!r} of {table.label} is named as the vector, but its values "
            f"({format_type(named_fields[0].type)}) are not lists of numbers. Convert it, or name the vector "
            f"column with {format_option(option)}."
        )
    if not weak:
        raise InputError(
            f"Found no vector column in {table.label}: it must hold lists of numbers, or there must be a "
            f"numbered column for each dimension. {table.describe_columns()}"
        )
    return strong or weak


def _find_vector_text_columns(table: Table, names: list[str]) -> list[str]:
    """The text columns among `names` in which most rows hold several numbers."""
    parsed = {
        name: parse_vector_text(text)
        for name, text in peek_columns(table, names).items()
        if not pc.all(pc.match_substring_regex(text, _DECIMAL_COMMA)).as_py()
    }
    return [
        name
        for name, lists in parsed.items()
        if 2 * (get_list_sizes(lists) > 1).sum() > len(lists) and _is_mostly_valid(lists.flatten())
    ]


def _is_mostly_valid(numbers: pa.Array) -> bool:
    return bool(4 * numbers.null_count < len(numbers))


def _find_numeric_string_lists(table: Table, fields: list[pa.Field]) -> list[str]:
    """The columns that are lists of strings, most of which are numbers."""
    names = [field.name for field in fields if get_portable_type(field.type) == pa.list_(pa.string())]
    columns = peek_columns(table, names)
    return [name for name in names if _is_mostly_valid(parse_numbers(columns[name].flatten()))]


def _find_numbered_groups(table: Table, fields: list[pa.Field]) -> dict[str, list[str]]:
    """Groups of numeric columns whose names differ only in a numeric suffix, by prefix, in suffix order."""
    matches = {field: match for field in fields if (match := re.fullmatch(r"(.*?)(\d+)", field.name))}
    # Decimal commas, or a stray word, make a numeric column text.
    numeric_texts = {
        name
        for name, text in peek_columns(table, [f.name for f in matches if is_text(f.type)]).items()
        if 2 * parse_numbers(pc.replace_substring(text, ",", ".")).null_count <= len(text)
    }
    groups: dict[str, list[str]] = {}
    for field, match in sorted(matches.items(), key=lambda pair: int(pair[1][2])):
        if is_number(field.type) or field.name in numeric_texts:
            groups.setdefault(match[1], []).append(field.name)
    return {prefix: names for prefix, names in groups.items() if len(names) > 1}


def _require_consecutive(table: Table, names: list[str]) -> list[str]:
    prefix = names[0].rstrip("0123456789")
    for before, after in pairwise(names):
        if int(after.removeprefix(prefix)) != int(before.removeprefix(prefix)) + 1:
            raise InputError(
                f"The dimensions of {table.label} jump from {before!r} to {after!r}. A column between them "
                "is missing, or does not hold numbers."
            )
    return names


def _has_vector_type(field: pa.Field) -> bool:
    number_type = get_number_type(field.type)
    return bool(pa.types.is_floating(number_type) or number_type in (pa.int8(), pa.uint8()))


def _is_vector_name(name: str) -> bool:
    return bool(_VECTOR_WORDS & {*split_words(name)})


def _is_named_as_vector(field: pa.Field) -> bool:
    """True for `embedding` and `vector_v2`; false for scalars and for metadata such as `embedding_model`."""
    words = [word for word in split_words(field.name) if not word.isdigit() and word not in _ENCODING_WORDS]
    is_scalar = is_number(field.type) or pa.types.is_boolean(field.type) or pa.types.is_temporal(field.type)
    return not is_scalar and bool((_VECTOR_WORDS - {"dim"}) & {*words[-1:]})
