"""The commands, from tables on disk to tables on disk."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.oracle import (
    assert_same,
    compute_exact_scores,
    generate_vectors,
    get_lists_by_user,
    make_pair_table,
    make_vector_table,
    search_brute_force,
    select_top_k,
)


@pytest.fixture
def items(rng):
    vectors = generate_vectors(rng, 300, 5)
    vectors[1] = vectors[0]
    return make_vector_table(range(300), vectors, "item_id", shelf=np.arange(300) % 3)


@pytest.fixture
def users(rng):
    return make_vector_table([f"user {n}" for n in range(25)], generate_vectors(rng, 25, 5), "user_id")


@pytest.mark.short
def test_run_writes_long_rows_a_summary_and_a_report(shortlist, parquet, items, users, tmp_path):
    seen = {"user 3": list(range(150))}
    invalid = pa.table({"user_id": ["broken"], "vector": pa.array([None], users["vector"].type)})
    inputs = {"items": items, "users": pa.concat_tables([users, invalid]), "exclude": make_pair_table(seen)}
    result = shortlist(
        "run",
        *(part for role, rows in inputs.items() for part in (f"--{role}", parquet(role, rows))),
        *("--output", tmp_path / "top", "--layout", "long", "--k", 4, "--max-invalid", 0.1),
        *("--summary", tmp_path / "summary.json", "--report", tmp_path / "report.html"),
    )
    assert result.status == 0
    assert "1 invalid users" in result.out

    expected = search_brute_force(users, items, 4, seen=seen)
    rows = pq.read_table(tmp_path / "top")
    assert rows.column_names == ["user_id", "rank", "item_id", "score"]
    assert sorted(tuple(row.values()) for row in rows.to_pylist()) == sorted(
        (user, rank, item, pytest.approx(score))
        for user, top in expected.items()
        for rank, (item, score) in enumerate(top, 1)
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    facts = {
        "users": 25,
        "items": 300,
        "search": "exact",
        "buckets": "signrff",
        "join": "broadcast",
        "shards": 1,
    }
    assert (facts | {"recall_target": 0.99, "recall_measured": 1}).items() <= summary.items()
    assert summary["rejected"] == {"users": {"null vector": 1}}
    counts = Counter(item for top in expected.values() for item, _ in top)
    assert all(counts[entry["item_id"]] == entry["count"] for entry in summary["top_items"])
    assert summary["top_items"][0]["count"] == max(counts.values())
    assert "Most recommended items" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "top/_shortlist/summary.json").read_text()).keys() == summary.keys()


@pytest.mark.short
def test_delta_as_input_index_and_output(shortlist, spark, to_spark, parquet, items, users, tmp_path):
    items_path, index, output = (str(tmp_path / name) for name in ("items", "index", "top"))
    to_spark(items[:10]).write.format("delta").save(items_path)
    to_spark(items[10:]).write.format("delta").mode("overwrite").save(items_path)
    assert not shortlist("build-index", "--items", items_path, "--index", index, "--format", "delta").status
    arguments = (
        "--index",
        index,
        "--users",
        parquet("users", users),
        "--output",
        output,
        "--format",
        "delta",
    )
    assert not shortlist("recommend", *arguments).status

    assert_same(
        get_lists_by_user(spark.read.format("delta").load(output)), search_brute_force(users, items[10:], 10)
    )
    assert spark.read.format("delta").load(f"{index}/v1/items").count() == 290
    manifest = json.loads((tmp_path / "index/v1/manifest.json").read_text())
    assert manifest["inputs"]["items"] == {"table": items_path, "version": 1}


@pytest.mark.short
def test_similar_items_and_explain(shortlist, engine, parquet, items, users, tmp_path):
    items_path, index, output = parquet("items", items), tmp_path / "index", tmp_path / "similar"
    assert not shortlist(
        "build-index", "--items", items_path, "--index", index, "--metric", "euclidean"
    ).status
    ids, vectors = list(range(300)), np.array(items["vector"].to_pylist())
    rules = {"metric": "euclidean", "allowed": np.arange(300) % 3 != 2}
    expected = {
        id_: select_top_k(
            ids, compute_exact_scores(vectors[id_], vectors, "euclidean"), 3, seen=[id_], **rules
        )
        for id_ in ids
    }
    assert expected[0][0] == (1, 0)  # A copy is a neighbour; only the item itself is left out.

    for join in ["broadcast", "sharded"][: 1 + (engine == "spark")]:
        options = (
            "--k",
            3,
            "--items",
            items_path,
            "--item-filter",
            "shelf < 2",
            "--join",
            join,
            "--shard-mb",
            0.015,
        )
        assert not shortlist("similar-items", "--index", index, "--output", output, *options).status
        rows = pq.read_table(output)
        assert rows.column_names == ["item_id", "recommendations"]
        assert_same(get_lists_by_user(rows), expected)

    users_path, before = parquet("users", users), sorted(tmp_path.rglob("*"))
    result = shortlist(
        "explain", "--index", index, "--users", users_path, "--search", "buckets", "--recall", 0.5
    )
    assert "Core-hours" in result.out
    assert "chosen: buckets" in result.out
    assert sorted(tmp_path.rglob("*")) == before


def test_invalid_rule_leaves_neither_an_index_version_nor_an_output(
    shortlist, parquet, items, users, tmp_path
):
    result = shortlist(
        *("run", "--items", parquet("items", items), "--users", parquet("users", users)),
        *("--exclude", parquet("seen", make_pair_table({"user 1": [-1]})), "--index", tmp_path / "index"),
        *("--output", tmp_path / "top"),
    )
    assert result.status == 2
    assert "--exclude-item-column" in result.err
    assert not list(tmp_path.glob("index/v*"))
    assert not (tmp_path / "top").exists()


@pytest.mark.only("spark")
def test_demo_recommends_each_users_preferred_genre(shortlist):
    result = shortlist("demo")
    assert result.status == 0
    assert "blues-fan-1 blues-" in " ".join(result.out.split())
