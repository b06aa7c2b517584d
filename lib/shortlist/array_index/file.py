"""The file of a saved `ArrayIndex`: a NumPy .npz archive, with no pickled objects."""

import os
import uuid
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shortlist.errors import InputError
from shortlist.ivf.partitioning.partitioner import Partitioner

_FORMAT = 1


class IndexFile(NamedTuple):
    """The packed layout is not stored: it is quick to rebuild, and may change between releases."""

    partitioner: Partitioner
    items: np.ndarray
    labels: np.ndarray  # Each item's bucket.
    fingerprint: str


def write_index_file(path: Path, contents: IndexFile) -> None:
    """Replace `path` atomically."""
    temporary_path = path.parent / f".shortlist-{uuid.uuid4().hex}.partial"
    try:
        with temporary_path.open("wb") as file:
            np.savez(
                file,
                array_index_format=_FORMAT,
                partitioner=np.frombuffer(contents.partitioner.to_bytes(), np.uint8),
                items=contents.items,
                labels=contents.labels,
                fingerprint=contents.fingerprint,
            )
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"Cannot save the index as {path}: {error.strerror}.") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def read_index_file(path: Path) -> IndexFile:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read an index from {path}: {error.strerror}.") from error
    with file:
        try:
            return _parse_archive(zipfile.ZipFile(file), path)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # What zipfile and NumPy raise depends on which byte is wrong.
            raise InputError(
                f"{path} is damaged, or was not written by ArrayIndex.save. Build and save the index again."
            ) from error


def _parse_archive(archive: zipfile.ZipFile, path: Path) -> IndexFile:
    def read_array(name: str) -> np.ndarray:
        with archive.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    # Kernels check no bounds, so every checksum is verified before any shape is trusted.
    if archive.testzip():
        raise zipfile.BadZipFile
    if (version := int(read_array("array_index_format"))) != _FORMAT:
        raise InputError(
            f"{path} has format {version}, and this Shortlist reads {_FORMAT}. Upgrade Shortlist."
        )
    partitioner = Partitioner.from_bytes(read_array("partitioner").tobytes())
    items = read_array("items")
    labels = read_array("labels")
    if items.shape != (*labels.shape, partitioner.space.dimension) or labels.dtype != np.int64:
        raise ValueError("The arrays do not agree.")
    return IndexFile(partitioner, items, labels, str(read_array("fingerprint")))
