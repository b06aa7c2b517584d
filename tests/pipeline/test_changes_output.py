"""`--changes-output`, checked by a loader that applies the changes to a dictionary."""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, QueryBuilder

import shortlist as api
from pipeline.oracle import make_pair_table, make_vector_table
from shortlist.publishing.output import OutputDirectory
from shortlist.workflows.job import Job

local_only = pytest.mark.only("local")


def read_lists(path, run_date=None):
    """Return {id: rows}, reading any output format without the package."""
    if (path / "_delta_log").exists():
        rows = pa.table(
            QueryBuilder().register("t", DeltaTable(path)).execute("SELECT * FROM t").read_all()
        ).to_pylist()
        rows = [row for row in rows if str(row.pop("run_date", None)) == str(run_date)]
    else:
        path = path / f"run_date={run_date}" if run_date else path
        rows = [
            row for file in path.glob("part-*.parquet") for row in pq.ParquetFile(file).read().to_pylist()
        ]
        rows += [
            json.loads(line) for file in path.glob("part-*.json") for line in file.read_text().splitlines()
        ]
    lists = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.get("rank") or 0):
        lists[next(value for name, value in row.items() if name != "change_type")].append(row)
    return dict(lists)


def apply_changes(store, changes):
    """Apply `changes` to `store`, and return {id: change_type}."""
    change_types = {}
    for key, rows in changes.items():
        (change_types[key],) = {row.pop("change_type") for row in rows}
        if change_types[key] == "delete":
            assert [[value for value in row.values() if value is not None] for row in rows] == [[key]]
            store.pop(key, None)
        else:
            store[key] = rows
    return change_types


class Nights:
    """Input tables that change at random, and the command that publishes their lists."""

    def __init__(self, directory, run_command):
        self.directory = directory
        self.run_command = run_command
        self.output = directory / "output"
        self.changes = directory / "changes"
        self.rng = np.random.default_rng(3)
        self.vectors = {
            "users": {f"{number:03}": self.rng.normal(size=4) for number in range(30)},
            "items": {number: self.rng.normal(size=4) for number in range(40)},
        }
        self.next_number = 100
        self.write_tables()

    def change_tables(self):
        for role, vectors in self.vectors.items():
            deleted, changed = (list(vectors)[index] for index in self.rng.choice(len(vectors), 2, False))
            del vectors[deleted]
            vectors[changed] = self.rng.normal(size=4)
            vectors[str(self.next_number) if role == "users" else self.next_number] = self.rng.normal(size=4)
        self.next_number += 1
        self.write_tables()

    def write_tables(self):
        for role, vectors in self.vectors.items():
            pq.write_table(
                make_vector_table(list(vectors), list(vectors.values())), self.directory / f"{role}.parquet"
            )

    def run(self, *options, has_changes=True):
        paths = [f"--{role}={self.directory / role}.parquet" for role in self.vectors]
        paths += [f"--output={self.output}", f"--summary={self.directory / 'summary.json'}"]
        paths += [f"--changes-output={self.changes}"] * has_changes
        return self.run_command("run", *paths, "--k", 3, "--recall", 1, *options)

    def publish(self, *options, has_changes=True):
        result = self.run(*options, has_changes=has_changes)
        assert result.status == 0, result.err
        return json.loads((self.directory / "summary.json").read_text())


@pytest.fixture
def nights(tmp_path, shortlist):
    return Nights(tmp_path, shortlist)


def check_nights(nights, format, layout, is_dated, night_count, flags=()):
    store = {}
    loaded_id = None
    for night in range(1, night_count + 1):
        run_date = f"2031-05-0{night}" if is_dated else None
        options = ["--format", format, "--layout", layout, *(["--run-date", run_date] if is_dated else [])]
        details = nights.publish(*options, *flags)["changes_output"]
        lists = read_lists(nights.output, run_date)
        expected = dict.fromkeys(store.keys() - lists.keys(), "delete") | {
            key: "update" if key in store else "insert" for key in lists if lists[key] != store.get(key)
        }
        assert apply_changes(store, read_lists(nights.changes, run_date)) == expected
        assert store == lists
        for name, change_type in {"inserted": "insert", "updated": "update", "deleted": "delete"}.items():
            assert details[name] == list(expected.values()).count(change_type)
        assert details["base_ids"] == [loaded_id]
        loaded_id = details["id"]
        if night == 2:
            assert len(set(expected.values())) == 3
            assert len(expected) < len(lists)
        if night != 3:  # The fourth night has no changes.
            nights.change_tables()


@local_only
@pytest.mark.parametrize(("layout", "is_dated"), [("nested", True), ("long", False)])
@pytest.mark.parametrize("format", ["parquet", "jsonl", "delta"])
def test_applying_changes_gives_the_new_output(nights, format, layout, is_dated):
    check_nights(nights, format, layout, is_dated, night_count=5 if format == "parquet" else 4)


@local_only
def test_applying_changes_of_incremental_runs_gives_the_new_output(nights):
    check_nights(nights, "parquet", "nested", is_dated=False, night_count=4, flags=["--incremental"])


@pytest.mark.only("spark")
@pytest.mark.parametrize(("format", "layout"), [("parquet", "long"), ("jsonl", "nested")])
def test_applying_changes_gives_the_new_output_on_spark(nights, format, layout):
    check_nights(nights, format, layout, is_dated=format == "jsonl", night_count=2)


@local_only
@pytest.mark.parametrize(
    ("step", "is_dated", "has_loaded"),
    [
        ("changes", False, False),
        ("output", False, True),
        ("output", True, True),
        ("summary", False, False),
        ("summary", True, True),
    ],
)
def test_failure_at_any_step_loses_no_change(nights, monkeypatch, step, is_dated, has_loaded):
    first_date, run_date = ("2031-05-01", "2031-05-02") if is_dated else (None, None)
    date_options = ["--run-date", run_date] if is_dated else []
    loaded_id = nights.publish(*(["--run-date", first_date] if is_dated else []))["changes_output"]["id"]
    store = read_lists(nights.output, first_date)
    original_vectors = {role: dict(vectors) for role, vectors in nights.vectors.items()}
    nights.change_tables()

    target, name = (Job, "write_summary") if step == "summary" else (OutputDirectory, "commit")
    original = getattr(target, name)

    def fail_at_step(self, *arguments):
        if step == "summary" or self.location.name == step:
            raise OSError("injected fault")
        return original(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(target, name, fail_at_step)
        assert nights.run(*date_options).status != 0
    if has_loaded:
        apply_changes(store, read_lists(nights.changes, run_date))
        nights.vectors = original_vectors  # The retry must undo what was loaded.
        nights.write_tables()
    assert loaded_id in nights.publish(*date_options)["changes_output"]["base_ids"]
    apply_changes(store, read_lists(nights.changes, run_date))
    assert store == read_lists(nights.output, run_date)


@local_only
def test_rerun_of_a_date_keeps_its_changes(nights):
    nights.publish("--run-date", "2031-05-01")
    nights.change_tables()
    nights.publish("--run-date", "2031-05-02")
    expected = read_lists(nights.changes, "2031-05-02")
    nights.publish("--run-date", "2031-05-02")
    assert read_lists(nights.changes, "2031-05-02") == expected != {}


@local_only
def test_run_without_changes_breaks_the_sequence_with_a_warning(nights):
    nights.publish()
    nights.change_tables()
    nights.publish(has_changes=False)
    summary = nights.publish()
    assert summary["changes_output"]["base_ids"] == []
    assert any("Load the whole output" in warning for warning in summary["warnings"])
    assert nights.publish()["changes_output"]["base_ids"] == [summary["changes_output"]["id"]]


@local_only
def test_rejected_run_publishes_no_changes(nights):
    nights.publish()
    expected = read_lists(nights.changes)
    nights.change_tables()
    assert nights.run("--require", "users < 0").status == 2
    assert read_lists(nights.changes) == expected


@local_only
def test_new_layout_updates_every_list(nights):
    nights.publish("--format", "jsonl")
    store = read_lists(nights.output)
    nights.publish("--layout", "long")
    assert set(apply_changes(store, read_lists(nights.changes)).values()) == {"update"}
    assert store == read_lists(nights.output)


@local_only
@pytest.mark.parametrize(
    "path",
    ["output", "output/changes", "users.parquet", "summary.json", "foreign", "other-output", "table:a.b"],
)
def test_unsafe_changes_path_is_rejected(nights, path):
    directory = nights.directory
    (directory / "foreign").mkdir()
    (directory / "foreign/notes.txt").write_text("keep")
    nights.publish(has_changes=False)
    nights.output.rename(directory / "other-output")
    expected = {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}
    nights.changes = path if path.startswith("table:") else directory / path
    result = nights.run()
    assert result.status == 2
    assert "--changes-output" in result.err or "--summary" in result.err
    assert {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()} == expected


@local_only
def test_changes_keep_permissions_and_are_not_replaced_by_an_output(nights):
    nights.publish()
    nights.changes.chmod(0o700)
    nights.publish()
    assert nights.changes.stat().st_mode & 0o777 == 0o700
    nights.output = nights.changes
    assert nights.run("--max-shrink", 1, has_changes=False).status == 2


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_change_in_a_copied_column_of_any_type_is_an_update(tmp_path, format):
    values = {
        "text": ("a", "b"),
        "missing": ("", None),
        "number": (float("nan"), 0.1),
        "flag": (True, False),
        "blob": (b"\xff\x00", b"\xfe"),
        "day": (date(2031, 5, 4), date(2031, 5, 5)),
        "time": (datetime(2031, 5, 4, tzinfo=UTC), datetime(2031, 5, 4, 0, 0, 0, 1, UTC)),
        "price": (Decimal("1.10"), Decimal("1.20")),
        "tags": ([1, 2], [2, 1]),
    }
    user_ids = range(len(values) + 1)
    rng = np.random.default_rng(0)
    items = make_vector_table(range(20), rng.normal(size=(20, 4)))
    vectors = rng.normal(size=(len(user_ids), 4))
    store = {}
    for is_changed in (False, True):
        columns = {
            name: pa.array([pair[is_changed and user == index] for user in user_ids])
            for index, (name, pair) in enumerate(values.items())
        }
        paths = {"output": tmp_path / "output", "changes_output": tmp_path / "changes"}
        users = make_vector_table(user_ids, vectors, **columns)
        api.recommend(users=users, items=items, k=2, user_columns=list(values), format=format, **paths)
        change_types = apply_changes(store, read_lists(tmp_path / "changes"))
    assert change_types == dict.fromkeys(range(len(values)), "update")
    assert repr(sorted(store.items())) == repr(sorted(read_lists(tmp_path / "output").items()))


def test_overlapping_runs_form_a_sequence(tmp_path):
    rng = np.random.default_rng(0)
    items = make_vector_table(range(20), rng.normal(size=(20, 4)))
    users = make_vector_table(range(10), rng.normal(size=(10, 4)))
    paths = {"output": tmp_path / "output", "changes_output": tmp_path / "changes"}

    def publish(user):
        run = api.Index.build(items).run(users, k=2, exclude=make_pair_table({user: range(15)}), **paths)
        return run.summary()["changes_output"]

    with ThreadPoolExecutor(2) as pool:
        first, second = sorted(
            pool.map(publish, [0, 1]), key=lambda details: len(details["base_ids"][0] or "")
        )
    assert first["base_ids"] == [None]
    assert second["base_ids"][0] == first["id"]


def test_similar_items_changes(tmp_path, command):
    nights = Nights(tmp_path, command)
    paths = [f"--index={tmp_path / 'index'}", f"--items={tmp_path / 'items.parquet'}"]
    store = {}
    for _ in range(2):
        assert command("build-index", *paths).status == 0
        outputs = ["--output", nights.output, "--changes-output", nights.changes]
        assert command("similar-items", paths[0], "--k", 2, *outputs).status == 0
        change_types = apply_changes(store, read_lists(nights.changes))
        nights.change_tables()
    assert store == read_lists(nights.output)
    assert len(change_types) < len(store)
    nights.output = tmp_path / "user-lists"
    assert "other than changes by user_id" in " ".join(nights.run().err.split())
