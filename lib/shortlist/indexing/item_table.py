"""Reading the items to be indexed: into the driver's memory if they fit, and otherwise as a frame."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import as_single_batch, combine_chunks
from shortlist.columnar.ids import compute_hashes, compute_keys, find_duplicates
from shortlist.columnar.types import is_number
from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame, FrameProfile, keep_columns
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import MapBatches, TaskCounters
from shortlist.errors import InputError, format_option
from shortlist.indexing.item_decoder import ItemDecoder
from shortlist.indexing.placement import choose_join
from shortlist.indexing.vector_format import VectorFormat
from shortlist.inputs.columns import resolve_column
from shortlist.inputs.embeddings import EmbeddingTable, open_embeddings
from shortlist.inputs.id_conversion import compute_key_batch
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.kernels.parallel import map_lazily
from shortlist.options import BuildOptions, SearchOptions, list_item_rule_columns


@dataclass(frozen=True)
class ItemTable:
    """If the items are in memory, they have been validated, and `ids` and `rows` hold the valid ones."""

    table: EmbeddingTable
    format: VectorFormat
    ids: pa.Array | None = None
    rows: np.ndarray | None = None

    @property
    def decoder(self) -> ItemDecoder:
        return ItemDecoder(self.table.decoder, self.format)

    def scan_valid_rows(self, has_counters: bool = False) -> Frame:
        """The valid items' `id`, and a stored row as the bytes of `vector`."""
        schema = pa.schema({"id": self.table.ids.type, "vector": pa.binary()})
        return self.table.frame.map(self.decoder, schema, has_counters)

    def draw_sample(self) -> tuple[np.ndarray, np.ndarray]:
        """The folded vectors of the valid items with the lowest id hashes, and those hashes."""
        if self.ids is None or self.rows is None:
            ids, rows = self.decoder.decode_rows(self.table.sample, TaskCounters())
            return self.format.fold_items(rows), compute_hashes(ids)
        hashes = compute_hashes(self.ids)
        lowest = np.argsort(hashes)[: Partitioner.get_sample_size(len(hashes), self.format.folded_dimension)]
        return self.format.fold_items(self.rows[lowest]), hashes[lowest]

    def check_invalid_rows(self, counters: TaskCounters) -> None:
        self.table.check_invalid_rows(counters)
        if invalid_count := counters.counts["invalid weights"]:
            examples = sorted(each for each in counters.attachments if not isinstance(each, np.ndarray))[:5]
            raise InputError(
                f"{invalid_count:,} rows of {self.table.table.label} have a bias or boost that is not a "
                f"finite number, such as ids {examples}. Fill them in: a bias of 0 and a boost of 1 "
                "change nothing."
            )


def read_item_table(
    engine: Engine, table: Table, options: BuildOptions, index_columns: Mapping[str, str] | None = None
) -> ItemTable:
    weights = _resolve_weight_columns(table, options)
    rule_columns = list_item_rule_columns(options) if isinstance(options, SearchOptions) else ()
    items = open_embeddings(
        table, "item", options, index_columns=index_columns, extra_columns=weights, rule_columns=rule_columns
    )
    if not (count := items.frame.count()):
        raise table.make_no_rows_error()
    items.infer_dimension([as_single_batch(items.frame.head(1000))])

    def make_item_table() -> ItemTable:
        return ItemTable(
            items, VectorFormat(items.dimension, "float64" if weights else items.decoder.dtype, bool(weights))
        )

    if choose_join(engine, count * make_item_table().format.item_bytes, options).name == "sharded":
        items.compute_profile(Partitioner.get_sample_size(count, make_item_table().format.folded_dimension))
        items.validate_if_sample_invalid()
        if not pa.types.is_integer(items.ids.type):
            keys = keep_columns(items.frame, "id").map(
                MapBatches(compute_key_batch), pa.schema({"id": pa.int64()})
            )
            _check_no_hash_collisions(items, keys.compute_profile(0, "id").duplicates)
        return make_item_table()

    loaded, all_ids, counters = _load_items(make_item_table(), count, engine.resources.threads)
    mismatch_count = counters.get_counts_by_name("rejected").get(f"length other than {items.dimension}", 0)
    if 2 * mismatch_count >= count or not len(loaded.ids or ()):
        items.infer_dimension(items.frame.stream())  # The first rows were not typical.
        loaded, all_ids, counters = _load_items(make_item_table(), count, engine.resources.threads)
    duplicates = find_duplicates(all_ids)
    items.validate_unique_ids(FrameProfile(count, duplicates[:0], duplicates, len(duplicates)))
    loaded.check_invalid_rows(counters)
    if not pa.types.is_integer(all_ids.type):
        _check_no_hash_collisions(items, find_duplicates(pa.array(compute_keys(loaded.ids))))
    return loaded


def _load_items(
    item_table: ItemTable, count: int, threads: int
) -> tuple[ItemTable, pa.ChunkedArray, TaskCounters]:
    """`item_table` with its valid items in memory, all ids (valid or not), and the decoder's counters."""
    format = item_table.format
    data_type = item_table.table.ids.type
    rows = np.empty((count, format.width), format.dtype)
    valid_ids = []  # In the order of `rows`.
    all_ids = []
    counters = TaskCounters()
    filled_count = 0
    lock = threading.Lock()

    def load_batch(batch: pa.RecordBatch) -> TaskCounters:
        nonlocal filled_count
        batch_counters = TaskCounters()
        ids, batch_rows = item_table.decoder.decode_rows(batch, batch_counters)
        ids = pa.concat_arrays([ids])  # A column that came from Spark shares one buffer with the vectors.
        with lock:
            start = filled_count
            filled_count += len(ids)
            valid_ids.append(ids)
            all_ids.append(ids if len(ids) == len(batch) else pa.concat_arrays([batch["id"]]))
        if start + len(ids) <= count:  # `check_invalid_rows` reports a table that has grown.
            rows[start : start + len(ids)] = batch_rows
        return batch_counters

    for batch_counters in map_lazily(
        load_batch, item_table.table.frame.stream(count * format.item_bytes), threads
    ):
        counters.add(batch_counters)
    ids = combine_chunks(pa.chunked_array(valid_ids, data_type))
    return (
        replace(item_table, ids=ids, rows=rows[:filled_count]),
        pa.chunked_array(all_ids, data_type),
        counters,
    )


def _resolve_weight_columns(table: Table, options: BuildOptions) -> dict[str, str]:
    given = {"boost": options.boost_column, "bias": options.bias_column}
    columns = {role: resolve_column(table, name, f"{role}_column") for role, name in given.items() if name}
    if columns and options.metric != "dot":
        raise InputError(
            f"A bias or boost needs {format_option('metric', 'dot')}: it cannot be folded into "
            f"{options.metric} scores."
        )
    for role, name in columns.items():
        data_type = table.read([name]).schema.field(name).type
        if not is_number(data_type) and data_type not in (pa.string(), pa.bool_()):
            option = format_option(f"{role}_column")
            raise InputError(f"{option} names {name!r} of {table.label}, which does not hold numbers.")
    return columns


def _check_no_hash_collisions(items: EmbeddingTable, duplicate_keys: pa.Table) -> None:
    if len(duplicate_keys):
        key = duplicate_keys["id"][0].as_py()
        ids = (batch["id"].drop_null() for batch in items.ids.scan_ids().stream())
        names = [name for each in ids for name in each.filter(compute_keys(each) == key).to_pylist()]
        raise InputError(
            f"The ids {names} in {items.table.label} have the same 64-bit hash. Change one of them."
        )
