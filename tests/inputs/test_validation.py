"""An invalid table raises an error that names the table, the row count, example ids and the remedy."""

from math import inf, nan

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shortlist.columnar.arrays import as_lists
from shortlist.dataflow.frame import collect_table
from shortlist.errors import InputError, render_flags
from shortlist.inputs.embeddings import open_embeddings
from shortlist.inputs.tables import open_table
from shortlist.options import RunOptions

VALID_ROWS = [(f"good{number}", [1.0, number]) for number in range(11)]
INVALID_ROWS = {
    "null id": (None, [1.0, 2.0]),
    "null vector": ("a", None),
    "empty vector": ("b", []),
    "null value": ("c", [1.0, None]),
    "NaN value": ("d", [nan, None]),
    "infinite value": ("e", [-inf, 0.0]),
    "value beyond 1e+100": ("f", [1e101, 0.0]),
    "length other than 2": ("g", [1.0, 2.0, 3.0]),
}


def open_and_validate(engine, path, role="user", dimension=None, **options):
    embeddings = open_embeddings(open_table(engine, str(path), f"{role}s"), role, RunOptions(**options))
    embeddings.compute_profile(100)
    embeddings.require_dimension(dimension or embeddings.dimension)
    embeddings.validate_rows()
    return embeddings


@pytest.fixture
def read_rows(runner, tmp_path):
    def read_vector_rows(rows, dimension=None, number=pa.float64(), **options):  # noqa: B008
        schema = pa.schema([("id", pa.string()), ("vector", pa.list_(number))])
        pq.write_table(
            pa.Table.from_pylist([{"id": i, "vector": v} for i, v in rows], schema), tmp_path / "users"
        )
        return open_and_validate(runner, tmp_path / "users", "user", dimension, **options)

    return read_vector_rows


def get_error_message(call, *arguments, **keywords):
    with pytest.raises(InputError) as caught:
        call(*arguments, **keywords)
    assert "\tat " not in str(caught.value)
    return render_flags(caught.value.template)


def test_invalid_rows_stop_the_run(read_rows):
    text = get_error_message(read_rows, [*INVALID_ROWS.values(), *VALID_ROWS], max_invalid=0.42)
    assert "8 of the 19 rows in the users table" in text
    assert all(f"{reason}: 1" in text for reason in INVALID_ROWS)
    assert "a (null vector), b (empty vector)" in text
    assert "--max-invalid 0.422" in text


def test_invalid_rows_are_skipped_with_their_reasons(read_rows):
    embeddings = read_rows([*INVALID_ROWS.values(), *VALID_ROWS], max_invalid=0.422)
    assert (embeddings.valid_row_count, embeddings.dimension, embeddings.rejected_counts) == (
        11,
        2,
        dict.fromkeys(INVALID_ROWS, 1),
    )
    rejects = {tuple(row.values()) for row in collect_table(embeddings.scan_rejects()).to_pylist()}
    assert rejects == {("users", i, reason) for reason, (i, _) in INVALID_ROWS.items()}
    assert sorted(embeddings.get_sample_vectors().tolist()) == [vector for _, vector in VALID_ROWS]


def test_float32_validation_does_not_overflow(read_rows):
    names = ("null value", "NaN value", "infinite value")
    rows = [INVALID_ROWS[name] for name in names] + [("large", [3e38, -3e38]), ("small", [0.0, 1.0])]
    embeddings = read_rows(rows, number=pa.float32(), max_invalid=1)
    assert (embeddings.valid_row_count, embeddings.rejected_counts) == (2, dict.fromkeys(names, 1))


def test_a_table_with_no_valid_row_is_rejected_at_any_max_invalid(read_rows):
    assert "1 of the 1 rows" in get_error_message(read_rows, [("a", [inf])], max_invalid=1)


@pytest.mark.parametrize("duplicate_vector", [[0.0, 0.0], [nan, 0.0]])
@pytest.mark.parametrize("in_memory", [1 << 20, 4])
def test_duplicate_id_is_rejected(read_rows, monkeypatch, duplicate_vector, in_memory):
    monkeypatch.setattr("shortlist.engines.local.sql.MAX_HASHES_IN_MEMORY", in_memory)
    monkeypatch.setattr("shortlist.storage.formats.readers._compute_batch_size", lambda values: 3)
    assert "(1 in all), such as good3 (2 times)" in get_error_message(
        read_rows, [*VALID_ROWS, ("good3", duplicate_vector)], max_invalid=1
    )


def test_dimension_mismatch_is_rejected(read_rows):
    assert "dimension 2, but the items have dimension 3" in get_error_message(
        read_rows, VALID_ROWS, 3, max_invalid=1
    )


def test_dimension_above_the_limit_is_rejected(read_rows):
    assert "4,097, past the limit of 4,096" in get_error_message(read_rows, [("a", [0.0] * 4097)])


def test_empty_table_is_rejected(read_rows):
    assert "no rows in the users table" in get_error_message(read_rows, [])


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"a": 1, "b": "x", "v": [1.0]}, {}, "any of 'a', 'b'. Name it with --user-id-column"),
        ({"a": 1.0, "title": "x", "v": [1.0]}, {}, "any of 'a', 'title'"),
        ({"id": 1, "v": [1.0], "w": [1.0]}, {}, "any of 'v', 'w'. Name it with --user-vector-column"),
        ({"id": 1, "embedding": [1], "w": [1.0]}, {}, "any of 'embedding', 'w'"),
        ({"price": 0.5, "v": [1.0]}, {}, "no user id column"),
        ({"id": 1, "v": "words"}, {}, "Its columns are id (bigint), v (string)"),
        ({"id": 1, "v": ["a"]}, {"user_vector_column": "v"}, "is array<string>, but must"),
        ({"id": 1, "v": [1.0]}, {"user_id_column": "uid"}, "--user-id-column names 'uid'"),
        ({"id": 1, "x0": 0.5, "x1": 0.5, "x3": 0.5}, {}, "jump from 'x1' to 'x3'"),
    ],
)
@pytest.mark.only("local")
def test_column_selection_errors(runner, tmp_path, columns, options, expected):
    pq.write_table(pa.Table.from_pylist([columns]), tmp_path / "users")
    assert expected in get_error_message(open_and_validate, runner, tmp_path / "users", **options)


def write_vectors(path, vectors):
    pq.write_table(pa.table({"id": [1, 2], "embedding": as_lists(vectors)}), path)


def write_truncated_file(path):
    path.mkdir()
    write_vectors(path / "a.parquet", np.ones((2, 2)))
    (path / "b.parquet").write_bytes((path / "a.parquet").read_bytes()[:-20])


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda path: None, "there is nothing at"),
        (lambda path: path.mkdir(), "no data files"),
        (lambda path: path.write_text('id,embedding\n1,"[0.5, 1.0]"\n'), "nor named .csv"),
        (lambda path: (path / "_delta_log").mkdir(parents=True), "Nothing has been committed"),
        (write_truncated_file, "b.parquet"),
    ],
)
def test_unreadable_files_are_rejected(runner, tmp_path, write, expected):
    write(tmp_path / "items")
    text = get_error_message(open_and_validate, runner, tmp_path / "items", "item")
    assert expected in text
    assert "the items table" in text


@pytest.mark.only("spark")
@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("table:absent.items", "in the catalog"),
        ("table:a; DROP TABLE b", "not a table name"),
        ("nowhere:///items", "connector"),
    ],
)
def test_invalid_addresses_are_rejected(runner, address, expected):
    assert expected in get_error_message(open_table, runner, address, "items")
