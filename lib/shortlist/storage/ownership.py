"""Path checks that keep a run from overwriting data that Shortlist did not write."""

import os
import uuid
from collections.abc import Iterable
from contextlib import suppress

from shortlist.errors import InputError
from shortlist.storage.delta_log import DELTA_LOG
from shortlist.storage.locations import Location

RECORD_DIRECTORY = "_shortlist"
INDEX_MARKER = "_shortlist_index"
DATE_PREFIX = "run_date="
_SYSTEM_NAMES = (".DS_Store", "lost+found")  # The root of a new ext4 volume has the second.


def check_no_input_overlap(target: Location, inputs: Iterable[Location | None], option: str) -> None:
    for location in inputs:
        if location is not None and target.overlaps(location):
            raise InputError(
                f"{option} {target} would overwrite or mix with {location}, which this run also uses. "
                f"Choose another {option}."
            )


def check_not_nested(target: Location, option: str) -> None:
    """Reject a `target` inside an output, an index or a Delta table, whose readers would read it too."""
    child = target
    while (ancestor := child.parent) != child:
        names = []
        with suppress(OSError):  # A writable directory may have unreadable ancestors.
            names = (
                os.listdir(ancestor.path)
                if target.is_local
                else [entry.name for entry in ancestor.list_children()]
            )
            # Outputs that are each named `run_date=...` are siblings, not nested.
            is_sibling = child == target and target.name.startswith(DATE_PREFIX)
            if container := _identify_container(ancestor, names, include_dates=not is_sibling):
                raise InputError(
                    f"{option} {target} is inside the {container} {ancestor}, and would corrupt it. Choose a "
                    f"path outside {ancestor}."
                )
        if names and not target.is_local:  # A remote listing is slow, so stop at the first existing ancestor.
            return
        child = ancestor


def _identify_container(directory: Location, names: list[str], include_dates: bool) -> str | None:
    if INDEX_MARKER in names:
        return "index"
    if DELTA_LOG in names:
        return "Delta table"
    dates = sorted(name for name in names if include_dates and name.startswith(DATE_PREFIX))
    records = [directory / name / RECORD_DIRECTORY for name in dates[-1:]] + [
        directory / RECORD_DIRECTORY
    ] * (RECORD_DIRECTORY in names)
    return "output" if any((record / "contents.json").exists() for record in records) else None


def check_auxiliary_file(target: Location, tables: Iterable[Location], option: str) -> None:
    """Reject, before the run, a summary or report path that would damage a table or cannot be written."""
    if target.is_directory():
        raise InputError(f"{option} {target} is a directory. Name a file.")
    check_no_input_overlap(target, tables, option)
    try:
        if target.is_local and target.exists():
            open(target.path, "ab").close()
        else:
            probe = target.parent / f"_shortlist-probe-{uuid.uuid4().hex}"
            probe.write_bytes(b"")
            probe.delete()
    except OSError as error:
        raise InputError(f"{option} {target} cannot be written ({error}). Choose another path.") from None


def check_no_foreign_files(directory: Location, expected_names: Iterable[str], option: str) -> None:
    """Reject a file, or a directory with a child that is not in `expected_names`."""
    if directory.exists() and not directory.is_directory():
        raise InputError(
            f"{option} {directory} is a file, and Shortlist writes a directory. Choose another {option}."
        )
    foreign_names = sorted(
        {child.name for child in directory.list_children()} - {*expected_names, *_SYSTEM_NAMES}
    )
    if foreign_names:
        listed_names = ", ".join(foreign_names[:3]) + (
            f" and {len(foreign_names) - 3:,} more" if len(foreign_names) > 3 else ""
        )
        raise InputError(
            f"{option} {directory} contains files that Shortlist did not write there ({listed_names}), so it "
            "is unchanged. Choose a new or empty directory, or move the files."
        )
