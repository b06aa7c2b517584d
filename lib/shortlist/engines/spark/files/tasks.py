"""File system operations, and the task that runs one for a Spark Connect client. Workers import this."""

import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
from pyarrow import fs

from shortlist.columnar.arrays import Batches
from shortlist.storage.locations import Location

RESULT_SCHEMA = pa.schema({"result": pa.binary()})


class FileStatus(NamedTuple):
    path: str
    is_directory: bool
    size: int
    mtime_ns: int


class FileClient(Protocol):
    """Operations on one file system. Paths are absolute, without the scheme and the authority."""

    def get_status(self, path: str) -> FileStatus | None: ...

    def list_directory(self, path: str, recursive: bool) -> list[FileStatus]: ...

    def create_directory(self, path: str) -> None: ...

    def delete_path(self, path: str) -> None: ...

    def move_path(self, source: str, target: str) -> None: ...

    def copy_permissions(self, source: str, target: str) -> None: ...

    def read_range(self, path: str, offset: int, size: int) -> bytes: ...

    def write_file(self, path: str, content: bytes) -> None: ...


Operation = Callable[[FileClient], Any]


class ArrowFileClient:
    """A `FileClient` that uses PyArrow's own file systems."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._file_system, root = fs.FileSystem.from_uri(re.sub("^s3[an]:", "s3:", prefix) + "/")
        self._root = root.rstrip("/")  # PyArrow's paths in an object store start with the bucket.

    def get_status(self, path: str) -> FileStatus | None:
        info = self._get_location(path).get_info()
        return None if info.type == fs.FileType.NotFound else self._to_status(info)

    def list_directory(self, path: str, recursive: bool) -> list[FileStatus]:
        return [self._to_status(info) for info in self._get_location(path).list_entries(recursive)]

    def create_directory(self, path: str) -> None:
        self._get_location(path).create_directory()

    def delete_path(self, path: str) -> None:
        self._get_location(path).delete()

    def move_path(self, source: str, target: str) -> None:
        self._get_location(target).parent.create_directory()
        self._file_system.move(self._root + source, self._root + target)

    def copy_permissions(self, source: str, target: str) -> None:
        self._get_location(source).copy_permissions_to(self._get_location(target))

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        with self._file_system.open_input_file(self._root + path) as file:
            return bytes(file.read_at(size, offset))

    def write_file(self, path: str, content: bytes) -> None:
        self._get_location(path).write_bytes(content)

    def _get_location(self, path: str) -> Location:
        return Location(self._prefix, self._root + path, self._file_system)

    def _to_status(self, info: fs.FileInfo) -> FileStatus:
        path = info.path.removeprefix(self._root)
        return FileStatus(path, not info.is_file, info.size or 0, info.mtime_ns or 0)


@dataclass(frozen=True)
class FileTask:
    """Yields one row of `RESULT_SCHEMA`: the pickled return value of `operation`, or its `OSError`."""

    prefix: str
    operation: Operation

    def __call__(self, batches: Batches) -> Batches:
        try:
            result = self.operation(ArrowFileClient(self.prefix))
        except (OSError, pa.ArrowException) as error:
            result = error if isinstance(error, OSError) else OSError(str(error))
        yield pa.record_batch([[pickle.dumps(result)]], schema=RESULT_SCHEMA)

    @staticmethod
    def parse_result(batch: pa.RecordBatch) -> Any:
        """Return the operation's value from the task's `batch`, or raise its error."""
        result = pickle.loads(batch.column(0)[0].as_py())
        if isinstance(result, OSError):
            raise result
        return result
