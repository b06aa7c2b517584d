"""The part files that the engines write."""

import json
from math import inf, nan

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shortlist.engines.local.engine import LocalEngine
from shortlist.storage.locations import Location


def read_json_lines(directory):
    lines = (line for file in sorted(directory.glob("part-*")) for line in file.read_bytes().splitlines())
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def test_json_lines_take_any_column_name_and_non_finite_numbers(runner, tmp_path):
    text = {"row": 'NaN, "Infinity\\', "record": "x", "a.b": "y", 'say "NaN"': "z"}
    rows = pa.RecordBatch.from_pylist([text | {"price": nan, "entries": [{"score": inf}, {"score": -inf}]}])
    runner.create_frame([rows], rows.schema).write(Location.local(tmp_path / "top"), "jsonl")
    expected = text | {"price": "NaN", "entries": [{"score": "Infinity"}, {"score": "-Infinity"}]}
    assert read_json_lines(tmp_path / "top") == [expected]


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_part_files_roll_over_without_losing_rows(tmp_path, monkeypatch, format):
    monkeypatch.setattr("shortlist.engines.local.writers._FILE_BYTES", 100)
    rows = pa.table({"id": range(600)})
    LocalEngine(2).create_frame(rows.to_batches(100), rows.schema).write(Location.local(tmp_path), format)
    found = pq.read_table(tmp_path).to_pylist() if format == "parquet" else read_json_lines(tmp_path)
    assert len(list(tmp_path.iterdir())) == 6
    assert sorted(row["id"] for row in found) == list(range(600))
