"""Opens an input table, pinned to its current files or version, and filters its rows."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from shortlist.dataflow.engine import Engine
from shortlist.dataflow.table import CATALOG_PREFIX, Table
from shortlist.errors import InputError, format_option
from shortlist.options import Options
from shortlist.storage.delta_log import check_not_inside_delta_table, is_delta, resolve_delta_version
from shortlist.storage.filesets import FileSet
from shortlist.storage.formats.readers import infer_format_from_name
from shortlist.storage.locations import Location

WHERE_OPTIONS = {role: format_option(f"{role}_where") for role in ("users", "items", "exclude")}


def open_table(engine: Engine, address: str, role: str, as_of: datetime | None = None) -> Table:
    """The table at a path or at `table:db.name`. `role` says what it holds, such as "items"."""
    label = f"the {role} table {address}"
    if address.startswith(CATALOG_PREFIX):
        return replace(engine.open_catalog_table(address, as_of, label), address=address)
    location = engine.resolve_location(address)
    if not location.exists():
        raise InputError(f"Cannot find {label}: there is nothing at {location}. Check the path.")
    location, id_name = _resolve_als_factors(location, role)
    if not is_delta(location):
        check_not_inside_delta_table(location, label, WHERE_OPTIONS.get(role))
    table = open_location(engine, location, label, as_of)
    for file in table.files.empty_files if table.files and role == "exclude" else ():
        if infer_format_from_name(file.name) in ("parquet", "arrow"):  # A valid empty file has a footer.
            raise InputError(
                f"The file {file} of {label} has zero bytes, so its exclusions are missing. Write it again, "
                "or delete it."
            )
    return replace(table, address=address, id_column_alias=id_name)


def open_location(engine: Engine, location: Location, label: str, as_of: datetime | None = None) -> Table:
    if not is_delta(location):
        return replace(Table.from_files(engine, FileSet.discover(location, label)), location=location)
    version = resolve_delta_version(location, as_of, label)
    return replace(engine.open_delta(location, version, label), version=version, location=location)


def apply_row_conditions(
    engine: Engine, tables: Mapping[str, Sequence[Table]], options: Options
) -> dict[str, list[Table]]:
    """Filter each role's tables by its `--ROLE-where` option."""
    id_names = frozenset(
        value.lower() for option, value in options if value and re.search("_(id|user|item)_column$", option)
    )

    def prepare_table(table: Table, role: str) -> Table:
        if table.files and id_names:
            table = table.replace_files(replace(table.files, id_names=id_names))
        return table.where(engine, getattr(options, f"{role}_where", None), WHERE_OPTIONS.get(role, ""))

    return {role: [prepare_table(table, role) for table in tables[role]] for role in tables}


def _resolve_als_factors(location: Location, role: str) -> tuple[Location, str | None]:
    """The factors directory and id name of a saved Spark ALS model. Otherwise `location` and None."""
    side = role.removesuffix("s")
    model = location
    if location.name in ("userFactors", "itemFactors"):
        side = location.name.removesuffix("Factors")
        model = location.parent
    if side not in ("user", "item") or not (model / f"{side}Factors").exists():
        return location, None
    metadata_files = (model / "metadata").list_children("part-")
    settings: dict[str, Any] = json.loads(metadata_files[0].read_bytes()) if metadata_files else {}
    name = (settings.get("defaultParamMap", {}) | settings.get("paramMap", {})).get(f"{side}Col")
    return model / f"{side}Factors", name
