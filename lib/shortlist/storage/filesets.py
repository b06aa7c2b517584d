"""A table stored as files: the file list, the partition values and the unified schema."""

import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from shortlist.columnar.arrays import Batches, with_columns
from shortlist.columnar.types import conform_to_schema, get_portable_type, is_list, is_number
from shortlist.errors import InputError
from shortlist.storage.delta_log import DELTA_LOG
from shortlist.storage.formats import readers
from shortlist.storage.formats.text_types import ValueForms, is_id_name, resolve_type
from shortlist.storage.locations import Location

_NOT_DATA = r"(?i)(readme|licen[cs]e|changelog)(\.txt)?|.*\.(md|rst|crc|html|pdf|png)|.*\$folder\$"
_HUGGING_FACE_METADATA = ("dataset_info.json", "state.json")


@dataclass(frozen=True)
class DataFile:
    """One data file, as it was when the table was opened."""

    file: Location
    size: int
    mtime_ns: int | None = None
    partition: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FileSet:
    """`declared_schema` is set by a table format such as Delta. A file may then lack some of its columns."""

    root: Location
    label: str
    data_files: Sequence[DataFile]
    partition_schema: pa.Schema
    declared_schema: pa.Schema | None = None
    empty_files: Sequence[Location] = ()  # Data files of zero bytes, which are not among `data_files`.
    id_names: frozenset[str] = frozenset()  # Lower-case names of the columns that options declare as ids.
    string_names: frozenset[str] = frozenset()  # Text columns to read without conversion.
    # By path. Copies share it, so that each text file is profiled once and pruning changes no type.
    _descriptions: dict[str, readers.FileDescription] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def discover(cls, root: Location, label: str) -> "FileSet":
        """List the data files at or under `root`. A directory `column=value` adds a partition column."""
        all_infos = _list_data_files(root, label)
        infos = [info for info in all_infos if info.size]
        if not infos:
            raise InputError(
                f"There are no data files in {label}, so nothing was written. Check the job that fills it."
            )
        directories = (root.with_path(info.path).relative_to(root).split("/")[:-1] for info in infos)
        pairs = ([name.split("=", 1) for name in names if "=" in name] for names in directories)
        texts = [{unquote(key): unquote(value) for key, value in file_pairs} for file_pairs in pairs]
        names = dict.fromkeys(name for text in texts for name in text)
        columns = {name: _parse_partition_values([text.get(name) for text in texts]) for name in names}
        parts = []
        for index, (info, text) in enumerate(zip(infos, texts, strict=True)):
            partition = {name: columns[name][index].as_py() for name in text}
            parts.append(DataFile(root.with_path(info.path), info.size, info.mtime_ns, partition))
        partition_schema = pa.schema({name: column.type for name, column in columns.items()})
        empty_files = [root.with_path(info.path) for info in all_infos if not info.size]
        return cls(root, label, parts, partition_schema, empty_files=empty_files)

    @property
    def empty_file_count(self) -> int:
        return len(self.empty_files)

    def get_partition_values(self) -> pa.Table:
        """The partition values of each part."""
        return pa.Table.from_pylist([part.partition for part in self.data_files], self.partition_schema)

    def select_files(self, numbers: Iterable[int]) -> "FileSet":
        return replace(self, data_files=[self.data_files[number] for number in sorted(numbers)])

    @cached_property
    def file_descriptions(self) -> list[tuple[DataFile, readers.FileDescription]]:
        """The files that may hold rows, or else the first file, each with its description."""

        def describe_part(part: DataFile) -> readers.FileDescription:
            with translate_read_errors(part.file, self.label):
                if self.declared_schema is not None:
                    return readers.describe_file(part.file, self.declared_schema)
                if part.file.path not in self._descriptions:
                    self._descriptions[part.file.path] = readers.describe_file(part.file)
                return self._descriptions[part.file.path]

        with ThreadPoolExecutor(1 if self.root.is_local else 16) as pool:
            found = list(zip(self.data_files, pool.map(describe_part, self.data_files), strict=True))
        if sum(description.format == "npy" for _, description in found) and len(found) > 1:
            raise InputError(
                f"A .npy file's ids are its row numbers, so it cannot be one of several in {self.label}."
            )
        return [(part, description) for part, description in found if description.row_count != 0] or found[:1]

    @cached_property
    def schema(self) -> pa.Schema:
        """Every column of any part, with a type that holds the values of all."""
        if self.declared_schema is not None:
            return self.declared_schema
        text_types = {
            name: resolve_type(forms, is_id_name(name) or name.lower() in self.id_names)
            for name, forms in self.text_forms.items()
        } | dict.fromkeys(self.string_names, pa.string())
        types: dict[str, pa.DataType] = {}
        schemas = (
            (description.schema.remove_metadata(), tuple(description.forms))
            for _, description in self.file_descriptions
        )
        for schema, text_names in dict.fromkeys(schemas):
            for column in schema:
                data_type = text_types[column.name] if column.name in text_names else column.type
                types[column.name] = _unify_types(types.get(column.name, data_type), data_type)
        return pa.schema(types | {f.name: f.type for f in self.partition_schema if f.name not in types})

    @cached_property
    def text_forms(self) -> dict[str, ValueForms]:
        """The value forms of each column that is stored as text, over all files that were opened."""
        forms = {
            name: frozenset[str]() for _, description in self.file_descriptions for name in description.forms
        }
        for description in self._descriptions.values():
            for name in forms.keys() & description.forms.keys():
                forms[name] |= description.forms[name]
        return forms

    @property
    def row_count(self) -> int | None:
        counts = [description.row_count for _, description in self.file_descriptions]
        return None if None in counts else sum(count or 0 for count in counts)

    def project_schema(self, columns: Sequence[str]) -> pa.Schema:
        """The portable schema of these columns, which every part must have."""
        for part, description in self.file_descriptions if self.declared_schema is None else ():
            if missing := {*columns} - {*description.schema.names, *part.partition}:
                raise InputError(
                    f"The file {part.file} of {self.label} lacks the column {min(missing)!r}, which others "
                    f"have. Its columns are {', '.join(description.schema.names[:12])}. Give every file the "
                    "same names."
                )
        return pa.schema((name, get_portable_type(self.schema.field(name).type)) for name in columns)

    def check_unchanged(self) -> None:
        """Raise InputError if a file was rewritten after the table was opened."""
        if self.declared_schema is not None:  # Such a table never changes a file.
            return
        now = {info.path: (info.size, info.mtime_ns) for info in _list_data_files(self.root, self.label)}
        for part in self.data_files:
            if now.get(part.file.path) != (part.size, part.mtime_ns):
                raise InputError(
                    f"The file {part.file} of {self.label} changed during the run, so nothing was published. "
                    "Run again once the table is complete, or keep it as Delta."
                )


def read_data_file(
    part: DataFile,
    described: readers.FileDescription,
    schema: pa.Schema,
    label: str,
    group: int | None = None,
) -> Batches:
    """Read a file, or its row group `group`, with a `schema` from `FileSet.project_schema`."""
    stored = [name for name in schema.names if name in described.schema.names]
    constant = [column for column in schema if column.name in part.partition and column.name not in stored]
    with translate_read_errors(part.file, label):
        for batch in readers.read_file(part.file, described, stored or described.schema.names[:1], group):
            values = {c.name: pa.repeat(pa.scalar(part.partition[c.name]), len(batch)) for c in constant}
            yield conform_to_schema(with_columns(batch, **values) if values else batch, schema)


@contextmanager
def translate_read_errors(file: Location, label: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise InputError(
            f"Cannot read the file {file} of {label}: {str(error).strip().splitlines()[0].rstrip('.')}. "
            "Write it again, or move it out of the table."
        ) from None


def _list_data_files(root: Location, label: str) -> list[fs.FileInfo]:
    if (info := root.get_info()).is_file:
        return [info]
    found = []
    for info in root.list_entries(recursive=True):
        names = root.with_path(info.path).relative_to(root).split("/")
        if any(name.startswith((".", "_")) and "=" not in name and name != DELTA_LOG for name in names):
            continue
        if DELTA_LOG in names:
            inner = root / "/".join(names[: names.index(DELTA_LOG)])
            raise InputError(f"Cannot read {label} as plain files: {inner} is a Delta table. Name that.")
        if info.type == fs.FileType.NotFound:
            raise InputError(f"Cannot read {label}: {info.path} is a broken link. Fix or delete it.")
        if info.is_file and not re.fullmatch(_NOT_DATA, info.base_name):
            found.append(info)
    if any(info.base_name.endswith(".metadata.json") for info in found):
        raise InputError(
            f"Cannot read {label} as plain files: it is an Iceberg table. Name it as table:NAME."
        )
    if any(info.extension == "arrow" for info in found):
        return [info for info in found if info.base_name not in _HUGGING_FACE_METADATA]
    return found


def _parse_partition_values(texts: list[str | None]) -> pa.Array:
    """Partition values as numbers or dates, if they would be written back the same: `01` stays text."""
    values = [None if text == "__HIVE_DEFAULT_PARTITION__" else text for text in texts]
    for parse, data_type in ((int, pa.int64()), (date.fromisoformat, pa.date32())):
        try:
            parsed = [None if text is None else parse(text) for text in values]
            if [None if value is None else str(value) for value in parsed] == values:
                return pa.array(parsed, data_type)
        except (ValueError, OverflowError):
            continue
    return pa.array(values, pa.string())


def _unify_types(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """A type that holds the values of both. If none does, reading the mismatched file fails."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if is_list(first) and is_list(second):
        return pa.list_(_unify_types(first.value_type, second.value_type))
    types = get_portable_type(first), get_portable_type(second)
    if all(map(is_number, types)) and types[0] != types[1]:
        if any(map(pa.types.is_floating, types)):
            return pa.float64()
        scale = max(getattr(data_type, "scale", 0) for data_type in types)
        return pa.decimal128(38, scale) if any(map(pa.types.is_decimal, types)) else pa.int64()
    return pa.string() if pa.string() in types else types[0]
