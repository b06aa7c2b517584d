"""Memory and counted work under rules are proportional to the input size. No test measures time."""

import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import shortlist
from pipeline.oracle import (
    assert_same,
    compute_exact_scores,
    generate_vectors,
    get_lists_by_user,
    make_vector_table,
    select_top_k,
)
from shortlist import Index, InputError
from shortlist.ivf.search.searcher import Searcher


def measure_peak_bytes(function):
    """The result, and the peak of NumPy's allocations plus the peak of Arrow's."""
    default_pool = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default_pool)
    POOLS.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default_pool)


POOLS = []  # A pool must outlive its buffers.


def build_lists(matrix):
    return pa.ListArray.from_arrays(np.arange(len(matrix) + 1) * matrix.shape[1], matrix.ravel())


def test_exclusions_are_not_held_once_for_each_vector(rng):
    vectors = generate_vectors(rng, 3000, 4)
    user_vectors = generate_vectors(rng, 40 * 100, 4)
    nested = pa.ListArray.from_arrays(np.arange(41) * 100, build_lists(user_vectors))
    users = pa.table({"user_id": range(40), "vector": nested})
    seen = np.array([rng.permutation(3000)[:2000] for _ in range(40)])
    exclusions = pa.table({"user_id": range(40), "item_id": build_lists(seen)})
    index = Index.build(make_vector_table(range(3000), vectors, "item_id"))
    index.recommend(users[:1], exclude=exclusions)  # Loads the kernels.

    top, peak_bytes = measure_peak_bytes(lambda: index.recommend(users, exclude=exclusions))
    assert peak_bytes < 8 * seen.size * 100 / 2  # Half of one int64 copy for each vector.
    scores = (user_vectors.astype(float) @ vectors.astype(float).T).reshape(40, 100, -1).max(axis=1)
    assert_same(
        get_lists_by_user(top),
        {user: select_top_k(range(3000), scores[user], 10, seen=seen[user]) for user in range(40)},
    )


def test_grouping_needs_less_memory_than_the_input(rng):
    index = Index.build(make_vector_table(range(1000), generate_vectors(rng, 1000, 4), "item_id"))
    users = make_vector_table(range(10), generate_vectors(rng, 10, 4), "user_id")
    exclusions = pa.table(
        {"user_id": np.arange(4_000_000) // 40, "item_id": rng.integers(1000, size=4_000_000)}
    )
    exclusions = pa.Table.from_batches(exclusions.to_batches(50_000))
    index.recommend(users, exclude=exclusions[:100])
    assert (
        measure_peak_bytes(lambda: index.recommend(users, exclude=exclusions, threads=1))[1]
        < 0.75 * exclusions.nbytes
    )


@pytest.mark.parametrize(
    "options",
    [{"match": "tag=tags"}, {"match": "tag!=tags"}, {"cap": 1, "cap_by": "tags"}, {"item_columns": "text"}],
    ids=["match", "negated match", "cap", "copied column"],
)
def test_join_estimate_bounds_the_peak(rng, limits, options):
    item_count = 60_000
    tags = build_lists(rng.integers(200, size=(item_count, 12)))
    items = make_vector_table(
        range(item_count),
        generate_vectors(rng, item_count, 8),
        "item_id",
        tags=tags,
        text=["x" * 500] * item_count,
    )
    users = make_vector_table(range(4), generate_vectors(rng, 4, 8), "user_id", tag=range(4))
    index = Index.build(items)
    index.recommend(users, items=items[:2000], **options)

    peak_bytes = measure_peak_bytes(lambda: index.recommend(users, items=items, threads=1, **options))[1]
    limits(index_bytes=peak_bytes)
    with pytest.raises(InputError, match="sharded join"):
        index.recommend(users, items=items, **options)


def compute_capped_list(scores, tags, k, cap):
    counts = Counter()
    entries = []
    for item in np.argsort(-scores, kind="stable"):
        if len(entries) < k and all(counts[tag] < cap for tag in tags[item]):
            counts.update({*tags[item]})
            entries.append((item, scores[item]))
    return entries


def test_search_depth_under_an_array_cap_is_close_to_linear_in_k(rng, monkeypatch):
    vectors = generate_vectors(rng, 5000, 8)
    user_vectors = generate_vectors(rng, 10, 8)
    tags = [rng.permutation(60)[:3].tolist() for _ in vectors]
    items = make_vector_table(range(5000), vectors, "item_id", tags=tags)
    users = make_vector_table(range(10), user_vectors, "user_id")
    search = Searcher.search
    entry_counts = Counter()

    def count_entries(searcher, users, plan, *arguments):
        entry_counts[k] += len(users) * plan.k
        return search(searcher, users, plan, *arguments)

    monkeypatch.setattr(Searcher, "search", count_entries)
    for k in (10, 20):
        top = shortlist.recommend(users, items, k=k, cap=1, cap_by="tags", recall=1)
        scores = (compute_exact_scores(vector, vectors) for vector in user_vectors)
        assert_same(
            get_lists_by_user(top),
            {user: compute_capped_list(own, tags, k, 1) for user, own in enumerate(scores)},
        )
    assert entry_counts[20] < 6 * entry_counts[10]
