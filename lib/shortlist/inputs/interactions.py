"""Tables of (user, item) pairs: exclusions, candidates and held-out interactions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import as_numpy_mask, as_single_batch, flatten_if_list
from shortlist.columnar.ids import get_id_type
from shortlist.columnar.types import get_portable_type, is_list
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import MapBatches
from shortlist.errors import InputError, format_option
from shortlist.inputs.columns import has_column, select_list_id_field, select_pair_columns
from shortlist.inputs.id_columns import IdColumn
from shortlist.inputs.id_conversion import PairReader

SAMPLE_ROW_COUNT = 100_000  # The first rows of a table, on which its ids are checked before it is read.
MIN_DISTINCT_IDS = 10  # Fewer ids can look swapped, or from another id space, by chance.


@dataclass(frozen=True)
class InteractionTable:
    table: Table
    option: str
    columns: dict[str, str]
    raw_frame: Frame  # `user` and `item`, as the table has them.
    reader: PairReader

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({"id": self.reader.user.target_type, "key": pa.int64()})

    def scan_pairs(self) -> Frame:
        """The user `id` and item `key` of each pair, with null for an id that cannot be converted."""
        types = *self.raw_frame.schema.types, self.reader.user.target_type, self.reader.item.target_type
        if all(map(pa.types.is_integer, types)):
            return self.raw_frame.select({"id": "user", "key": "item"})
        return self.raw_frame.map(MapBatches(self.reader), self.schema)

    @cached_property
    def sample(self) -> pa.RecordBatch:
        """Evenly spaced rows of the first `SAMPLE_ROW_COUNT`, as `raw` has them."""
        rows = self.raw_frame.head(SAMPLE_ROW_COUNT)
        return as_single_batch(rows.take(np.arange(0, len(rows), len(rows) // 2000 + 1)))

    def make_unmatched_error(self, side: str, expected: str) -> InputError:
        examples = self.raw_frame.head(5)[side].to_pylist()
        return InputError(
            f"No row of {self.table.label} names {expected}; its column {self.columns[side]!r} has values "
            f"such as {str(examples)[:200]}. Check the table, or name another column with "
            f"{format_option(f'{self.option}_{side}_column')}."
        )


def open_interaction_table(
    table: Table, option: str, given: tuple[str | None, str | None], users: IdColumn, items: IdColumn
) -> InteractionTable:
    user, item = select_pair_columns(table, option, given, (users.name, items.name))
    field = None
    if is_list(get_portable_type(table.schema.field(item).type)):
        field = select_list_id_field(table, item, f"{option}_item_column", None, items.name)
    reader = PairReader(users.make_conversion(table, user), items.make_conversion(table, item, field))
    columns = {"user": user, "item": item}
    interactions = InteractionTable(table, option, columns, table.scan(columns), reader)
    users.check_rounding(reader.user(interactions.sample["user"]), reader.user)
    items.check_rounding(reader.item(flatten_if_list(interactions.sample["item"])), reader.item)
    id_names = {name.lower() for name in (users.name, items.name) if name} - {"id"}
    if not any(given) and not id_names & {user.lower(), item.lower()}:
        _check_columns_not_swapped(interactions, users, items)
    return interactions


def _check_columns_not_swapped(interactions: InteractionTable, users: IdColumn, items: IdColumn) -> None:
    """Raise InputError if the user column holds item ids and the item column holds user ids."""
    id_types = [*map(get_id_type, interactions.raw_frame.schema.types), users.type, items.type]
    if not all(id_type and pa.types.is_integer(id_type) for id_type in id_types):
        return  # Swapped text ids match no row, which is an error later.
    pairs = interactions.reader(interactions.sample).drop_null()
    first, second = (column.cast(pa.int64()) for column in pairs.columns)
    both = pa.concat_arrays([first, second]).unique()
    known = items.filter_known_ids(both).cast(pa.int64())
    if not len(pairs) or as_numpy_mask(pc.is_in(first, known)).mean() < 0.98:
        return
    if len(second.unique()) < MIN_DISTINCT_IDS and as_numpy_mask(pc.is_in(second, known)).all():
        return  # Valid as given, for users who are not being served.
    served = users.filter_known_ids(both).cast(pa.int64())
    as_given, swapped = (
        as_numpy_mask(pc.and_(pc.is_in(a, served), pc.is_in(b, known))).mean()
        for a, b in ((first, second), (second, first))
    )
    if swapped >= 0.98 and as_given < swapped - 0.05:
        user, item = interactions.columns.values()
        raise InputError(
            f"In {interactions.table.label}, {user!r} holds ids of the items and {item!r} ids of the users. "
            f"Name the columns with {format_option(f'{interactions.option}_user_column')} and "
            f"{format_option(f'{interactions.option}_item_column')}."
        )


def open_interaction_tables(
    tables: Sequence[Table],
    option: str,
    given: tuple[str | None, str | None],
    users: IdColumn,
    items: IdColumn,
) -> list[InteractionTable | None]:
    """None for an empty table beside a non-empty one. A column option applies to the tables that have it."""
    is_empty = [len(tables) > 1 and _is_empty(table) for table in tables]
    is_absent = {name: not any(has_column(table, name) for table in tables) for name in given}

    def open_one_table(table: Table) -> InteractionTable:
        user, item = (name if has_column(table, name) or is_absent[name] else None for name in given)
        return open_interaction_table(table, option, (user, item), users, items)

    return [
        None if is_empty[index] and not all(is_empty) else open_one_table(table)
        for index, table in enumerate(tables)
    ]


def _is_empty(table: Table) -> bool:
    return not table.schema.names or not len(table.scan({"id": table.schema.names[0]}).head(1))
