"""An input table, pinned to its files or version, and the conditions that select its rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from shortlist.columnar.types import conform_to_schema, format_type, get_portable_type
from shortlist.dataflow.conditions.operands import OPERAND_TYPES, OperandConverter
from shortlist.dataflow.frame import ErrorFactory, Frame, FrameFactory, collect_table, keep_columns
from shortlist.dataflow.tasks import MapBatches
from shortlist.errors import InputError
from shortlist.storage.filesets import FileSet
from shortlist.storage.locations import Location

CATALOG_PREFIX = "table:"
_QUOTED_TOKEN = r"""`[^`]*`|"(?:[^"\\]|\\.)*"|\b[rR]'[^']*'|'((?:[^'\\]|\\.|'')*)'"""


@dataclass(frozen=True)
class Table:
    label: str  # Its name in messages, such as "the items table /data/items".
    get_schema: Callable[[], pa.Schema]  # With the stored types, not the portable ones.
    read: Callable[[list[str]], Frame]  # Reads the given columns, ignoring `conditions`.
    address: str | None = None
    version: int | None = None  # The Delta version or the Iceberg snapshot id.
    location: Location | None = None
    files: FileSet | None = None
    conditions: tuple[tuple[str, str], ...] = ()  # Each with its name in messages.
    id_column_alias: str | None = None  # The id column's name in other tables, if it is `id` in this one.
    engine: FrameFactory | None = None  # The reader of `files`.
    is_file_scan: bool = False  # Whether it wraps a DataFrame that only reads a fixed list of files.

    @classmethod
    def from_files(cls, engine: FrameFactory, files: FileSet) -> "Table":
        read = partial(engine.read_files, files)
        return cls(files.label, lambda: files.schema, read, files=files, engine=engine)

    def replace_files(self, files: FileSet) -> "Table":
        assert self.engine is not None
        read = partial(self.engine.read_files, files)
        return replace(self, get_schema=lambda: files.schema, read=read, files=files)

    @property
    def schema(self) -> pa.Schema:
        return self.get_schema()

    def where(self, engine: FrameFactory, condition: str | None, name: str) -> "Table":
        """Add a filter, and prune the partitions that cannot satisfy it."""
        if condition is None:
            return self
        table = replace(self, conditions=(*self.conditions, (condition, name)))
        if self.files is None or not self.files.partition_schema:
            return table
        indices = _prune_partitions(engine, self.files, condition, self._make_error_factory(condition, name))
        if not indices:
            raise InputError(f"No row of {self.label} passes {name} {condition!r}. Check the condition.")
        return table.replace_files(self.files.select_files(indices))

    def scan(self, columns: Mapping[str, str]) -> Frame:
        """Return the filtered rows. `columns` maps each output name to its source column."""
        used = [
            name for name in self.schema.names for text, _ in self.conditions if _is_mentioned(name, text)
        ]
        frame, sources = self._read_operands(list(dict.fromkeys([*columns.values(), *used])))
        for condition, name in self.conditions:
            frame = frame.where(_escape_apostrophes(condition), self._make_error_factory(condition, name))
        return frame.select({new: sources.get(old, old) for new, old in columns.items()})

    def _read_operands(self, names: list[str]) -> tuple[Frame, dict[str, str]]:
        """Read the columns `names`, with text converted to the types that the conditions need.

        Also returns, for each converted column, the name of a copy that has the table's own type.
        """
        if not (self.conditions and self.files and self.files.text_forms):
            return self.read(names), {}
        from shortlist.dataflow.conditions.syntax import infer_operand_roles

        conditions = [_escape_apostrophes(condition) for condition, _ in self.conditions]
        roles = infer_operand_roles(conditions, self.schema, self.files.text_forms)
        if not roles:
            return self.read(names), {}
        copies = {name: f"_original_{index}" for index, name in enumerate(roles)}
        frame = self.replace_files(replace(self.files, string_names=frozenset(roles))).read(names)
        frame = frame.select({name: name for name in names} | {copy: name for name, copy in copies.items()})
        types = {field.name: field.type for field in frame.schema}
        types |= {name: OPERAND_TYPES[role] for name, role in roles.items()}
        types |= {copy: get_portable_type(self.schema.field(name).type) for name, copy in copies.items()}
        schema = pa.schema(types)
        return frame.map(MapBatches(OperandConverter(self.label, roles, schema)), schema), copies

    def read_first_rows(self, names: Sequence[str], row_count: int = 200) -> pa.Table:
        """Return the first rows, for inferring the roles of columns from their values."""
        return self.read(list(names)).head(row_count)

    def make_no_rows_error(self) -> InputError:
        if self.conditions:
            conditions = " and ".join(f"{name} {condition!r}" for condition, name in self.conditions)
            return InputError(f"No row of {self.label} passes {conditions}. Check the condition.")
        return InputError(
            f"There are no rows in {self.label}, so nothing was written. Check the job that fills it."
        )

    def describe_columns(self) -> str:
        columns = [f"{field.name} ({format_type(field.type)})" for field in self.schema]
        more = f" and {len(columns) - 20:,} more" if len(columns) > 20 else ""
        return f"Its columns are {', '.join(columns[:20])}{more}."

    def _make_error_factory(self, condition: str, name: str) -> ErrorFactory:
        return lambda cause: InputError(
            f"{re.sub('^the', 'The', name)} {condition!r} fails on {self.label}: {cause} Write a SQL "
            "condition, with text in single quotes, over these columns: "
            f"{', '.join(self.schema.names[:30])}."
        )


def create_in_memory_table(
    engine: FrameFactory, label: str, schema: pa.Schema, select_columns: Callable[[list[str]], pa.Table]
) -> Table:
    """Wrap a table in the driver's memory. `select_columns` returns the given columns."""

    def read_columns(columns: list[str]) -> Frame:
        portable = pa.schema((name, get_portable_type(schema.field(name).type)) for name in columns)
        batches = [conform_to_schema(batch, portable) for batch in select_columns(columns).to_batches()]
        return engine.create_frame(batches, portable)

    return Table(label, lambda: schema, read_columns)


def _escape_apostrophes(condition: str) -> str:
    """Rewrite `''` in string literals with a backslash. Older Spark versions drop a doubled apostrophe."""

    def escape_literal(token: re.Match[str]) -> str:
        if token[1] is None:
            return token[0]
        return "'" + re.sub(r"(\\.)|''", lambda escape: escape[1] or "\\'", token[1]) + "'"

    return re.sub(_QUOTED_TOKEN, escape_literal, condition)


def _is_mentioned(column: str, condition: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(column.replace('`', '``'))}(?!\w)", condition, re.IGNORECASE))


def _prune_partitions(
    engine: FrameFactory, files: FileSet, condition: str, error_factory: ErrorFactory
) -> list[int]:
    """Return the indices of the files that satisfy the terms of `condition` over partition columns."""
    from shortlist.dataflow.conditions.syntax import select_partition_terms

    terms = select_partition_terms(_escape_apostrophes(condition), files.partition_schema.names)
    if not terms:
        return list(range(len(files.data_files)))
    values = files.get_partition_values().append_column("_part", [np.arange(len(files.data_files))])
    frame = engine.create_frame(values.to_batches(), values.schema)
    frame = frame.where(" AND ".join(f"({term})" for term in terms), error_factory)
    return list(collect_table(keep_columns(frame, "_part"))["_part"].to_pylist())
