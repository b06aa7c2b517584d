"""Runs the recipes of docs/cookbook.md, as written, in an empty directory."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/cookbook.md").read_text(encoding="utf-8")
RECIPES = dict(recipe.split("\n", 1) for recipe in PAGE.split("\n## ")[1:])


def extract_code(text, language):
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def run_script(script, directory):
    """Return the script's output lines. `shortlist` only prints its arguments, to be run in this process."""
    programs = f"python() {{ '{sys.executable}' \"$@\"; }}; shortlist() {{ printf '%s\\t' \"$@\"; echo; }}\n"
    return subprocess.check_output(["bash", "-ec", programs + script], cwd=directory, text=True).splitlines()


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    os.symlink(ROOT / "examples", clone / "examples")
    return Path(run_script(extract_code(PAGE, "sh") + "pwd", clone)[-1])


@pytest.fixture
def run_recipe(shop, command, monkeypatch):
    monkeypatch.chdir(shop)

    def run_recipe(recipe):
        for line in run_script(extract_code(RECIPES[recipe], "sh"), shop):
            result = command(*line.split("\t")[:-1])
            assert result.status == 0, result.err

    return run_recipe


def get_item_lists(rows):
    return {row[0]: [entry["item_id"] for entry in row[1]] for row in rows.itertuples(index=False)}


def compute_top_k(users, items, allowed, k):
    """Ids are row numbers in every table of the shop."""
    scores = np.stack(users).astype(float) @ np.stack(items).astype(float).T
    return dict(enumerate(np.argsort(np.where(allowed, -scores, np.inf))[:, :k].tolist()))


def get_unpurchased_mask(day="2031-05-04"):
    bought = pd.read_csv("purchases.csv").query(f"day <= '{day}'")
    allowed = np.ones((600, 1000), bool)
    allowed[bought.user_id, bought.item_id] = False
    return allowed


def read_shop_tables():
    return pd.read_parquet("users.parquet"), pd.read_parquet("items.parquet")


def test_two_tower_recipe_matches_brute_force(run_recipe):
    run_recipe("Two-tower embeddings")
    users, items = read_shop_tables()
    top = pd.concat(pd.read_json(part, lines=True) for part in Path().glob("top/part-*.json"))
    assert get_item_lists(top) == compute_top_k(
        users.embedding, items.embedding, get_unpurchased_mask() & items.in_stock.to_numpy(), 20
    )
    assert all(entry["title"] == items.title[entry["item_id"]] for entry in top.recommendations.iloc[0])


def test_gate_recipe_publishes_the_metrics_that_it_requires(run_recipe):
    run_recipe("A nightly job with its own gate")
    summary = json.loads(Path("gated/_shortlist/summary.json").read_text())
    purchased = ~get_unpurchased_mask()
    top = get_item_lists(pd.read_parquet("gated"))
    hits = [purchased[user, top[user]].any() for user in np.flatnonzero(purchased.any(axis=1))]
    assert summary["hit_rate"] == pytest.approx(np.mean(hits))


def test_sentence_recipe_matches_brute_force(run_recipe):
    run_recipe("Sentence embeddings")
    vectors = np.load("descriptions.npy").astype(float)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert get_item_lists(pd.read_parquet("similar")) == compute_top_k(
        vectors, vectors, ~np.eye(1000, dtype=bool), 5
    )


def compute_cosines(left, right):
    left, right = (np.stack(vectors).astype(float) for vectors in (left, right))
    return left @ right.T / np.outer(np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=1))


def read_pairs(path):
    return sorted(pd.read_parquet(path)[["left_id", "right_id"]].to_numpy().tolist())


def test_deduplication_recipe_matches_brute_force(run_recipe):
    run_recipe("Deduplication")
    vectors = np.load("descriptions.npy")
    is_pair = compute_cosines(vectors, vectors) >= 0.95
    assert read_pairs("duplicates") == np.argwhere(np.triu(is_pair, 1)).tolist() != []
    expected = np.arange(1000)
    while (expected != (smallest := np.where(is_pair, expected, 1000).min(axis=1))).any():
        expected = smallest
    assert list(pd.read_parquet("clusters").sort_values("item_id").cluster_id) == list(expected)


def test_catalogue_matching_recipe_matches_brute_force(run_recipe):
    run_recipe("Catalogue matching")
    users, items = read_shop_tables()
    is_pair = (compute_cosines(users.embedding, items.embedding) >= 0.85) & items.in_stock.to_numpy()
    expected = [[u, i] for u, i in np.argwhere(is_pair).tolist() if users.market[u] in items.markets[i]]
    assert read_pairs("matches") == expected != []


def test_spark_als_recipe_excludes_purchases(run_recipe, spark):
    exec(extract_code(RECIPES["Spark ALS"], "python"), {})
    run_recipe("Spark ALS")
    top = get_item_lists(pd.read_parquet("als-top"))
    allowed = get_unpurchased_mask()
    assert [allowed[user, top[user]].sum() for user in range(600)] == [10] * 600


def test_market_recipe_applies_every_rule(run_recipe):
    run_recipe("One job for several markets")
    users, items = read_shop_tables()
    rows = pd.read_parquet("by-market").sort_values("user_id")
    assert list(rows.market) == list(users.market)
    for user, top in get_item_lists(rows).items():
        assert sum(users.market[user] in markets for markets in items.markets[top]) == 10
        assert not {*users.blocked_brands[user]} & {*items.brand[top]}
        assert max(Counter(items.brand[top]).values()) <= 2


def test_swapped_tables_recipe_matches_brute_force(run_recipe):
    run_recipe("The best users for each item")
    users, items = read_shop_tables()
    actual = pd.read_parquet("campaign").sort_values("rank").groupby("user_id").item_id.agg(list).to_dict()
    expected = compute_top_k(
        items.embedding, users.embedding, get_unpurchased_mask().T & users.subscribed.to_numpy(), 50
    )
    assert actual == {item: expected[item] for item in items.item_id[items.brand == "Oak"]}


def test_campaign_recipe_gives_the_greedy_allocation(run_recipe):
    run_recipe("A campaign with limited offers")
    users, items = read_shop_tables()
    scores = np.stack(users.embedding).astype(float) @ np.stack(items.embedding).astype(float).T
    is_eligible = get_unpurchased_mask() & np.outer(users.subscribed, items.in_stock)
    expected = {user: [] for user in users.user_id[users.subscribed]}
    list_counts = Counter()
    for user, item in np.argwhere(is_eligible)[np.argsort(-scores[is_eligible])].tolist():
        if len(expected[user]) < 3 and list_counts[item] < 5:
            expected[user].append(item)
            list_counts[item] += 1
    assert max(list_counts.values()) == 5
    assert get_item_lists(pd.read_parquet("offers")) == expected


def test_backfill_recipe_uses_each_dates_inputs(run_recipe):
    run_recipe("A backfill")
    for day in ("2031-05-03", "2031-05-04"):
        users, items = (pd.read_parquet(f"daily-{role}/dt={day}").embedding for role in ("users", "items"))
        assert get_item_lists(pd.read_parquet(f"nightly/run_date={day}")) == compute_top_k(
            users, items, get_unpurchased_mask(day), 10
        )
    summary = json.loads(Path(f"nightly/run_date={day}/_shortlist/summary.json").read_text())
    assert summary["change"]["previous"].endswith("2031-05-03")


def test_incremental_recipe_publishes_only_the_changed_lists(run_recipe):
    run_recipe("A nightly job that loads only what changed")
    users, items = read_shop_tables()
    previous, current = (
        compute_top_k(users.embedding, items.embedding, get_unpurchased_mask() & (np.arange(1000) < n), 10)
        for n in (990, 1000)
    )
    changed = {user: top for user, top in current.items() if top != previous[user]}
    assert get_item_lists(pd.read_parquet("current")) == current
    assert get_item_lists(pd.read_parquet("updates").drop(columns="change_type")) == changed
    counts = json.loads(Path("current/_shortlist/summary.json").read_text())["incremental"]
    assert counts["reused"] > 400
