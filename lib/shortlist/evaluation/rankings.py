"""Reads a table of recommendations, nested or long, whichever tool wrote it."""

from dataclasses import dataclass
from datetime import date
from functools import partial

import pyarrow as pa

from shortlist.columnar.types import is_list, is_number
from shortlist.columnar.values import HASH_LIST_TYPE
from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import MapBatches
from shortlist.errors import InputError, format_option
from shortlist.evaluation.tasks import ListReader, extract_item_ids
from shortlist.inputs.columns import select_id_column, select_list_id_field, select_pair_columns
from shortlist.inputs.id_columns import IdColumn, make_native_id_conversion, scan_with_ids
from shortlist.options import EvaluateOptions


@dataclass(frozen=True)
class Rankings:
    table: Table
    frame: Frame  # `id`, the keys of its first k items in `list`, and `repeated`.
    users: IdColumn
    items: IdColumn
    columns: dict[str, str]
    run_date: date | None  # The date that was selected.
    run_date_option: str  # The option that selects it.


def read_rankings(
    engine: Engine, table: Table, role: str, options: EvaluateOptions, reference: Rankings | None = None
) -> Rankings:
    """`role` is "recommendations" or "baseline". Ids are converted to those of `reference`, if given."""
    run_date_option = "baseline_run_date" if role == "baseline" else "run_date"
    run_date = getattr(options, run_date_option)
    if "run_date" in table.schema.names:
        if run_date := run_date or options.run_date:
            table = table.where(engine, f"run_date = '{run_date}'", format_option(run_date_option))
    elif run_date:
        raise InputError(
            f"There is no run_date column in {table.label}. Remove {format_option(run_date_option)}."
        )
    given = getattr(options, f"{role}_user_column"), getattr(options, f"{role}_item_column")
    known = (reference.users.name, reference.items.name) if reference else (None, None)
    field = None
    order = None
    if item := _find_list_column(table, given[1]):
        field_name = None if given[1] and given[1].lower() == item.lower() else given[1]
        user = select_id_column(table, "user", f"{role}_user_column", given[0], known[0], [item])
        field = select_list_id_field(table, item, f"{role}_item_column", field_name, known[1])
        if field_name and field_name.lower() != (field or "").lower():
            raise InputError(
                f"{format_option(f'{role}_item_column', field_name)} names no array column or struct field "
                f"of {table.label}. {table.describe_columns()}"
            )
    else:
        order = _find_order_column(table)
        if "similar_item_id" in table.schema.names:
            known = "item_id", "similar_item_id"
        user, item = select_pair_columns(table, role, given, known)

    make_conversion = reference.items.make_conversion if reference else make_native_id_conversion
    conversion = make_conversion(table, item, field)
    extra_columns = {"items": item} | ({"order": order} if order else {})
    rows = scan_with_ids(table, user, extra_columns, reference.users if reference else None)
    user_type = rows.schema.field("id").type
    rows = rows.group_by("id") if order else rows
    reader = ListReader(conversion, options.k, highest_first=bool(order and order.lower() == "score"))
    schema = pa.schema({"id": user_type, "list": HASH_LIST_TYPE, "repeated": pa.bool_()})
    frame = rows.map(MapBatches(reader), schema)
    extract_ids = partial(extract_item_ids, conversion=conversion)
    listed = rows.map(MapBatches(extract_ids), pa.schema({"id": conversion.target_type}))
    users = IdColumn(table.label, user, user_type, lambda: frame)
    items = IdColumn(table.label, field or (item if order else None), conversion.target_type, lambda: listed)
    columns = {"user": user, "item": f"{item}.{field}" if field else item}
    return Rankings(table, frame, users, items, columns, run_date, run_date_option)


def _find_list_column(table: Table, given_name: str | None) -> str | None:
    """The array column of a nested table, or None for a long table."""
    arrays = {field.name.lower(): field.name for field in table.schema if is_list(field.type)}
    for name in (given_name or "", "recommendations"):
        if name.lower() in arrays:
            return arrays[name.lower()]
    is_long = any(name.lower() in ("rank", "score") for name in table.schema.names)
    return next(iter(arrays.values())) if len(arrays) == 1 and not is_long else None


def _find_order_column(table: Table) -> str:
    """The column that orders each user's rows in a long table."""
    found = {field.name.lower(): field for field in table.schema}
    order = found.get("rank") or found.get("score")
    if order is None or not is_number(order.type):
        raise InputError(
            f"Found no ranking in {table.label}: it needs an array column named recommendations, or else a "
            f"row for each recommendation with a numeric rank or score column. {table.describe_columns()}"
        )
    return str(order.name)
