"""The stored state: `manifest.json`, `items.parquet` and the table `lists`, whose columns `tasks` defines.

The manifest has a checksum of each of the others, so files of different runs are never combined.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shortlist.columnar.arrays import as_single_batch
from shortlist.dataflow.frame import Frame, collect_table
from shortlist.errors import InputError
from shortlist.incremental.lookup import ListLookup
from shortlist.incremental.tasks import LIST_COLUMNS, compute_checksum, select_stored_lists
from shortlist.inputs.tables import open_location
from shortlist.joins.interface import JoinInput
from shortlist.publishing.state import FullRunRequired
from shortlist.storage.locations import Location

FORMAT_VERSION = 2  # Raise it whenever the files, the fingerprints or the scores' arithmetic change.
LISTS_DIRECTORY = "lists"
MAX_LOOKUP_BYTES = 32 << 20  # Larger lists are joined to the users on disk.
_MANIFEST_FILE = "manifest.json"
_ITEMS_FILE = "items.parquet"
_COMPARED_OPTIONS = {
    *("k", "recall", "search", "routing", "min_score", "max_distance"),
    *("item_filter", "match", "cap", "cap_by"),
}


def get_settings(join_input: JoinInput) -> dict[str, Any]:
    """What all lists depend on, besides the fingerprints, as JSON values."""
    index = join_input.index
    context = join_input.context
    return join_input.options.model_dump(mode="json", include=_COMPARED_OPTIONS) | {
        "metric": context.space.metric,
        "model_version": index.metadata.model_version,
        "dimension": index.format.dimension,
        "vector types": [index.format.dtype, context.decoder.dtype, index.format.weighted],
        "id types": [str(context.layout.query_id_field.type), str(index.id_type)],
        "match types": list(context.text_matches),
        "candidates": "candidates" in join_input.requests.pair_counts,
    }


def write_manifest(
    directory: Location, items: pa.Table, lists_checksum: int, settings: dict[str, Any], **fields: Any
) -> None:
    """Complete a state whose lists are written. `items` has `key` and `fingerprint`, by row."""
    sink = pa.BufferOutputStream()
    pq.write_table(items, sink, use_dictionary=False)
    content = sink.getvalue().to_pybytes()
    (directory / _ITEMS_FILE).write_bytes(content)
    checksums = {"items_checksum": zlib.crc32(content), "lists_checksum": lists_checksum % 2**64}
    manifest = {"format_version": FORMAT_VERSION, "settings": settings, **checksums, **fields}
    (directory / _MANIFEST_FILE).write_json(manifest)


class StoredLists(NamedTuple):
    lookup: ListLookup  # Of the sampled users if there is a `frame`, and otherwise of all users.
    frame: Frame | None  # All lists, if they are too large for a lookup.
    size_bytes: int


@dataclass(frozen=True)
class PreviousState:
    directory: Location
    items: pa.Table
    lists_checksum: int
    full_run_work: float  # For each user, in the latest full run.
    exact_work: float  # For each user, when it was last measured.
    is_exact: bool  # Whether every list came from exact search.

    @classmethod
    def read(cls, directory: Location, settings: dict[str, Any]) -> "PreviousState":
        """Raises `FullRunRequired` unless the state is readable, and was written with `settings`."""
        with _translate_read_errors():
            manifest = (directory / _MANIFEST_FILE).read_json()
            if manifest["format_version"] != FORMAT_VERSION:
                raise FullRunRequired(
                    f"The previous state has format {manifest['format_version']}, not {FORMAT_VERSION}."
                )
            previous = {**manifest["settings"]}
            if names := [name for name in settings | previous if previous.get(name) != settings.get(name)]:
                raise FullRunRequired(f"Options changed since the previous run: {', '.join(names)}.")
            content = (directory / _ITEMS_FILE).read_bytes()
            if zlib.crc32(content) != manifest["items_checksum"]:
                raise ValueError("items_checksum differs")
            return cls(
                directory,
                pq.ParquetFile(pa.BufferReader(content)).read(),
                int(manifest["lists_checksum"]),
                float(manifest["full_run_work"]),
                float(manifest["exact_work"]),
                manifest["is_exact"],
            )

    def open_lists(self, join_input: JoinInput) -> StoredLists:
        """Raises `FullRunRequired` unless the lists have their checksum."""
        engine = join_input.index.engine
        max_bytes = engine.resources.collect_bytes
        if join_input.requests.users:  # The lists of similar items grow only with the index.
            max_bytes = min(max_bytes, MAX_LOOKUP_BYTES)
        with _translate_read_errors():
            table = open_location(engine, self.directory / LISTS_DIRECTORY, "the previous state")
            frame = table.read(["id", *LIST_COLUMNS])
            size_bytes = sum(info.size or 0 for info in (self.directory / LISTS_DIRECTORY).list_entries())
            fits_in_memory = size_bytes <= max_bytes
            if fits_in_memory:
                lists = as_single_batch(collect_table(frame))
                checksum = compute_checksum(lists)
            else:
                task = partial(select_stored_lists, ids=join_input.sample["id"])
                counters = frame.map(task, frame.schema, has_counters=True).run()
                lists = as_single_batch(pa.Table.from_batches(counters.attachments, frame.schema))
                checksum = counters.counts["checksum"]
            if checksum % 2**64 != self.lists_checksum:
                raise ValueError("lists_checksum differs")
            return StoredLists(ListLookup.from_lists(lists), None if fits_in_memory else frame, size_bytes)


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        raise FullRunRequired("The previous state is damaged or incomplete.") from None
