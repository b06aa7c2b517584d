"""An output directory: its ownership checks, and its atomic replacement.

Rows are first written in a staging directory that has the output's permissions. Parquet and JSON Lines are
published by a directory rename, and Delta by copying the rows in one commit. The run's record is stored under
`_shortlist`, a name that readers of the table skip.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from shortlist.errors import InputError, format_option
from shortlist.publishing.destination import check_columns, check_run_date
from shortlist.publishing.record import (
    CONTENTS_FILE,
    SUMMARY_FILE,
    RecordContents,
    contains_summary,
    read_contents,
)
from shortlist.storage.delta_log import is_delta, read_latest_summary
from shortlist.storage.formats.readers import infer_format_from_name
from shortlist.storage.locations import Location
from shortlist.storage.ownership import (
    DATE_PREFIX,
    RECORD_DIRECTORY,
    check_no_foreign_files,
    check_no_input_overlap,
    check_not_nested,
)
from shortlist.storage.permissions import Permissions, inherit_permissions, list_tree
from shortlist.storage.staging import StagingDirectory

_PENDING_RECORD = "pending"


@dataclass(frozen=True)
class OutputDirectory:
    location: Location
    format: str  # "parquet", "jsonl" or "delta"
    run_date: date | None

    @classmethod
    def claim(
        cls,
        location: Location,
        format: str | None = None,
        run_date: date | None = None,
        inputs: Iterable[Location | None] = (),
    ) -> "OutputDirectory":
        """Reject an output that Shortlist must not replace, and recover from killed runs.

        Without a `format`, an existing output keeps its format.
        """
        check_no_input_overlap(location, inputs, format_option("output"))
        check_not_nested(location, format_option("output"))
        output = cls(location, format or "parquet", run_date)
        with output.begin_staging() as staging, staging.lock():
            if format is None or not location.exists():
                output = replace(
                    output, format=output._read_published_format() or _choose_format(location, format)
                )
            output._recover_delta_record()
            output._check_ownership()
            output._check_replaceable(staging)
        return output

    @contextmanager
    def begin_staging(self) -> Iterator[StagingDirectory]:
        parent = self.location if self._stages_inside() else self.location.parent
        with StagingDirectory.create(parent, self._staging_prefix) as staging:
            self._restrict_staging(staging.directory)
            yield staging

    def commit(
        self, staging: StagingDirectory, columns: dict[str, str], write_delta_rows: Callable[[], None]
    ) -> None:
        """Publish the staged rows and their record. For Delta, `write_delta_rows` copies the rows in."""
        with staging.lock():
            self._recover_delta_record()
            self._check_ownership()
            self.check_columns(columns)
            if self.format == "delta":
                self._commit_delta(staging.rows_directory / RECORD_DIRECTORY, write_delta_rows)
            else:
                self._set_staged_permissions(staging.rows_directory)
                staging.replace(self._partition)

    @property
    def record(self) -> Location:
        """The directory of this run's record."""
        if self.format == "delta":
            return self.location / RECORD_DIRECTORY / str(self.run_date or "latest")
        return self._partition / RECORD_DIRECTORY

    def find_previous(self) -> "OutputDirectory | None":
        """The output that this run replaces, or else the latest earlier date."""
        dates = [each for each in self._list_dates() if each <= self.run_date] if self.run_date else [None]
        outputs = (replace(self, run_date=run_date) for run_date in reversed(dates))
        return next((output for output in outputs if (output.record / SUMMARY_FILE).exists()), None)

    def check_date_partitioning(self, is_dated: bool) -> None:
        check_run_date(str(self.location), self.run_date, is_dated, len(self._list_dates()))

    def check_columns(self, columns: dict[str, str], fixed: bool = False) -> None:
        """All dates must have the same columns, and lists for items must not replace lists for users."""
        if (contents := self._read_latest_contents()) is not None:
            check_columns(str(self.location), contents.columns, columns, fixed or bool(self.run_date))

    @property
    def _partition(self) -> Location:
        return self.location / f"{DATE_PREFIX}{self.run_date}" if self.run_date else self.location

    @property
    def _staging_prefix(self) -> str:
        # Spark does not hide a name with "=" in it, and Hadoop cannot list one with ":".
        return f"_{self.location.name.replace('=', '-').replace(':', '-')}.attempt-"

    def _stages_inside(self) -> bool:
        """Whether a directory beside the output could not be created, or could not be renamed into it."""
        location = self.location
        if not location.is_local or not location.is_directory():
            return False
        return location.is_mount_point() or not os.access(location.parent.path, os.W_OK)

    def _restrict_staging(self, directory: Location) -> None:
        """Make staged rows readable only by accounts that can read the published rows."""
        sources = [
            source for source in dict.fromkeys([self._partition, self.location]) if source.is_directory()
        ]
        if sources and directory.is_local:
            permissions = Permissions.from_path(sources[0].path)
            mode = permissions.mode & (os.stat(sources[-1].path).st_mode | 0o7000) | 0o700
            replace(permissions, mode=mode, user_id=os.stat(directory.path).st_uid).apply_to_path(
                directory.path
            )
        elif sources:
            sources[0].copy_permissions_to(directory)

    def _set_staged_permissions(self, staged: Location) -> None:
        if staged.is_local:
            inherit_permissions(staged.path)
        if self._partition.exists():
            self._partition.copy_permissions_to(staged)

    def _check_replaceable(self, staging: StagingDirectory) -> None:
        """Reject a local directory that a rename cannot replace with the same permissions."""
        target = self._partition
        if self.format == "delta" or not target.is_local or not target.exists():
            return
        if target.is_mount_point() or staging.directory.parent == target:
            raise InputError(
                f"{format_option('output')} {target} is a mount point, or its parent is not writable, so it "
                f"cannot be replaced atomically. Name a subdirectory such as {target / 'lists'}, or publish "
                f"a new output there with {format_option('format', 'delta')} or {format_option('run_date')}."
            )
        permissions = Permissions.from_path(target.path)
        has_group_permissions = (permissions.mode >> 3 ^ permissions.mode) & 0o7
        if has_group_permissions and os.stat(staging.directory.path).st_gid != permissions.group_id:
            raise InputError(
                f"{format_option('output')} {target} belongs to group {permissions.group_id}, which this "
                "account cannot give to its replacement. Add the account to that group, or change the "
                "directory's group."
            )

    def _commit_delta(self, record: Location, write_delta_rows: Callable[[], None]) -> None:
        """The record is moved in first, so `_recover_delta_record` can complete it after a kill."""
        is_local = self.location.is_local
        existing_paths = {Path(self.location.path), *list_tree(self.location.path)} if is_local else set()
        pending = self.location / RECORD_DIRECTORY / _PENDING_RECORD
        (self.location / RECORD_DIRECTORY / "owner").write_bytes(b"")
        record.rename(pending)
        try:
            write_delta_rows()
        except Exception:
            with suppress(OSError):  # The next run repeats it.
                self._recover_delta_record()
            raise
        self.record.delete()
        pending.rename(self.record)
        if is_local:
            new_paths = {Path(self.record.path), *list_tree(self.record.path)}
            inherit_permissions(self.location.path, existing_paths - new_paths)

    def _recover_delta_record(self) -> None:
        """Under the lock, make the record agree with the newest commit, whose summary is authoritative."""
        if self.format != "delta" or not (self.location / RECORD_DIRECTORY / "owner").exists():
            return
        pending = self.location / RECORD_DIRECTORY / _PENDING_RECORD
        if latest := read_latest_summary(self.location):
            run_date, summary = latest
            record = replace(self, run_date=run_date).record
            if contains_summary(pending, summary):
                # An object store renames file by file, from `contents.json` to `summary.json`. Once the first
                # has gone, `record` holds the files that `pending` lacks.
                if (pending / CONTENTS_FILE).exists():
                    record.delete()
                pending.merge_into(record)
            elif "command" in summary and not contains_summary(record, summary):
                (record / SUMMARY_FILE).write_json(summary)
        pending.delete()

    def _list_dates(self) -> list[date]:
        prefix = "" if self.format == "delta" else DATE_PREFIX
        directory = self.location / RECORD_DIRECTORY if self.format == "delta" else self.location
        names = (child.name.removeprefix(prefix) for child in directory.list_children(prefix))
        return [date.fromisoformat(name) for name in names if len(name) == 10 and name[4::3] == "--"]

    def _read_latest_contents(self) -> RecordContents | None:
        """The recorded contents of the latest date, or else of the whole output."""
        for run_date in [*reversed(self._list_dates()), None]:
            if ((output := replace(self, run_date=run_date)).record / CONTENTS_FILE).exists():
                return read_contents(output.record)
        return None

    def _read_published_format(self) -> str | None:
        if (self.location / RECORD_DIRECTORY / "owner").exists():
            return "delta"
        contents = replace(self, format="parquet")._read_latest_contents()
        return None if contents is None else contents.format

    def _check_ownership(self) -> None:
        """Reject anything but an earlier output with the same format and partitioning."""
        published_format = self._read_published_format()
        if published_format is None:
            staging_names = [child.name for child in self.location.list_children(self._staging_prefix)]
            check_no_foreign_files(self.location, staging_names, format_option("output"))
        elif published_format != self.format:
            raise InputError(
                f"The output {self.location} is {published_format}. Pass "
                f"{format_option('format', published_format)}, or choose another."
            )
        elif published_format == "delta":
            if is_delta(self.location) and self._read_latest_contents() is not None:
                self.check_date_partitioning(bool(self._list_dates()))
        else:
            self.check_date_partitioning(bool(self._list_dates()))
            has_record = (self.record / CONTENTS_FILE).exists()
            check_no_foreign_files(
                self._partition,
                read_contents(self.record).files if has_record else [],
                format_option("output"),
            )
            if has_record and not self.location.renames_atomically:
                raise InputError(
                    f"{self._partition} is on a store that cannot rename a directory atomically, so a "
                    "failure could lose both versions. Publish with "
                    f"{format_option('format', 'delta')} to a new {format_option('output')}."
                )


def _choose_format(location: Location, format: str | None) -> str:
    """The format of a new output, which its name must not contradict."""
    inferred_format = infer_format_from_name(location.name) if "." in location.name else None
    if inferred_format == "json" and format in (None, "jsonl"):
        return "jsonl"
    if inferred_format not in (None, "parquet") or location.name.endswith(".xlsx"):
        raise InputError(
            f"{format_option('output')} {location} has the extension of a format that Shortlist does not "
            f"write. Name a directory, for Parquet, or for {format_option('format', 'delta')} or jsonl."
        )
    return format or "parquet"
