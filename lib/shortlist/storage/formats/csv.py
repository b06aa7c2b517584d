"""Reads delimited text as string columns.

Arrow parses regular files. It accepts malformed quoting, so any file with an irregularity is parsed by the
strict and slower `csv` module, which also reports line numbers.
"""

import csv
import io
import re
from collections.abc import Collection, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from shortlist.columnar.arrays import Batches, get_string_buffers
from shortlist.storage.formats.text_types import TEXT, ValueForms, classify_values, is_id_name

_BLOCK_BYTES = 1 << 22
_MAX_FIELD_LENGTH = 1 << 26
_IRREGULAR_QUOTING = r'[\r\n]|^ +"|\\"'
_NUMBERS = re.compile(r"[\[({]?\s*[-+]?\.?\d[-+\d.,eE\s]*[\])}]?")


@dataclass(frozen=True)
class CsvLayout:
    names: tuple[str, ...] = ()
    delimiter: str = ","  # A space denotes the word2vec format.
    header_line_count: int = 0
    has_padded_header: bool = False
    is_regular: bool = True
    escape_character: str | None = None
    has_blank_rows: bool = False
    verbatim_names: frozenset[str] = frozenset()  # Text id columns, whose values are not trimmed.


def profile_csv(path: str) -> tuple[CsvLayout, int, dict[str, ValueForms]]:
    """Validate a file, and return its layout, its row count and the value forms of each column."""
    try:
        layout = _read_header(path)
        with suppress(pa.ArrowInvalid, csv.Error):
            return _profile_rows(path, layout)
        layout = replace(layout, is_regular=False)
        try:
            return _profile_rows(path, layout)
        except csv.Error:
            with suppress(csv.Error):  # Spark escapes quotes with a backslash.
                return _profile_rows(path, replace(layout, escape_character="\\"))
            raise
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8. Save it as CSV UTF-8") from None
    except csv.Error as error:
        raise ValueError(str(error)) from None


def read_csv(path: str, layout: CsvLayout, names: Sequence[str]) -> Batches:
    """The columns `names` as trimmed strings, with null for an empty field."""
    for batch in _parse_batches(path, layout, layout.names if layout.has_blank_rows else names):
        batch = _trim_fields(batch, layout.verbatim_names)
        yield (_drop_blank_rows(batch) if layout.has_blank_rows else batch).select(names)


def _profile_rows(path: str, layout: CsvLayout) -> tuple[CsvLayout, int, dict[str, ValueForms]]:
    forms: dict[str, ValueForms] = dict.fromkeys(layout.names, frozenset())
    row_count = 0
    for raw_batch in _parse_batches(path, layout, layout.names):
        if layout.is_regular and any(map(_has_irregular_quoting, raw_batch.columns)):
            raise csv.Error("irregular quoting")
        batch = _drop_blank_rows(_trim_fields(raw_batch, ()))
        if len(batch) < len(raw_batch):
            layout = replace(layout, has_blank_rows=True)
        row_count += len(batch)
        for name, column in zip(layout.names, batch.columns, strict=True):
            if not forms[name] >= TEXT:
                forms[name] |= classify_values(column)
    # Ids must equal those of other tables, which may be padded, as in a CHAR(n) column.
    text_ids = (name for name in layout.names if is_id_name(name) and forms[name] >= TEXT)
    verbatim_names = frozenset(() if layout.has_padded_header else text_ids)
    return replace(layout, verbatim_names=verbatim_names), row_count, forms


def _has_irregular_quoting(column: pa.Array) -> bool:
    text = get_string_buffers(column)[0].tobytes()
    is_suspect = b'"' in text or b"\n" in text or b"\r" in text
    return is_suspect and bool(pc.any(pc.match_substring_regex(column, _IRREGULAR_QUOTING)).as_py())


def _open_text(path: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig", newline="")


def _read_header(path: str) -> CsvLayout:
    with _open_text(path) as source:
        lines = list(islice(source, 50))
    start = next((index for index, line in enumerate(lines) if line.strip(" \t\r\n,;")), None)
    if start is None:
        raise ValueError("it has no header line")
    first_line, second_line = [*lines[start:], ""][:2]
    shape = re.fullmatch(r"\d+ (\d+)\s*", first_line)
    if shape and len(second_line.split()) == int(shape[1]) + 1:
        return CsvLayout(("id", "vector"), " ", start + 1, is_regular=False)
    if directive := re.fullmatch(r"sep=(.)[\r\n]+", first_line):  # Excel's declaration of the delimiter.
        delimiter = directive[1]
        start += 1
    else:
        unquoted_line = re.sub(r'"[^"]*"', "", first_line)
        delimiter = max(",\t;|", key=unquoted_line.count)
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_LENGTH))
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    fields = [field.strip() for field in next(reader, [])]
    header_line_count = start + reader.line_num
    first_row = next((row for row in reader if "".join(row).strip()), [])
    _validate_header(fields, [field.strip() for field in first_row])
    names: dict[str, str] = {}
    for index, field in enumerate(fields):
        name = field or f"column{index}"
        while name.lower() in names:
            name += "_1"
        names[name.lower()] = name
    is_padded = bool(re.search(f" {re.escape(delimiter)}|{re.escape(delimiter)} | [\r\n]", lines[start]))
    return CsvLayout(tuple(names.values()), delimiter, header_line_count, is_padded)


def _validate_header(fields: list[str], first_row: list[str]) -> None:
    """Reject a first line that is a title or a row of data."""
    names = [field for field in fields if field]
    if any(is_id_name(name) and not re.search(r"\d", name) for name in names):
        return
    preview = repr(", ".join(names)[:60])
    name_count = max((index + 1 for index, field in enumerate(fields) if field), default=0)
    is_single_field = len(fields) == 1 and any(re.search("[\t;]", field) for field in first_row)
    if any(first_row[name_count:]) or is_single_field:
        raise ValueError(
            f"its first line, {preview}, has fewer fields than the next. If it is a title row, delete it: "
            "the first line must hold the column names"
        )
    numbers = [name for name in names if _NUMBERS.fullmatch(name)]
    dimension_names = [[str(start + index) for index in range(len(numbers))] for start in (0, 1)]
    if len(numbers) > 1 and numbers in dimension_names:
        return
    # An id such as `u17` or a UUID has the same pattern as the id below it.
    name, value = (re.sub(r"(?i)[a-f\d]{4,}|\d+", "0", "".join(row[:1])) for row in (fields, first_row))
    if (
        numbers
        or any(re.match(r"(\[|array\(|tensor\().*\d", field) for field in names)
        or (name == value and re.search(r"\d", "".join(fields[:1])))
    ):
        raise ValueError(
            f"its first line, {preview}, holds data instead of column names. Add a header line; or, if the "
            "matrix is transposed, save it with one row for each id"
        )


def _parse_batches(path: str, layout: CsvLayout, names: Sequence[str]) -> Batches:
    if layout.is_regular:
        with pa.input_stream(path) as source:
            yield from arrow_csv.open_csv(
                source,
                arrow_csv.ReadOptions(
                    use_threads=False,
                    block_size=_BLOCK_BYTES,
                    skip_rows=layout.header_line_count,
                    column_names=layout.names,
                ),
                arrow_csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    include_columns=names,
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        return
    with closing(_parse_records(path, layout)) as records:
        while rows := list(islice(records, max(256, (1 << 15) // len(layout.names)))):
            columns = dict(zip(layout.names, zip(*rows, strict=True), strict=True))
            yield pa.record_batch({name: pa.array(columns[name], pa.string()) for name in names})


def _parse_records(path: str, layout: CsvLayout) -> Generator[list[str], None, None]:
    with _open_text(path) as source:
        lines = islice(source, layout.header_line_count, None)
        if layout.delimiter == " ":
            yield from ([*line.partition(" ")[::2]] for line in lines if line.strip())
            return
        # The strict parser rejects spaces after the closing quote of a line's last field.
        reader = csv.reader(
            (re.sub(r'" +(?=[\r\n]*$)', '"', line) if '" ' in line else line for line in lines),
            delimiter=layout.delimiter,
            escapechar=layout.escape_character,
            skipinitialspace=True,
            strict=True,
        )
        try:
            for record in reader:
                if not any(map(str.strip, record)):
                    continue
                if len(record) != len(layout.names):
                    raise csv.Error(f"found {len(record)} fields, but the header has {len(layout.names)}")
                yield record
        except csv.Error as error:
            raise csv.Error(
                f"line {layout.header_line_count + reader.line_num}: {error}. CSV must have its column names "
                "in the first line, with no title row, as many fields in every other line, and paired quotes"
            ) from None


def _trim_fields(batch: pa.RecordBatch, verbatim_names: Collection[str]) -> pa.RecordBatch:
    columns = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        data, offsets = get_string_buffers(column)
        has_empty_fields = (offsets[1:] == offsets[:-1]).sum() > column.null_count
        if has_empty_fields or data.min(initial=255) <= ord(" "):
            trimmed = pc.ascii_trim_whitespace(column)
            column = pc.if_else(pc.equal(trimmed, ""), None, column if name in verbatim_names else trimmed)
        columns.append(column)
    return pa.record_batch(columns, schema=batch.schema)


def _drop_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Spreadsheets write an empty row as a line of delimiters."""
    if not all(column.null_count for column in batch.columns):
        return batch
    return batch.filter(reduce(pc.or_, map(pc.is_valid, batch.columns)))
