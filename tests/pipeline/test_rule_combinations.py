"""Random combinations of every rule against brute force, and approximate search under them."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest

import shortlist
from pipeline.oracle import (
    assert_same,
    compute_mean_recall,
    generate_vectors,
    get_lists_by_user,
    make_pair_table,
    make_vector_table,
    search_brute_force,
    to_arrow_table,
)

RULES = (
    "filter", "match", "match arrays", "block", "cap", "cap arrays", "weights", "exclude", "second exclude",
    "candidates", "threshold", "several vectors", "fallback", "where", "columns",
)  # fmt: skip
K = 6


@dataclass
class RuleScenario:
    """Random tables, and each user's expected list under some rules."""

    rules: set
    seed: int = 0
    users: int = 40
    items: int = 500
    metric: str = "dot"

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        count = self.items

        def draw_subsets(rows, values, max_size):
            return [
                None
                if rng.random() < 0.05
                else rng.integers(values, size=rng.integers(max_size + 1)).tolist()
                for _ in range(rows)
            ]

        self.vectors = generate_vectors(rng, count, 8)
        self.vectors[10:20] = self.vectors[10]
        self.item = {
            "price": rng.integers(100, size=count),
            "day": np.arange(count) % 5,
            "market": rng.integers(3, size=count),
            "topics": draw_subsets(count, 6, 3),
            "brand": [f"brand {n}" for n in rng.integers(8, size=count)],
            "author": [None if n == 0 else n for n in rng.integers(12, size=count).tolist()],
            "genres": draw_subsets(count, 9, 3),
            "bias": rng.normal(size=count),
            "boost": rng.choice([0, 0.5, 2], count),
        }
        sizes = (
            rng.integers(4, size=self.users) if "several vectors" in self.rules else np.ones(self.users, int)
        )
        self.user_vectors = np.split(generate_vectors(rng, sizes.sum(), 8), np.cumsum(sizes)[:-1])
        self.user_vectors[0] = 0 * self.user_vectors[0]
        self.user = {
            "home": [[0.0, 1.0, 2.0, 2.0, None][n % 5] for n in range(self.users)],
            "likes": draw_subsets(self.users, 6, 3),
            "blocked": [row and [f"brand {n}" for n in row] for row in draw_subsets(self.users, 8, 3)],
            "name": [f"user {n}" for n in range(self.users)],
        }
        self.exclusions = [
            {user: rng.integers(count + 5, size=size).tolist() for user in range(0, self.users + 2, step)}
            for step, size in ((2, 60), (3, 20))
        ]
        self.candidates = {
            user: rng.integers(count, size=rng.integers(80)).tolist() for user in range(self.users + 2)
        }
        self.popularity = np.where(rng.random(count) < 0.4, rng.integers(30, size=count), np.nan)
        self.has_topic = np.array(
            [[topic in (values or ()) for topic in range(6)] for values in self.item["topics"]]
        )
        self.brands = np.array([int(name[6:]) for name in self.item["brand"]])
        self.limit = {"dot": 4.0, "cosine": 0.6, "euclidean": 3.0}[self.metric]

    def make_arguments(self, frame):
        vectors = [[row.tolist() for row in rows] for rows in self.user_vectors]
        vectors = vectors if "several vectors" in self.rules else [rows[0] for rows in vectors]
        users = pa.table({"user_id": range(self.users), "vector": vectors, **self.user})
        exclusions = [
            frame(make_pair_table(log))
            for log, rule in zip(self.exclusions, ("exclude", "second exclude"), strict=True)
            if rule in self.rules
        ]
        matches = {"match": "home=market", "match arrays": "likes=topics", "block": "blocked!=brand"}
        options = {
            "filter": lambda: {"item_filter": "price < 70"},
            "cap": lambda: {"cap": 2, "cap_by": "author"},
            "cap arrays": lambda: {"cap": 2, "cap_by": "genres"},
            "weights": lambda: {"bias_column": "bias", "boost_column": "boost"},
            "candidates": lambda: {"candidates": frame(make_pair_table(self.candidates))},
            "threshold": lambda: {"max_distance" if self.metric == "euclidean" else "min_score": self.limit},
            "where": lambda: {"items_where": "day <> 1", "users_where": "user_id % 7 <> 3"},
            "columns": lambda: {"item_columns": ["brand", "topics"], "user_columns": "name"},
            "fallback": lambda: {
                "audience": frame(pa.table({"user_id": self.list_served_users()})),
                "fallback": frame(pa.table({"item_id": range(self.items), "count": self.popularity})),
            },
        }
        selected = {
            name: value
            for rule, make in options.items()
            if rule in self.rules
            for name, value in make().items()
        }
        selected["match"] = [match for rule, match in matches.items() if rule in self.rules]
        items = make_vector_table(range(self.items), self.vectors, "item_id", **self.item)
        return {
            "users": frame(users),
            "items": frame(items),
            "exclude": exclusions,
            "k": K,
            "metric": self.metric,
            **selected,
        }

    def has_row(self, user):
        return user < self.users and not ("where" in self.rules and user % 7 == 3)

    def list_served_users(self):
        return (
            list(range(1, self.users + 2))
            if "fallback" in self.rules
            else [*filter(self.has_row, range(self.users))]
        )

    def compute_scores(self, user):
        """Higher is better. None for a cold user."""
        user_vectors = self.user_vectors[user].astype(float) if self.has_row(user) else np.zeros((0, 8))
        user_vectors, items = (
            user_vectors[user_vectors.any(axis=1) | (self.metric == "euclidean")],
            self.vectors.astype(float),
        )
        if not len(user_vectors):
            return None
        if self.metric == "euclidean":
            return -np.linalg.norm(items - user_vectors[:, None], axis=2).min(axis=0)
        products = np.einsum("id,td->ti", items, user_vectors)
        if self.metric == "cosine":
            products /= np.linalg.norm(user_vectors, axis=1)[:, None] * np.linalg.norm(items, axis=1)
        return (
            self.item["boost"] * products + self.item["bias"] if "weights" in self.rules else products
        ).max(axis=0)

    def get_eligibility_mask(self, user):
        values = {name: values[user] if self.has_row(user) else None for name, values in self.user.items()}
        predicates = {
            "filter": lambda: self.item["price"] < 70,
            "where": lambda: self.item["day"] != 1,
            "match": lambda: self.item["market"] == values["home"],
            "match arrays": lambda: self.has_topic[:, values["likes"] or []].any(axis=1),
            "block": lambda: ~np.isin(self.brands, [int(name[6:]) for name in values["blocked"] or ()]),
            "exclude": lambda: ~np.isin(np.arange(self.items), self.exclusions[0].get(user, [])),
            "second exclude": lambda: ~np.isin(np.arange(self.items), self.exclusions[1].get(user, [])),
            "candidates": lambda: np.isin(np.arange(self.items), self.candidates[user]),
        }
        return np.all(
            [
                np.ones(self.items, bool),
                *(predicate() for rule, predicate in predicates.items() if rule in self.rules),
            ],
            axis=0,
        )

    def compute_expected_list(self, user):
        scores = self.compute_scores(user)
        sign = -1 if self.metric == "euclidean" else 1
        min_score = -np.inf
        if scores is None:
            scores, sign = self.popularity if "fallback" in self.rules else np.full(self.items, np.nan), 1
        elif "threshold" in self.rules:
            min_score = sign * self.limit
        group_counts = Counter()
        result = []
        eligible = np.flatnonzero(self.get_eligibility_mask(user) & (scores >= min_score))
        for item in eligible[np.argsort(-scores[eligible], kind="stable")]:
            if len(result) == K:
                break
            groups = {*(self.item["genres"][item] or ())} if "cap arrays" in self.rules else set()
            groups |= {self.item["author"][item]} - {None} if "cap" in self.rules else set()
            if all(group_counts[group] < 2 for group in groups):
                group_counts.update(groups)
                result.append((item, sign * scores[item]))
        return result


def make_join_options(join, size=0.02):
    return {"join": join, "shard_mb": size} if join == "sharded" else {}


def test_random_combinations_agree_with_brute_force(frame, engine, join):
    # Spark's few rounds start with half of the rules and then take the other half, to cover every rule.
    for seed in range(60 if engine == "local" else 4):
        rng = np.random.default_rng(seed // 2)
        selected = rng.random(len(RULES)) < 0.5
        rules = {rule for rule, is_selected in zip(RULES, selected, strict=True) if is_selected == seed % 2}
        rules -= {"cap" if seed % 4 < 2 else "cap arrays"} if {"cap", "cap arrays"} <= rules else set()
        metric = "dot" if "weights" in rules else ["dot", "cosine", "euclidean"][seed % 3]
        scenario = RuleScenario(rules, seed, metric=metric)
        rows = to_arrow_table(
            shortlist.recommend(**scenario.make_arguments(frame), **make_join_options(join))
        )
        assert_same(
            get_lists_by_user(rows),
            {user: scenario.compute_expected_list(user) for user in scenario.list_served_users()},
        )
        for row in rows.to_pylist() if "columns" in rules else ():
            assert row["name"] == (f"user {row['user_id']}" if scenario.has_row(row["user_id"]) else None)
            for entry in row["recommendations"]:
                assert [entry["brand"], entry["topics"]] == [
                    scenario.item[name][entry["item_id"]] for name in ("brand", "topics")
                ]


APPROXIMATE = [
    {"filter", "match", "cap"},
    {"exclude", "second exclude", "match arrays", "block", "cap arrays", "several vectors", "threshold"},
]


@pytest.fixture(
    scope="module", params=APPROXIMATE, ids=["filter, match and cap", "arrays, exclusions and a threshold"]
)
def large_scenario(request):
    scenario = RuleScenario(request.param, users=9_000, items=6_000)
    # More than 4,000 users are measured, and most are outside the planning sample.
    return scenario, {
        user: top
        for user in range(9_000 if "block" in scenario.rules else 5_500)
        if (top := scenario.compute_expected_list(user))
    }


def test_approximate_search_meets_the_recall_target(large_scenario, frame, join):
    scenario, truth = large_scenario
    arguments = scenario.make_arguments(frame)
    run = shortlist.Index.build(arguments.pop("items")).run(
        **arguments, recall=0.9, search="buckets", **make_join_options(join, 0.2)
    )
    actual, summary = get_lists_by_user(run.table), run.summary()
    recall = compute_mean_recall(actual, truth)

    assert len(truth) > 4_000
    assert 0.9 <= recall < 1
    assert summary["recall_measured"] == pytest.approx(recall, abs=0.015)
    assert all(
        scenario.get_eligibility_mask(user)[[item for item, _ in actual[user]]].all()
        for user in list(truth)[:500]
    )
    groups = {group["group"]: group["recall"] for group in summary["recall_by_group"]}
    assert ("home = 2.0" if "match" in scenario.rules else "heaviest users") in groups
    assert any(
        name.startswith("worst of") and value <= summary["recall_measured"] for name, value in groups.items()
    )


def test_both_engines_give_identical_approximate_lists(large_scenario, to_spark):
    local, spark = (
        get_lists_by_user(
            shortlist.recommend(**large_scenario[0].make_arguments(frame), recall=0.8, search="buckets")
        )
        for frame in (lambda table: table, to_spark)
    )
    assert local == spark
    assert compute_mean_recall(local, large_scenario[1]) < 1


def test_both_engines_give_identical_lists_from_pools(to_spark, rng):
    vectors = rng.normal(size=(20_000, 16)) * rng.lognormal(sigma=0.8, size=(20_000, 1))
    items, users = (
        make_vector_table(range(20_000), vectors),
        make_vector_table(range(9_000), rng.normal(size=(9_000, 16))),
    )
    local, spark = (
        shortlist.Index.build(frame(items)).run(frame(users), recall=0.9)
        for frame in (lambda rows: rows, to_spark)
    )
    assert "similar users" in spark.summary()["search_reason"]
    assert get_lists_by_user(local.table) == get_lists_by_user(spark.table)
    assert (
        0.9
        <= compute_mean_recall(get_lists_by_user(spark.table), search_brute_force(users[-500:], items, 10))
        < 1
    )
