"""Each rule against brute force, alone and with all the others, through both joins."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from pipeline.oracle import (
    assert_same,
    compute_exact_scores,
    generate_vectors,
    get_lists_by_user,
    make_pair_table,
    make_vector_table,
    select_top_k,
    to_arrow_table,
)
from shortlist import Index, InputError

ITEMS = 900
USERS = 40
K = 8
JOINS = {"broadcast": {"join": "broadcast"}, "sharded": {"join": "sharded", "shard_mb": 0.04}}
OPTIONS = {
    "filter": {"item_filter": "in_stock AND price < 70"},
    "match": {"match": "market=markets"},
    "cap": {"cap": 2, "cap_by": "author"},
}
RULES = [*OPTIONS, "weights", "exclude", "fallback"]


@pytest.fixture(scope="module")
def dataset(frame):
    rng = np.random.default_rng(3)
    ids, vectors, user_vectors = (
        [f"item {n}" for n in range(ITEMS)],
        generate_vectors(rng, ITEMS, 6),
        generate_vectors(rng, USERS, 6),
    )
    vectors[100:130] = 3 * user_vectors[5]  # Ties, among one user's best items.
    user_vectors[:3] = 0
    markets = [
        [m for m, share in (("de", 0.6), ("fr", 0.2), ("is", 0.005)) if rng.random() < share] for _ in ids
    ]
    markets[:3] = None, [None, "de", "de"], ["is"]
    columns = {
        "in_stock": rng.random(ITEMS) < 0.7,
        "price": rng.integers(100, size=ITEMS),
        "markets": markets,
        "author": [None if n % 11 == 0 else f"author {rng.integers(4)}" for n in range(ITEMS)],
        "bias": rng.normal(size=ITEMS),
        "boost": rng.choice([0, 0.5, 1, 2], ITEMS),
    }
    user_markets = [["de", "fr", "is", "nowhere", None][n % 5] for n in range(USERS + 2)]
    items = frame(make_vector_table(ids, vectors, "item_id", **columns))
    return SimpleNamespace(
        ids=ids,
        vectors=vectors,
        user_vectors=user_vectors,
        user_markets=user_markets,
        **columns,
        seen={user: rng.choice(ids, 300).tolist() for user in range(0, USERS + 2, 2)},
        popularity=np.where(rng.random(ITEMS) < 0.3, rng.integers(50, size=ITEMS), np.nan),
        items=items,
        users=frame(make_vector_table(range(USERS), user_vectors, "user_id", market=user_markets[:USERS])),
        plain=Index.build(items),
        weighted=Index.build(items, bias_column="bias", boost_column="boost"),
    )


def compute_expected_list(dataset, user, rules):
    if user >= USERS or not dataset.user_vectors[user].any():
        if "fallback" not in rules:
            return []
        scores = dataset.popularity
    else:
        scores = compute_exact_scores(dataset.user_vectors[user], dataset.vectors)
        scores = dataset.boost * scores + dataset.bias if "weights" in rules else scores
    allowed = np.ones(ITEMS, bool)
    if "filter" in rules:
        allowed &= dataset.in_stock & (dataset.price < 70)
    if "match" in rules:
        allowed &= [
            dataset.user_markets[user] is not None and dataset.user_markets[user] in (m or [])
            for m in dataset.markets
        ]
    seen = dataset.seen.get(user, ()) if "exclude" in rules else ()
    return select_top_k(
        dataset.ids, scores, K, allowed=allowed, seen=seen, groups=dataset.author, cap=2 * ("cap" in rules)
    )


@pytest.mark.parametrize(
    "rules", [*([rule] for rule in RULES), pytest.param(RULES, marks=pytest.mark.short)], ids="+".join
)
def test_rules_agree_with_brute_force(dataset, frame, join, rules):
    options = {name: value for rule in rules for name, value in OPTIONS.get(rule, {}).items()}
    served = range(USERS)
    if "exclude" in rules:
        options["exclude"] = frame(make_pair_table(dataset.seen))
    if "fallback" in rules:
        served = range(1, USERS + 2)  # One user is left out, and two have no vector.
        fallback = pa.table({"item_id": [*dataset.ids, "gone"], "count": [*dataset.popularity, 99.0]})
        options["fallback"] = frame(fallback)
        options["audience"] = frame(
            pa.table(
                {
                    "user_id": [*served, 1],
                    "market": [*dataset.user_markets[1:], dataset.user_markets[1]],
                }
            )
        )
    run = (dataset.weighted if "weights" in rules else dataset.plain).run(
        dataset.users, k=K, **options, **JOINS[join]
    )
    rows = to_arrow_table(run.table)

    assert_same(
        get_lists_by_user(rows), {user: compute_expected_list(dataset, user, rules) for user in served}
    )
    summary = run.summary()
    assert (summary["users"], summary["shards"] > 1) == (len(served), join == "sharded")
    if "fallback" in rules:
        assert set(rows.filter(rows["fallback"])["user_id"].to_pylist()) == {1, 2, USERS, USERS + 1}
        assert summary["cold_users"] == 4


def test_filter_that_passes_only_the_lowest_scoring_items(dataset, frame, join):
    worst = [
        id_
        for id_, _ in select_top_k(
            dataset.ids, -compute_exact_scores(dataset.user_vectors[9], dataset.vectors), 10
        )
    ]
    current_items = pa.table(
        {"item_id": [*dataset.ids, "not indexed"], "left": [id_ in worst for id_ in dataset.ids] + [True]}
    )
    top = dataset.plain.recommend(
        dataset.users, items=frame(current_items), item_filter="left", k=12, **JOINS[join]
    )
    assert [id_ for id_, _ in get_lists_by_user(top)[9]] == worst[::-1]


def test_a_match_on_an_item_column_of_single_values(dataset, frame, join):
    origins = [["de", "fr", None][n % 3] for n in range(ITEMS)]
    current_items = frame(pa.table({"item_id": dataset.ids, "origin": origins}))
    lists = get_lists_by_user(
        dataset.plain.recommend(dataset.users, items=current_items, match="market=origin", k=K, **JOINS[join])
    )
    for user, market in enumerate(dataset.user_markets[3:USERS], 3):
        allowed = np.array([market is not None and origin == market for origin in origins])
        expected = select_top_k(
            dataset.ids, compute_exact_scores(dataset.user_vectors[user], dataset.vectors), K, allowed=allowed
        )
        assert_same({user: lists[user]}, {user: expected})


def test_audience_of_only_cold_users(dataset, frame, join):
    audience, fallback = pa.table({"id": [100, 101]}), pa.table({"id": dataset.ids[:3], "score": [1, 3, 2]})
    top = dataset.plain.recommend(
        dataset.users, audience=frame(audience), fallback=frame(fallback), k=2, layout="long", **JOINS[join]
    )
    rows = to_arrow_table(top)
    assert rows.column_names == ["user_id", "rank", "item_id", "score", "fallback"]
    assert sorted(tuple(row.values()) for row in rows.to_pylist()) == [
        (user, *entry, True) for user in (100, 101) for entry in [(1, "item 1", 3), (2, "item 2", 2)]
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"item_filter": "prize < 3"}, "The item filter 'prize < 3' fails.*in_stock, price"),
        ({"item_filter": "price <"}, "The item filter 'price <' fails"),
        # Text against a number fails in ANSI mode, and otherwise passes no row.
        ({"item_filter": "author > 3"}, "item filter 'author > 3'|Only Spark can be trusted"),
        ({"item_filter": "price < 0"}, "No row of the items table passes"),
        ({"match": "market=regions"}, "`match` names 'regions'"),
        ({"match": "user_id=markets"}, "No user's 'user_id' is the 'markets' of any eligible item"),
        ({"match": "user_id!=markets"}, "`match` would do nothing"),
        ({"cap": 1, "cap_by": "writer"}, "`cap_by` names 'writer'"),
        ({"items": {"item_id": ["item 1", "item 1"]}}, r"Ids are repeated .* item 1 \(2 times\)"),
        ({"items": {"item_id": ["other"]}}, "No item of the index can be recommended"),
        ({"fallback": {"item_id": ["item 1"], "rank": [1]}}, "Cannot tell the score"),
        ({"fallback": {"item_id": ["other"], "score": [1]}}, "No item of the fallback table"),
        ({"audience": {"user_id": pa.array([None], pa.int64())}}, "no users in the audience table"),
    ],
)
def test_invalid_rules_raise_input_error(dataset, frame, options, message):
    options = {
        name: frame(pa.table(value)) if isinstance(value, dict) else value for name, value in options.items()
    }
    with pytest.raises(InputError, match=message):
        dataset.plain.run(dataset.users, **options)


def test_invalid_weights_raise_input_error(frame):
    items = frame(make_vector_table([1, 2, 3], np.eye(3), bias=[0.5, None, float("nan")]))
    with pytest.raises(InputError, match=r"2 rows .* not a finite number, such as ids \[2, 3\]"):
        Index.build(items, bias_column="bias")
    with pytest.raises(InputError, match="needs metric='dot'"):
        Index.build(items, bias_column="bias", metric="cosine")
