"""Updating an index from the current item table. The partitioner is refitted only if it is outdated."""

from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from shortlist.columnar.ids import compute_keys
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.tasks import MapBatches
from shortlist.indexing.build import FIT_OPTIONS, build_index
from shortlist.indexing.item_diff import ItemDiff
from shortlist.indexing.item_index import ItemIndex
from shortlist.indexing.item_table import ItemTable
from shortlist.indexing.tasks import compare_digests, compute_item_digests
from shortlist.inputs.embeddings import EmbeddingTable
from shortlist.options import UpdateOptions

MAX_GROWTH = 2  # The number of cells follows the size of the catalogue that they were fitted on.
# Measuring drift costs a fit, so it waits until this share of the items has changed.
MAX_UNMEASURED_SHARE = 0.1


def inherit_build_options(old: ItemIndex, options: UpdateOptions) -> UpdateOptions:
    """The options of an update: what was given, and otherwise what the index was built with."""
    old.check_options(options)
    stored = old.metadata.parameters | {"model_version": old.metadata.model_version}
    given = options.model_dump(include=set(UpdateOptions.model_fields), exclude_unset=True)
    return UpdateOptions.parse(**stored | given)


def update_index(
    old: ItemIndex, items: ItemTable, users: EmbeddingTable | None, options: UpdateOptions
) -> tuple[ItemIndex, dict[str, Any]]:
    """The new index, and the summary's entries for the update.

    Items in memory are compared with `old`, and the entries include the counts of changes. Otherwise drift is
    always measured and every item is encoded, which is one map, cheaper than a join to find the changed ones.
    """
    items.table.require_dimension(old.format.dimension)
    drift = reason = None
    count = items.table.valid_row_count
    fitted = old.metadata.fitted_item_count
    diff = None
    unmeasured_count = old.metadata.unmeasured_change_count
    if items.ids is not None and items.rows is not None:
        diff = ItemDiff.compute(old, compute_keys(items.ids), items.rows)
        unmeasured_count += sum(diff.counts.values())
    # A `max_drift` close to 1 can be exceeded after fewer changes.
    max_unmeasured_count = min(MAX_UNMEASURED_SHARE, (options.max_drift - 1) / 2) * count
    if options.model_dump(include=FIT_OPTIONS) != old.metadata.parameters:
        reason = "The build options changed."
    elif count > MAX_GROWTH * fitted:
        reason = f"The catalogue has grown from the {fitted:,} items that were fitted."
    elif diff is None or unmeasured_count >= max_unmeasured_count:
        hash_options = options.model_dump(include={"gamma", "bits", "seed"})
        drift = float(old.partitioner.measure_drift(items.draw_sample()[0], count, **hash_options))
        if drift > options.max_drift:
            reason = f"Searching the old buckets takes {drift:.2f} times the work of new ones."
    new = build_index(old.engine, items, users, options, reuse=None if reason else old, diff=diff)
    if reason is None and drift is None:
        new = replace(new, metadata=replace(new.metadata, unmeasured_change_count=unmeasured_count))
    details = {"rebuilt": reason is not None, "rebuild_reason": reason, "drift": drift}
    return new, details | (diff.counts if diff else {})


def count_changes(old: ItemIndex, new: ItemIndex) -> dict[str, int]:
    def scan_digests(index: ItemIndex, name: str) -> Frame:
        digest = MapBatches(partial(compute_item_digests, format=index.format))
        frame = index.scan_buckets().map(digest, pa.schema({"key": pa.int64(), "digest": pa.int64()}))
        return frame.select({"key": "key", name: "digest"})

    both = scan_digests(new, "new").join(scan_digests(old, "old"), "key", "left")
    counts = both.map(compare_digests, both.schema, has_counters=True).run().counts
    deleted = old.metadata.item_count - (new.metadata.item_count - counts["added"])
    return {"added": counts["added"], "changed": counts["changed"], "deleted": deleted}
