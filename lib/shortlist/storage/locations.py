"""Paths on any file system that PyArrow opens, or that an engine adapts to PyArrow."""

import errno
import json
import os
import re
import uuid
from dataclasses import dataclass, field
from typing import Any, Self

from pyarrow import fs

from shortlist.storage.permissions import Permissions

# File systems that rename a directory atomically. Object stores copy its files one by one.
_ATOMIC_SCHEMES = ("file", "hdfs", "viewfs", "webhdfs", "swebhdfs", "abfs", "abfss", "adl", "ofs", "o3fs")


def get_scheme(address: str) -> str:
    """Return the scheme of a URI, or "" for a plain path, which may contain a colon."""
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/", address)
    return match[1].lower() if match else ""


def resolve_local_path(address: str) -> str:
    """Return the canonical path: absolute, with symbolic links resolved."""
    return os.path.realpath(os.path.expanduser(re.sub(r"^file:(//(?=/))?(?=/)", "", address)))


@dataclass(frozen=True)
class Location:
    """A file or directory, which need not exist. No character in `path` is a wildcard."""

    prefix: str  # The part of the URI before `path`: "file:", "s3://" or "hdfs://host:port".
    path: str
    filesystem: fs.FileSystem = field(compare=False, repr=False)

    @classmethod
    def local(cls, address: str | os.PathLike[str]) -> Self:
        return cls("file:", resolve_local_path(os.fspath(address)), fs.LocalFileSystem())

    def __str__(self) -> str:
        return self.uri.removeprefix("file:")

    def __truediv__(self, name: str) -> "Location":
        return self.with_path(f"{self.path.rstrip('/')}/{name}")

    def with_path(self, path: str) -> "Location":
        return Location(self.prefix, path, self.filesystem)

    @property
    def uri(self) -> str:
        return self.prefix + self.path

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        root = "/" if self.path.startswith("/") else self.path
        return self.with_path(self.path.rpartition("/")[0] or root)

    @property
    def is_local(self) -> bool:
        """Whether this process can open it directly."""
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def renames_atomically(self) -> bool:
        return self.prefix.partition(":")[0] in _ATOMIC_SCHEMES

    def is_mount_point(self) -> bool:
        """Whether it is a local directory that cannot be renamed, as it is the root of a mount."""
        if not self.is_local or not self.is_directory():
            return False
        # `ismount` misses a bind mount within one file system. A rename compares mounts before it looks up
        # its source, so a name that does not exist detects one without changing anything.
        name = uuid.uuid4().hex
        try:
            os.rename((self / name).path, (self.parent / name).path)
        except OSError as error:
            if error.errno == errno.EXDEV:
                return True
        return os.path.ismount(self.path)

    def copy_permissions_to(self, target: "Location") -> None:
        """Give the directory `target` this one's mode, group and ACLs, if the file system has them."""
        if self.is_local:
            Permissions.from_path(self.path).apply_to_path(target.path)
            return
        handler: Any = getattr(self.filesystem, "handler", None)  # Only Spark's file systems have one.
        if self.renames_atomically and hasattr(handler, "copy_permissions"):
            handler.copy_permissions(self.path, target.path)

    def relative_to(self, directory: "Location") -> str:
        return self.path.removeprefix(directory.path).lstrip("/")

    def overlaps(self, other: "Location") -> bool:
        """Whether the locations are equal, or one contains the other."""
        uris = (re.sub("^s3[an]:", "s3:", location.uri).rstrip("/") + "/" for location in (self, other))
        shorter, longer = sorted(uris, key=len)
        return longer.startswith(shorter)

    def get_info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return bool(self.get_info().type != fs.FileType.NotFound)

    def is_directory(self) -> bool:
        return bool(self.get_info().type == fs.FileType.Directory)

    def get_modified_time(self) -> float | None:
        """Seconds since the epoch, by the file system's clock, or None if that is not known."""
        nanoseconds = self.get_info().mtime_ns
        return None if nanoseconds is None else nanoseconds / 1e9

    def list_entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        """List the directory, if it exists, sorted by path and without Hadoop's checksum files."""
        try:
            entries = self.filesystem.get_file_info(fs.FileSelector(self.path, True, recursive))
        except NotADirectoryError:
            return []
        visible = (info for info in entries if not re.fullmatch(r"\..*\.crc", info.base_name))
        return sorted(visible, key=lambda info: info.path)

    def list_children(self, prefix: str = "") -> list["Location"]:
        return [self / info.base_name for info in self.list_entries() if info.base_name.startswith(prefix)]

    def list_files(self) -> list["Location"]:
        """List the files recursively."""
        return [self.with_path(info.path) for info in self.list_entries(recursive=True) if info.is_file]

    def read_bytes(self) -> bytes:
        with self.filesystem.open_input_file(self.path) as file:
            return bytes(file.read())

    def write_bytes(self, content: bytes) -> None:
        """Create or overwrite the file, and its parent directories. Not atomic."""
        self.parent.create_directory()
        with self.filesystem.open_output_stream(self.path, compression=None) as file:
            file.write(content)

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def write_json(self, value: Any) -> None:
        self.write_bytes(json.dumps(value, indent=2).encode() + b"\n")

    def create_directory(self) -> None:
        """Do nothing on an object store, where the call could create a bucket."""
        if self.renames_atomically:
            self.filesystem.create_dir(self.path)

    def rename(self, target: "Location") -> None:
        """`target` must not exist. Hold a lock: Hadoop would move into a concurrently created one."""
        if target.exists():
            raise FileExistsError(f"Cannot rename {self} to {target}, which exists")
        if self.renames_atomically or not self.is_directory():
            target.parent.create_directory()
            self.filesystem.move(self.path, target.path)
        else:
            self.merge_into(target)

    def merge_into(self, target: "Location") -> None:
        """Move each file that `target` lacks, then delete this directory."""
        for file in self.list_files():
            if not (target_file := target / file.relative_to(self)).exists():
                file.rename(target_file)
        self.delete()

    def delete(self) -> None:
        """Delete the file or the directory tree, if it exists."""
        file_type = self.get_info().type
        if file_type == fs.FileType.Directory:
            self.filesystem.delete_dir(self.path)
        elif file_type != fs.FileType.NotFound:
            self.filesystem.delete_file(self.path)
