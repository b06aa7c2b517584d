"""A directory of numbered versions: `v1/`, `v2/`, ... A version exists once its manifest does."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from shortlist.errors import InputError, format_command, format_option
from shortlist.storage.locations import Location
from shortlist.storage.ownership import (
    INDEX_MARKER,
    check_no_foreign_files,
    check_no_input_overlap,
    check_not_nested,
)
from shortlist.storage.permissions import inherit_permissions
from shortlist.storage.staging import StagingDirectory

MANIFEST = "manifest.json"
_STAGING_PREFIX = "_attempt-"
_RESERVED = "_reserved"  # Makes a new version's directory exist, even on an object store.
_HOLDS = "_holds"
_BACKFILL_TAG_PREFIX = "backfill__"  # As in the run ids of Airflow's backfills.
HOLD_DAYS = 7  # A hold that is never released expires after this time.


def make_damaged_error(directory: Location, cause: str) -> InputError:
    return InputError(
        f"The index {directory} is damaged, or was pruned during this run: {cause}. Run "
        f"{format_command('build-index')} again, or choose another {format_option('index_version')}."
    )


@dataclass(frozen=True)
class IndexVersion:
    number: int
    directory: Location
    manifest: dict[str, Any]

    def release_hold(self, holder: str) -> None:
        """Delete the hold of `holder`. A version with no holds can be pruned."""
        (self.directory / _HOLDS / quote(holder, safe="")).delete()


@dataclass(frozen=True)
class VersionDraft:
    """A version that is being written. Its directory stays where it is when it is committed."""

    number: int
    directory: Location
    _staging: StagingDirectory

    def commit(self, manifest: dict[str, Any], holders: Iterable[str] = ()) -> IndexVersion:
        """Make the version exist. It is not pruned until each of the `holders` has released it."""
        for holder in holders:
            (self.directory / _HOLDS / quote(holder, safe="")).write_bytes(b"")
        staged = self._staging.directory / MANIFEST
        staged.write_json(manifest)
        if self.directory.is_local:
            inherit_permissions(self.directory.path)
            inherit_permissions(staged.path)
        with self._staging.lock():
            staged.rename(self.directory / MANIFEST)
        (self.directory / _RESERVED).delete()
        return IndexVersion(self.number, self.directory, manifest)


@dataclass(frozen=True)
class VersionStore:
    root: Location

    def check_ownership(self, inputs: Iterable[Location | None] = ()) -> None:
        """Raise InputError if `root` overlaps an input, or is neither empty nor an index."""
        check_no_input_overlap(self.root, inputs, format_option("index"))
        check_not_nested(self.root, format_option("index"))
        if not self._is_index_directory():
            check_no_foreign_files(self.root, [INDEX_MARKER], format_option("index"))

    def list_version_numbers(self) -> list[int]:
        """The committed versions, oldest first."""
        return [
            number
            for number, directory in self._list_version_directories().items()
            if (directory / MANIFEST).exists()
        ]

    def open_version(self, number: int | None = None, tag: str | None = None) -> IndexVersion:
        """One version: that of this number, the newest with this tag, or else the default version."""
        numbers = self.list_version_numbers()
        if not numbers:
            raise InputError(
                f"There is no index at {self.root}. Check the path, or run {format_command('build-index')} "
                "first."
            )
        if number is not None and number not in numbers:
            available = ", ".join(map(str, numbers))
            raise InputError(f"The index {self.root} has no version {number}. Choose from: {available}.")
        if number is None and tag is None:
            number = self._find_default_number(numbers)
        for version in map(self._read_version, [number] if number else reversed(numbers)):
            if tag in (None, version.manifest.get("tag")):
                return version
        raise InputError(
            f"The index {self.root} has no version with {format_option('index_tag', tag)}. Build it again."
        )

    def _find_default_number(self, numbers: list[int]) -> int:
        """The newest of `numbers` that no backfill built, or the newest if backfills built them all."""
        for number in reversed(numbers):
            try:
                tag = self._read_version(number).manifest.get("tag") or ""
            except (InputError, FileNotFoundError):  # Damaged, or pruned by a concurrent run.
                return number
            if not tag.startswith(_BACKFILL_TAG_PREFIX):
                return number
        return numbers[-1]

    def _read_version(self, number: int) -> IndexVersion:
        directory = self.root / f"v{number}"
        try:
            return IndexVersion(number, directory, {**(directory / MANIFEST).read_json()})
        except (ValueError, TypeError):
            raise make_damaged_error(directory, f"its {MANIFEST} cannot be read") from None

    @contextmanager
    def begin_draft(self) -> Iterator[VersionDraft]:
        """Reserve the next number. A draft that is left uncommitted is removed, now or by the next run."""
        self.check_ownership()
        with StagingDirectory.create(self.root, _STAGING_PREFIX) as staging:
            if self.root.is_local:
                inherit_permissions(staging.directory.path)
            with staging.lock():
                (self.root / INDEX_MARKER).write_bytes(b"")
                number = max(self._list_version_directories(), default=0) + 1
                directory = self.root / f"v{number}"
                (staging.directory / directory.name).write_bytes(b"")
                (directory / _RESERVED).write_bytes(b"")
                self._delete_abandoned_drafts([staging, *staging.list_active_writers()])
            try:
                yield VersionDraft(number, directory, staging)
            finally:
                if not (directory / MANIFEST).exists():
                    directory.delete()

    def prune_versions(self, keep: int) -> None:
        """Delete all versions but the newest `keep`, the default version, and those with a hold."""
        numbers = self.list_version_numbers()
        default_number = self._find_default_number(numbers) if numbers else None
        for number in numbers[:-keep]:
            directory = self.root / f"v{number}"
            ages = (
                time.time() - (hold.get_modified_time() or 0) for hold in (directory / _HOLDS).list_children()
            )
            if number == default_number or any(age < HOLD_DAYS * 86_400 for age in ages):
                continue
            (directory / MANIFEST).delete()  # First, so that a half-removed version is never opened.
            directory.delete()

    def _is_index_directory(self) -> bool:
        return self.root.is_directory() and any(map(self.root.list_children, (INDEX_MARKER, _STAGING_PREFIX)))

    def _list_version_directories(self) -> dict[int, Location]:
        directories = (
            child for child in self.root.list_children("v") if re.fullmatch(r"v[1-9]\d*", child.name)
        )
        return dict(sorted((int(directory.name[1:]), directory) for directory in directories))

    def _delete_abandoned_drafts(self, active_writers: list[StagingDirectory]) -> None:
        for directory in self._list_version_directories().values():
            reserved = any((staging.directory / directory.name).exists() for staging in active_writers)
            if not reserved and not (directory / MANIFEST).exists():
                directory.delete()
