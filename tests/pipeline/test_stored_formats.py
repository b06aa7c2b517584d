"""Indexes that earlier commits saved must load with all of their data.

`data/format-N` holds the items, and the indexes that `save_fixtures` made of them while N was the format.
`data/published-*` holds what that release wrote from the two tables beside it. Never regenerate them. For a
new format, run this file as a program, with `tests` on the PYTHONPATH.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from pipeline.oracle import (
    assert_input_error,
    assert_same,
    compute_mean_recall,
    generate_vectors,
    get_lists_by_user,
    make_vector_table,
    search_brute_force,
)
from shortlist import Index
from shortlist.dataflow.frame import collect_table
from shortlist.indexing.store import FORMAT_VERSION
from shortlist.inputs.tables import open_table

DATA = Path(__file__).with_name("data")
BUILDS = {"parquet": {"metric": "dot", "buckets": "cells"}, "delta": {"metric": "cosine", "buckets": "klsh"}}


def describe_stored_format(version_directory):
    """The names in an index version that a reader depends on."""
    return (
        set(json.loads((version_directory / "manifest.json").read_text())),
        set(np.load(version_directory / "model.npz")),
        [pq.read_table(version_directory / name).schema.names for name in ("buckets", "items")],
    )


@pytest.mark.parametrize("format", BUILDS)
def test_stored_names_change_only_with_the_format_version(tmp_path, format):
    saved = DATA / f"format-{FORMAT_VERSION}"
    Index.build(pq.read_table(saved / "items.parquet"), **BUILDS[format]).save(tmp_path / "index")
    assert describe_stored_format(tmp_path / "index/v1") == describe_stored_format(saved / format / "v1")


@pytest.mark.parametrize("format", BUILDS)
@pytest.mark.parametrize("saved", sorted(DATA.glob("format-*")), ids=lambda directory: directory.name)
def test_a_saved_index_is_searched_and_updated(session, frame, rng, tmp_path, saved, format):
    items, users = (
        pq.read_table(saved / "items.parquet"),
        make_vector_table(range(200), generate_vectors(rng, 200, 6)),
    )
    truth = search_brute_force(users, items, 10, BUILDS[format]["metric"])
    directory = shutil.copytree(saved / format, tmp_path / "index")
    index = Index.load(session, directory)
    assert_same(get_lists_by_user(index.recommend(frame(users), recall=1)), truth)
    assert (
        compute_mean_recall(
            get_lists_by_user(index.recommend(frame(users), recall=0.9, search="buckets")), truth
        )
        >= 0.9
    )

    # The stored model still gives the stored codes.
    index.update(frame(items), max_drift=100).save(directory)
    before, after = (pq.read_table(directory / version / "items").sort_by("id") for version in ("v1", "v2"))
    assert before["id"].equals(after["id"])
    assert np.mean(before["code"].to_numpy() == after["code"].to_numpy()) > 0.99  # CPUs round differently.


@pytest.fixture
def release_0_1_0(tmp_path, monkeypatch):
    """What version 0.1.0 published and stored, from the two tables beside it."""
    monkeypatch.chdir(shutil.copytree(DATA / "published-0.1.0", tmp_path / "released"))
    return Path.cwd()


@pytest.mark.parametrize("output", ["parquet", "dated-parquet", "dated-delta"])
def test_released_outputs_are_read_guarded_and_replaced(shortlist, release_0_1_0, output):
    dated = ["--run-date", "2031-05-04"] if "dated" in output else []
    run = [
        "recommend",
        "--index",
        release_0_1_0 / "index",
        "--users",
        release_0_1_0 / "users.parquet",
        "--k",
        3,
    ]
    assert not shortlist(*run, "--output", release_0_1_0 / "new").status
    result = shortlist(
        "evaluate", "--recommendations", release_0_1_0 / output, "--baseline", release_0_1_0 / "new", "--k", 3
    )
    assert "Identical lists 1.0000" in " ".join(result.out.split())

    run += ["--output", release_0_1_0 / output, *dated]
    assert_input_error(shortlist(*run, "--users-where", "user_id = 'u1'"), "fewer than the 12")
    assert not shortlist(*run).status


@pytest.fixture
def release_71af3b6(tmp_path):
    return shutil.copytree(DATA / "published-71af3b6", tmp_path / "released")


@pytest.mark.only("local")
@pytest.mark.parametrize("output", ["parquet", "delta", "dated-delta", "jsonl"])
def test_71af3b6_outputs_are_read_guarded_and_replaced(shortlist, runner, release_71af3b6, output):
    users, items = (pq.read_table(release_71af3b6 / f"{name}.parquet") for name in ("users", "items"))

    def read_lists():
        stored = open_table(runner, str(release_71af3b6 / output), "output")
        return get_lists_by_user(collect_table(stored.read(["user_id", "recommendations"])))

    expected = search_brute_force(users, items, 3)
    assert_same(read_lists(), expected)
    arguments = ["recommend", "--index", release_71af3b6 / "index", "--k", 3]
    arguments += ["--users", release_71af3b6 / "users.parquet", "--output", release_71af3b6 / output]
    arguments += ["--run-date", "2031-05-04"] if "dated" in output else []
    assert_input_error(shortlist(*arguments, "--users-where", "user_id = 'u1'"), "fewer than the 12")
    assert not shortlist(*arguments).status
    assert_same(read_lists(), expected)


@pytest.mark.only("local")
@pytest.mark.parametrize("file", ["index/v1/manifest.json", "parquet/_shortlist/contents.json"])
def test_newer_format_versions_are_rejected(shortlist, release_71af3b6, monkeypatch, file):
    monkeypatch.chdir(release_71af3b6)
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"format_version": 99}))
    result = shortlist("recommend", "--index", "index", "--users", "users.parquet", "--output", "parquet")
    assert_input_error(result, "format 99", "Upgrade Shortlist")


def test_stored_data_is_readable_by_the_other_engine(command, spark, parquet, rng, tmp_path):
    items, users = (
        make_vector_table(range(3_000), generate_vectors(rng, 3_000, 6)),
        make_vector_table(range(300), generate_vectors(rng, 300, 6)),
    )
    paths = {"items": parquet("items", items), "users": parquet("users", users)}
    found = []
    for format in ("parquet", "delta"):
        for writer, reader in (("local", "spark"), ("spark", "local")):
            index, output = ["--index", tmp_path / f"{writer}-{format}"], tmp_path / format
            assert not command(
                "build-index", "--items", paths["items"], *index, "--format", format, "--engine", writer
            ).status
            search = ["--search", "buckets", "--recall", 0.7, "--format", format, "--engine", reader]
            assert not command(
                "recommend", "--users", paths["users"], *index, *search, "--output", output
            ).status
            found.append(
                get_lists_by_user(
                    pa.table(DeltaTable(output).scan()) if format == "delta" else pq.read_table(output)
                )
            )
    assert all(lists == found[0] for lists in found)
    assert 0.7 <= compute_mean_recall(found[0], search_brute_force(users, items, 10)) < 1


def save_fixtures():
    directory, rng = DATA / f"format-{FORMAT_VERSION}", np.random.default_rng(1)
    directory.mkdir(parents=True)
    items = make_vector_table([f"item {number}" for number in range(800)], generate_vectors(rng, 800, 6))
    pq.write_table(items, directory / "items.parquet")
    for format, options in BUILDS.items():
        Index.build(items, **options).save(directory / format, format=format)


if __name__ == "__main__":
    save_fixtures()
