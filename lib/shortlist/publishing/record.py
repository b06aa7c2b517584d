"""The files of a run's record. They are staged with the rows, so both are published in one commit.

An object store moves the files in order of name. Recovery relies on `contents.json` being the first.
"""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from shortlist.dataflow.frame import Frame
from shortlist.errors import InputError, format_option
from shortlist.results.summary import Summary
from shortlist.storage.locations import Location
from shortlist.storage.ownership import RECORD_DIRECTORY

FORMAT_VERSION = 1  # Increment it whenever an older reader would fail on a record, or misread it.
CONTENTS_FILE = "contents.json"
SUMMARY_FILE = "summary.json"
STATE_FILE = "gate_state.json"
STATE_KEY = "_gate_state"  # The summary key of the state that the next run's gate reads.


class RecordContents(NamedTuple):
    format: str
    columns: dict[str, str]  # Types by name.
    files: list[str]  # The children of the output directory that the run wrote.


def write_record(
    staged: Location, format: str, columns: dict[str, str], summary: Summary, rejects: Frame | None
) -> None:
    """Write the record of the rows in the directory `staged`."""
    record = staged / RECORD_DIRECTORY
    if format != "delta" and STATE_KEY in summary:  # A Delta record must equal the commit's summary.
        summary = dict(summary)
        (record / STATE_FILE).write_json(summary.pop(STATE_KEY))
    if rejects is not None:
        rejects.write(record / "rejects", "parquet")
    (record / SUMMARY_FILE).write_json(summary)
    files = [file.name for file in staged.list_children()]
    contents = {"format_version": FORMAT_VERSION, "columns": columns, "files": files, "format": format}
    (record / CONTENTS_FILE).write_json(contents)


def read_contents(record: Location) -> RecordContents:
    stored = _read_file(record / CONTENTS_FILE, "columns", "files")
    return RecordContents(stored.get("format", "parquet"), stored["columns"], stored["files"])


def read_summary(record: Location) -> Summary:
    """The summary, with the gate state under `STATE_KEY` if the record has a readable one."""
    summary = _read_file(record / SUMMARY_FILE)
    if (record / STATE_FILE).exists():
        with suppress(InputError):  # Without its state, the gate reads the lists.
            summary[STATE_KEY] = _read_file(record / STATE_FILE)
    return summary


def contains_summary(record: Location, summary: Summary) -> bool:
    with suppress(FileNotFoundError, ValueError):
        # Compared as text, in which NaN equals itself.
        return json.dumps((record / SUMMARY_FILE).read_json()) == json.dumps(summary)
    return False


def _read_file(file: Location, *required_keys: str) -> dict[str, Any]:
    with suppress(json.JSONDecodeError, UnicodeError, TypeError):
        values = {**file.read_json()}
        if values.get("format_version", 1) > FORMAT_VERSION:
            raise InputError(
                f"The record {file.parent} has format {values['format_version']}, and this Shortlist reads "
                f"up to format {FORMAT_VERSION}. Upgrade Shortlist, or choose another "
                f"{format_option('output')}."
            )
        if values.keys() >= {*required_keys}:
            return values
    raise InputError(f"{file} is damaged. Remove that output, and run again.")
