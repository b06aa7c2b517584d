"""One version of an index on disk: the `buckets` and `items` tables, the model, and the manifest."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame, collect_splits, collect_table
from shortlist.errors import InputError, SparkRequiredError, format_command
from shortlist.indexing.item_encoding import encode_items
from shortlist.indexing.item_index import IndexMetadata, ItemIndex
from shortlist.indexing.vector_format import VectorFormat
from shortlist.indexing.versions import IndexVersion, VersionStore, make_damaged_error
from shortlist.inputs.tables import open_location
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.storage.locations import Location
from shortlist.storage.shrinkage import check_max_shrink

# Raise it whenever an older reader would fail on the manifest, the model or a table, or would misread one.
FORMAT_VERSION = 2
_MODEL = "model.npz"


@contextmanager
def stage_index_version(
    index: ItemIndex,
    versions: VersionStore,
    *,
    format: str,
    keep_versions: int,
    max_shrink: float,
    rejects: Frame | None = None,
    inputs: dict[str, Any] | None = None,
    tag: str | None = None,
    holders: Iterable[str] = (),
) -> Iterator[tuple[ItemIndex, int]]:
    """Write a new version, and yield the index and its number. Commit it unless the block raises."""
    if max_shrink < 1 and versions.list_version_numbers():
        try:
            previous_count = versions.open_version().manifest.get("items", 0)
        except InputError:  # A damaged version must not block the build that replaces it.
            previous_count = 0
        check_max_shrink(
            "items", previous_count, index.metadata.item_count, f"the index {versions.root}", max_shrink
        )
    with versions.begin_draft() as draft:
        directory = draft.directory
        (directory / _MODEL).write_bytes(index.partitioner.to_bytes())
        buckets = index.scan_buckets()
        buckets.write(directory / "buckets", format)
        if index.in_memory is None:
            buckets = _open_buckets(index.engine, directory, index.metadata)
            index = replace(index, bucket_rows=buckets, is_stored=True)
        _encode_items_table(index, buckets).write(directory / "items", format)
        del buckets  # It may hold a copy of every vector, which must not last through the search.
        if rejects is not None:
            rejects.write(directory / "rejects", "parquet")
        yield index, draft.number
        draft.commit(_serialize_manifest(index, format) | {"inputs": inputs or {}, "tag": tag}, holders)
    versions.prune_versions(keep_versions)


def read_index(engine: Engine, version: IndexVersion) -> ItemIndex:
    """Open a version, after checking that its tables hold as many items as were written."""
    manifest = version.manifest
    directory = version.directory
    if manifest.get("format_version", 1) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"The index {directory} has format {manifest['format_version']}, and this Shortlist reads up to "
            f"format {FORMAT_VERSION}. Upgrade Shortlist, or run {format_command('build-index')} again."
        )
    try:
        format, metadata = _deserialize_manifest(manifest)
    except KeyError as error:
        raise make_damaged_error(directory, f"its manifest is incomplete, with no key {error}") from None
    try:
        partitioner = Partitioner.from_bytes((directory / _MODEL).read_bytes())
    except (FileNotFoundError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise make_damaged_error(directory, f"its {_MODEL} cannot be read") from None
    buckets = _open_buckets(engine, directory, metadata)
    with _translate_table_errors(directory):
        items = open_location(engine, directory / "items", "its items table")
        count = items.read(["id"]).count()
        codes = items.read(["id", "code"])
    _check_count(directory, "items", count, metadata)
    id_type = buckets.schema.field("ids").type.value_type
    return ItemIndex(engine, partitioner, format, metadata, id_type, bucket_rows=buckets, stored_codes=codes)


def _open_buckets(engine: Engine, directory: Location, metadata: IndexMetadata) -> Frame:
    with _translate_table_errors(directory):
        table = open_location(engine, directory / "buckets", "its buckets table")
        buckets = table.read(["bucket", "size", "ids", "keys", "vectors"])
        tables = collect_splits(buckets, "bucket", "size") or [collect_table(table.read(["bucket", "size"]))]
    sizes = pa.concat_tables(tables)
    _check_count(directory, "buckets", pc.sum(sizes["size"]).as_py() or 0, metadata)
    if pc.count_distinct(sizes["bucket"]).as_py() != len(sizes):
        raise make_damaged_error(directory, "its buckets table has a bucket twice")
    return buckets


@contextmanager
def _translate_table_errors(directory: Location) -> Iterator[None]:
    try:
        yield
    except SparkRequiredError:
        raise
    except InputError as error:
        message = make_damaged_error(directory, "a table cannot be read").template
        raise InputError(f"{message} Cause: {error.template}") from None


def _check_count(directory: Location, table: str, count: int, metadata: IndexMetadata) -> None:
    if count != metadata.item_count:
        raise make_damaged_error(
            directory, f"its {table} table holds {count:,} items, and should hold {metadata.item_count:,}"
        )


def _encode_items_table(index: ItemIndex, buckets: Frame) -> Frame:
    augmented = pa.list_(pa.from_numpy_dtype(index.format.folded_dtype))
    schema = pa.schema(
        {"id": index.id_type, "augmented": augmented, "code": pa.binary(), "bucket": pa.int64()}
    )
    known_codes = None
    if (items := index.in_memory) is not None and items.codes is not None:
        order = items.keys.argsort()
        known_codes = index.engine.share((items.keys[order], items.codes[order]))
    partitioner = index.engine.share(index.partitioner)
    encode = partial(encode_items, partitioner=partitioner, format=index.format, known_codes=known_codes)
    return buckets.map(encode, schema)


def _serialize_manifest(index: ItemIndex, table_format: str) -> dict[str, Any]:
    """The keys are the stored format, and do not follow the names of attributes."""
    metadata = index.metadata
    return {
        "format_version": FORMAT_VERSION,
        "table_format": table_format,
        "metric": index.partitioner.space.metric,
        "buckets": index.partitioner.buckets,
        "gamma": float(index.partitioner.gamma),
        "dimension": index.format.dimension,
        "dtype": index.format.dtype,
        "weighted": index.format.weighted,
        "items": metadata.item_count,
        "zero_items": metadata.zero_item_count,
        "fitted_items": metadata.fitted_item_count,
        "model_version": metadata.model_version,
        "parameters": metadata.parameters,
        "item_norms": metadata.item_norms,
        "columns": metadata.columns,
        "id_name": metadata.id_name,
        "rejected": metadata.rejected_counts,
        **({"unmeasured_changes": count} if (count := metadata.unmeasured_change_count) else {}),
    }


def _deserialize_manifest(manifest: dict[str, Any]) -> tuple[VectorFormat, IndexMetadata]:
    vector_format = VectorFormat(
        dimension=manifest["dimension"], dtype=manifest["dtype"], weighted=manifest["weighted"]
    )
    metadata = IndexMetadata(
        item_count=manifest["items"],
        zero_item_count=manifest["zero_items"],
        fitted_item_count=manifest["fitted_items"],
        model_version=manifest["model_version"],
        parameters=manifest["parameters"],
        item_norms=manifest["item_norms"],
        # Format 1 may lack these.
        columns=manifest.get("columns", {}),
        id_name=manifest.get("id_name"),
        rejected_counts=manifest.get("rejected", {}),
        # Optional in every format, as a writer that does not know it measures drift at every update.
        unmeasured_change_count=manifest.get("unmeasured_changes", 0),
    )
    return vector_format, metadata
