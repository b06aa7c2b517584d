"""Staging directories, which let runs write concurrently and clean up after killed runs.

On the same machine, a run is alive while it holds a file lock, which the operating system releases when the
process exits. From another machine, it is alive while its heartbeat file is recent.
"""

import random
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shortlist.errors import InputError
from shortlist.storage.locations import Location

HEARTBEAT_SECONDS = 20
HEARTBEAT_TIMEOUT_SECONDS = 300
_ID_LENGTH = 32
_HEARTBEAT_LOCK = threading.Lock()  # HDFS allows one writer for each file.


@dataclass(frozen=True)
class StagingDirectory:
    """The directory `<prefix><id>` of one run. Those with the same parent and prefix share one lock."""

    directory: Location

    @classmethod
    @contextmanager
    def create(cls, parent: Location, prefix: str) -> Iterator["StagingDirectory"]:
        """Create a staging directory in `parent`, and delete it on exit."""
        import fcntl  # Windows has none, and in-memory calls must not need it.

        staging = cls(parent / f"{prefix}{uuid.uuid4().hex}")
        stop_event = threading.Event()
        heartbeat_thread = threading.Thread(target=staging._send_heartbeats, args=(stop_event,), daemon=True)
        with staging._process_lock_path.open("x") as process_lock:
            fcntl.flock(process_lock, fcntl.LOCK_EX)
            try:
                (staging.directory / "started").write_bytes(b"")
            except OSError as error:
                with suppress(OSError):
                    staging._delete_directory()
                raise InputError(
                    f"Cannot write in {parent} ({error}). Check the path and its permissions."
                ) from None
            heartbeat_thread.start()
            try:
                yield staging
            finally:
                stop_event.set()
                heartbeat_thread.join()
                with suppress(OSError):  # The next run retries the cleanup.
                    staging._delete_directory()

    @classmethod
    def list_directories(cls, parent: Location, prefix: str) -> list["StagingDirectory"]:
        return [
            cls(child)
            for child in parent.list_children(prefix)
            if len(child.name) == len(prefix) + _ID_LENGTH
        ]

    def list_active_writers(self) -> list["StagingDirectory"]:
        """The staging directories of the other runs that are alive."""
        now = self._write_heartbeat()
        return [other for other in self._list_other_writers() if other._is_alive(now)]

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Acquire the lock, and delete the staging directories of dead runs.

        Each run writes a lock file and then checks for those of live runs, so two runs cannot both find none.
        That needs only consistent listing.
        """
        lock_file = self.directory / "locked"
        try:
            while True:
                lock_file.write_bytes(b"")
                if not any(
                    (other.directory / lock_file.name).exists() for other in self.list_active_writers()
                ):
                    break
                lock_file.delete()
                time.sleep(random.uniform(0.05, 0.5))
            if not (self.directory / "started").exists():
                raise OSError(
                    f"Staging directory {self.directory} was deleted by a concurrent run after the "
                    f"{HEARTBEAT_TIMEOUT_SECONDS} s heartbeat timeout. Retry the run"
                )
            now = self._write_heartbeat()
            for other in self._list_other_writers():
                if not other._is_alive(now):
                    other._delete_directory()
            yield
        finally:
            with suppress(OSError):
                lock_file.delete()

    @property
    def rows_directory(self) -> Location:
        """The directory that `replace` will publish."""
        return self.directory / "rows"

    def replace(self, target: Location) -> None:
        """Replace `target` with `staged`. The caller holds the lock.

        Two marker files record the progress, so that even a partial rename can be rolled back.
        """
        (self.directory / "replacing").write_bytes(target.relative_to(self.directory.parent).encode())
        try:
            if target.exists():
                target.rename(self.directory / "previous")
            (self.directory / "vacated").write_bytes(b"")
            self.rows_directory.rename(target)
        finally:
            self._roll_back_replace()

    def _roll_back_replace(self) -> None:
        """Undo a `replace` that did not finish. Idempotent, and safe to interrupt."""
        target_marker = self.directory / "replacing"
        vacated = self.directory / "vacated"
        previous = self.directory / "previous"
        if (
            target_marker.exists()
            and self.rows_directory.exists()
            and (name := target_marker.read_bytes().decode().lstrip("/"))
        ):
            target = self.directory.parent / name
            if vacated.exists():
                target.delete()
                vacated.delete()
            if previous.exists():
                (previous.merge_into if target.exists() else previous.rename)(target)
        target_marker.delete()

    def _delete_directory(self) -> None:
        # First, so that a live run whose heartbeat timed out cannot commit a partial directory.
        (self.directory / "started").delete()
        self._roll_back_replace()
        self.directory.delete()
        with suppress(OSError):  # The file may belong to another machine or account.
            self._process_lock_path.unlink()

    def _list_other_writers(self) -> list["StagingDirectory"]:
        directories = self.list_directories(self.directory.parent, self.directory.name[:-_ID_LENGTH])
        return [staging for staging in directories if staging != self]

    @property
    def _process_lock_path(self) -> Path:
        """A file on the run's machine, which is locked until its process exits."""
        return Path(tempfile.gettempdir(), f"shortlist-{self.directory.name[-_ID_LENGTH:]}.lock")

    def _is_alive(self, now: float) -> bool:
        import fcntl

        try:
            with self._process_lock_path.open() as process_lock:
                fcntl.flock(process_lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            paths = [self.directory / "heartbeat", self.directory / "started", self.directory]
            last_time = next(filter(None, (path.get_modified_time() for path in paths)), 0)
            return now - last_time < HEARTBEAT_TIMEOUT_SECONDS
        return False

    def _write_heartbeat(self) -> float:
        """Returns the heartbeat's time by the file system's clock, which all machines share."""
        heartbeat = self.directory / "heartbeat"
        with _HEARTBEAT_LOCK:
            heartbeat.write_bytes(b"")
            return heartbeat.get_modified_time() or 0

    def _send_heartbeats(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # One missed heartbeat is harmless.
                self._write_heartbeat()
