"""Reads a Delta table's log directly, so that both engines resolve the same version on any file system."""

import json
import re
from bisect import bisect_right
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

from pyarrow import fs

from shortlist.errors import InputError, format_option
from shortlist.storage.locations import Location

DELTA_LOG = "_delta_log"


def is_delta(location: Location) -> bool:
    return (location / DELTA_LOG).exists()


def _list_commits(location: Location) -> list[fs.FileInfo]:
    entries = (location / DELTA_LOG).list_entries()
    return [info for info in entries if re.fullmatch(r"\d+\.json", info.base_name)]


def _read_actions(location: Location, commit: fs.FileInfo, name: str) -> list[dict[str, Any]]:
    actions = map(json.loads, filter(bytes.strip, location.with_path(commit.path).read_bytes().splitlines()))
    return [action[name] for action in actions if name in action]


def read_latest_summary(location: Location) -> tuple[date | None, dict[str, Any]] | None:
    """Return the run date and summary of the newest overwrite, if its `userMetadata` is a summary."""
    for commit in reversed(_list_commits(location)):
        for info in _read_actions(location, commit, "commitInfo"):
            parameters = info.get("operationParameters") or {}
            if parameters.get("mode") != "Overwrite":
                continue
            run_date = re.search(r"\d{4}-\d\d-\d\d", str(parameters.get("predicate")))
            with suppress(KeyError, TypeError, ValueError):
                summary = {**json.loads(info["userMetadata"])}
                return date.fromisoformat(run_date[0]) if run_date else None, summary
            return None
    return None


def is_unmodified_since(location: Location, summary: dict[str, Any]) -> bool:
    """Whether a commit has `summary`, and all later ones are Shortlist's runs or change no row."""
    for commit in reversed(_list_commits(location)):
        info = next(iter(_read_actions(location, commit, "commitInfo")), {})
        metadata = str(info.get("userMetadata"))
        if metadata == json.dumps(summary):
            return True
        if '"command": ' not in metadata and not str(info.get("operation")).startswith(
            ("OPTIMIZE", "VACUUM")
        ):
            return False
    return False


def resolve_delta_version(location: Location, as_of: datetime | None, label: str) -> int:
    """Return the newest version, or the newest that was committed by `as_of`."""
    commits = _list_commits(location)
    if not commits:
        raise InputError(f"Nothing has been committed to {label} yet. Check the job that fills it.")

    def get_commit_time(commit: fs.FileInfo) -> float:
        """Delta's rule: the time in the commit if the table records one, and otherwise the file's."""
        first = json.loads(location.with_path(commit.path).read_bytes().partition(b"\n")[0])
        return first.get("commitInfo", {}).get("inCommitTimestamp", commit.mtime_ns // 10**6) / 1000

    count = len(commits) if as_of is None else bisect_right(commits, as_of.timestamp(), key=get_commit_time)
    if not count:
        earliest = datetime.fromtimestamp(get_commit_time(commits[0]), UTC)
        raise InputError(
            f"{format_option('as_of', str(as_of))} is before the earliest version of {label}, "
            f"from {earliest}."
        )
    return int(commits[count - 1].base_name.removesuffix(".json"))


def check_not_inside_delta_table(location: Location, label: str, where_option: str | None) -> None:
    """A Delta table's files include rows that were since deleted or replaced."""
    root = location.parent
    while "=" in root.name:
        root = root.parent
    if ("=" in location.name or not location.is_directory()) and is_delta(root):
        rows = f", and choose its rows with {where_option}" if where_option else ""
        raise InputError(
            f"Cannot read {label}: it is a part of the Delta table {root}. Name the whole table{rows}."
        )
