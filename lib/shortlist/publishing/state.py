"""Publishes an incremental run's state in the output's record, and binds it to the published rows."""

import json
import zlib
from contextlib import suppress
from typing import Any

from shortlist.errors import InputError
from shortlist.publishing.output import OutputDirectory
from shortlist.publishing.record import SUMMARY_FILE
from shortlist.results.summary import Summary
from shortlist.storage.delta_log import is_unmodified_since
from shortlist.storage.locations import Location
from shortlist.storage.ownership import RECORD_DIRECTORY

STATE_DIRECTORY = "incremental"
_BINDING_FILE = "output.json"
_READ_BYTES = 4 << 20


class FullRunRequired(Exception):
    """The previous lists cannot be reused. The message is the summary's `incremental.reason`."""


def attach_state(state: Location, staged_rows: Location, format: str, summary: Summary) -> None:
    """Move the directory `state` into the record of `staged_rows`, before they are committed."""
    (state / _BINDING_FILE).write_json(_describe_rows(staged_rows, format, summary))
    state.rename(staged_rows / RECORD_DIRECTORY / STATE_DIRECTORY)


def find_previous_state(output: OutputDirectory) -> Location:
    """The previous output's state. Raises `FullRunRequired` if it has none, or if its rows were modified."""
    if (previous := output.find_previous()) is None:
        raise FullRunRequired("There is no previous output.")
    state = previous.record / STATE_DIRECTORY
    if not state.exists():
        raise FullRunRequired("The previous output has no incremental state.")
    with suppress(OSError, ValueError, InputError):
        summary = (previous.record / SUMMARY_FILE).read_json()
        rows = _describe_rows(previous.record.parent, previous.format, summary)
        if rows != (state / _BINDING_FILE).read_json() or (
            previous.format == "delta" and not is_unmodified_since(previous.location, summary)
        ):
            raise FullRunRequired("The previous output was modified after it was published.")
        return state
    raise FullRunRequired("The previous state is damaged or incomplete.")


def _describe_rows(directory: Location, format: str, summary: Summary) -> dict[str, Any]:
    """A Delta commit is identified by its summary. Files are by name, size and, if local, checksum."""
    if format == "delta":
        return {"summary_checksum": zlib.crc32(json.dumps(summary).encode())}
    return {
        info.base_name: [info.size, _compute_checksum(info.path) if directory.is_local else None]
        for info in directory.list_entries()
        if info.is_file and not info.base_name.startswith(("_", "."))
    }


def _compute_checksum(path: str) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(_READ_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
