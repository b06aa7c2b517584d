"""Large read-only objects, sent once to each executor and memory-mapped by all of its Python workers.

A Spark broadcast would be unpickled into every worker's private memory, and Spark Connect has none. Here the
arrays are pickled out of band, into one file: first the pickle and each array's (address, size), then each
distinct array, aligned.
"""

import mmap
import os
import pickle
import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from shortlist.dataflow.tasks import InProcessShared

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

T = TypeVar("T")

_ALIGNMENT = 64
_MAX_INLINE_BYTES = 1 << 18  # An object up to this size is pickled with its task.
_MAX_MAPPED_FILES = 8
_mapped_files: dict[str, tuple[Path, Any]] = {}  # A worker process's cache, oldest first.


class SharedFile(Generic[T]):
    """The file is written when a task that references it is first pickled. Later changes are not shared."""

    def __init__(self, spark: "SparkSession", value: T) -> None:
        self._spark = spark
        self._value = value
        self._lock = threading.Lock()
        self._reduced: tuple[Any, ...] | None = None
        self._release_file: Callable[[], None] | None = None

    def get(self) -> T:
        return self._value

    def release(self) -> None:
        if self._release_file:
            with suppress(OSError):  # Spark deletes its directories when it stops.
                self._release_file()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            self._reduced = self._reduced or self._distribute_value()
        return self._reduced

    def _distribute_value(self) -> tuple[Any, ...]:
        from shortlist.engines.spark.compat import is_connect

        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(self._value, protocol=5, buffer_callback=buffers.append)
        if len(pickled) + sum(buffer.raw().nbytes for buffer in buffers) <= _MAX_INLINE_BYTES:
            return InProcessShared, (self._value,)
        name = f"shortlist-{uuid.uuid4().hex}"
        if is_connect(self._spark):  # The server retains the artifact until the session ends.
            with tempfile.TemporaryDirectory() as directory:
                _write_file(Path(directory, name), pickled, buffers)
                self._spark.addArtifacts(str(Path(directory, name)), file=True)
            return _MappedFile, (name,)

        from pyspark import SparkFiles

        context = self._spark.sparkContext
        path = Path(SparkFiles.getRootDirectory(), name)
        _write_file(path, pickled, buffers)
        if str(context.master).partition("[")[0] == "local":
            self._release_file = path.unlink
            return _MappedFile, (str(path),)
        context.addFile(str(path))
        # Truncate instead of deleting: an executor that starts later fails if it cannot fetch the file.
        self._release_file = lambda: os.truncate(path, 0)
        return _MappedFile, (name,)


class _MappedFile:
    """What a `SharedFile` becomes in a worker."""

    def __init__(self, name: str) -> None:
        self._name = name

    def get(self) -> Any:
        if self._name not in _mapped_files:
            # A mapping would retain the disk space of a deleted file.
            deleted = [name for name, (path, _) in _mapped_files.items() if not path.exists()]
            for name in deleted + [*_mapped_files][:-_MAX_MAPPED_FILES]:
                _mapped_files.pop(name, None)
            path = self._find_path()
            _mapped_files[self._name] = (path, _map_file(path))
        return _mapped_files[self._name][1]

    def _find_path(self) -> Path:
        from pyspark import SparkFiles

        # With artifact isolation, the session's directory is a child of the one with the context's files.
        root = Path(SparkFiles.getRootDirectory())
        candidates = (root / self._name, root.parent / self._name)
        return next((path for path in candidates if path.exists()), candidates[0])


def _write_file(path: Path, pickled: bytes, buffers: list[pickle.PickleBuffer]) -> None:
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    regions = [(array.ctypes.data, array.nbytes) for array in arrays]  # Equal for views of the same memory.
    path.parent.mkdir(exist_ok=True)
    with path.open("xb") as file:
        pickle.dump((pickled, regions), file)
        for array in dict(zip(regions, arrays, strict=True)).values():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(array.data)


def _map_file(path: Path) -> Any:
    with path.open("rb") as file:
        pickled, regions = pickle.load(file)
        offset = file.tell()
        # Copy-on-write pages are shared too, and a read-only array would need other Numba signatures.
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    buffers = {}
    for address, size in dict.fromkeys(regions):
        offset += -offset % _ALIGNMENT
        buffers[address, size] = memory[offset : offset + size]
        offset += size
    return pickle.loads(pickled, buffers=[buffers[region] for region in regions])
