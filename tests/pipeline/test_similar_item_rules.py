"""Matches, exclusions and an audience on similar items, against brute force."""

import numpy as np
import pyarrow as pa
import pytest

from pipeline.oracle import (
    assert_same,
    compute_exact_scores,
    get_lists_by_user,
    make_vector_table,
    read_published_lists,
    select_top_k,
)
from shortlist import Index, InputError


def test_query_item_takes_the_role_of_the_user(frame, join, rng):
    ids = [f"i{index}" for index in range(60)]
    vectors = rng.normal(size=(60, 4))
    categories = rng.integers(3, size=60)
    in_stock = rng.random(60) < 0.8
    excluded = {query: rng.choice(ids, 15).tolist() for query in ids[::2]}
    result = Index.build(
        frame(make_vector_table(ids, vectors, "item_id", category=categories, in_stock=in_stock))
    ).similar_items(
        k=4,
        recall=1,
        join=join,
        match="category=category",
        item_filter="in_stock",
        exclude=frame(pa.table({"similar_item_id": [*excluded.values()], "item_id": [*excluded]})),
        audience=frame(pa.table({"item_id": [*ids[:40], "unknown"]})),
    )
    expected = {
        query: select_top_k(
            ids,
            compute_exact_scores(vectors[row], vectors),
            4,
            allowed=in_stock & (categories == categories[row]),
            seen=[query, *excluded.get(query, ())],
        )
        for row, query in enumerate(ids[:40])
    }
    assert_same(get_lists_by_user(result), expected | {"unknown": []})


def test_exclusion_columns_are_not_guessed():
    index = Index.build(make_vector_table([1, 2, 3], [[1, 0], [2, 0], [3, 0]], "item_id"))
    pairs = pa.table({"item_id": [1], "other_id": [3]})
    with pytest.raises(InputError, match="is the query item"):
        index.similar_items(exclude=pairs)
    result = index.similar_items(exclude=pairs, exclude_item_column="other_id", k=1)
    assert get_lists_by_user(result) == {1: [(2, 2.0)], 2: [(3, 6.0)], 3: [(2, 6.0)]}


def test_command_counts_only_the_pairs_of_the_table(command, parquet, tmp_path):
    items = parquet(
        "items", make_vector_table([1, 2, 3], np.diag([1.0, 2, 3]) + 1, "item_id", brand=["a", "b", "b"])
    )
    pairs = parquet("pairs", pa.table({"item_id": [1], "similar_item_id": [3]}))
    paths = ["--items", items, "--index", tmp_path / "index"]
    assert command("build-index", *paths).status == 0
    (tmp_path / "config.toml").write_text("exclude = 'seen'\naudience = 'active'\nmatch = 'market=markets'")
    result = command(
        "similar-items",
        *paths,
        *("--config", tmp_path / "config.toml"),  # Its top-level rules are for users, and must not apply.
        *("--exclude", pairs, "--match", "brand!=brand", "--require", "excluded_pairs.matched = 1"),
        *("--output", tmp_path / "lists", "--report", tmp_path / "report.html"),
    )
    assert result.status == 0, result.err
    assert read_published_lists(tmp_path / "lists") == {1: [(2, 6.0)], 2: [(1, 6.0)], 3: [(1, 7.0)]}
