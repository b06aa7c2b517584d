"""Reading a table of files on Spark: with Spark's Parquet reader where possible, otherwise with PyArrow."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from shortlist.columnar.arrays import Batches
from shortlist.columnar.types import get_portable_type, is_list
from shortlist.dataflow.frame import SplitReader
from shortlist.dataflow.tasks import Task
from shortlist.engines.spark import compat
from shortlist.engines.spark.data_types import to_spark_schema
from shortlist.engines.spark.frame import RANGE_SCHEMA, quote_column
from shortlist.engines.spark.worker import read_splits
from shortlist.errors import InputError
from shortlist.storage.filesets import DataFile, FileSet, read_data_file
from shortlist.storage.formats.readers import FileDescription
from shortlist.storage.locations import Location

_GLOB_CHARACTER = r"[\\*?\[\]{}]"
_SUPPORTED_CODECS = {"UNCOMPRESSED", "SNAPPY", "GZIP", "ZSTD", "LZ4"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MAX_BINARY_FILE_BYTES = 2**31 - 1  # Spark's `binaryFile` source loads a file into one Java array.


def can_read_natively(files: FileSet, schema: pa.Schema, heap_bytes: float) -> bool:
    """Whether Spark's Parquet reader returns the same values as PyArrow for the columns in `schema`."""
    reads_partitions = not {*schema.names}.isdisjoint(files.partition_schema.names)
    for part, description in files.file_descriptions:
        fields = [description.schema.field(name) for name in schema.names if name in description.schema.names]
        if (
            description.format != "parquet"
            or ":" in (part.file.path if re.search(_GLOB_CHARACTER, part.file.path) else part.file.name)
            or part.file.name.startswith(("_", "."))
            or any(get_portable_type(field.type) != schema.field(field.name).type for field in fields)
            or not all(_is_supported_type(field.type) for field in fields)
            or (reads_partitions and not _has_supported_partitions(files, part, description))
            or not _has_supported_chunks(files, part, description, [f.name for f in fields], heap_bytes)
        ):
            return False
    return True


def read_natively(spark: SparkSession, files: FileSet, schema: pa.Schema) -> DataFrame:
    # Like PyArrow, read old dates in the proleptic Gregorian calendar. Spark 3.5 would raise an error.
    reader = spark.read.options(datetimeRebaseMode="CORRECTED", int96RebaseMode="CORRECTED")
    if not {*schema.names}.isdisjoint(files.partition_schema.names):
        reader = reader.option("basePath", files.root.uri)
    dataframe = reader.schema(to_spark_schema(schema)).parquet(*_get_escaped_uris(files))
    return dataframe.select(*map(quote_column, schema.names))


def read_with_arrow(
    spark: SparkSession, files: FileSet, schema: pa.Schema
) -> tuple[DataFrame, pa.Schema, Task]:
    """Return a DataFrame of input splits, its schema, and the task that reads each split.

    Executors open local paths directly, one row group at a time. Spark downloads remote files whole.
    """
    if files.root.prefix == "file:":
        splits = list_splits(files, schema.names)
        indices = spark.range(len(splits), numPartitions=max(len(splits), 1))
        return indices, RANGE_SCHEMA, partial(read_splits, splits=splits)
    for part, _ in files.file_descriptions:
        check_remote_file_size(part.file.uri, part.size)
    uris = [part.file.uri for part, _ in files.file_descriptions]
    contents = spark.read.format("binaryFile").load(_get_escaped_uris(files)).select("path", "content")
    parts = dict(zip(uris, _list_picklable_parts(files), strict=True))
    task = partial(_read_contents, parts, schema, files.label)
    return contents, pa.schema({"path": pa.string(), "content": pa.binary()}), task


def list_splits(files: FileSet, columns: Sequence[str]) -> list[SplitReader]:
    """Return a reader for each row group of `files`, whose paths must be local on the executors."""
    schema = files.project_schema(columns)
    return [
        partial(read_data_file, part, description, schema, files.label, group)
        for part, description in _list_picklable_parts(files)
        for group in description.list_row_groups()
    ]


def open_local_files(uris: Sequence[str], label: str) -> FileSet | None:
    """Return the data files among the percent-encoded `uris`, or None if one is remote or missing."""
    if not all(uri.startswith("file:") for uri in uris):
        return None
    files = [Location.local(unquote(uri)) for uri in uris if not uri.rpartition("/")[2].startswith("_")]
    if not files or not all(file.exists() for file in files):
        return None
    return FileSet(files[0].parent, label, [DataFile(f, f.get_info().size) for f in files], pa.schema([]))


def check_remote_file_size(uri: str, size: int) -> None:
    if size > _MAX_BINARY_FILE_BYTES:
        raise InputError(
            f"{uri} has {size:,} bytes, but Spark must load this remote file whole, and its limit is 2 GiB. "
            "Rewrite the table as smaller Parquet files."
        )


def _get_escaped_uris(files: FileSet) -> list[str]:
    """Escape glob characters. With globbing disabled, Spark reads a path that has one several times."""
    return [re.sub(_GLOB_CHARACTER, r"\\\g<0>", part.file.uri) for part, _ in files.file_descriptions]


def _list_picklable_parts(files: FileSet) -> list[tuple[DataFile, FileDescription]]:
    return [
        (replace(part, file=Location.local(part.file.path)), description._replace(footer=None))
        for part, description in files.file_descriptions
    ]


def _read_contents(
    parts: dict[str, tuple[DataFile, FileDescription]], schema: pa.Schema, label: str, batches: Batches
) -> Batches:
    for batch in batches:
        for uri, content in zip(batch["path"].to_pylist(), batch["content"], strict=True):
            part, description = parts.get(uri) or parts[unquote(uri)]
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, part.file.name)
                path.write_bytes(content.as_buffer())
                yield from read_data_file(
                    replace(part, file=Location.local(path)), description, schema, label
                )


def _is_supported_type(data_type: pa.DataType) -> bool:
    if pa.types.is_map(data_type):
        return _is_supported_type(data_type.key_type) and _is_supported_type(data_type.item_type)
    if is_list(data_type) or pa.types.is_dictionary(data_type):
        return _is_supported_type(data_type.value_type)
    if pa.types.is_struct(data_type):
        return all(_is_supported_type(field.type) for field in data_type)
    if pa.types.is_timestamp(data_type):
        return bool(data_type.unit != "ns")
    return not (
        isinstance(data_type, pa.BaseExtensionType)
        or pa.types.is_float16(data_type)
        or pa.types.is_null(data_type)
        or pa.types.is_time(data_type)
        or pa.types.is_duration(data_type)
        or pa.types.is_decimal256(data_type)
    )


def _has_supported_partitions(files: FileSet, part: DataFile, description: FileDescription) -> bool:
    """Whether Spark parses the directories of `part` to the values in `part.partition`.

    Spark decodes each %XX as one character instead of as UTF-8, rejects an empty value, and prefers a
    partition to a stored column of the same name, in any case.
    """
    names = files.partition_schema.names
    directories = part.file.relative_to(files.root).split("/")[:-1]
    values = [part.partition.get(name) for name in names]
    expected = [
        f"{name}={_NULL_PARTITION if value is None else value}"
        for name, value in zip(names, values, strict=True)
    ]
    lowercase_names = {name.lower() for name in names}
    return (
        [unquote(directory, "latin-1") for directory in directories] == expected
        and "" not in values
        and len(lowercase_names) == len(names)
        and lowercase_names.isdisjoint(name.lower() for name in description.schema.names)
    )


def _has_supported_chunks(
    files: FileSet, part: DataFile, description: FileDescription, names: list[str], heap_bytes: float
) -> bool:
    """Whether Spark supports the encodings of the columns `names`, and each row group fits in its heap."""
    footer = description.footer
    if not compat.supports_parquet_footer(footer):
        return False
    paths = [footer.schema.column(index).path for index in range(footer.num_columns)]
    leaf_indices = [
        [index for index, path in enumerate(paths) if path == name or path.startswith(f"{name}.")]
        for name in names
    ]
    for row_group in map(footer.row_group, range(footer.num_row_groups)):
        chunks = [row_group.column(index) for indices in leaf_indices for index in indices]
        if any(c.compression not in _SUPPORTED_CODECS or "BYTE_STREAM_SPLIT" in c.encodings for c in chunks):
            return False
        if (size := sum(chunk.total_compressed_size for chunk in chunks)) > heap_bytes / 3:
            if files.root.prefix == "file:":
                return False
            raise InputError(
                f"The file {part.file} of {files.label} has a row group of {size / 2**30:.1f} GB, which "
                f"Spark reads whole. Raise spark.executor.memory to {3 * size // 2**30 + 1}g, or write "
                "smaller row groups."
            )
    return all(leaf_indices)  # A pandas range index is stored only in the metadata.
