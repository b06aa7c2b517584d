"""Input tables with a column of every Spark type, and of every Arrow type that Parquet stores."""

import json
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shortlist as api
from pipeline.oracle import (
    assert_same,
    get_lists_by_user,
    make_vector_table,
    read_published_lists,
    search_brute_force,
)

pytestmark = pytest.mark.short

NAIVE_TIME = datetime(2031, 5, 4, 23, 30, 0, 123456)
UTC_TIME = NAIVE_TIME.replace(tzinfo=UTC)
UUID = uuid.UUID(int=7)
USERS = make_vector_table([1, 2], [[1, 0], [0, 1]], "user_id")
ITEMS = make_vector_table([10, 20], [[2, 1], [1, 2]], "item_id")
EXPECTED_LISTS = search_brute_force(USERS, ITEMS, 2)

# Column name: (type, input value), and the output value if it differs.
ARROW_COLUMNS = {
    **{f"{sign}int{bits}": (f"{sign}int{bits}", 100) for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (f"float{bits}", np.float16(1.5), 1.5) for bits in (16, 32, 64)},
    **{name: (name, "é") for name in ("string", "large_string")},
    **{name: (name, b"\xff") for name in ("binary", "large_binary")},
    "null": (pa.null(), None),
    "boolean": (pa.bool_(), True),
    "fixed_binary": (pa.binary(1), b"\xff"),
    "decimal128": (pa.decimal128(20, 2), Decimal("1.25")),
    "decimal256": (pa.decimal256(50, 2), Decimal("1.25"), 1.25),
    "date32": (pa.date32(), date(9999, 12, 31)),
    "date64": (pa.date64(), date(2031, 5, 4)),
    "time32": (pa.time32("ms"), time(3, 4, 5), "03:04:05.000"),
    "time64": (pa.time64("ns"), time(3, 4, 5), "03:04:05.000000000"),
    "timestamp_ms": (pa.timestamp("ms"), datetime(2031, 5, 4)),
    "timestamp_ns": (pa.timestamp("ns"), NAIVE_TIME),
    "timestamp_zoned": (pa.timestamp("us", "Asia/Tokyo"), UTC_TIME),
    "duration": (pa.duration("s"), timedelta(seconds=5), 5),
    "dictionary": (pa.dictionary(pa.int8(), pa.string()), "a"),
    "uuid": (pa.uuid(), UUID.bytes, str(UUID)),
    "list": (pa.list_(pa.timestamp("ns", "UTC")), [UTC_TIME, None]),
    "large_list": (pa.large_list(pa.large_string()), ["a"]),
    "fixed_list": (pa.list_(pa.bool_(), 2), [True, False]),
    "struct": (pa.struct({"a": pa.uint8(), "b": pa.timestamp("us", "UTC")}), {"a": 200, "b": UTC_TIME}),
    "struct_of_null": (pa.struct({"a": pa.null(), "b": pa.int8()}), {"a": None, "b": 1}),
    "map": (pa.map_(pa.string(), pa.float64()), [("a", 1.5)]),
    "map_of_unsigned": (pa.map_(pa.large_string(), pa.uint64()), [("a", 2**63)]),
    "map_of_timestamps": (pa.map_(pa.uint8(), pa.timestamp("ns", "UTC")), [(200, UTC_TIME)]),
}
if int(pa.__version__.partition(".")[0]) >= 21:
    ARROW_COLUMNS |= {
        "string_view": (pa.string_view(), "é"),
        "binary_view": (pa.binary_view(), b"\xff"),
        "decimal32": (pa.decimal32(5, 2), Decimal("1.25")),
        "decimal64": (pa.decimal64(12, 2), Decimal("1.25")),
        "json": (pa.json_(), "{}"),
        "bool8": (pa.bool8(), 1),
    }

TIMESTAMP = "TIMESTAMP '2031-05-04 23:30:00.123456Z'"
POINT_WKB = bytes.fromhex("0101000000000000000000f03f0000000000000040")
# Column name: (SQL expression, output value, first Spark version that has the type).
DELTA_COLUMNS = {
    "boolean": ("true", True, "3.5"),
    **{name: (f"{name}(100)", 100, "3.5") for name in ("tinyint", "smallint", "int", "bigint")},
    **{name: (f"{name}(1.5)", 1.5, "3.5") for name in ("float", "double")},
    "decimal": ("1.25BD", Decimal("1.25"), "3.5"),
    "string": ("'é'", "é", "3.5"),
    "varchar": ("CAST('a' AS VARCHAR(3))", "a", "3.5"),
    "binary": ("X'FF'", b"\xff", "3.5"),
    "date": ("DATE '9999-12-31'", date(9999, 12, 31), "3.5"),
    "timestamp": (TIMESTAMP, UTC_TIME, "3.5"),
    "timestamp_ntz": (f"TIMESTAMP_NTZ '{NAIVE_TIME}'", NAIVE_TIME, "3.5"),
    "array": (f"array({TIMESTAMP}, NULL)", [UTC_TIME, None], "3.5"),
    "struct": (f"named_struct('a', {TIMESTAMP})", {"a": UTC_TIME}, "3.5"),
    "map": (f"map('a', array({TIMESTAMP}))", [("a", [UTC_TIME])], "3.5"),
}
VARIANT_COLUMNS = {"variant": ("parse_json('[1]')", "[1]", "4.0")}
DATAFRAME_COLUMNS = (
    DELTA_COLUMNS
    | VARIANT_COLUMNS
    | {
        "void": ("NULL", None, "3.5"),
        "empty_map": ("map()", [], "3.5"),
        "year_month": ("INTERVAL 2 YEAR", "INTERVAL '2' YEAR", "3.5"),
        "day_time": ("INTERVAL '1.5' SECOND", "INTERVAL '01.5' SECOND", "3.5"),
        "calendar_interval": ("make_interval(0, 1, 0, 2)", "1 months 2 days", "4.0"),
        "collated": ("'a' COLLATE UTF8_LCASE", "a", "4.0"),
        "map_of_variants": ("map('a', named_struct('b', parse_json('1')))", [("a", {"b": "1"})], "4.0"),
        "time": ("TIME '03:04:05'", "03:04:05", "4.3"),
        "geometry": (f"st_geomfromwkb(X'{POINT_WKB.hex()}')", POINT_WKB, "4.2"),
        "geographies": (f"array(st_geogfromwkb(X'{POINT_WKB.hex()}'))", [POINT_WKB], "4.2"),
    }
)


def add_arrow_columns(rows):
    """The first row has each column's value, and the second has null."""
    for name, (data_type, value, *_) in ARROW_COLUMNS.items():
        second_value = value if name == "fixed_list" else None  # Parquet cannot store a null one.
        rows = rows.append_column(f"c_{name}", pa.array([value, second_value], data_type))
    return rows


def select_supported(spark, columns):
    return {f"c_{name}": column for name, column in columns.items() if spark.version >= column[2]}


def add_spark_columns(dataframe, columns):
    return dataframe.selectExpr("*", *(f"{column[0]} AS {name}" for name, column in columns.items()))


def read_output(path):
    """Return the rows by user id, with Spark's INT96 timestamps as naive times in UTC."""
    return pq.read_table(path, coerce_int96_timestamp_unit="us").sort_by("user_id").to_pylist()


def strip_time_zones(value):
    if isinstance(value, dict):
        return {key: strip_time_zones(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [strip_time_zones(child) for child in value]
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC).replace(tzinfo=None)
    return value


def assert_copied(row, expected):
    assert strip_time_zones({name: row[name] for name in expected}) == strip_time_zones(expected)


def require_all_not_null(names):
    return " AND ".join(f"{name} IS NOT NULL" for name in names if name not in ("c_null", "c_void"))


@pytest.fixture
def run_job(shortlist, tmp_path):
    def run_command(users, items, *options):
        result = shortlist("run", "--users", users, "--items", items, "--output", tmp_path / "top", *options)
        assert result.status == 0, result.err
        return tmp_path / "top"

    return run_command


def test_unused_arrow_columns_are_ignored(run_job, parquet):
    output = run_job(parquet("users", add_arrow_columns(USERS)), parquet("items", add_arrow_columns(ITEMS)))
    assert_same(read_published_lists(output), EXPECTED_LISTS)


def test_arrow_columns_are_filtered_and_copied(run_job, parquet):
    expected = {f"c_{name}": column[-1] for name, column in ARROW_COLUMNS.items()}
    options = [argument for name in expected for argument in ("--user-columns", name, "--item-columns", name)]
    users = parquet("users", add_arrow_columns(USERS))
    items = parquet("items", add_arrow_columns(ITEMS))
    (row,) = read_output(run_job(users, items, *options, "--users-where", require_all_not_null(expected)))
    assert_copied(row, expected)
    assert_copied(row["recommendations"][0], expected)


@pytest.mark.only("spark")
def test_unused_dataframe_columns_are_ignored(spark, frame, pytestconfig):
    from pyspark.ml.functions import array_to_vector

    columns = select_supported(spark, DATAFRAME_COLUMNS)
    items = add_spark_columns(frame(ITEMS), columns)
    if pytestconfig.option.spark != "connect":  # MLlib's functions need a classic session.
        items = items.withColumn("c_user_defined", array_to_vector("vector"))
    result = api.recommend(add_spark_columns(frame(USERS), columns), items, item_vector_column="vector")
    assert_same(get_lists_by_user(result), EXPECTED_LISTS)


@pytest.mark.only("spark")
def test_dataframe_columns_are_filtered_and_copied(spark, frame, tmp_path):
    columns = select_supported(spark, DATAFRAME_COLUMNS)
    result = api.recommend(
        add_spark_columns(frame(USERS), columns),
        add_spark_columns(frame(ITEMS), columns),
        user_columns=[*columns],
        item_columns=[*columns],
        item_filter=require_all_not_null(columns),
    )
    result.write.parquet(str(tmp_path / "top"))
    row = read_output(tmp_path / "top")[0]
    expected = {name: column[1] for name, column in columns.items()}
    assert_copied(row, expected)
    assert_copied(row["recommendations"][0], expected)


@pytest.fixture(scope="session")
def delta_items(spark, to_spark, tmp_path_factory):
    path = tmp_path_factory.mktemp("delta") / "items"
    columns = select_supported(spark, DELTA_COLUMNS | VARIANT_COLUMNS)
    add_spark_columns(to_spark(ITEMS), columns).write.format("delta").save(str(path))
    return path


def test_delta_columns_are_ignored_or_copied(run_job, parquet, delta_items):
    expected = {f"c_{name}": column[1] for name, column in DELTA_COLUMNS.items()}
    options = [argument for name in expected for argument in ("--item-columns", name)]
    output = run_job(parquet("users", USERS), delta_items, *options)
    assert_same(read_published_lists(output), EXPECTED_LISTS)
    assert_copied(read_output(output)[0]["recommendations"][0], expected)


@pytest.fixture
def tokyo_session(session, pytestconfig):
    """Spark's default time zone is the machine's."""
    if session is None or pytestconfig.option.spark == "connect":
        yield session
        return
    session.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    yield session
    assert session.conf.get("spark.sql.session.timeZone") == "Asia/Tokyo"
    session.conf.unset("spark.sql.session.timeZone")


def test_conditions_are_evaluated_in_utc(tokyo_session, frame):
    items = ITEMS.append_column("added", pa.array([UTC_TIME, UTC_TIME + timedelta(hours=1)]))
    result = api.recommend(frame(USERS), frame(items), item_filter="added < '2031-05-05'")
    assert_same(get_lists_by_user(result), search_brute_force(USERS, ITEMS[:1], 2))


def test_json_lines_are_valid_and_lossless(tokyo_session, run_job, parquet):
    values = [float("nan"), float("inf"), float("-inf"), 1.5, None]
    columns = {"flat": [values[0]] * 2, "nested": [[{"a": value} for value in values]] * 2}
    users = make_vector_table([1, 2], [[1, 0], [0, 1]], "user_id", added=[UTC_TIME] * 2, **columns)
    options = [argument for name in ("added", *columns) for argument in ("--user-columns", name)]
    output = run_job(parquet("users", users), parquet("items", ITEMS), "--format", "jsonl", *options)
    lines = [line for path in output.glob("part-*") for line in path.read_text().splitlines()]
    row, _ = (json.loads(line, parse_constant=pytest.fail) for line in lines)
    assert row["flat"] == "NaN"
    assert [entry["a"] for entry in row["nested"]] == ["NaN", "Infinity", "-Infinity", 1.5, None]
    assert datetime.fromisoformat(row["added"]) == UTC_TIME
