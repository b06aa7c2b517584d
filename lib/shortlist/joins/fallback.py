"""The ranked list that cold users get."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import as_single_batch, combine_chunks
from shortlist.columnar.ids import compute_keys
from shortlist.columnar.types import is_number
from shortlist.dataflow.frame import collect_table
from shortlist.dataflow.table import Table
from shortlist.errors import InputError, format_option
from shortlist.indexing.item_index import ItemIndex
from shortlist.indexing.tasks import IndexedItems
from shortlist.inputs.columns import select_id_column
from shortlist.inputs.id_columns import scan_with_ids
from shortlist.ivf.index.space import VectorSpace
from shortlist.joins.shard import ListRules, Shard, select_eligible_items
from shortlist.options import RecommendOptions
from shortlist.rules.attributes import ItemAttributes
from shortlist.storage.formats.text_types import split_words

_BUCKET_RANKS = 512  # Consecutive ranks, so that a search seldom looks past the first bucket.
_ROW_BYTES = 256  # An upper bound for one row while it is sorted and packed.
# Column names, split into words, that say whether the best item has the lowest or the highest value.
_ORDINAL_NAME = (
    r"rank|\b(pos|position|place|placement|order|ordinal|ordering|index|idx|row|rownum|rn|seq|sequence|slot"
    r"|priority|tier|distance)\b"
)
_QUANTITY_NAME = (
    r"\b(score|count|counts|cnt|n|total|sum|popularity|rating|weight|sales|views|clicks|orders)\b"
)


class Fallback(NamedTuple):
    shard: Shard  # Its vectors are the scores alone, so the search applies every rule to it.
    columns: dict[str, str]
    rows: dict[str, int]


def read_fallback(
    table: Table,
    index: ItemIndex,
    attributes: ItemAttributes | None,
    rules: ListRules,
    options: RecommendOptions,
) -> Fallback:
    score_names = [name for name in table.schema.names if name.lower() == "score"]
    id_name = select_id_column(
        table, "item", "fallback_id_column", options.fallback_id_column, index.metadata.id_name, score_names
    )
    score_name = _select_score_column(table, id_name, score_names)
    frame = scan_with_ids(table, id_name, {"score": score_name}, index.ids)
    max_rows = int(index.engine.resources.index_bytes // _ROW_BYTES)
    if table.scan({"id": id_name}).count() > max_rows:
        raise InputError(
            f"There are more than {max_rows:,} rows in {table.label}, which is all that fits in memory. "
            "Keep only its best items."
        )
    rows = collect_table(frame)
    scores = combine_chunks(rows["score"].cast(pa.float64(), safe=False))
    is_usable = pc.and_(rows["id"].is_valid(), pc.is_finite(scores))
    ids = combine_chunks(rows["id"].filter(is_usable))
    scores = combine_chunks(scores.filter(combine_chunks(is_usable))).to_numpy()

    _check_direction(table, score_name, scores)

    order = np.lexsort((compute_keys(ids), -scores))
    indexed = index.ids.filter_known_ids(ids.unique())
    best_indices = pc.index_in(pa.array(compute_keys(indexed)), pa.array(compute_keys(ids)[order])).to_numpy()
    ranked = np.argsort(best_indices)
    indexed = indexed.take(ranked)
    vectors = scores[order[best_indices[ranked]], None]
    items = IndexedItems(indexed, compute_keys(indexed), np.arange(len(indexed)) // _BUCKET_RANKS, vectors)
    vectors, entries = select_eligible_items(
        items, attributes and _collect_attributes(items.keys, index, attributes)
    )
    if not len(entries):
        raise InputError(
            f"No item of {table.label} is in the index, has a finite score and passes the rules. "
            f"Check the table, or leave {format_option('fallback')} out."
        )
    shard = Shard.pack(VectorSpace.fit(vectors, "dot"), vectors, entries, replace(rules, threshold=np.nan))
    return Fallback(shard, {"id": id_name, "score": score_name}, {"read": len(rows), "used": len(entries)})


def _collect_attributes(keys: np.ndarray, index: ItemIndex, attributes: ItemAttributes) -> pa.RecordBatch:
    if attributes.in_memory is not None:
        return attributes.in_memory
    key_batch = pa.record_batch({"key": keys})
    key_frame = index.engine.create_frame([key_batch], key_batch.schema)
    return as_single_batch(collect_table(attributes.frame.join(key_frame, "key", "semi", small=True)))


def _select_score_column(table: Table, id_name: str, score_names: list[str]) -> str:
    numeric = [field.name for field in table.schema if is_number(field.type) and field.name != id_name]
    numeric = [name for name in numeric if not name.startswith("__index_level_")]
    candidates = score_names or [name for name in numeric if not _is_ordinal_name(name)] or numeric
    if len(candidates) != 1 or candidates[0] not in numeric:
        raise InputError(
            f"Cannot tell the score of {table.label}. {table.describe_columns()} It needs an item id and a "
            "number named score, highest for the best item."
        )
    return candidates[0]


def _is_ordinal_name(name: str) -> bool:
    """`popularity_rank` and `sort_order` are ordinals, and `order_count` is not."""
    words = " ".join(split_words(name))
    return bool(re.search(_ORDINAL_NAME, words)) and not re.search(f"{_QUANTITY_NAME}$", words)


def _check_direction(table: Table, name: str, values: np.ndarray) -> None:
    """Raise InputError if the column's name or its `values` suggest that the lowest value is the best."""
    is_numbering = len(values) > 2 and (np.sort(values) == np.arange(len(values)) + (values.min() > 0)).all()
    is_quantity = re.search(_QUANTITY_NAME, " ".join(split_words(name)))
    if _is_ordinal_name(name) or (is_numbering and not is_quantity):
        raise InputError(
            f"Cannot tell the score of {table.label}: {name!r} looks like a rank, which may be lowest or "
            f"highest for the best item. Add a column named score: -{name} if the lowest is best, or {name} "
            "if the highest is."
        )
