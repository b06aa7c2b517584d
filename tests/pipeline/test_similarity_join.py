"""The similarity join, against a brute-force oracle."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shortlist import Index, InputError, similarity_join
from shortlist.ivf.search.searcher import Searcher


def make_table(vectors, ids=None, **columns):
    ids = np.arange(len(vectors)) if ids is None else ids
    return pa.table({"id": ids, "vector": list(vectors.astype(np.float32)), **columns})


def compute_scores(left, right, metric):
    left, right = (np.array(table["vector"].to_pylist()) for table in (left, right))
    if metric == "euclidean":
        return np.linalg.norm(left[:, None] - right, axis=2)
    if metric == "cosine":
        left, right = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (left, right))
    return left @ right.T


def select_pairs(left, right, scores, is_pair):
    left_ids, right_ids = left["id"].to_pylist(), right["id"].to_pylist()
    pairs = {(left_ids[i], right_ids[j]): scores[i, j] for i, j in np.argwhere(is_pair)}
    return {pair: score for pair, score in pairs.items() if left is not right or pair[0] < pair[1]}


def index_pairs(table):
    pairs = {(row["left_id"], row["right_id"]): row["score"] for row in table.to_pylist()}
    assert len(pairs) == len(table)
    return pairs


def compute_components(ids, pairs):
    components = {item: {item} for item in ids}
    for left, right in pairs:
        merged = components[left] | components[right]
        components |= dict.fromkeys(merged, merged)
    return {item: min(component) for item, component in components.items()}


@pytest.mark.parametrize("seed", range(9))
def test_exact_pairs_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    metric = ("dot", "cosine", "euclidean")[seed % 3]
    right = make_table(rng.normal(size=(300, 5)), rng.permutation(1000)[:300] - 500)
    left = right if seed % 2 else make_table(rng.normal(size=(40, 5)), [f"row {n}" for n in range(40)])
    scores = compute_scores(left, right, metric)
    fraction = (0.01, 0.2, 0.95)[seed // 3]  # The last two need a second and a third search.
    is_euclidean = metric == "euclidean"
    threshold = np.quantile(scores, fraction if is_euclidean else 1 - fraction) + 1e-7
    options = {"metric": metric, "max_distance" if is_euclidean else "min_score": threshold}
    pairs = similarity_join(left, None if left is right else right, **options)
    expected = select_pairs(left, right, scores, scores <= threshold if is_euclidean else scores >= threshold)
    assert index_pairs(pairs) == pytest.approx(expected)


def test_self_join_applies_rules_and_publishes_clusters(shortlist, join, parquet, rng, tmp_path):
    ids = [f"p{n}" for n in rng.permutation(400)]
    brands = rng.integers(2, size=400)
    in_stock = rng.random(400) < 0.8
    items = make_table(rng.normal(size=(400, 4)), ids, brand=brands, in_stock=in_stock)
    scores = compute_scores(items, items, "cosine")
    is_pair = (scores >= 0.95) & (brands[:, None] == brands) & in_stock[:, None] & in_stock
    expected = select_pairs(items, items, scores, is_pair)
    excluded = [pair[:: (-1) ** n] for n, pair in enumerate([*expected][:10])]  # In either direction.
    expected = dict([*expected.items()][10:])
    exclusions = pa.table(dict(zip(("left_id", "right_id"), zip(*excluded, strict=True), strict=True)))
    result = shortlist(
        *("similarity-join", "--items", parquet("items", items), "--metric", "cosine", "--min-score", 0.95),
        *("--match", "brand=brand", "--item-filter", "in_stock", "--exclude", parquet("known", exclusions)),
        *("--output", tmp_path / "pairs", "--clusters-output", tmp_path / "clusters"),
        *("--join", join, *(["--shard-mb", 0.03] if join == "sharded" else [])),
        *("--summary", tmp_path / "summary.json"),
    )
    assert result.status == 0, result.err
    assert index_pairs(pq.read_table(tmp_path / "pairs")) == pytest.approx(expected)
    clusters = pq.read_table(tmp_path / "clusters").to_pylist()
    assert len(clusters) == len(ids)
    assert {row["item_id"]: row["cluster_id"] for row in clusters} == compute_components(ids, expected)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["pairs"] == summary["pairs_estimated"] == len(expected)
    assert summary["excluded_pairs"]["read"] == 10
    assert (summary["shards"] > 1) == (join == "sharded")


def test_probes_meet_recall_between_two_tables(rng, tmp_path):
    vectors = rng.normal(size=(3000, 12))
    left = make_table(vectors[:1500] + rng.normal(scale=0.4, size=(1500, 12)))
    right = make_table(vectors)
    options = {"recall": 0.9, "search": "buckets", "summary": tmp_path / "summary.json"}
    similarity_join(left, right, metric="cosine", min_score=0.85, output=tmp_path / "pairs", **options)
    found = index_pairs(pq.read_table(tmp_path / "pairs"))
    scores = compute_scores(left, right, "cosine")
    is_pair = scores >= 0.85
    expected = select_pairs(left, right, scores, is_pair)
    assert found == pytest.approx({pair: expected[pair] for pair in found})
    assert 0.9 * len(expected) <= len(found) < len(expected)
    single_matches = select_pairs(left, right, scores, is_pair & (is_pair.sum(axis=1, keepdims=True) == 1))
    assert np.mean([pair in found for pair in single_matches]) >= 0.9
    assert json.loads((tmp_path / "summary.json").read_text())["recall_measured"] >= 0.9


def test_approximate_self_join_has_each_pair_once(frame, join, rng, tmp_path):
    items = make_table(rng.normal(size=(1500, 8)), [f"p{n}" for n in range(1500)])
    options = {"metric": "cosine", "min_score": 0.85, "recall": 0.8, "search": "buckets", "join": join}
    options |= {"shard_mb": 0.1} if join == "sharded" else {}
    summary = similarity_join(frame(items), output=tmp_path / "pairs", **options)
    found = index_pairs(pq.read_table(tmp_path / "pairs"))
    scores = compute_scores(items, items, "cosine")
    expected = select_pairs(items, items, scores, scores >= 0.85)
    assert found == pytest.approx({pair: expected[pair] for pair in found})
    assert (summary["search"], summary["pairs"]) == ("buckets", len(found))
    assert 0.8 <= summary["recall_measured"] < 1
    if join == "broadcast":  # Every row is sampled.
        assert len(found) / len(expected) == pytest.approx(summary["recall_measured"], abs=0.01)
    else:  # A shard measures one direction.
        assert len(found) / len(expected) > summary["recall_measured"] + 0.03


def test_probes_find_rare_copies_at_a_cosine_of_one(rng):
    vectors = rng.normal(size=(5000, 32))
    items = make_table(np.vstack([vectors, vectors[:50]]))
    pairs = similarity_join(
        items, metric="cosine", min_score=1, recall=0.8, search="buckets", buckets="cells"
    )
    assert index_pairs(pairs) == {(n, 5000 + n): 1 for n in range(50)}


def test_zero_vector_has_no_pairs_in_either_id_order():
    pairs = similarity_join(make_table(np.array([[1, 0], [0, 0], [0, 1]])), min_score=0)
    assert index_pairs(pairs) == {(0, 2): 0}


def test_probes_find_copies_that_fill_many_buckets(rng):
    copy = np.full((1, 8), 3.0)
    right = make_table(np.vstack([rng.normal(size=(2000, 8)), copy.repeat(5000, axis=0)]))
    left = make_table(np.vstack([rng.normal(size=(600, 8)), copy]))
    pairs = similarity_join(left, right, metric="euclidean", max_distance=1.5, recall=0.5, search="buckets")
    assert pairs["left_id"].to_pylist().count(600) == 5000


@pytest.mark.parametrize(("metric", "option"), [("cosine", "min_score"), ("euclidean", "max_distance")])
def test_max_pairs_error_has_estimate_and_fitting_threshold(rng, metric, option):
    items = make_table(rng.normal(size=(2500, 3)))
    threshold = 0.9 if metric == "cosine" else 1.0
    pair_count = len(similarity_join(items, metric=metric, **{option: threshold}))
    with pytest.raises(InputError) as caught:
        similarity_join(items, metric=metric, max_pairs=5000, **{option: threshold})
    estimate, suggestion = re.search(
        r"about ([\d,]+) pairs.*=([\d.]+)\S* would fit", str(caught.value)
    ).groups()
    assert int(estimate.replace(",", "")) == pytest.approx(pair_count, rel=0.1)
    assert 2500 < len(similarity_join(items, metric=metric, max_pairs=5000, **{option: suggestion})) <= 5000


def test_identical_vectors_over_max_pairs_are_rejected_from_few_rows(monkeypatch):
    query_counts = []
    search = Searcher.search

    def count_queries(self, users, *arguments):
        query_counts.append(len(users))
        return search(self, users, *arguments)

    monkeypatch.setattr(Searcher, "search", count_queries)
    with pytest.raises(InputError, match=r"about 12,497,500 pairs.*identical vectors"):
        similarity_join(make_table(np.ones((5000, 2))), metric="cosine", min_score=0.9, max_pairs=1000)
    assert 0 < max(query_counts) <= 10


@pytest.mark.parametrize("format", ["jsonl", "delta"])
def test_chain_is_one_cluster_in_any_format(tmp_path, rng, format):
    items = make_table(np.arange(500)[:, None], rng.permutation(500))
    outputs = {"output": tmp_path / "pairs", "clusters_output": tmp_path / "clusters", "format": format}
    summary = similarity_join(items, metric="euclidean", max_distance=1, **outputs)
    assert (summary["pairs"], summary["clusters"]) == (499, {"count": 1, "items": 500, "largest": 500})
    summary = similarity_join(items, metric="euclidean", max_distance=0.5, **outputs)
    assert (summary["pairs"], summary["clusters"]) == (0, {"count": 0, "items": 0, "largest": 1})


def test_failed_gate_keeps_both_outputs(tmp_path, rng):
    items = make_table(rng.normal(size=(100, 3)))
    options = {"min_score": 2, "output": tmp_path / "pairs", "clusters_output": tmp_path / "clusters"}
    similarity_join(items, require="pairs > 0 AND clusters.largest > 1", **options)
    published = [pq.read_table(tmp_path / name) for name in ("pairs", "clusters")]
    with pytest.raises(InputError, match="70% fewer"):
        similarity_join(items[:30], **options)
    with pytest.raises(InputError, match="pairs = "):
        similarity_join(items[:90], require="pairs > 100000", report=tmp_path / "report.html", **options)
    assert "FAILED" in (tmp_path / "report.html").read_text()
    assert [pq.read_table(tmp_path / name) for name in ("pairs", "clusters")] == published


def test_invalid_and_zero_rows_are_counted(tmp_path):
    items = make_table(np.array([[1, 0], [2, 0], [0, 0], [np.nan, 1]]))
    summary = similarity_join(
        items, metric="cosine", min_score=0.5, max_invalid=0.3, output=tmp_path / "pairs"
    )
    assert (summary["pairs"], summary["zero_items"], [*summary["rejected"]]) == (1, 1, ["items"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs .*min_score"),
        ({"metric": "euclidean", "min_score": 1}, "needs .*max_distance"),
        ({"metric": "cosine", "min_score": 95}, "cosine is at most 1"),
        ({"min_score": 1, "match": "a=b"}, "no direction"),
        ({"min_score": 1, "output": "out", "clusters_output": "out/clusters"}, "out"),
    ],
)
def test_invalid_options_are_rejected(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        similarity_join(make_table(np.eye(2), a=[1, 2], b=[2, 1]), **options)


def test_clusters_and_similar_items_do_not_replace_each_other(tmp_path, rng):
    items = make_table(rng.normal(size=(50, 4)))
    index = Index.build(items, metric="cosine")
    options = {"metric": "cosine", "min_score": 0.9, "output": tmp_path / "pairs"}
    similarity_join(items, clusters_output=tmp_path / "clusters", **options)
    index.similar_items(output=tmp_path / "similar")
    with pytest.raises(InputError, match="has the columns item_id bigint, cluster_id"):
        index.similar_items(output=tmp_path / "clusters")
    with pytest.raises(InputError, match="has the columns item_id bigint, recommendations"):
        similarity_join(items, clusters_output=tmp_path / "similar", **options)
