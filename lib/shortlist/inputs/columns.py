"""Selects id columns: by option, then by the name that other tables use, then by naming convention.

The name takes precedence over the type: a column of an unsuitable type is converted or rejected, and never
skipped. Several candidates at one step are an error.
"""

from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import combine_chunks
from shortlist.columnar.ids import get_id_type
from shortlist.columnar.types import format_type, get_portable_type, is_list, is_text
from shortlist.dataflow.table import Table
from shortlist.errors import InputError, format_option
from shortlist.storage.formats.text_types import ID_WORDS, split_words

_INDEX_WORDS = {"idx", "index", "key"}
# A column whose name has one of these words describes an event, and is not inferred to be an id column.
_EVENT_WORDS = {"rating", "score", "rank", "count", "weight", "label", "timestamp", "time", "ts", "date"}
_EVENT_WORDS |= {"dt", "session", "event", "order", "request", "transaction", "row", "title", "quantity"}
_EVENT_WORDS |= {"price"}


def resolve_column(table: Table, name: str, option: str) -> str:
    """The column `name` that `option` refers to, matched case-insensitively."""
    found = [column for column in table.schema.names if column.lower() == name.lower()]
    found = [name] if found.count(name) == 1 else found
    if len(found) != 1:
        how_many = "more than one column" if found else "no column"
        raise InputError(
            f"{format_option(option)} names {name!r}, but {table.label} has {how_many} of that name. "
            f"{table.describe_columns()}"
        )
    return found[0]


def has_column(table: Table, name: str | None) -> bool:
    return name is not None and name.lower() in map(str.lower, table.schema.names)


def select_id_column(
    table: Table,
    role: str,
    option: str,
    given: str | None,
    known: str | None = None,
    reserved: Collection[str] = (),
    is_interaction_table: bool = False,
) -> str:
    """The id column of `role`, "user" or "item".

    `given` is the value of `option`, `known` is the column's name in another table, and `reserved` columns
    are not candidates. In an interaction table, the item column may hold lists.
    """
    if given is not None or (has_column(table, known) and known not in reserved):
        name = resolve_column(table, given or known or "", option)
    else:
        candidates = _find_id_candidates(table, role, reserved, is_interaction_table)
        if not candidates and len(reserved) == len(table.schema) > 1 and not is_interaction_table:
            raise InputError(
                f"Found no {role} id column in {table.label}: all {len(reserved):,} columns are dimensions. "
                f"Add a column {role}_id, name the id column with {format_option(option)}, or save the "
                "matrix as .npy, whose ids are its row numbers."
            )
        name = require_single_column(table, candidates, f"{role} id", option)
    data_type = table.schema.field(name).type
    is_item_list = is_interaction_table and role == "item" and is_list(data_type)
    if not is_item_list and get_id_type(data_type) is None:
        raise InputError(
            f"The {role} id column {name!r} of {table.label} is {format_type(data_type)}, but must hold "
            f"whole numbers or text. Cast it, or name another with {format_option(option)}."
        )
    return name


def select_pair_columns(
    table: Table, prefix: str, given: tuple[str | None, str | None], known: tuple[str | None, str | None]
) -> tuple[str, str]:
    """The (user, item) columns of an interaction table, whose option names start with `prefix`."""
    if known[0] and known[1] and known[0].lower() == known[1].lower():
        known = None, None
    # In an interaction table, a plain `id` identifies the row.
    user, item = (n if has_column(table, n) and split_words(n or "") != ["id"] else None for n in known)
    options = f"{prefix}_user_column", f"{prefix}_item_column"
    if item_name := given[1] or item:
        items = [resolve_column(table, item_name, options[1])]
    else:
        items = [name for name in table.schema.names if _is_role_name(name, "item") and name != user]
    user = select_id_column(table, "user", options[0], given[0], user, items, is_interaction_table=True)
    item = select_id_column(table, "item", options[1], given[1], item, [user], is_interaction_table=True)
    if user == item:
        raise InputError(f"{' and '.join(map(format_option, options))} both name {user!r}. Name two columns.")
    return user, item


def select_list_id_field(
    table: Table, column: str, option: str, given: str | None, known: str | None
) -> str | None:
    """For a column of lists of structs, the field with the item id. None for lists of plain ids."""
    entry = get_portable_type(table.schema.field(column).type.value_type)
    fields = pa.schema(list(entry) if pa.types.is_struct(entry) else [(column, entry)])
    entries = Table(table.label, lambda: fields, table.read)
    if not pa.types.is_struct(entry):
        select_id_column(entries, "item", option, column)
        return None
    names = [field.name for field in fields if not _EVENT_WORDS & {*split_words(field.name)}]
    only = names[0] if len(names) == 1 else None
    return select_id_column(entries, "item", option, given if has_column(entries, given) else only, known)


def find_title_columns(table: Table) -> list[str]:
    """The text columns that may hold item titles, most likely first."""
    texts = {field.name: split_words(field.name) for field in table.schema if is_text(field.type)}
    named = [name for name, words in texts.items() if words[-1:] in (["title"], ["name"])]
    return sorted(named, key=lambda name: (texts[name][-1] != "title", len(texts[name])))


def require_single_column(table: Table, names: Sequence[str], purpose: str, option: str) -> str:
    remedy = f"Name it with {format_option(option)}."
    if not names:
        raise InputError(f"Found no {purpose} column in {table.label}. {table.describe_columns()} {remedy}")
    if len(names) > 1:
        candidates = ", ".join(map(repr, names[:10]))
        raise InputError(f"The {purpose} column of {table.label} could be any of {candidates}. {remedy}")
    return names[0]


def _find_id_candidates(
    table: Table, role: str, reserved: Collection[str], is_interaction_table: bool
) -> list[str]:
    names = [name for name in table.schema.names if name not in reserved]
    named = [name for name in names if not name.startswith("__index_level_")]
    words = {name: split_words(name) or [""] for name in named if not _EVENT_WORDS & {*split_words(name)}}
    by_role = [name for name in words if _is_role_name(name, role)]
    by_index = [name for name in words if words[name][0] == role and words[name][-1] in _INDEX_WORDS]
    by_suffix = [name for name in words if words[name][-1] in ID_WORDS and words[name] != ["id"]]
    if is_interaction_table:  # With both `user_id` and `user_idx`, either may be the key of the vectors.
        return by_role + by_index or by_suffix or _find_id_typed_columns(table, words, role == "item")
    return (
        by_role
        or [name for name in words if words[name] == ["id"]]
        or by_suffix + by_index
        or _find_id_typed_columns(table, named)
        or _find_id_typed_columns(table, names)
    )


def _find_id_typed_columns(table: Table, names: Collection[str], allow_lists: bool = False) -> list[str]:
    """The columns among `names` that have an id type, and no fraction in their first rows."""
    types = {name: table.schema.field(name).type for name in names}
    candidates = [
        name for name in names if get_id_type(types[name]) or (allow_lists and is_list(types[name]))
    ]
    reals = [n for n in candidates if pa.types.is_floating(types[n]) or getattr(types[n], "scale", 0)]
    for name, column in peek_columns(table, reals).items():
        numbers = column.cast(pa.float64())
        if pc.any(pc.less(pc.floor(numbers), numbers)).as_py():
            candidates.remove(name)
    return candidates


def peek_columns(table: Table, names: list[str]) -> dict[str, pa.Array]:
    """The non-null values in the first rows of each of the columns `names`."""
    if not names:
        return {}
    head = table.read_first_rows(names)
    return {name: combine_chunks(head[name]).drop_null() for name in names}


def _is_role_name(name: str, role: str) -> bool:
    """Whether `name` denotes the id of `role`, as `user`, `user_id`, `userId` and `User ID` do."""
    return "".join(split_words(name)) in (role, f"{role}id", f"{role}ids")
