"""Limits on the lists for each item, and the count of truncated lists, against brute force."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from pipeline.oracle import (
    assert_input_error,
    assert_same,
    compute_exact_scores,
    generate_vectors,
    get_lists_by_user,
    make_vector_table,
    read_published_lists,
    to_arrow_table,
)
from shortlist import Index, InputError, recommend
from shortlist.joins.allocation import join as allocation_join
from shortlist.joins.allocation import refill
from shortlist.limits import MemoryBudget

RULE_NAMES = ("exclude", "candidates", "filter", "match", "cap", "array-cap", "threshold", "fallback")
RULE_NAMES += ("column", "text", "long")
LIMIT_CAUSE = "eligible items are at their list limit"


def allocate_brute_force(pairs, users, k, limits, groups=None, cap=None):
    """`pairs` are (sort key, user, item, score). Returns {user: [(item, score)]}."""
    lists = {user: [] for user in users}
    item_counts = Counter()
    group_counts = Counter()
    for _, user, item, score in sorted(pairs):
        keys = [(user, group) for group in groups[item]] if cap else []
        is_capped = any(group_counts[key] >= cap for key in keys)
        if len(lists[user]) < k and item_counts[item] < limits[item] and not is_capped:
            lists[user].append((item, score))
            item_counts[item] += 1
            group_counts.update(keys)
    return lists


def check_random_rules(frame, join, seed, rule_names=None):
    """Vectors are small integers, so scores are exact and often tied."""
    rng = np.random.default_rng(seed)
    rules = rule_names or {name for name in RULE_NAMES if rng.random() < 0.4}
    metric = "euclidean" if seed % 3 == 2 else "dot"
    k = int(rng.integers(2, 5))
    user_count = 40
    item_count = 50
    make_id = "id{}".format if "text" in rules else int
    user_ids = [make_id(index) for index in rng.permutation(user_count)]
    item_ids = [make_id(index) for index in rng.permutation(item_count)]
    vector_counts = rng.integers(3 if seed % 2 else 2, size=user_count) | (rng.random(user_count) < 0.5)
    user_vectors = [rng.integers(1, 4, (count, 3)).astype(float) for count in vector_counts]
    item_vectors = rng.integers(-1, 5, (item_count, 3)).astype(float)
    user_markets = rng.integers(2, size=user_count)
    item_markets = rng.integers(2, size=item_count)
    in_stock = rng.random(item_count) < 0.8
    stock = rng.integers(7, size=item_count)
    popularity = rng.integers(20, size=item_count) * 10.0
    is_excluded = rng.random((user_count, item_count)) < 0.2
    is_candidate = rng.random((user_count, item_count)) < 0.6
    group_counts = rng.integers(4 if "array-cap" in rules else 2, size=item_count)
    groups = [rng.choice(5, count, replace=False).tolist() for count in group_counts]

    def make_pairs(mask):
        users, items = np.nonzero(mask)
        return frame(pa.table({"user_id": np.take(user_ids, users), "item_id": np.take(item_ids, items)}))

    options = {"max_lists_per_item": int(rng.integers(1, 6))}
    limits = np.full(item_count, options["max_lists_per_item"])
    is_eligible = np.ones((user_count, item_count), bool)
    if "column" in rules:
        options["max_lists_column"] = "stock"
        limits = np.minimum(limits, stock)
    if "exclude" in rules:
        options["exclude"] = make_pairs(is_excluded)
        is_eligible &= ~is_excluded
    if "candidates" in rules:
        options["candidates"] = make_pairs(is_candidate)
        is_eligible &= is_candidate
    if "filter" in rules:
        options["item_filter"] = "in_stock"
        is_eligible &= in_stock
    if "match" in rules:
        options["match"] = "market=market"
        is_eligible &= user_markets[:, None] == item_markets
    if rules & {"cap", "array-cap"}:
        options |= {"cap": int(rng.integers(1, 3)), "cap_by": "groups"}
    if "fallback" in rules:
        options["fallback"] = frame(pa.table({"item_id": item_ids, "score": popularity}))
    sign = 1 if metric == "euclidean" else -1
    threshold = np.inf * sign
    if "threshold" in rules:
        threshold = options["max_distance" if metric == "euclidean" else "min_score"] = 3.5
    if join == "sharded":
        options["shard_mb"] = 0.002

    pairs = []
    for user_id, vectors, mask in zip(user_ids, user_vectors, is_eligible, strict=True):
        for item in np.flatnonzero(mask):
            if len(vectors):
                key = (sign * compute_exact_scores(item_vectors[item], vectors, metric)).min()
                if key <= sign * threshold:
                    pairs.append(((0, key), user_id, item_ids[item], sign * key))
            elif "fallback" in rules:
                pairs.append(((1, -popularity[item]), user_id, item_ids[item], popularity[item]))
    cap_rule = dict(zip(item_ids, groups, strict=True)), options.get("cap")
    expected = allocate_brute_force(pairs, user_ids, k, dict(zip(item_ids, limits, strict=True)), *cap_rule)
    unlimited = allocate_brute_force(pairs, user_ids, k, dict.fromkeys(item_ids, user_count), *cap_rule)

    vector_lists = pa.array([each.tolist() for each in user_vectors], pa.list_(pa.list_(pa.float64())))
    users = pa.table({"user_id": user_ids, "vector": vector_lists, "market": user_markets})
    columns = {"market": item_markets, "in_stock": in_stock, "stock": stock, "groups": groups}
    index = Index.build(frame(make_vector_table(item_ids, item_vectors, "item_id", **columns)), metric=metric)
    layout = "long" if "long" in rules else "nested"
    run = index.run(frame(users), k=k, recall=1, join=join, layout=layout, item_columns="stock", **options)
    if layout == "long":
        actual = {user_id: [] for user_id in user_ids}
        for row in to_arrow_table(run.table).sort_by("rank").to_pylist():
            actual[row["user_id"]].append((row["item_id"], row["score"]))
            assert row["stock"] == stock[item_ids.index(row["item_id"])]
    else:
        actual = get_lists_by_user(run.table)
    assert_same(actual, expected)
    summary = run.summary()
    warm_ids = [user_id for user_id, count in zip(user_ids, vector_counts, strict=True) if count]
    shortened_count = sum(len(expected[user_id]) < len(unlimited[user_id]) for user_id in warm_ids)
    assert summary["short_lists_by_cause"].get(LIMIT_CAUSE, 0) == shortened_count
    assert summary["recommendations"] == sum(map(len, expected.values()))
    assert summary["allocation"]["rounds"] > 0


@pytest.mark.parametrize("seed", range(30))
def test_random_rules_give_the_greedy_result(seed, monkeypatch):
    monkeypatch.setattr(refill, "get_refill_depth", lambda k, is_sharded: k + seed % 5)
    monkeypatch.setattr(refill, "_MAX_DRIVER_USERS", 16)
    check_random_rules(lambda rows: rows, "broadcast", seed)


@pytest.mark.only("spark")
def test_spark_gives_the_greedy_result(frame, join):
    rules = {"exclude", "match", "array-cap", "fallback", "column", "threshold"}
    check_random_rules(frame, join, 2, rules | ({"text", "long"} if join == "broadcast" else set()))


def test_similar_items_obey_the_limit(rng):
    vectors = rng.normal(size=(40, 3)) + 1
    pairs = [
        (-score, query, item, score)
        for query in range(40)
        for item, score in enumerate(compute_exact_scores(vectors[query], vectors))
        if item not in (query, query + 1)
    ]
    exclude = pa.table({"item_id": range(39), "similar_item_id": range(1, 40)})
    result = Index.build(make_vector_table(range(40), vectors)).similar_items(
        k=3, max_lists_per_item=4, exclude=exclude
    )
    assert_same(get_lists_by_user(result), allocate_brute_force(pairs, range(40), 3, [4] * 40))


def test_approximate_lists_are_full_sorted_and_within_the_limit(rng, monkeypatch):
    monkeypatch.setattr(refill, "_PLANNING_USERS", 90)
    users = make_vector_table(range(500), generate_vectors(rng, 500, 16))
    index = Index.build(make_vector_table(range(3000), generate_vectors(rng, 3000, 16)), buckets="cells")
    run = index.run(users, k=5, recall=0.6, search="buckets", max_lists_per_item=2)
    lists = get_lists_by_user(run.table).values()
    assert run.summary()["recall_measured"] < 1
    assert 0.6 <= run.summary()["allocation"]["refill_recall"] < 1
    assert all(len(dict(entries)) == 5 for entries in lists)
    assert all(entries == sorted(entries, key=lambda entry: -entry[1]) for entries in lists)
    assert max(Counter(item for entries in lists for item, _ in entries).values()) == 2


def test_gate_accepts_a_new_limit_and_a_retrained_model(command, parquet, tmp_path, rng):
    users = generate_vectors(rng, 600, 8)
    items = generate_vectors(rng, 400, 8)
    for limit_flags in ([], ["--max-lists-per-item", 8], ["--max-lists-per-item", 8], []):
        result = command(
            "run",
            *(
                "--users",
                parquet("users", make_vector_table(range(600), users * rng.normal(1, 0.1, users.shape))),
            ),
            *(
                "--items",
                parquet("items", make_vector_table(range(400), items * rng.normal(1, 0.1, items.shape))),
            ),
            *("--k", 5, "--output", tmp_path / "lists", "--summary", tmp_path / "summary.json", *limit_flags),
        )
        assert result.status == 0, result.err
        counts = Counter(
            item for entries in read_published_lists(tmp_path / "lists").values() for item, _ in entries
        )
        assert (max(counts.values()) == 8) == bool(limit_flags)
        assert (f"{[*counts.values()].count(8)} items reached it" in result.out) == bool(limit_flags)
    assert json.loads((tmp_path / "summary.json").read_text())["agreement"] > 0.5


def test_invalid_users_take_no_capacity():
    users = make_vector_table([1, 2, None, 4], [[np.nan, 9], [1, 0], [9, 0], [2, 0]])
    result = recommend(
        users, make_vector_table([7, 8], [[2, 0], [1, 0]]), k=1, max_lists_per_item=1, max_invalid=0.5
    )
    assert get_lists_by_user(result) == {2: [(8, 1.0)], 4: [(7, 4.0)]}


@pytest.mark.parametrize("stock", [[1, None], [1, -1], [1, 0.5], ["1", "many"]])
def test_invalid_limit_is_an_error(stock):
    with pytest.raises(InputError, match="needs whole numbers from 0, but item 8"):
        recommend(
            make_vector_table([1], [[1, 0]]),
            make_vector_table([7, 8], np.eye(2), stock=stock),
            max_lists_column="stock",
        )


def test_input_past_the_memory_limit_is_rejected(command, parquet, tmp_path, monkeypatch):
    monkeypatch.setattr(allocation_join, "get_memory_budget", lambda: MemoryBudget(1000))
    rows = parquet("rows", make_vector_table(range(3), np.eye(3)))
    result = command(
        "run", "--users", rows, "--items", rows, "--max-lists-per-item", 1, "--output", tmp_path / "out"
    )
    assert_input_error(result, "--max-lists-per-item", "3 lists of 10 items need about")
    assert not list(tmp_path.glob("out/*.parquet"))


def test_truncated_lists_are_counted(frame, join):
    """The users have 0, 1, 2, 3 and 4 items that pass. The one with exactly k is complete."""
    users = make_vector_table(range(5), [[0.1], [0.25], [0.4], [0.5], [1.0]])
    index = Index.build(frame(make_vector_table(range(4), [[1.0], [2.0], [3.0], [4.0]])))
    run = index.run(frame(users), k=2, min_score=1, join=join)
    summary = run.summary()
    assert [len(entries) for _, entries in sorted(get_lists_by_user(run.table).items())] == [0, 1, 2, 2, 2]
    assert (summary["truncated_lists"], summary["short_lists"], summary["recommendations"]) == (2, 2, 7)
    assert any("similarity-join" in warning for warning in summary["warnings"])
