"""Connected components of a self-join's pairs, by a union-find on the driver through which they stream."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import combine_chunks
from shortlist.columnar.ids import compute_keys
from shortlist.dataflow.frame import collect_table, keep_columns
from shortlist.errors import InputError, format_option
from shortlist.indexing.item_index import ItemIndex
from shortlist.kernels.topk.sets import KeyIndex
from shortlist.similarity.inputs import ID_COLUMNS

CLUSTER_FIELDS = ("count", "items", "largest")
BYTES_PER_ITEM = 128  # Its id, key, hash table slots, parent and output row.


def check_cluster_memory(index: ItemIndex) -> None:
    max_items = int(index.engine.resources.index_bytes // BYTES_PER_ITEM)
    if index.metadata.item_count > max_items:
        raise InputError(
            f"{format_option('clusters_output')} holds every item id on the driver, which has memory for "
            f"{max_items:,} of the {index.metadata.item_count:,} items. Give the driver more memory."
        )


def compute_clusters(index: ItemIndex, pairs: Iterable[pa.RecordBatch]) -> pa.RecordBatch:
    """The `item_id` of every item of `index`, and as `cluster_id` the smallest id in its component."""
    ids = combine_chunks(collect_table(keep_columns(index.scan_bucket_assignments(), "id"))["id"]).sort()
    positions = KeyIndex(compute_keys(ids))
    parents = np.arange(len(ids))  # A parent is never greater than its child, so a root is the smallest id.
    for batch in pairs:
        _merge_components(parents, *(positions.find(compute_keys(batch[name])) for name in ID_COLUMNS))
    _compress_paths(parents, np.arange(len(ids)))
    return pa.record_batch({"item_id": ids, "cluster_id": ids.take(parents)})


def summarize_clusters(clusters: pa.RecordBatch) -> dict[str, int]:
    """The summary's `clusters`. `count` and `items` cover the clusters of two or more items."""
    sizes = clusters["cluster_id"].value_counts().field("counts").to_numpy()
    values = (sizes > 1).sum(), sizes[sizes > 1].sum(), sizes.max()
    return dict(zip(CLUSTER_FIELDS, map(int, values), strict=True))


def _merge_components(parents: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Merge the components of `left[i]` and `right[i]`, for every i."""
    while len(left):
        _compress_paths(parents, np.concatenate([left, right]))
        is_separate = parents[left] != parents[right]
        roots = parents[left[is_separate]], parents[right[is_separate]]
        left, right = np.minimum(*roots), np.maximum(*roots)
        np.minimum.at(parents, right, left)


def _compress_paths(parents: np.ndarray, nodes: np.ndarray) -> None:
    """Set the parent of each of `nodes` to its root, by pointer jumping."""
    while len(nodes := nodes[parents[nodes] != parents[parents[nodes]]]):
        parents[nodes] = parents[parents[nodes]]
