"""The cluster's file systems as PyArrow file systems: through the driver's JVM, or Spark Connect tasks."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import fs
from pyspark.sql import SparkSession

from shortlist.engines.spark import compat, internals
from shortlist.engines.spark.errors import get_first_line, is_spark_error, replace_spark_errors
from shortlist.engines.spark.files.reading import check_remote_file_size
from shortlist.engines.spark.files.tasks import RESULT_SCHEMA, FileClient, FileStatus, FileTask, Operation
from shortlist.engines.spark.frame import RANGE_SCHEMA, SparkFrame
from shortlist.errors import InputError
from shortlist.storage.locations import Location, get_scheme, resolve_local_path

_BUFFER_BYTES = 1 << 20
_MAX_READ_BYTES = 16 << 20


class _Handler(fs.FileSystemHandler):
    """Adapts a `FileClient` to PyArrow. `execute` may pickle an operation, so none captures `self`."""

    def __init__(self, prefix: str, execute: Callable[[Operation], Any]) -> None:
        self._prefix = prefix
        self._execute = execute

    def get_type_name(self) -> str:
        return "spark"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return [
            _to_file_info(status) if status else fs.FileInfo(path, fs.FileType.NotFound)
            for path, status in zip(paths, map(self._get_status, paths), strict=True)
        ]

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        path = selector.base_dir
        recursive = selector.recursive
        return [*map(_to_file_info, self._execute(lambda client: client.list_directory(path, recursive)))]

    def create_dir(self, path: str, recursive: bool) -> None:
        self._execute(lambda client: client.create_directory(path))

    def delete_dir(self, path: str) -> None:
        self._execute(lambda client: client.delete_path(path))

    delete_file = delete_dir

    def move(self, src: str, dest: str) -> None:
        self._execute(lambda client: client.move_path(src, dest))

    def copy_permissions(self, source: str, target: str) -> None:
        """For `Location.copy_permissions_to`. PyArrow has no such operation."""
        self._execute(lambda client: client.copy_permissions(source, target))

    def open_input_file(self, path: str) -> pa.PythonFile:
        return self._open_reader(path, self._get_size(path))

    def open_input_stream(self, path: str) -> pa.PythonFile:
        """Streams copy a whole text or .npy file, so reject one now that executors could not read later."""
        size = self._get_size(path)
        if self._prefix != "file:":
            check_remote_file_size(self._prefix + path, size)
        return self._open_reader(path, size)

    def open_output_stream(self, path: str, metadata: Any) -> pa.PythonFile:
        def write_file(content: bytes) -> None:
            self._execute(lambda client: client.write_file(path, content))

        return pa.PythonFile(_WholeFileWriter(write_file), "w")

    def _raise_unsupported(self, *arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError("The Spark file system adapter does not implement this operation.")

    copy_file = _raise_unsupported
    delete_dir_contents = _raise_unsupported
    delete_root_dir_contents = _raise_unsupported
    open_append_stream = _raise_unsupported

    def _get_status(self, path: str) -> FileStatus | None:
        return self._execute(lambda client: client.get_status(path))

    def _get_size(self, path: str) -> int:
        if (status := self._get_status(path)) is None:
            raise FileNotFoundError(f"There is no file at {path}")
        return status.size

    def _open_reader(self, path: str, file_size: int) -> pa.PythonFile:
        def read_range(offset: int, size: int) -> bytes:
            return self._execute(lambda client: client.read_range(path, offset, size))

        return pa.PythonFile(io.BufferedReader(_RangeReader(read_range, file_size), _BUFFER_BYTES), "r")


class _ConnectHandler(_Handler):
    def create_dir(self, path: str, recursive: bool) -> None:
        """Save a Spark job: the task that writes or moves a file creates its directory."""


def _to_file_info(status: FileStatus) -> fs.FileInfo:
    file_type = fs.FileType.Directory if status.is_directory else fs.FileType.File
    return fs.FileInfo(status.path, file_type, size=status.size, mtime_ns=status.mtime_ns)


class _RangeReader(io.RawIOBase):
    def __init__(self, read_range: Callable[[int, int], bytes], file_size: int) -> None:
        self._read_range = read_range
        self._file_size = file_size
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file_size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(min(len(buffer), self._file_size - self._position, _MAX_READ_BYTES), 0)
        buffer[:size] = self._read_range(self._position, size) if size else b""
        self._position += size
        return size


class _WholeFileWriter(io.BytesIO):
    """Sends the content in one call on `close`. The driver writes only small files."""

    def __init__(self, write_file: Callable[[bytes], None]) -> None:
        self._write_file = write_file

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._write_file(content)


@dataclass
class _HadoopFileClient:
    """A `FileClient` that uses a Hadoop `FileSystem` in the driver's JVM."""

    _path_class: Any
    _file_system: Any
    _prefix: str

    def get_status(self, path: str) -> FileStatus | None:
        with _suppress_file_not_found():
            return _to_file_status(path, self._file_system.getFileStatus(self._to_hadoop_path(path)))
        return None

    def list_directory(self, path: str, recursive: bool) -> list[FileStatus]:
        status = self.get_status(path)
        children = []
        if status and status.is_directory:
            with _suppress_file_not_found():  # It may have been deleted since `get_status`.
                children = self._file_system.listStatus(self._to_hadoop_path(path))
        statuses = [_to_file_status(f"{path.rstrip('/')}/{c.getPath().getName()}", c) for c in children]
        subdirectories = [child.path for child in statuses if recursive and child.is_directory]
        return statuses + [child for name in subdirectories for child in self.list_directory(name, True)]

    def create_directory(self, path: str) -> None:
        if not self._file_system.mkdirs(self._to_hadoop_path(path)):
            raise OSError(f"Cannot create the directory {self._prefix}{path}")

    def delete_path(self, path: str) -> None:
        hadoop_path = self._to_hadoop_path(path)
        if not self._file_system.delete(hadoop_path, True) and self._file_system.exists(hadoop_path):
            raise OSError(f"Cannot delete {self._prefix}{path}")

    def move_path(self, source: str, target: str) -> None:
        self._file_system.mkdirs(self._to_hadoop_path(target).getParent())
        if not self._file_system.rename(self._to_hadoop_path(source), self._to_hadoop_path(target)):
            raise OSError(f"Cannot rename {self._prefix}{source} to {self._prefix}{target}")

    def copy_permissions(self, source: str, target: str) -> None:
        source_path = self._to_hadoop_path(source)
        target_path = self._to_hadoop_path(target)
        status = self._file_system.getFileStatus(source_path)
        if status.getGroup() != self._file_system.getFileStatus(target_path).getGroup():
            self._file_system.setOwner(target_path, None, status.getGroup())
        if status.hasAcl():
            acl_entries = self._file_system.getAclStatus(source_path).getEntries()
            self._file_system.modifyAclEntries(target_path, acl_entries)
        self._file_system.setPermission(target_path, status.getPermission())

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        with closing(self._file_system.open(self._to_hadoop_path(path))) as stream:
            stream.seek(offset)
            return bytes(stream.readNBytes(size))

    def write_file(self, path: str, content: bytes) -> None:
        with closing(self._file_system.create(self._to_hadoop_path(path), True)) as stream:
            stream.write(content)

    def _to_hadoop_path(self, path: str) -> Any:
        return self._path_class(self._prefix + path)


def _to_file_status(path: str, status: Any) -> FileStatus:
    return FileStatus(path, status.isDirectory(), status.getLen(), status.getModificationTime() * 10**6)


@contextmanager
def _suppress_file_not_found() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (is_spark_error(error) and get_first_line(error).startswith("java.io.FileNotFoundException")):
            raise


def _execute_in_jvm(client: FileClient, operation: Operation) -> Any:
    with replace_spark_errors(OSError):
        return operation(client)


def _execute_in_task(spark: SparkSession, prefix: str, operation: Operation) -> Any:
    """A Spark Connect client has no access to the cluster's files, so each operation is a Spark job."""
    single_row = SparkFrame(spark, 1, RANGE_SCHEMA, lambda: spark.range(1, numPartitions=1), RANGE_SCHEMA)
    return FileTask.parse_result(next(single_row.map(FileTask(prefix, operation), RESULT_SCHEMA).stream()))


def _resolve_hadoop_location(spark: SparkSession, address: str) -> Location:
    address = os.path.expanduser(address)
    path_class = internals.get_hadoop_path_class(spark)
    remedy = "Check it, and that Spark has the connector for its file system."
    with replace_spark_errors(
        lambda cause: InputError(f"Cannot use the path {address!r}: {cause}. {remedy}")
    ):
        hadoop_path = path_class(address if get_scheme(address) or address[0] == "/" else f"./{address}")
        file_system = hadoop_path.getFileSystem(internals.create_hadoop_configuration(spark))
        uri = file_system.makeQualified(hadoop_path).toUri()
    if uri.getScheme() == "file":
        return Location("file:", resolve_local_path(uri.getPath()), fs.LocalFileSystem())
    prefix = f"{uri.getScheme()}://{uri.getAuthority() or ''}"
    execute = partial(_execute_in_jvm, _HadoopFileClient(path_class, file_system, prefix))
    return Location(prefix, uri.getPath() or "/", fs.PyFileSystem(_Handler(prefix, execute)))


def _resolve_connect_location(spark: SparkSession, address: str) -> Location:
    if not get_scheme(address):
        default_uri = spark.sql("SET fs.defaultFS").collect()[0][1]
        if not address.startswith("/"):
            working_directory = spark.sql("SELECT reflect('java.lang.System', 'getProperty', 'user.dir')")
            address = f"{working_directory.collect()[0][0]}/{address}"
        is_remote = get_scheme(default_uri) not in ("", "file")
        address = (default_uri.rstrip("/") if is_remote else "file:") + address
    scheme, _, remainder = address.partition(":")
    authority, _, path = remainder[2:].partition("/") if remainder.startswith("//") else ("", "", remainder)
    prefix = "file:" if scheme == "file" else f"{scheme}://{authority}"
    execute = partial(_execute_in_task, spark, prefix)
    path = os.path.normpath("/" + path.lstrip("/"))
    real_path = execute(lambda _: os.path.realpath(path)) if scheme == "file" else path
    return Location(prefix, real_path, fs.PyFileSystem(_ConnectHandler(prefix, execute)))


def resolve_location(spark: SparkSession, address: str) -> Location:
    """Resolve `address` as Spark, or the Spark Connect server, would."""
    if compat.is_connect(spark):
        return _resolve_connect_location(spark, address)
    return _resolve_hadoop_location(spark, address)
