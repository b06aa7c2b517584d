"""The TOML file behind `--config`.

Keys at the top serve every command on which they have an effect. A table named after a command, such as
`[similar-items]`, serves that command only, and wins over the top; a flag wins over both. The values of a
`CUMULATIVE` option are combined instead, so that no layer removes another's exclusions.
"""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shortlist.errors import InputError
from shortlist.options import CUMULATIVE, suggest_name
from shortlist.workflows.commands import COMMANDS

# At the top of the file these keys describe users, so `similar-items` reads them only from its own table.
_USER_RULE_PREFIXES = ("exclude", "audience", "match", "max-lists")


class Config(NamedTuple):
    settings: dict[str, Any]  # Keyed by flag name. These replace the flags of the same name.
    shared_options: set[str]  # The field names of the options that are set only at the top of the file.


def read_config(path: Path, command: str, flag_values: Mapping[str, list[str]]) -> Config:
    """Resolve one command's settings, given the values of its flags by name. The whole file is checked."""
    try:
        # Floats stay as written, as flags do: the model version 1.10 is not 1.1.
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=str)
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(
            f"The config file {path} is not TOML in UTF-8: {error}. Text goes in quotes: single ones, if it "
            "has a backslash."
        ) from None

    flags = {name: _list_flags(name) for name in COMMANDS}
    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    top = {key: value for key, value in document.items() if key not in tables}
    shared = _normalize_keys(top, set().union(*flags.values()), f"key in {path}")
    command_tables = {
        name: _normalize_keys(table, flags[name], f"key under [{name}] in {path}")
        for name, table in _normalize_keys(tables, COMMANDS, f"table in {path}").items()
    }
    shared = {key: value for key, value in shared.items() if key in flags[command]}
    if command == "similar-items":
        shared = {key: value for key, value in shared.items() if not key.startswith(_USER_RULE_PREFIXES)}
    specific = command_tables.get(command, {})
    settings = {}
    for key, value in (shared | specific).items():
        if CUMULATIVE in COMMANDS[command].model_fields[key.replace("-", "_")].metadata:
            inherited = [] if value == [] else shared.get(key, [])  # An empty list opts a command out.
            settings[key] = _combine_values(inherited, value, flag_values.get(key, []))
        elif key not in flag_values:
            settings[key] = value
    shared_keys = shared.keys() - specific.keys() - flag_values.keys()
    return Config(settings, {key.replace("-", "_") for key in shared_keys})


def _combine_values(*layers: Any) -> list[Any]:
    """Return the distinct values of all layers, in order. A layer is one value or a list."""
    values = [value for layer in layers for value in (layer if isinstance(layer, list) else [layer])]
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _list_flags(command: str) -> set[str]:
    return {name.replace("_", "-") for name in COMMANDS[command].model_fields} - {"config"}


def _normalize_keys(table: dict[str, Any], names: Collection[str], description: str) -> dict[str, Any]:
    """The table with dashes in its keys, each of which must be one of the names."""
    checked = {}
    for key, value in table.items():
        name = key.replace("_", "-")
        if name not in names:
            raise InputError(f"Unknown {description}: {key!r}. {suggest_name(name, names)}")
        if name in checked:
            raise InputError(
                f"Repeated {description}: {name!r} is spelt with both dashes and underscores. Keep one."
            )
        checked[name] = value
    return checked
