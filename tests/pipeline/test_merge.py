"""Merging the shards' lists gives the lists of the whole index. These tests do not start Spark."""

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.oracle import select_top_k
from shortlist.joins.merging import merge_lists

ENTRY = pa.struct({"item_id": pa.string(), "score": pa.float64(), "groups": pa.list_(pa.int64())})
# An item's score, group and shard.
ITEMS = st.lists(st.tuples(st.integers(-2, 2), st.sampled_from([None, 1, 2]), st.integers(0, 2)), min_size=1)


@settings(derandomize=True, deadline=None)
@given(st.lists(ITEMS, min_size=1, max_size=3), st.integers(1, 6), st.integers(0, 2), st.booleans())
def test_merged_lists_equal_the_unsharded_lists(users, k, cap, ascending):
    parts, expected = [], []
    for items in users:
        scores, groups, shards = zip(*items, strict=True)
        ids = [str(row) for row in range(len(items))]
        rules = {"metric": "euclidean" if ascending else "dot", "groups": groups, "cap": cap}
        expected.append(select_top_k(ids, np.array(scores), k, **rules))
        for shard in range(3):
            top = select_top_k(ids, np.array(scores), k, allowed=np.array(shards) == shard, **rules)
            parts.append([(id_, score, [*filter(None, [groups[int(id_)]])]) for id_, score in top])

    merged = merge_lists(pa.array(parts, pa.list_(ENTRY)), np.arange(len(users) + 1) * 3, k, cap, ascending)
    assert [[(entry["item_id"], entry["score"]) for entry in top] for top in merged.to_pylist()] == expected
