"""A table variant gives the result of its clean reference table, or an error if it is ambiguous."""

import json
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from pipeline.input_variants import (
    CASES,
    ITEM_VECTORS,
    ITEMS,
    SEEN,
    TITLED,
    USER_VECTORS,
    USERS,
    write_case,
    write_content,
)
from pipeline.oracle import (
    assert_input_error,
    assert_same,
    compute_exact_scores,
    read_published_lists,
    search_brute_force,
    select_top_k,
)

AMBIGUOUS = {
    "binary_vector_beside_coordinates": ("'vector'", "is named as the vector", "--item-vector-column"),
    "zero_byte_exclusion_file": ("b.parquet", "zero bytes"),
    "column_renamed_between_parts": ("b.parquet", "lacks the column 'item_id'"),
    "float16_beside_another_vector": ("'vector', 'image'", "--item-vector-column"),
    "zero_padded_truth": ("No row of the truth table", "0000000"),
}


def compute_expected_lists(tables, match):
    """By brute force, from the clean tables."""
    users, items = tables["users"], tables["items"]
    seen = tables["exclude"].groupby("user_id").item_id.agg(set) if "exclude" in tables else {}
    return {
        user.user_id: select_top_k(
            items.item_id.tolist(),
            compute_exact_scores(user.vector, np.stack(items.vector)),
            3,
            seen=seen.get(user.user_id, ()),
            allowed=(items.store == user.store).to_numpy() if match else None,
        )
        for user in users.itertuples()
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_variant_matches_clean_table_or_is_rejected(shortlist, tmp_path, case):
    write_case(case, tmp_path)
    clean = {path.name: pd.read_parquet(path) for path in (tmp_path / "clean").iterdir()}
    match = ["--match", "store=store"] if "store" in clean["items"] else []
    roles = ("recommendations", "truth") if "truth" in clean else clean
    tables = [part for role in roles for part in (f"--{role}", tmp_path / "variant" / role)]
    if "truth" in clean:
        result = shortlist("evaluate", *tables, "--k", 2)
    else:
        result = shortlist("run", *tables, *match, "--k", 3, "--output", tmp_path / "top")

    if (name := case.__name__.removeprefix("make_")) in AMBIGUOUS:
        assert_input_error(result, *AMBIGUOUS[name])
        assert not (tmp_path / "top").exists()
    else:
        assert result.status == 0, result.err
        assert_same(read_published_lists(tmp_path / "top"), compute_expected_lists(clean, match))


def randomize_layout(table, names, id_forms, rng):
    """The table with other column names, id types, unused columns, directories and part schemas."""
    table = table.copy()
    for name in {"user_id", "item_id"} & {*table}:
        table[name] = id_forms[rng.integers(len(id_forms))](table[name])
    decoys = {
        "rating": lambda: rng.integers(1, 6, len(table)),
        "title": lambda: table.index.map("film {}".format),
    }
    decoys |= {"timestamp": lambda: rng.permutation(len(table)) + 1, "weight": lambda: rng.random(len(table))}
    decoys |= {
        "session_id": lambda: rng.permutation(len(table)) % 30 + 1,
        "tags": lambda: [[1, 2]] * len(table),
    }
    table = table.assign(**{name: make() for name, make in sorted(decoys.items()) if rng.random() < 0.25})
    table = table[rng.permutation(table.columns)].rename(columns=names)

    first, second = table[: len(table) // 2], table[len(table) // 2 :]
    if rng.random() < 0.3 and (vector := names.get("vector", "vector")) in second:
        second = second.assign(**{vector: [row.astype("float64") for row in second[vector]]})
    if rng.random() < 0.3:
        second = second.astype(dict.fromkeys(second.select_dtypes("integer"), float))
    directories = [("", ""), ("", "more/"), ("2024/01/", "2024/02/"), ("day=01/", "day=02/"), ("", "day=2/")]
    a, b = directories[rng.integers(len(directories))]
    return {f"{a}a.parquet": first, f"{b}b.parquet": second} | (
        {"README.md": "Notes"} if rng.random() < 0.2 else {}
    )


def test_randomized_table_layouts_give_the_clean_lists(shortlist, engine, tmp_path):
    """Every generated input is unambiguous, so a rejection fails the test."""
    numeric_forms = [
        lambda ids, dtype=dtype: ids.astype(dtype) for dtype in ("int64", "int32", float, "uint64")
    ]
    expected = compute_expected_lists({"users": USERS, "items": ITEMS, "exclude": SEEN}, match=False)
    for seed in range(30 if engine == "local" else 4):
        rng = np.random.default_rng(seed)
        directory = tmp_path / str(seed)
        format_id = ("{}", "{:05d}")[seed % 2].format  # Two text columns must agree on the spelling.
        id_forms = [
            *numeric_forms,
            lambda ids, format_id=format_id: ids.map(format_id),
            lambda ids, format_id=format_id: ids.map(format_id).astype("category"),
        ]
        names = {
            "user_id": rng.choice(["user_id", "userId", "User ID", "customer_id", "member", "user_idx"]),
            "item_id": rng.choice(["item_id", "movieId", "ITEM", "article_id", "sku", "item_idx"]),
            "vector": rng.choice(["vector", "features", "e"]),
        }
        # No convention marks `member` as an id.
        arguments = ["--user-id-column", "member"] if names["user_id"] == "member" else []
        for role, table in {"users": USERS, "items": ITEMS, "exclude": SEEN}.items():
            uses_plain_id = role == "items" and rng.random() < 0.3
            table_names = names | ({"item_id": "id"} if uses_plain_id else {})
            write_content(randomize_layout(table, table_names, id_forms, rng), directory / role)
            arguments += [f"--{role}", directory / role]
        result = shortlist("run", *arguments, "--k", 3, "--output", directory / "top")
        assert result.status == 0, (seed, result.err)
        # Ids that became text break ties as text, so the scores and the unseen items are what is compared.
        actual = {
            int(user): [(int(item), score) for item, score in top]
            for user, top in read_published_lists(directory / "top").items()
        }
        assert {user: [score for _, score in top] for user, top in actual.items()} == {
            user: [score for _, score in top] for user, top in expected.items()
        }, seed
        for user, top in actual.items():
            assert all(
                USER_VECTORS[user - 1].astype(float) @ ITEM_VECTORS[item - 1] == score for item, score in top
            ), seed
            assert not {item for item, _ in top} & {*SEEN.item_id[SEEN.user_id == user]}, seed


@pytest.mark.parametrize(
    ("ids", "phrase"),
    [
        (np.arange(60) + 0.5, "neither whole numbers nor text"),
        (np.arange(60) * 4.0 + 2**53, "a float cannot tell ids apart"),
        (np.arange(60).astype("datetime64[s]"), "must hold whole numbers or text"),
        ([uuid.UUID(int=2**127 + n).bytes for n in range(60)], "neither whole numbers nor text"),
    ],
    ids=["fractions", "inexact", "times", "bytes"],
)
def test_invalid_id_column_is_rejected(shortlist, tmp_path, ids, phrase):
    write_content({"users": USERS, "items": TITLED.assign(item_id=ids)}, tmp_path)
    result = shortlist(
        "run", "--users", tmp_path / "users", "--items", tmp_path / "items", "--output", tmp_path / "top"
    )
    assert_input_error(result, "'item_id'", phrase)


@pytest.mark.parametrize("names", [("user_id", "item_id"), ("id", "id")])
def test_swapped_user_and_item_roles(shortlist, tmp_path, names):
    """The item table is given as `--users`. With plain `id` columns, only the log's values show that."""
    user_table, item_table = (
        USERS.rename(columns={"user_id": names[0]}),
        ITEMS.rename(columns={"item_id": names[1]}),
    )
    write_content({"people": user_table, "films": item_table, "seen": SEEN}, tmp_path)
    tables = ["--users", tmp_path / "films", "--items", tmp_path / "people", "--exclude", tmp_path / "seen"]
    result = shortlist("run", *tables, "--output", tmp_path / "top", "--summary", tmp_path / "summary.json")
    if names[0] == "id":
        assert_input_error(result, "'user_id' holds ids of the items", "--exclude-user-column")
        return
    seen = SEEN.groupby("item_id").user_id.agg(set).to_dict()
    assert_same(
        read_published_lists(tmp_path / "top"),
        search_brute_force(*map(pa.Table.from_pandas, (item_table, user_table)), 10, seen=seen),
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["columns"]["exclude"] == {"user": "item_id", "item": "user_id"}
    assert "exclude: item_id, user_id" in " ".join(result.out.split())


def test_ambiguous_exclusion_id_columns_are_rejected(shortlist, tmp_path):
    plain = {"user_id": "id", "item_id": "id"}
    log = SEEN.assign(user_idx=31 - SEEN.user_id)
    write_content(
        {"users": USERS.rename(columns=plain), "items": ITEMS.rename(columns=plain), "exclude": log}, tmp_path
    )
    tables = [part for role in ("users", "items", "exclude") for part in (f"--{role}", tmp_path / role)]
    assert_input_error(shortlist("run", *tables, "--output", tmp_path / "top"), "'user_id', 'user_idx'")


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_narrow_vectors_keep_their_dtype(shortlist, tmp_path, dtype):
    items = ITEMS.assign(vector=list((ITEM_VECTORS * 8).astype(dtype)))
    write_content({"users": USERS, "items": items}, tmp_path)
    assert not shortlist("build-index", "--items", tmp_path / "items", "--index", tmp_path / "index").status
    assert (
        sum(map(len, pd.read_parquet(tmp_path / "index/v1/buckets").vectors))
        == ITEM_VECTORS.size * np.dtype(dtype).itemsize
    )
    tables = ["--users", tmp_path / "users", "--index", tmp_path / "index", "--output", tmp_path / "top"]
    assert not shortlist("recommend", *tables, "--k", 3).status
    assert_same(
        read_published_lists(tmp_path / "top"),
        compute_expected_lists({"users": USERS, "items": items}, match=False),
    )
