"""Strict conversion of the text columns that a condition uses as numbers, booleans or times."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import with_columns
from shortlist.columnar.types import conform_to_schema
from shortlist.columnar.values import parse_numbers
from shortlist.errors import InputError

OperandRole = Literal["text", "ordered text", "date text", "number", "boolean", "time"]

OPERAND_TYPES = {
    "text": pa.string(),
    "ordered text": pa.string(),
    "date text": pa.string(),  # Tested for equality with a date. Values that are not dates differ from it.
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "time": pa.timestamp("us"),  # A value with a zone is converted to UTC.
}
_EXPECTED_VALUES = {
    "ordered text": "text in alphabetical order. Write dates as YYYY-MM-DD",
    "date text": "a date. Write dates as YYYY-MM-DD",
    "number": "a number. Write numbers such as 1234.5, and leave a missing value empty",
    "boolean": "a boolean. Write true or false, and leave a missing value empty",
    "time": "a date. Write dates as YYYY-MM-DD, and times as YYYY-MM-DD hh:mm:ss",
}
_TRUE_VALUES = ["true", "t", "yes", "y", "1"]
_FALSE_VALUES = ["false", "f", "no", "n", "0"]
# Each thousands separator, with the numbers in which it cannot be a decimal mark.
_GROUPED_NUMBERS = {
    ",": r"^[-+]?\d{1,3}(,\d{3})+(\.\d+|,\d{3})$",
    r"\.": r"^[-+]?\d{1,3}(\.\d{3})+(,\d+|\.\d{3})$",
    r"\p{Zs}": r"^[-+]?\d{1,3}(\p{Zs}\d{3})+([.,]\d+)?$",
}
_AMBIGUOUS_DATE = r"^\d{1,2}([/.-]\d{1,2}[/.-]|[ -][A-Za-z]{3,9}[ -])(\d\d|\d{4})( |T|$)"
_MONTH_NAME_DATE = r"^(\d\d?[ -][A-Za-z]{3,9}|[A-Za-z]{3,9} \d\d?),?[ -]\d{4}\b"
# Successive replacements that give a year-first date the ISO 8601 form, and then a time and a zone.
_DATE_REPLACEMENTS = {
    r"^(\d{4})[/.-](\d\d?)[/.-](\d\d?)": r"\1-0\2-0\3",
    r"^(\d{4})-0?(\d\d)-0?(\d\d)": r"\1-\2-\3",
}
_TIME_REPLACEMENTS = _DATE_REPLACEMENTS | {
    r"^(.{10})$": r"\1 00:00",
    r"(\.\d{6})\d+": r"\1",
    r" ?(UTC|Z)$": "",
    r"^(.{11}[\d:.]+)$": r"\1Z",
}


@dataclass(frozen=True)
class OperandConverter:
    """Converts the string columns named in `roles`. A value that does not fit its role is an error."""

    table_label: str
    roles: Mapping[str, OperandRole]
    schema: pa.Schema  # Of the result.

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = {name: self._convert_column(name, batch[name]) for name in self.roles}
        return conform_to_schema(with_columns(batch, **columns), self.schema)

    def _convert_column(self, name: str, text: pa.Array) -> pa.Array:
        role = self.roles[name]
        encoded = text.dictionary_encode()
        values = _parse_values(encoded.dictionary, role)
        if values.null_count:
            example = encoded.dictionary.filter(values.is_null())[0].as_py()
            raise InputError(
                f"The column {name!r} of {self.table_label} has the value {example[:80]!r}, but a condition "
                f"uses it as {_EXPECTED_VALUES[role]}."
            )
        return values.take(encoded.indices)


def _parse_values(text: pa.Array, role: OperandRole) -> pa.Array:
    """The values in the type of `role`, with null for each that is invalid or ambiguous."""
    if role == "number":
        is_ambiguous = pc.match_substring_regex(text, r"^[-+]?[1-9]\d{0,2},\d{3}$")  # 1234 or 1.234
        for separator, pattern in _GROUPED_NUMBERS.items():
            ungrouped = pc.replace_substring_regex(text, separator, "")
            text = pc.if_else(pc.match_substring_regex(text, pattern), ungrouped, text)
        return parse_numbers(pc.if_else(is_ambiguous, None, pc.replace_substring(text, ",", ".")))
    if role == "boolean":
        indices = pc.index_in(pc.ascii_lower(text), pa.array(_TRUE_VALUES + _FALSE_VALUES))
        return pc.less(indices, len(_TRUE_VALUES))
    if role == "text":
        return text
    if role != "ordered text" and pc.any(pc.match_substring_regex(text, _MONTH_NAME_DATE)).as_py():
        text = pa.array([re.sub(_MONTH_NAME_DATE, _format_iso_date, value) for value in text.to_pylist()])
    replacements = {"time": _TIME_REPLACEMENTS, "date text": _DATE_REPLACEMENTS}.get(role, {})
    for pattern, replacement in replacements.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    if role == "time":
        return _parse_times(text)
    return pc.if_else(pc.match_substring_regex(text, _AMBIGUOUS_DATE), None, text)


def _format_iso_date(match: re.Match[str]) -> str:
    """The date in `match`, such as `3 Jan 2031` or `January 3, 2031`, as YYYY-MM-DD. Unchanged if invalid."""
    for date_format in ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"):
        with suppress(ValueError):
            return datetime.strptime(re.sub("[ ,-]+", " ", match[0]), date_format).date().isoformat()
    return match[0]


def _parse_times(text: pa.Array) -> pa.Array:
    """Timestamps; or, if any is invalid, an array whose first null marks the first invalid value."""
    data_type = pa.timestamp("us", "UTC")
    try:
        return text.cast(data_type)
    except pa.ArrowInvalid:
        if len(text) == 1:
            return pa.nulls(1, data_type)
    middle = len(text) // 2
    head = _parse_times(text[:middle])
    tail = pa.nulls(len(text) - middle, data_type) if head.null_count else _parse_times(text[middle:])
    return pa.concat_arrays([head, tail])
