"""`--…-where` and `--as-of`, and conditions that must mean the same on both engines."""

import json
import os
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

from pipeline.oracle import (
    assert_input_error,
    assert_same,
    generate_vectors,
    make_pair_table,
    make_vector_table,
    read_published_lists,
    search_brute_force,
)
from shortlist.dataflow.frame import collect_table
from shortlist.engines.local.engine import LocalEngine
from shortlist.errors import InputError, SparkRequiredError
from shortlist.inputs.tables import open_table

DAYS = [date(2031, 5, 3), date(2031, 5, 4)]


@pytest.fixture
def tables_by_day(rng):
    """The input tables of each date."""
    return {
        role: [
            make_vector_table(range(count), generate_vectors(rng, count, 4), dt=[day] * count) for day in DAYS
        ]
        for role, count in (("users", 20), ("items", 90))
    } | {
        "exclude": [
            make_pair_table({1: range(n, 90, 2)}).append_column("dt", [[day] * 45])
            for n, day in enumerate(DAYS)
        ]
    }


@pytest.mark.parametrize("format", ["parquet", "delta"])
def test_a_condition_on_a_partition_reads_only_that_partition(shortlist, tables_by_day, tmp_path, format):
    for role, tables in tables_by_day.items():
        if format == "delta":
            write_deltalake(tmp_path / role, pa.concat_tables(tables), partition_by="dt")
        else:
            pq.write_to_dataset(pa.concat_tables(tables), tmp_path / role, ["dt"])
    run = [
        "run",
        *(part for role in tables_by_day for part in (f"--{role}", tmp_path / role)),
        "--output",
        tmp_path / "top",
    ]
    assert_input_error(shortlist(*run), "Ids are repeated", "--items-where")

    for file in tmp_path.glob("*/dt=2031-05-03/*"):
        file.write_bytes(b"PAR1 and then nothing of use")
    where = [part for role in tables_by_day for part in (f"--{role}-where", "dt = '2031-05-04' AND 1 < 2")]
    assert not shortlist(*run, *where).status
    assert_same(
        read_published_lists(tmp_path / "top"),
        search_brute_force(
            tables_by_day["users"][1], tables_by_day["items"][1], 10, seen={1: range(1, 90, 2)}
        ),
    )
    assert_input_error(
        shortlist(*run, *where[2:], "--users-where", "dt > '2040-01-01'"), "No row of the users table"
    )


def test_as_of_reads_an_earlier_delta_version(shortlist, tables_by_day, parquet, tmp_path):
    for version, day in enumerate(DAYS):
        write_deltalake(tmp_path / "users", tables_by_day["users"][version], mode="overwrite")
        os.utime(
            tmp_path / f"users/_delta_log/{version:020}.json",
            (datetime(*day.timetuple()[:3], 2, tzinfo=UTC).timestamp(),) * 2,
        )
    items = parquet("items", tables_by_day["items"][0])
    run = [
        "run",
        "--items",
        items,
        "--output",
        tmp_path / "top",
        "--summary",
        tmp_path / "summary.json",
        "--users",
    ]
    for time, version in (("2031-05-04T03:00+02:00", 0), ("2040-01-01", 1)):
        # The two versions hold unrelated vectors.
        assert not shortlist(*run, tmp_path / "users", "--as-of", time, "--min-agreement", 0).status
        assert_same(
            read_published_lists(tmp_path / "top"),
            search_brute_force(tables_by_day["users"][version], tables_by_day["items"][0], 10),
        )
        assert json.loads((tmp_path / "summary.json").read_text())["inputs"]["users"]["version"] == version
    assert_input_error(
        shortlist(*run, tmp_path / "users", "--as-of", "2031-05-03"), "before the earliest version"
    )
    assert_input_error(shortlist(*run, items, "--as-of", "2040-01-01"), "would do nothing")


ROWS = pa.table(
    {
        "n": range(6),
        "small": pa.array([-7, -1, 0, 100, 127, None], pa.int8()),
        "single": pa.array([0.1, -0.0, float("nan"), 2.5, 1e10, None], pa.float32()),
        "f": pa.array([0.1, 0.7, 0.3, 0.9, 0.6, None], pa.float32()),
        "g": pa.array([0.9, 0.3, 0.7, 0.1, 0.3, 1], pa.float32()),
        "money": [Decimal("1.50"), Decimal("0.10"), Decimal("-2.00"), Decimal("100.00"), None, None],
        "Some text": ["a", "A", "é%", "", "2031-05-04", None],
        "flag": [True, False, None, True, False, None],
        "day": [*DAYS, date(1999, 1, 1), date(2999, 1, 1), None, None],
        "instant": pa.array(
            [datetime(2031, 5, 4, hour) for hour in range(0, 24, 4)], pa.timestamp("us", "UTC")
        ),
        "clock": [datetime(2031, 5, 3 + n % 2, 4 * n) for n in range(6)],
        "tags": [["a"], ["a", "b"], [], ["b", None], None, [None]],
    }
)
LOCAL_CONDITIONS = [
    "flag",
    "NOT flag",
    "flag IS NULL OR small < 0",
    "flag IS NOT TRUE",
    "(flag AND n > 0) OR NOT (small = 0)",
    "flag = false",
    "small + 100 > 200",
    "-small * 2 >= 2",
    "abs(small) - 1 == 0",
    "small % 3 = -1",
    "small <=> NULL",
    "small != 0",
    "small BETWEEN -1 AND 100",
    "small NOT IN (0, NULL)",
    "small IN (0, 100.0)",
    "coalesce(small, 5) = 5",
    "small > 99.5",
    "single = 0.1",
    "single > 0.1",
    "single = 0",
    "single > 1e9",
    "single < small",
    "f + g >= 1",
    "f + g = 1",
    "(f + g) * -coalesce(g, f) + g = 0",
    "f + g + 0.5 >= 1.5",
    "money = 1.5",
    "money * 2 > single",
    "`some TEXT` = 'a'",
    '`Some text` > "B"',
    "`Some text` LIKE '_%'",
    "`Some text` NOT LIKE 'a'",
    "length(`Some text`) = 2",
    "`Some text` IN ('', '2031-05-04')",
    "day = '2031-05-04'",
    "day >= DATE '2031-05-04'",
    "day < current_date()",
    "day BETWEEN '2031-05-01' AND '2031-05-03'",
    "instant < '2031-05-04 09:00:00'",
    "instant >= '2031-05-04'",
    "clock > day",
    "clock <= DATE '2031-05-04'",
    "array_contains(tags, 'b')",
    "array_contains(tags, 'a') OR flag",
    "tags IS NULL",
]
SPARK_ONLY_CONDITIONS = [
    "tags[0] = 'a'",
    "cast(single AS int) = 2",
    "NOT array_contains(tags, 'a')",
    "small / 0 > 1",
    "`Some text` = 1",
    "`Some text` LIKE 'é\\\\%'",
    "upper(`Some text`) = 'A'",
    "exists(tags, t -> t = 'a')",
    "flag = 1",
    "n",
    "rand() < 2",
]


def filter_locally(condition):
    frame = LocalEngine().create_frame(ROWS.to_batches(), ROWS.schema)
    return sorted(collect_table(frame.where(condition, InputError))["n"].to_pylist())


def test_local_conditions_match_spark(to_spark):
    rows = (
        to_spark(ROWS)
        .selectExpr("n", *(f"coalesce({text}, false) AS c{n}" for n, text in enumerate(LOCAL_CONDITIONS)))
        .collect()
    )
    expected = {
        text: sorted(row.n for row in rows if row[f"c{n}"]) for n, text in enumerate(LOCAL_CONDITIONS)
    }
    assert {text: filter_locally(text) for text in LOCAL_CONDITIONS} == expected


@pytest.mark.parametrize("condition", SPARK_ONLY_CONDITIONS)
def test_unsupported_condition_requires_spark(condition):
    with pytest.raises(SparkRequiredError):
        filter_locally(condition)


def test_float32_sums_are_rounded_to_float32():
    assert filter_locally("f + g >= 1") == [0, 1, 2, 3]


def test_conditions_ignore_the_machine_time_zone(parquet):
    script = """
import sys, pyarrow.parquet as pq
from shortlist.engines.local.conditions import create_row_filter
(batch,) = pq.read_table(sys.argv[1]).to_batches()
print(create_row_filter("instant < '2031-05-04 09:00:00'", batch.schema, ValueError)(batch)["n"].to_pylist())
"""
    command = [sys.executable, "-c", script, parquet("rows", ROWS)]
    assert subprocess.check_output(command, env=os.environ | {"TZ": "Asia/Tokyo"}, text=True) == "[0, 1, 2]\n"


def select_ids(engine, path, condition):
    filtered = open_table(engine, str(path), "items").where(engine, condition, "the condition")
    return sorted(collect_table(filtered.scan({"id": "id"}))["id"].to_pylist())


def test_partition_pruning_preserves_the_result(runner, tmp_path):
    rows = pa.table({"id": range(4), "s": ["men's", "mens", "kids", "men's"], "size": [1, 2, 3, 4]})
    pq.write_to_dataset(rows, tmp_path / "items", ["s"])
    expected = {
        "s IN ('men''s')": [0, 3],
        r"(s = 'men\'s' AND size > 1)": [3],
        "size BETWEEN 2 AND 4 AND s BETWEEN 'l' AND 'n' AND s <> ''": [1, 3],
        "s = 'kids' AND size = 3 OR s = 'mens'": [1, 2],
    }
    assert {text: select_ids(runner, tmp_path / "items", text) for text in expected} == expected


def test_int96_timestamps_cover_the_year_9999(runner, tmp_path):
    rows = pa.table({"id": [1, 2], "valid_to": [datetime(9999, 12, 31), datetime(2001, 1, 1)]})
    pq.write_table(rows, tmp_path / "items", use_deprecated_int96_timestamps=True, store_schema=False)
    assert select_ids(runner, tmp_path / "items", "valid_to > current_date") == [1]


def test_text_operands_are_converted_by_role(runner, tmp_path):
    (tmp_path / "items.csv").write_text(
        "id;price;stocked;added;zip;version;batch;total;active\n"
        "1;9,5;yes;2031/5/4;10115;1.10;2031-05-04;1.250,5;1\n"
        "2;120;NO;2031-05-06 10:00:00+02:00;20095;1.1;manual;1,250.5;0\n"
        "3;;;;;;;1 250;0\n"
    )
    expected = {
        "price < 100 AND stocked": [1],
        "total > 1250 AND NOT active": [2],
        "NOT stocked OR price IS NULL": [2, 3],
        "added = '2031-05-04' AND batch = '2031-05-04'": [1],
        "added BETWEEN '2031-05-05' AND '2031-05-06 08:00:00'": [2],
        "zip IN ('10115', 'SW1') OR version = '1.1'": [1, 2],
        "version = '1.10' AND id LIKE '1%'": [1],
    }
    assert {text: select_ids(runner, tmp_path / "items.csv", text) for text in expected} == expected
