"""Exclusions and candidates: pairs are grouped in memory if they fit, and otherwise joined to the users."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import as_single_batch
from shortlist.columnar.types import is_list
from shortlist.dataflow.frame import Frame, collect_table, keep_columns
from shortlist.dataflow.table import Table
from shortlist.errors import InputError, format_option
from shortlist.indexing.item_index import ItemIndex
from shortlist.inputs.columns import has_column
from shortlist.inputs.id_columns import IdColumn
from shortlist.inputs.interactions import MIN_DISTINCT_IDS, InteractionTable
from shortlist.kernels.parallel import map_lazily
from shortlist.kernels.topk.sets import KeyIndex
from shortlist.rules.pair_lookup import PairChunk, PairLookup

_LOOKUP_PAIR_BYTES = 4
_COLLECTED_PAIR_BYTES = 24  # A pair as Spark sends it to the driver.
_ESTIMATED_LIST_LENGTH = 200  # For a table with a list in each row.


class GroupedPairs(NamedTuple):
    """The pairs of all tables that name an item of the index."""

    read_count: int
    lookup: PairLookup  # For all users; or, if there is a `frame`, for the sample only.
    frame: Frame | None  # `id`, and the list `key`.


class _TableProfile(NamedTuple):
    pair_count: int
    has_known_item: bool
    has_sampled_user: bool


def read_pairs(
    sources: Sequence[InteractionTable], index: ItemIndex, users: IdColumn, sample: pa.Array
) -> GroupedPairs:
    """Raise InputError if all `sources` are empty, or if one has the wrong item ids or user ids."""
    pairs, profiles = _group_in_memory(sources, index, sample) or _group_by_join(sources, index, sample)
    if not pairs.read_count:
        cause = sources[0].table.make_no_rows_error().template
        raise InputError(f"{cause} To run without it, leave {format_option(sources[0].option)} out.")
    for source, profile in zip(sources, profiles, strict=True):
        if profile.pair_count and not profile.has_known_item:
            raise source.make_unmatched_error("item", "an item of the index")
        if not profile.pair_count or profile.has_sampled_user:
            continue
        # Users may have no exclusions. With no candidates for any user, every list would be empty.
        if source.option == "exclude" and _have_same_id_format(
            source.reader.user(source.sample["user"]), sample
        ):
            continue
        if not len(source.scan_pairs().join(keep_columns(users.scan_ids(), "id"), "id", "semi").head(1)):
            raise source.make_unmatched_error("user", f"a user of {users.label}")
    return pairs


def select_item_pair_columns(
    tables: Sequence[Table], given: tuple[str | None, str | None], id_name: str | None
) -> tuple[str | None, str | None]:
    """The (query item, listed item) columns of exclusions. Both hold item ids, so only names can tell."""
    if all(given):
        return given
    item_names = ("item_id", id_name or "item_id")
    conventions = [(name, "similar_item_id") for name in item_names] + [("left_id", "right_id")]
    conventions += product(("query_id", "query_item_id", "user_id"), item_names)
    tables = [table for table in tables if table.schema.names]
    for query, item in conventions:
        names = given[0] or query, given[1] or item
        if names[0] != names[1] and all(has_column(table, name) for table in tables for name in names):
            return names
    raise InputError(
        f"Cannot tell which column of {tables[0].label} is the query item. {tables[0].describe_columns()} "
        f"Use item_id and similar_item_id in every table, or give {format_option('exclude_user_column')} "
        f"for the query item and {format_option('exclude_item_column')} for the excluded one."
    )


def _have_same_id_format(first: pa.Array, second: pa.Array) -> bool:
    """Whether two disjoint samples of ids can come from one id column."""
    samples = [ids.drop_null().unique() for ids in (first, second)]
    if not all(map(len, samples)):
        return False
    lengths = sorted(np.median(pc.binary_length(ids.cast(pa.string()))) for ids in samples)
    if first.type == pa.string():
        # What remains without hexadecimal digits: a prefix such as "u_", or the hyphens of a UUID.
        templates = [{re.sub("[0-9a-fA-F]", "", text) for text in ids.to_pylist()} for ids in samples]
        is_uniform = any(
            len(template) == 1 and len(ids) > 2 for template, ids in zip(templates, samples, strict=True)
        )
        return not is_uniform or (not templates[0].isdisjoint(templates[1]) and lengths[1] <= 3 * lengths[0])
    if min(map(len, samples)) >= MIN_DISTINCT_IDS and lengths[1] - lengths[0] > 2:
        return False
    low, high = sorted((ids.cast(pa.float64(), safe=False).to_numpy() for ids in samples), key=np.min)
    max_gap = 10 * max(np.ptp(low), np.ptp(high), 10)
    return len(low) + len(high) < MIN_DISTINCT_IDS or bool(high.min() - low.max() <= max_gap)


def _group_in_memory(
    sources: Sequence[InteractionTable], index: ItemIndex, sample: pa.Array
) -> tuple[GroupedPairs, list[_TableProfile]] | None:
    """None if the index is not in memory, or if grouping would need more than `collect_bytes`."""
    resources = index.engine.resources
    row_counts = [source.raw_frame.count() for source in sources]
    if index.in_memory is None or 2 * _LOOKUP_PAIR_BYTES * sum(row_counts) > resources.collect_bytes:
        return None
    item_index = KeyIndex(index.in_memory.keys)
    chunks = [PairChunk.from_pairs(as_single_batch(sources[0].schema.empty_table()), item_index)]
    profiles = []
    peak_bytes = 0
    for source, row_count in zip(sources, row_counts, strict=True):
        start = len(chunks)
        for chunk in _read_chunks(source, row_count, item_index, resources.threads):
            chunks.append(chunk)
            peak_bytes += sum(array.nbytes for array in chunk.runs)
            peak_bytes += _LOOKUP_PAIR_BYTES * len(chunk.runs.item_indices)
            if peak_bytes > resources.collect_bytes:
                return None
        profiles.append(
            _TableProfile(
                sum(chunk.read_count for chunk in chunks[start:]),
                any(chunk.has_known_item for chunk in chunks[start:]),
                any(chunk.contains_any_user(sample) for chunk in chunks[start:]),
            )
        )
    lookup = PairLookup.from_chunks(chunks, index.in_memory.keys, resources.threads)
    return GroupedPairs(sum(profile.pair_count for profile in profiles), lookup, None), profiles


def _read_chunks(
    source: InteractionTable, row_count: int, item_index: KeyIndex, threads: int
) -> Iterator[PairChunk]:
    list_length = _ESTIMATED_LIST_LENGTH if is_list(source.raw_frame.schema.field("item").type) else 1
    batches = source.raw_frame.stream(row_count * list_length * _COLLECTED_PAIR_BYTES)
    return map_lazily(lambda batch: PairChunk.from_pairs(source.reader(batch), item_index), batches, threads)


def _group_by_join(
    sources: Sequence[InteractionTable], index: ItemIndex, sample: pa.Array
) -> tuple[GroupedPairs, list[_TableProfile]]:
    """Leave the grouping to the engine, which spills to disk. Only the pairs of `sample` are collected."""
    sample_batch = pa.record_batch({"id": sample})
    sampled_users = index.engine.create_frame([sample_batch], sample_batch.schema)
    pair_schema = pa.schema({"id": sample.type, "key": pa.int64()})
    frames = []
    sampled_pairs = []
    profiles = []
    for source in sources:
        pair_count = (
            source.scan_pairs() if is_list(source.raw_frame.schema.field("item").type) else source.raw_frame
        ).count()
        frame = source.scan_pairs().join(keep_columns(index.scan_bucket_assignments(), "key"), "key", "semi")
        pairs = collect_table(frame.join(sampled_users, "id", "semi", small=True))
        frames.append(frame)
        sampled_pairs.append(pairs.select(["id", "key"]).cast(pair_schema))
        profiles.append(_TableProfile(pair_count, bool(len(pairs) or len(frame.head(1))), len(pairs) > 0))
    grouped = reduce(lambda a, b: a.union(b), frames).group_by("id")
    lookup = PairLookup.from_pairs(pa.concat_tables(sampled_pairs))
    return GroupedPairs(sum(profile.pair_count for profile in profiles), lookup, grouped), profiles
