"""The on-disk cache of compiled kernels.

Each kernel is one file, named by a hash of all that its machine code depends on: the sources, the argument
types, the CPU, and the versions of Python, NumPy, Numba and LLVM. Files are written atomically, so any
number of processes and CPU types can share a directory without a lock.

Numba's own cache is keyed by the path and modification time of one source file. It therefore misses edits to
an inlined function, and is invalid wherever an archive is unpacked. It also numbers its files without a lock.
"""

import hashlib
import os
import re
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

import platformdirs

PRECOMPILED_DIRECTORY = resources.files("shortlist") / "precompiled"
_IMPORT_PATTERN = re.compile(r"^ *(?:from|import) (shortlist[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)
_CHECKSUM_BYTES = 32

_used_files: dict[str, bytes] = {}  # The content of each file that this process has loaded or compiled.


def read_kernel(file_name: str) -> bytes | None:
    """Return the payload of the first file with this name and a valid checksum, or None."""
    for directory in _iterate_readable_directories():
        with suppress(OSError):
            content = (directory / file_name).read_bytes()
            payload = content[_CHECKSUM_BYTES:]
            if content[:_CHECKSUM_BYTES] == hashlib.sha256(payload).digest():
                _used_files[file_name] = content
                return payload
    return None


def write_kernel(file_name: str, payload: bytes) -> None:
    _used_files[file_name] = hashlib.sha256(payload).digest() + payload
    if directory := find_writable_directory():
        with suppress(OSError):  # After a failed write, the next process compiles the kernel again.
            _write_atomically(directory / file_name, _used_files[file_name])


def export_kernels(directory: Path) -> None:
    """Write every kernel that this process has used to `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for file_name, content in list(_used_files.items()):
        _write_atomically(directory / file_name, content)


@cache
def find_writable_directory() -> Path | None:
    """Return the configured cache directory if it is writable, else a private temporary one, else None."""
    for get_directory in (_get_configured_directory, _create_temporary_directory):
        with suppress(OSError):
            if directory := get_directory():
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=directory).close()
                return directory
    return None


def _get_configured_directory() -> Path | None:
    """Return $NUMBA_CACHE_DIR or the user's cache directory, or None if the user has no home directory."""
    if configured := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(configured)
    with suppress(RuntimeError):
        return platformdirs.user_cache_path("shortlist").expanduser()
    return None


def _create_temporary_directory() -> Path | None:
    """Return None unless only this user can access the directory, because cached files are executed."""
    if not hasattr(os, "getuid"):  # Windows.
        return None
    directory = Path(tempfile.gettempdir(), f"shortlist-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return directory if is_private else None


def _iterate_readable_directories() -> Iterator[Traversable]:
    yield PRECOMPILED_DIRECTORY
    for get_directory in (_get_configured_directory, find_writable_directory):
        if directory := get_directory():
            yield directory


def _write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@cache
def hash_module_sources(module: str) -> str:
    """Hash the source of `module` and of every Shortlist module that it imports, directly or indirectly."""
    digests = {}
    pending = [module]
    while pending:
        if (name := pending.pop()) not in digests:
            digests[name], imports = _scan_module(name)
            pending += imports
    return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()


@cache
def _scan_module(module: str) -> tuple[bytes, list[str]]:
    """Return the hash of a module's source and the names that it imports. Both are empty for a non-module."""
    root = resources.files("shortlist")
    path = module.replace(".", "/").removeprefix("shortlist/")
    file = next((file for file in (root / f"{path}.py", root / path / "__init__.py") if file.is_file()), None)
    if file is None:
        return b"", []
    source = file.read_text("utf-8")
    imports = []
    for parent, names in _IMPORT_PATTERN.findall(source):
        imports.append(parent)
        if root.joinpath(*parent.split(".")[1:]).is_dir():  # A name imported from a package may be a module.
            imports += [f"{parent}.{name}" for name in re.findall(r"\w+", names)]
    return hashlib.sha256(source.encode()).digest(), imports
