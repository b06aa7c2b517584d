"""Tables that refer to users and items by id: altered ids, empty tables, grouping, and the fallback order."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest

import shortlist
from pipeline.oracle import (
    assert_input_error,
    assert_same,
    generate_vectors,
    get_lists_by_user,
    make_pair_table,
    make_vector_table,
    search_brute_force,
)
from shortlist import Index, InputError

ISBNS = [f"{n % 2}43902{n:03}{'X' if n % 5 == 0 else n % 10}" for n in range(40)]
NUMBERS = list(range(500, 540))
EANS = [9780000000000 + n * 12345678 + 1 if n % 5 == 0 else 40000000 + n for n in range(40)]
SNOWFLAKES = [1234567890123456789 + n * 10**15 for n in range(40)]


def build_tables(user_ids, item_ids):
    rng = np.random.default_rng(0)
    return (
        make_vector_table(user_ids, generate_vectors(rng, len(user_ids), 4), "user_id"),
        make_vector_table(item_ids, generate_vectors(rng, len(item_ids), 4), "item_id"),
    )


@pytest.mark.parametrize(
    ("ids", "alter"),
    [
        (ISBNS, lambda text: text.lstrip("0") if text.isdigit() else text),
        (ISBNS, lambda text: f" {text} "),
        (ISBNS, lambda text: f"{int(text)}.0" if text.isdigit() else text),
    ],
    ids=["leading zeros", "whitespace", "decimal point"],
)
def test_lossless_alterations_are_restored(ids, alter):
    users, items = build_tables(ids, ids)
    seen = {user: ids[index : index + 25] for index, user in enumerate(ids[:10])}
    interactions = make_pair_table({alter(user): [*map(alter, own)] for user, own in seen.items()})
    audience = pa.table({"user_id": [*map(alter, seen)]})
    expected = search_brute_force(users[:10], items, 10, seen=seen)

    assert_same(
        get_lists_by_user(shortlist.recommend(users, items, exclude=interactions, audience=audience)),
        expected,
    )
    top = shortlist.recommend(users[:10], items, candidates=interactions)
    unseen = {user: {*ids} - {*own} for user, own in seen.items()}
    assert_same(get_lists_by_user(top), search_brute_force(users[:10], items, 10, seen=unseen))
    assert shortlist.evaluate(top, truth=interactions)["precision"] == 1


@pytest.mark.parametrize("role", ["exclude", "candidates", "audience", "truth"])
@pytest.mark.parametrize(
    ("ids", "altered", "message"),
    [
        (EANS, [f"{n:.5E}" if n > 1e11 else str(n) for n in EANS], "scientific notation"),
        ([*map(str, EANS)], [f"{n:.5E}" if n > 1e11 else str(n) for n in EANS], "scientific notation"),
        (EANS, [float(f"{n:.5E}") if n > 1e11 else n for n in EANS], "spreadsheet has rounded"),
        (SNOWFLAKES, [n // 10**4 * 10**4 for n in SNOWFLAKES], "spreadsheet has rounded"),
        (NUMBERS, ["500", "501,502"], "several ids"),
        (NUMBERS, ["500", "501 502"], "several ids"),
        (NUMBERS, ["500", "[501]"], "several ids"),
        (ISBNS, [ISBNS[0], f"{ISBNS[1]}|{ISBNS[2]}"], "several ids"),
        (["SEPT2", *ISBNS], [ISBNS[0], "2-Sep"], "converted to a date"),
        ([f"2101.{n:05}" for n in NUMBERS], ["2101.00501", "2101.0051"], "trailing zeros"),
        (["007", "12", "0815"], ["12", "815"], "leading or trailing zeros"),
    ],
)
def test_lossy_alterations_are_errors(role, ids, altered, message):
    users, items = build_tables(ids, ids)
    interactions = pa.table({"user_id": [ids[0]] * len(altered), "item_id": altered})
    if role == "truth":
        run = partial(shortlist.evaluate, shortlist.recommend(users, items, k=len(ids)))
    else:
        run = partial(shortlist.recommend, users, items)
    with pytest.raises(InputError, match=message):
        run(**{role: pa.table({"user_id": altered}) if role == "audience" else interactions})


@pytest.mark.parametrize(
    ("ids", "unknown"),
    [
        (NUMBERS, ["(not set)", "N/A", "12e3"]),
        (NUMBERS, [10**12]),
        ([f"The film {n}" for n in NUMBERS], ["Good, the Bad", "2001 2010"]),
        ([f"{n},{n}" for n in NUMBERS], ["1,2"]),
    ],
)
def test_unknown_ids_are_dropped_and_counted(ids, unknown):
    users, items = build_tables([1], ids)
    interactions = make_pair_table({1: [*map(type(unknown[0]), ids[:30]), *unknown]})
    run = Index.build(items).run(users, exclude=interactions)
    assert_same(get_lists_by_user(run.table), search_brute_force(users, items, 10, seen={1: ids[:30]}))
    assert run.summary()["excluded_pairs"]["dropped"] == len(unknown)


@pytest.mark.only("local")
def test_first_audience_id_is_not_consumed_as_a_header(shortlist, parquet, tmp_path):
    users, items = build_tables(["alice", "bob"], NUMBERS)
    (tmp_path / "audience.csv").write_text("alice\nbob\n")
    tables = ["--users", parquet("users", users), "--items", parquet("items", items)]
    result = shortlist("run", *tables, "--audience", tmp_path / "audience.csv", "--output", tmp_path / "top")
    assert_input_error(result, "Add a header line")


def test_empty_exclusion_table_is_accepted_beside_a_non_empty_one(frame):
    users, items = build_tables(range(5), NUMBERS)
    seen = {1: NUMBERS[:30]}
    empty = frame(make_pair_table(seen)[:0])
    top = shortlist.recommend(frame(users), frame(items), exclude=[empty, frame(make_pair_table(seen))])
    assert_same(get_lists_by_user(top), search_brute_force(users, items, 10, seen=seen))
    with pytest.raises(InputError, match="no rows"):
        shortlist.recommend(frame(users), frame(items), exclude=[empty, empty])


@pytest.mark.parametrize(
    ("user_ids", "excluded_user_ids", "is_valid"),
    [
        ([502], [505], True),  # Also valid with the columns swapped.
        (range(1000, 1050), range(300), True),
        ([f"u{n}" for n in range(20)], [f"u{n}" for n in range(20, 200)], True),
        (["alice", "bob", "carol"], ["dave", "erin", "frank"], True),
        (range(50), range(10**6, 10**6 + 50), False),
        (range(50), [f"u{n}" for n in range(50)], False),
        ([f"u{n}" for n in range(50)], range(50), False),
        ([f"u{n}" for n in range(50)], [f"session-{n}" for n in range(50)], False),
    ],
)
def test_exclusions_without_served_users_fail_only_for_another_id_format(
    user_ids, excluded_user_ids, is_valid
):
    users, items = (rows.rename_columns(["id", "vector"]) for rows in build_tables(user_ids, NUMBERS))
    interactions = make_pair_table({user: [502] for user in excluded_user_ids})
    if is_valid:
        assert_same(
            get_lists_by_user(shortlist.recommend(users, items, exclude=interactions)),
            search_brute_force(users, items, 10),
        )
    else:
        with pytest.raises(InputError, match="names a user"):
            shortlist.recommend(users, items, exclude=interactions)


@pytest.mark.parametrize("collect_bytes", [10**9, 50_000, 10_000], ids=["memory", "exceeded", "join"])
def test_grouping_keeps_every_pair_and_exact_counts(limits, rng, collect_bytes):
    user_ids = [-(2**63), 0, 2**63 - 1, *range(1, 60)]
    users, items = build_tables(user_ids, range(700))
    rows = [(0, item) for item in range(695)]  # Longer than one run.
    rows += [(user_ids[user], int(item)) for user, item in rng.integers((62, 720), size=(4000, 2))]
    rows += [(None, 1), (1, None), (777, 1)]
    interactions = pa.table(dict(zip(("user_id", "item_id"), zip(*rows, strict=True), strict=True)))
    seen = {user: [item for own, item in rows if own == user] for user in user_ids}
    matched = sum(item in range(700) for own in seen.values() for item in own)
    limits(collect_bytes=collect_bytes)

    run = Index.build(items).run(users, exclude=[interactions[:2000], interactions[2000:]])
    assert_same(get_lists_by_user(run.table), search_brute_force(users, items, 10, seen=seen))
    assert run.summary()["excluded_pairs"] == {
        "read": len(rows),
        "matched": matched,
        "dropped": len(rows) - matched,
    }


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"popularity_rank": [10, 20, 30]}, None),
        ({"position": [0, 1, 2]}, None),
        ({"sortOrder": [1, 1, 3]}, None),
        ({"platz": [1, 2, 3]}, None),
        ({"order_count": [1, 2, 3]}, [502, 501, 500]),
        ({"position": [1, 2, 3], "purchases": [9, 7, 4]}, [500, 501, 502]),
    ],
)
def test_fallback_is_never_served_in_reverse_order(columns, expected):
    users, items = build_tables([1], NUMBERS)
    options = {
        "audience": pa.table({"user_id": [2]}),
        "fallback": pa.table({"item_id": NUMBERS[:3], **columns}),
    }
    if expected:
        assert [
            item for item, _ in get_lists_by_user(shortlist.recommend(users, items, **options))[2]
        ] == expected
    else:
        with pytest.raises(InputError, match="if the lowest is best"):
            shortlist.recommend(users, items, **options)


def test_lists_shortened_by_rules_contain_every_eligible_item():
    users, items = build_tables(range(300), range(3000))
    run = Index.build(items, metric="cosine").run(users, min_score=0.995, search="buckets", recall=0.6)
    short = {user: top for user, top in get_lists_by_user(run.table).items() if len(top) < 10}
    expected = search_brute_force(users, items, 10, "cosine")
    assert run.summary()["short_lists_by_cause"] == {"too few items pass the rules": len(short)}
    assert_same(short, {user: [entry for entry in expected[user] if entry[1] >= 0.995] for user in short})
