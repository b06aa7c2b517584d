"""Agreement: whether the current vectors still prefer each user's own list to the lists of other users.

It is the AUC of a user's scores for the items of its own list against those of another user's list. Any model
of the same preferences is well above 0.5, even if it selects other items. Mismatched vectors or ids give 0.5.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import as_single_batch, find_in_sorted, get_list_sizes
from shortlist.dataflow.frame import collect_table
from shortlist.dataflow.tasks import MapBatches
from shortlist.indexing.item_index import ItemIndex
from shortlist.joins.interface import JoinInput
from shortlist.joins.merging import pad_lists
from shortlist.kernels.parallel import map_in_threads
from shortlist.results.list_profile import ListSample
from shortlist.results.tasks import SAMPLE_DEPTH, find_fingerprints, select_bucket_items

CHANCE_AGREEMENT = 0.5
MIN_USERS = 10  # Fewer give no usable standard error.
GROUP_SIZE = 25  # Each user is compared with the other users of its group.


class Agreement(NamedTuple):
    value: float
    standard_error: float
    user_count: int


class ItemVectors(NamedTuple):
    fingerprints: np.ndarray  # (items,), sorted.
    row_indices: np.ndarray  # (items,), into `rows`.
    rows: np.ndarray  # Stored rows, which may include those of other items.


def measure_agreements(join_input: JoinInput, samples: Sequence[ListSample]) -> list[Agreement | None]:
    """The agreement of the current vectors with each sample, or None if too few users can be compared."""
    hashes = join_input.sample["hash"].to_numpy()
    all_lists = [sample.get_lists(hashes, SAMPLE_DEPTH) for sample in samples]
    items = _fetch_item_vectors(join_input.index, pc.unique(pa.concat_arrays(all_lists).flatten()))
    return [_measure_agreement(join_input, lists, items) for lists in all_lists]


def _fetch_item_vectors(index: ItemIndex, fingerprints: pa.Array) -> ItemVectors:
    """An index that is not on the driver is filtered in one pass over its buckets."""
    if not len(fingerprints):
        return ItemVectors(np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros((0, index.format.width)))
    if index.in_memory is not None:
        row_indices, found = find_fingerprints(index.in_memory.ids, fingerprints)
        rows = index.in_memory.rows
    else:
        task = MapBatches(partial(select_bucket_items, format=index.format, fingerprints=fingerprints))
        schema = pa.schema({"fingerprint": pa.int32(), "row": pa.binary()})
        items = as_single_batch(collect_table(index.scan_buckets().map(task, schema)))
        found = items["fingerprint"].to_numpy()
        row_indices = np.arange(len(items))
        rows = index.format.read_rows(items["row"])
    distinct, first_indices = np.unique(found, return_index=True)
    return ItemVectors(distinct, row_indices[first_indices], rows)


def _measure_agreement(join_input: JoinInput, lists: pa.ListArray, items: ItemVectors) -> Agreement | None:
    """`lists` has one row for each user of `join_input.sample`. Items that left the index are ignored."""
    user_indices = np.flatnonzero(get_list_sizes(lists))
    lists = lists.take(user_indices)
    indices = pa.array(find_in_sorted(lists.flatten().to_numpy(), items.fingerprints))
    item_indices = pad_lists(lists, indices, SAMPLE_DEPTH, -1)
    has_items = (item_indices >= 0).any(axis=1)
    user_indices = user_indices[has_items]
    item_indices = item_indices[has_items]
    user_count = len(user_indices)
    if user_count < MIN_USERS:
        return None
    index = join_input.index

    def compute_user_means(group: np.ndarray) -> np.ndarray:
        queries = join_input.context.get_user_vectors(join_input.sample.take(user_indices[group]))
        distinct, inverse = np.unique(item_indices[group].ravel(), return_inverse=True)
        vectors = index.format.fold_items(items.rows[items.row_indices[distinct]])
        scores = _compute_scores(queries.vectors, vectors, join_input.context.space.metric)
        scores = np.maximum.reduceat(scores, queries.offsets[:-1])  # A user's best vector gives the score.
        scores[:, distinct < 0] = np.nan
        aucs = _compute_pair_aucs(scores[:, inverse].reshape(len(group), len(group), SAMPLE_DEPTH))
        return aucs[~np.eye(len(group), dtype=bool)].reshape(len(group), -1).mean(axis=1)

    groups = np.array_split(np.arange(user_count), -(-user_count // GROUP_SIZE))
    means = np.concatenate(map_in_threads(compute_user_means, groups, index.engine.resources.threads))
    # A U-statistic over pairs of users: each user is on both sides, hence the factor 2.
    return Agreement(float(means.mean()), float(2 * means.std(ddof=1) / np.sqrt(user_count)), user_count)


def _compute_scores(users: np.ndarray, items: np.ndarray, metric: str) -> np.ndarray:
    """(users, d) and (items, d) give (users, items). Euclidean scores are negated squared distances."""
    users = users.astype(np.float64)
    items = items.astype(np.float64)
    if metric == "euclidean":
        origin = items[-1].copy()  # Avoids cancellation for vectors that are far from zero.
        items -= origin
        users -= origin
    scores = users @ items.T
    if metric == "dot":
        return scores
    user_squares, item_squares = (np.einsum("ij,ij->i", vectors, vectors) for vectors in (users, items))
    if metric == "euclidean":
        return 2 * scores - item_squares - user_squares[:, None]
    return scores / np.sqrt(item_squares).clip(1e-300) / np.sqrt(user_squares).clip(1e-300)[:, None]


def _compute_pair_aucs(scores: np.ndarray) -> np.ndarray:
    """For each pair of users, the mean of each one's AUC against the other. A tie counts as half.

    `scores[u, v, r]` is user u's score for the item at rank r of user v's list, or NaN if there is none.
    """
    indices = np.arange(len(scores))
    diagonal_scores = scores[indices, indices]
    diagonal = diagonal_scores[:, None, :, None]
    all_scores = scores[:, :, None, :]
    margins = (diagonal > all_scores).sum(axis=(2, 3)) - (diagonal < all_scores).sum(axis=(2, 3))
    sizes = np.count_nonzero(~np.isnan(diagonal_scores), axis=1)
    aucs = CHANCE_AGREEMENT + margins / (2 * np.outer(sizes, sizes))
    return (aucs + aucs.T) / 2
