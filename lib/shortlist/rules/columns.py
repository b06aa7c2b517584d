"""The internal names of rule columns. Source columns are renamed when read, so names cannot collide.

Item attributes have `key`, `GROUPS`, `LIST_LIMIT`, match columns and copied columns. Users have `EXCLUDED`,
`CANDIDATES`, match columns and copied columns. A column is absent if the run does not use its rule.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import pyarrow as pa

from shortlist.columnar.arrays import compute_offsets, get_list_sizes
from shortlist.columnar.types import format_type
from shortlist.columnar.values import get_element_type
from shortlist.dataflow.table import Table
from shortlist.errors import InputError, format_option
from shortlist.inputs.columns import resolve_column
from shortlist.ivf.search.request import RaggedArray

T = TypeVar("T")


class NumberedColumns(NamedTuple):
    """One column for each value of a repeatable option."""

    prefix: str

    def get_name(self, index: int) -> str:
        return f"{self.prefix}{index}"

    def assign_names(self, values: Iterable[T]) -> dict[str, T]:
        return {self.get_name(index): value for index, value in enumerate(values)}

    def filter_names(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name.startswith(self.prefix)]


GROUPS = "groups"  # An item's groups under the cap.
LIST_LIMIT = "list_limit"  # An item's value of `--max-lists-column`, as the table has it.
EXCLUDED = "excluded"  # A user's list of item keys.
OWN_KEY = "own_key"  # A query item's own key, as a list, if `EXCLUDED` holds the pairs of a table.
CANDIDATES = "candidates"  # A user's list of item keys.
MATCH_COLUMNS = NumberedColumns("values_")  # Source values when read, and then lists of hashes.
RAW_MATCH_COLUMNS = NumberedColumns("written_")  # The planning sample's source values, to label groups.
COPIED_COLUMNS = NumberedColumns("column_")  # Copied into the output.
# The user columns that the sharded join sends to the shards.
USER_COLUMN_PREFIXES = (EXCLUDED, CANDIDATES, MATCH_COLUMNS.prefix, COPIED_COLUMNS.prefix)


def get_copied_fields(schema: pa.Schema, names: Iterable[str]) -> tuple[pa.Field, ...]:
    """The copied columns of `schema`, under their source `names`."""
    return tuple(
        schema.field(key).with_name(name) for key, name in COPIED_COLUMNS.assign_names(names).items()
    )


def resolve_compared_column(table: Table, name: str, option: str) -> str:
    """Resolve `name`, which must be a column of scalars or of arrays of scalars."""
    name = resolve_column(table, name, option)
    if pa.types.is_nested(get_element_type(data_type := table.schema.field(name).type)):
        raise InputError(
            f"The column {name!r} of {table.label} is {format_type(data_type)}, but {format_option(option)} "
            "compares single values or arrays of them. Name another column."
        )
    return name


def as_ragged(lists: pa.Array) -> RaggedArray:
    return RaggedArray(compute_offsets(get_list_sizes(lists)), lists.flatten().to_numpy())
