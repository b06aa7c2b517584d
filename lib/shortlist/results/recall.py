"""Recall on the validation users: overall, and by group."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import get_list_sizes, get_parent_indices
from shortlist.columnar.types import is_list
from shortlist.ivf.index.kmeans import cluster_directions
from shortlist.ivf.search.request import SearchResult
from shortlist.ivf.tuning.planner import TuningResult
from shortlist.joins.interface import JoinInput
from shortlist.joins.merging import get_padded_scores, pad_lists
from shortlist.kernels.projection import multiply_matrices
from shortlist.options import get_matches
from shortlist.rules.columns import EXCLUDED, RAW_MATCH_COLUMNS

_MIN_GROUP_USERS = 20  # Of a group whose recall is reported.
_USERS_PER_CLUSTER = 100
_LONG_HISTORY_SHARE = 0.05
_MAX_MATCH_VALUES = 20  # Of each match.


def add_measured_recall(
    planned: TuningResult, found: pa.ListArray, truth: pa.ListArray, metric: str
) -> TuningResult:
    """`found` and `truth` have one list for each validation user."""
    has_truth = get_list_sizes(truth) > 0
    if not has_truth.any():
        return planned
    all_lists = [found.filter(has_truth), truth.filter(has_truth)]
    distinct_ids = pc.unique(pa.concat_arrays([lists.flatten().field("item_id") for lists in all_lists]))
    found_result, true_result = (
        _to_search_result(lists, distinct_ids, planned.plan.k) for lists in all_lists
    )
    planned = replace(planned, validation_indices=planned.validation_indices[has_truth])
    return planned.add_accuracy(found_result, true_result, metric)


def _to_search_result(lists: pa.ListArray, item_ids: pa.Array, k: int) -> SearchResult:
    indices = pad_lists(lists, pc.index_in(lists.flatten().field("item_id"), item_ids), k, -1)
    return SearchResult.from_lists(indices, get_padded_scores(lists, k))


def compute_recall_by_group(join_input: JoinInput, planned: TuningResult) -> list[dict[str, Any]]:
    """Recall of the worst cluster, the users with the most exclusions, and each frequent match value."""
    recalls = planned.recalls
    if len(recalls) < _MIN_GROUP_USERS:
        return []
    users = join_input.single_vector_sample.take(planned.validation_indices)
    groups = {}
    space = join_input.context.space.without_transforms()
    points = space.project_queries(join_input.context.get_user_vectors(users).vectors).rows
    centroids = cluster_directions(points, max(len(users) // _USERS_PER_CLUSTER, 1), space.word_count)
    labels = multiply_matrices(points, centroids.T).argmax(axis=1)
    clusters = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    if large_clusters := [members for members in clusters if len(members) >= _MIN_GROUP_USERS]:
        groups[f"worst of {len(large_clusters)} clusters"] = min(
            large_clusters, key=lambda members: recalls[members].mean()
        )
    if join_input.requests.pair_counts.get(EXCLUDED):
        by_history_length = np.argsort(-get_list_sizes(users[EXCLUDED]), kind="stable")
        groups["heaviest users"] = by_history_length[
            : max(int(_LONG_HISTORY_SHARE * len(users)), _MIN_GROUP_USERS)
        ]
    for match_index, (column, _, negated) in enumerate(get_matches(join_input.options)):
        values = users[RAW_MATCH_COLUMNS.get_name(match_index)]
        user_indices = np.arange(len(users))
        if is_list(values.type):
            user_indices = get_parent_indices(get_list_sizes(values))
            values = values.flatten()
        encoded = values.dictionary_encode()
        codes = encoded.indices.fill_null(-1).to_numpy()
        counts = np.bincount(codes[codes >= 0])
        for code in np.argsort(-counts, kind="stable")[:_MAX_MATCH_VALUES]:
            if len(members := np.unique(user_indices[codes == code])) >= _MIN_GROUP_USERS:
                groups[f"{column} {'has' if negated else '='} {encoded.dictionary[code].as_py()}"] = members
    return [
        {"group": name, "users": len(rows), "recall": float(recalls[rows].mean())}
        for name, rows in groups.items()
    ]
