"""What the report shows besides the summary: example lists, their users' exclusions, and item titles."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import find_run_bounds
from shortlist.columnar.values import get_element_type
from shortlist.dataflow.frame import Frame, collect_table
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import MapBatches
from shortlist.inputs.columns import find_title_columns
from shortlist.inputs.id_columns import scan_with_ids
from shortlist.joins.interface import JoinInput
from shortlist.results.list_profile import Baseline, ListProfile, ListSample
from shortlist.results.summary import Summary
from shortlist.results.tasks import SAMPLE_DEPTH, compute_fingerprints, filter_by_values

EXAMPLE_LISTS = 6
MAX_TITLE_LENGTH = 120


class Entry(NamedTuple):
    item_id: Any
    score: float
    is_new: bool  # The query had a list in the previous run, and this item was not in it.


class History(NamedTuple):
    item_ids: list[Any]  # At most `SAMPLE_DEPTH` of the excluded items.
    item_count: int


@dataclass(frozen=True)
class ReportData:
    counts: np.ndarray  # The number of lists that contain each listed item, in descending order.
    examples: dict[Any, list[Entry]]  # By query id.
    histories: dict[Any, History]  # By query id. Empty for a run without exclusions.
    titles: dict[Any, str]  # By item id.
    previous_top_counts: dict[str, int]  # The previous run's `top_items`, by the text of the id.


def collect_report_data(
    join_input: JoinInput,
    summary: Summary,
    profile: ListProfile,
    baseline: Baseline | None,
    items: Table | None,
) -> ReportData:
    """`items` is the table to read titles from."""
    examples = dict(_select_examples(profile, baseline.sample if baseline else None))
    histories = _read_histories(join_input, list(examples)) if summary["excluded_pairs"] else {}
    item_ids = profile.counts["item"][: len(summary["top_items"])].to_pylist()
    item_ids += [entry.item_id for entries in examples.values() for entry in entries]
    item_ids += [item_id for history in histories.values() for item_id in history.item_ids]
    if not join_input.requests.users:
        item_ids += examples
    titles = (
        _read_titles(join_input, summary, items, pa.array(item_ids, join_input.index.id_type))
        if items
        else {}
    )
    previous_top_items = baseline.summary["top_items"] if baseline else []
    previous_top_counts = {str(top["item_id"]): top["count"] for top in previous_top_items}
    return ReportData(profile.counts["count"].to_numpy(), examples, histories, titles, previous_top_counts)


def _select_examples(profile: ListProfile, previous: ListSample | None) -> Iterator[tuple[Any, list[Entry]]]:
    """The lists of the queries with the lowest id hashes, which are the same in each run."""
    offsets = find_run_bounds(profile.entries["query"])[: EXAMPLE_LISTS + 1]
    for index, (start, stop) in enumerate(pairwise(offsets)):
        entries = profile.entries[start:stop][:SAMPLE_DEPTH]
        is_new = np.zeros(len(entries), bool)
        if previous is not None:
            is_same_query = previous.query_hashes == profile.sample.query_hashes[index]
            if len(previous_items := previous.lists.filter(is_same_query).flatten()):
                is_new = ~np.isin(compute_fingerprints(entries["item"]), previous_items)
        columns = (entries["item"].to_pylist(), entries["score"].to_pylist(), is_new.tolist())
        yield entries["query"][0].as_py(), [*map(Entry, *columns)]


def _read_histories(join_input: JoinInput, query_ids: list[Any]) -> dict[Any, History]:
    sample = join_input.requests.sample
    queries = filter_by_values(sample, "id", pa.array(query_ids, sample["id"].type))
    keys_by_query = {
        query_id.as_py(): pc.unique(keys.values).to_pylist()
        for query_id, keys in zip(queries["id"], queries["excluded"], strict=True)
    }
    shown_keys = [key for keys in keys_by_query.values() for key in keys[:SAMPLE_DEPTH]]
    items = _collect_matches(
        join_input.index.scan_bucket_assignments(), "key", pa.array(shown_keys, pa.int64())
    )
    ids_by_key = dict(zip(items["key"].to_pylist(), items["id"].to_pylist(), strict=True))
    return {
        query_id: History([ids_by_key[key] for key in keys[:SAMPLE_DEPTH] if key in ids_by_key], len(keys))
        for query_id, keys in keys_by_query.items()
    }


def _read_titles(join_input: JoinInput, summary: Summary, items: Table, ids: pa.Array) -> dict[Any, str]:
    """Each item's title or name, followed by the text columns among `item_columns`."""
    id_name = summary["columns"]["items"]["id"]
    copied = [
        field.name
        for field in join_input.context.layout.item_columns
        if get_element_type(field.type) == pa.string()
    ]
    candidates = find_title_columns(items)
    preferred = [name for name in candidates if name in copied] or candidates
    names = [name for name in dict.fromkeys([*preferred[:1], *copied]) if name != id_name]
    if not names:
        return {}
    columns = {f"text_{index}": name for index, name in enumerate(names)}
    rows = _collect_matches(scan_with_ids(items, id_name, columns, join_input.index.ids), "id", ids)
    return {row.pop("id"): _format_title(row.values()) for row in rows.to_pylist()}


def _collect_matches(rows: Frame, column: str, values: pa.Array) -> pa.Table:
    return collect_table(
        rows.map(MapBatches(partial(filter_by_values, column=column, values=values)), rows.schema)
    )


def _format_title(values: Iterable[str | list[str | None] | None]) -> str:
    """One line without control characters, because a warning may print it."""
    texts = (", ".join(filter(None, value)) if isinstance(value, list) else value for value in values)
    line = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", " · ".join(filter(None, texts)))
    return line if len(line) <= MAX_TITLE_LENGTH else f"{line[:MAX_TITLE_LENGTH]}…"
