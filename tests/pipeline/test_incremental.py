"""Incremental runs, compared with full runs on the same tables."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from shortlist import InputError, recommend
from shortlist.incremental import join, reuse, state
from shortlist.ivf.partitioning import build
from shortlist.joins.shard import Shard
from shortlist.storage.locations import Location

DIMENSION = 5
RULES = {
    "none": [],
    "filter": ["--item-filter", "stock > 0", "--item-columns", "stock"],
    "match": ["--match", "market=market"],
    "negated match": ["--match", "blocked!=tags"],
    "cap": ["--cap", 1, "--cap-by", "brand"],
    "overlapping cap": ["--cap", 1, "--cap-by", "tags"],
    "long": ["--layout", "long"],
}


class Tables:
    """Users, items and pairs that change each night. Small integer coordinates make scores tie."""

    def __init__(self, directory, seed=0, text_ids=False, max_vectors=1, user_count=60, item_count=120):
        self.directory = directory
        self.random = np.random.default_rng(seed)
        self.format_id = "id-{}".format if text_ids else int
        self.max_vectors = max_vectors
        self.users = {index: self.create_user() for index in range(user_count)}
        self.items = {index: self.create_item() for index in range(item_count)}
        self.write_tables()

    def draw_vector(self):
        return self.random.integers(-2, 3, DIMENSION).astype(float).tolist()

    def create_user(self):
        vectors = [self.draw_vector() for _ in range(self.random.integers(1, self.max_vectors + 1))]
        if self.random.random() < 0.05:
            vectors = [[0.0] * DIMENSION]
        return {
            "vector": vectors if self.max_vectors > 1 else vectors[0],
            "market": int(self.random.integers(3)),
            "blocked": int(self.random.integers(12)),
            "seen": self.random.integers(0, 120, 4).tolist(),
            "candidates": self.random.integers(0, 120, self.random.integers(1, 30)).tolist(),
        }

    def create_item(self):
        return {
            "vector": self.draw_vector(),
            "market": int(self.random.integers(3)),
            "brand": int(self.random.integers(8)),
            "tags": self.random.integers(0, 12, self.random.integers(1, 3)).tolist(),
            "stock": int(self.random.integers(5)),
        }

    def advance_night(self):
        """In each table, delete a row, add one, and redraw each column of one other row."""
        for rows, create_row in ((self.users, self.create_user), (self.items, self.create_item)):
            del rows[self.random.choice(list(rows))]
            rows[int(self.random.choice(list(set(range(-20, 200)) - set(rows))))] = create_row()
            for column, value in create_row().items():
                rows[self.random.choice(list(rows))][column] = value
        self.write_tables()

    def write_tables(self):
        tables = {}
        for role, rows in (("user", self.users), ("item", self.items)):
            records = [{f"{role}_id": self.format_id(key), **row} for key, row in rows.items()]
            tables[f"{role}s"] = pa.Table.from_pylist(self.random.permutation(records).tolist())
        tables["users"] = tables["users"].drop_columns(["seen", "candidates"])
        for name in ("seen", "candidates"):
            pairs = [(key, item) for key, row in self.users.items() for item in row[name]]
            columns = [list(map(self.format_id, ids)) for ids in zip(*pairs, strict=True)]
            tables[name] = pa.table(columns, names=["user_id", "item_id"])
        tables["popular"] = tables["items"].select(["item_id", "stock"]).rename_columns(["item_id", "score"])
        for name, table in tables.items():
            pq.write_table(table, self.directory / f"{name}.parquet")

    def get_flags(self, **names):
        return [f"--{option}={self.directory / name}.parquet" for option, name in names.items()]

    def get_run_arguments(self):
        inputs = self.get_flags(users="users", items="items")
        return ["run", *inputs, "--item-vector-column", "vector", "--k", 4, "--min-agreement", 0]


def read_rows(path):
    if (path / "_delta_log").exists():
        rows = DeltaTable(path).to_pyarrow_dataset().to_table().to_pylist()
    elif files := list(path.glob("part*.json")):
        rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    else:
        rows = pq.read_table(path).to_pylist()
    return sorted(rows, key=str)


def run_incrementally(execute, directory, *arguments):
    """Publish to `directory / "lists"`, and return the summary."""
    summary = directory / "summary.json"
    result = execute(*arguments, "--output", directory / "lists", "--incremental", "--summary", summary)
    assert result.status == 0, result.err
    return json.loads(summary.read_text())


def compute_expected_rows(command, directory, *arguments):
    shutil.rmtree(directory / "expected", ignore_errors=True)
    outputs = ["--output", directory / "expected", "--summary", directory / "summary-expected.json"]
    result = command(*arguments, *outputs, "--engine", "local")
    assert result.status == 0, result.err
    return read_rows(directory / "expected")


def check_nights(execute, command, tables, arguments, night_count, prepare=lambda: None):
    directory = tables.directory
    for night in range(night_count):
        prepare()
        summary = run_incrementally(execute, directory, *arguments)
        assert read_rows(directory / "lists") == compute_expected_rows(command, directory, *arguments)
        expected = json.loads((directory / "summary-expected.json").read_text())
        for name in ("truncated_lists", "short_lists_by_cause", "cold_users", "excluded_pairs", "rejected"):
            assert summary[name] == expected[name]
        counts = summary["incremental"]
        assert counts["reused"] + counts["merged"] + counts["searched"] == summary["users"]
        assert (counts["reason"] is None and counts["reused"] > 0) == (night > 0), counts
        tables.advance_night()


@pytest.mark.parametrize("seed", range(len(RULES) * 2))
def test_nights_under_random_rules_equal_full_runs(command, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(reuse, "MAX_SEARCHED_USER_SHARE", 1)
    random = np.random.default_rng(seed)
    tables = Tables(tmp_path, seed, text_ids=seed % 3 == 1, max_vectors=1 + 2 * (seed % 4 == 3))
    metric = random.choice(["dot", "cosine", "euclidean"])
    arguments = [*tables.get_run_arguments(), "--metric", metric, *list(RULES.values())[seed % len(RULES)]]
    for flags in (
        tables.get_flags(exclude="seen"),
        tables.get_flags(candidates="candidates"),
        tables.get_flags(fallback="popular"),
        ["--match", "market=market", "--user-columns", "blocked"],
        ["--max-distance", 2] if metric == "euclidean" else ["--min-score", 6 if metric == "dot" else 0.7],
        ["--bias-column", "stock"] if metric == "dot" else [],
        ["--format", random.choice(["jsonl", "delta"])],
    ):
        arguments += flags if random.random() < 0.35 else []
    if seed % 5 == 0:
        monkeypatch.setattr(state, "MAX_LOOKUP_BYTES", 0)
        monkeypatch.setattr(join, "PARTITION_BYTES", 1_000)
    check_nights(command, command, tables, arguments, night_count=5)


def test_partitioned_lists_serve_a_table_with_a_null_id(command, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "MAX_LOOKUP_BYTES", 0)
    monkeypatch.setattr(join, "PARTITION_BYTES", 100)  # Some partitions are empty.
    tables = Tables(tmp_path)

    def append_null_id():
        users = pq.read_table(tmp_path / "users.parquet")
        row = users[:1].set_column(0, "user_id", pa.nulls(1, pa.int64()))
        pq.write_table(pa.concat_tables([users, row]), tmp_path / "users.parquet")

    arguments = [*tables.get_run_arguments(), "--max-invalid", 0.1]
    check_nights(command, command, tables, arguments, 2, append_null_id)


@pytest.mark.only("spark")
def test_nights_on_spark_equal_full_runs(shortlist, command, tmp_path, monkeypatch):
    tables = Tables(tmp_path, text_ids=True)
    arguments = [*tables.get_run_arguments(), *RULES["filter"], *RULES["match"], "--user-columns", "blocked"]
    arguments += tables.get_flags(exclude="seen", fallback="popular")
    limits = iter([0, 0, state.MAX_LOOKUP_BYTES])

    def set_lookup_limit():
        monkeypatch.setattr(state, "MAX_LOOKUP_BYTES", next(limits))

    check_nights(shortlist, command, tables, arguments, 3, set_lookup_limit)


@pytest.mark.parametrize("name", ["recommend", "similar-items"])
def test_nights_from_a_stored_index_equal_full_runs(command, tmp_path, name):
    tables = Tables(tmp_path)
    common = [*tables.get_flags(items="items"), "--index", tmp_path / "index"]
    users = tables.get_flags(users="users") if name == "recommend" else []

    def build_index():
        assert command("build-index", *common, "--item-vector-column", "vector").status == 0

    check_nights(command, command, tables, [name, *common, *users, *RULES["filter"]], 3, build_index)


@pytest.mark.parametrize("name", ["run", "similar-items"])
def test_temporary_index_is_fitted_for_the_searched_queries(command, tmp_path, monkeypatch, name):
    tables = Tables(tmp_path, user_count=120)
    users = tables.get_flags(users="users") if name == "run" else []
    arguments = [name, *users, *tables.get_flags(items="items"), "--item-vector-column", "vector"]
    arguments += ["--metric", "euclidean", "--min-agreement", 0]
    query_counts = []
    fit_and_assign = build.fit_and_assign

    def record_query_count(*values, **options):
        query_counts.append(options["total_users"])
        return fit_and_assign(*values, **options)

    def check_night():
        query_counts.clear()
        with monkeypatch.context() as patch:
            patch.setattr(build, "fit_and_assign", record_query_count)
            counts = run_incrementally(command, tmp_path, *arguments)["incremental"]
        assert read_rows(tmp_path / "lists") == compute_expected_rows(command, tmp_path, *arguments)
        tables.advance_night()
        return counts["searched"]

    assert (check_night(), query_counts) == (120, [120])
    assert (check_night() < 20, query_counts) == (True, [1])
    monkeypatch.setattr(reuse, "SAMPLE_USERS", 0)
    assert check_night() == pytest.approx(query_counts[1], abs=1)
    Tables(tmp_path, seed=1, user_count=120)
    assert (check_night(), query_counts) == (120, [1, 120])


def corrupt_file(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)


def rewrite_stored_scores(directory):
    file = next((directory / "lists").glob("*.parquet"))
    table = pq.read_table(file)
    scores = table["scores"].take(np.arange(len(table))[::-1])
    pq.write_table(table.set_column(table.schema.get_field_index("scores"), "scores", scores), file)


MODIFICATIONS = {
    "no incremental state": lambda output, state: shutil.rmtree(state),
    "damaged items": lambda output, state: corrupt_file(state / "items.parquet"),
    "damaged lists": lambda output, state: rewrite_stored_scores(state),
    "damaged file": lambda output, state: next((state / "lists").glob("*.parquet")).write_bytes(b"PAR1"),
    "damaged manifest": lambda output, state: (state / "manifest.json").write_text("[]"),
    "format 99": lambda output, state: (state / "manifest.json").write_text('{"format_version": 99}'),
    "modified": lambda output, state: corrupt_file(next(output.glob("*.parquet"))),
}


@pytest.mark.parametrize("cause", MODIFICATIONS)
def test_unusable_state_causes_a_full_run(command, tmp_path, cause):
    arguments = Tables(tmp_path).get_run_arguments()
    run_incrementally(command, tmp_path, *arguments)
    expected = read_rows(output := tmp_path / "lists")
    MODIFICATIONS[cause](output, output / "_shortlist" / "incremental")
    counts = run_incrementally(command, tmp_path, *arguments)["incremental"]
    assert ("damaged" if "damaged" in cause else cause) in counts["reason"]
    assert counts["searched"] == 60
    assert read_rows(output) == expected


def test_changed_options_models_and_delta_rows_cause_a_full_run(command, tmp_path):
    arguments = [*Tables(tmp_path).get_run_arguments(), "--format", "delta"]
    arguments += ["--changes-output", tmp_path / "changes"]

    def get_reason(*flags):
        return run_incrementally(command, tmp_path, *arguments, *flags)["incremental"]["reason"]

    assert get_reason() == "There is no previous output."
    assert get_reason() is None
    DeltaTable(tmp_path / "lists").delete("user_id = 3")
    assert "modified" in get_reason()
    Tables(tmp_path, seed=1)
    assert "of the items changed" in get_reason()
    assert get_reason("--metric", "cosine").endswith(": metric.")


def test_cheap_search_stores_no_state(command, tmp_path, monkeypatch):
    monkeypatch.setattr(reuse, "MIN_USERS_FOR_COST_CHECK", 1)
    arguments = Tables(tmp_path).get_run_arguments()
    counts = run_incrementally(command, tmp_path, *arguments)["incremental"]
    assert (counts["searched"], "no state" in counts["reason"]) == (60, True)
    assert read_rows(tmp_path / "lists") == compute_expected_rows(command, tmp_path, *arguments)


@pytest.mark.parametrize("format", ["parquet", "delta"])
def test_backfill_and_retry_leave_the_next_run_correct(command, tmp_path, format):
    tables = Tables(tmp_path)
    arguments = tables.get_run_arguments()
    for day, is_reused in ((2, False), (4, True), (1, False), (3, True), (4, True), (4, True), (5, True)):
        flags = ["--format", format, "--run-date", f"2031-05-0{day}"]
        counts = run_incrementally(command, tmp_path, *arguments, *flags)["incremental"]
        assert (counts["reused"] > 0) == is_reused, counts
        rows = [row for row in read_rows(tmp_path / "lists") if str(row.pop("run_date")) == flags[-1]]
        assert rows == compute_expected_rows(command, tmp_path, *arguments)
        tables.advance_night()


@pytest.mark.parametrize("format", ["parquet", "delta"])
def test_fault_at_each_publishing_step_leaves_the_next_run_correct(command, tmp_path, monkeypatch, format):
    tables = Tables(tmp_path)
    arguments = [*tables.get_run_arguments(), "--format", format]
    steps = []
    fault_index = None

    def instrument_method(method):
        def call_or_fail(location, *values):
            if method.__name__ == "rename" or location.name.endswith((".json", ".parquet", "vacated")):
                steps.append(location.name)
                if len(steps) - 1 == fault_index:
                    raise OSError("Injected fault")
            return method(location, *values)

        return call_or_fail

    for name in ("rename", "write_bytes"):
        monkeypatch.setattr(Location, name, instrument_method(getattr(Location, name)))
    run_incrementally(command, tmp_path, *arguments)
    steps.clear()
    run_incrementally(command, tmp_path, *arguments)
    step_count = len(steps) - 1  # The last is the summary file.
    assert step_count >= 8
    for fault_index in range(step_count):  # noqa: B007
        tables.advance_night()
        steps.clear()
        assert command(*arguments, "--output", tmp_path / "lists", "--incremental").status != 0
        assert run_incrementally(command, tmp_path, *arguments)["incremental"]["reused"] > 0
        assert read_rows(tmp_path / "lists") == compute_expected_rows(command, tmp_path, *arguments)


def test_item_that_becomes_a_zero_vector_leaves_cosine_lists(command, tmp_path):
    tables = Tables(tmp_path)
    arguments = [*tables.get_run_arguments(), "--metric", "cosine"]
    run_incrementally(command, tmp_path, *arguments)
    top_item = run_incrementally(command, tmp_path, *arguments)["top_items"][0]
    tables.items[top_item["item_id"]]["vector"] = [0.0] * DIMENSION
    tables.write_tables()
    counts = run_incrementally(command, tmp_path, *arguments)["incremental"]
    assert (counts["merged"], counts["searched"]) == (top_item["count"], 0)
    assert read_rows(tmp_path / "lists") == compute_expected_rows(command, tmp_path, *arguments)


def test_reused_lists_below_the_recall_target_cause_a_full_run(command, tmp_path, monkeypatch):
    arguments = Tables(tmp_path).get_run_arguments()
    pack = Shard.pack
    with monkeypatch.context() as patch:  # The first run misses true items, as a poor plan would.
        patch.setattr(
            Shard,
            "pack",
            lambda space, vectors, *rest, **options: pack(space, -vectors / 9, *rest, **options),
        )
        run_incrementally(command, tmp_path, *arguments)
    manifest = tmp_path / "lists/_shortlist/incremental/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"is_exact": False}))
    assert "below the target" in run_incrementally(command, tmp_path, *arguments)["incremental"]["reason"]
    assert read_rows(tmp_path / "lists") == compute_expected_rows(command, tmp_path, *arguments)


def test_python_keyword_reuses_lists_and_requires_an_output(tmp_path):
    Tables(tmp_path)
    inputs = [tmp_path / "users.parquet", tmp_path / "items.parquet"]
    options = {"item_vector_column": "vector", "incremental": True}
    for _ in range(2):
        recommend(*inputs, output=tmp_path / "lists", **options)
    summary = json.loads((tmp_path / "lists/_shortlist/summary.json").read_text())
    assert summary["incremental"] == {"reused": 60, "merged": 0, "searched": 0, "reason": None}
    with pytest.raises(InputError, match=r"incremental.*no effect"):
        recommend(*inputs, **options)


def test_list_limit_causes_full_runs_whose_lists_are_not_reused(command, tmp_path):
    arguments = Tables(tmp_path).get_run_arguments()
    limited = [*arguments, "--max-lists-per-item", 3]
    run_incrementally(command, tmp_path, *arguments)
    assert "limit" in run_incrementally(command, tmp_path, *limited)["incremental"]["reason"]
    assert read_rows(tmp_path / "lists") == compute_expected_rows(command, tmp_path, *limited)
    assert "no incremental state" in run_incrementally(command, tmp_path, *arguments)["incremental"]["reason"]
