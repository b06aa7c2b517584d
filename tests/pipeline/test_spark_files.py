"""Spark reads local and remote files as the local engine does."""

import uuid
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.oracle import assert_input_error, make_vector_table
from shortlist.dataflow.frame import collect_table
from shortlist.errors import InputError
from shortlist.inputs.tables import open_table

pytestmark = [pytest.mark.short, pytest.mark.only("spark")]


@pytest.fixture
def remote_root(spark, tmp_path, pytestconfig):
    """A URI for `tmp_path` that only Hadoop can open, like one on HDFS."""
    if pytestconfig.option.spark == "connect":
        pytest.skip("Through Spark Connect, PyArrow opens the files.")
    mount_table = f"m{uuid.uuid4().hex}"
    key = f"fs.viewfs.mounttable.{mount_table}.link./data"
    spark.conf.set(key, tmp_path.as_uri())
    yield f"viewfs://{mount_table}/data"
    spark.conf.unset(key)


@pytest.mark.parametrize(
    ("cities", "is_remote"),
    [
        ({quote(city): city for city in ("München", "東京")}, False),
        ({quote(city): city for city in ("München", "東京")}, True),
        ({"": ""}, False),
        ({"Köln": "Köln", "a%3Ab%2Fc": "a:b/c", "%2541": "%41", "5%": "5%", "a+b c": "a+b c"}, False),
        ({"__HIVE_DEFAULT_PARTITION__": None, "null": "null", "a=b": "a=b", "01": "01"}, False),
    ],
)
def test_partition_values_are_decoded_as_utf8(request, runner, tmp_path, cities, is_remote):
    for index, encoded in enumerate(cities):
        directory = tmp_path / "items" / f"city={encoded}"
        directory.mkdir(parents=True)
        pq.write_table(pa.table({"id": [index]}), directory / "part.parquet")
    root = request.getfixturevalue("remote_root") if is_remote else tmp_path
    items = open_table(runner, f"{root}/items", "items")
    rows = collect_table(
        items.read(["id", "city"]).where("id >= 0", InputError)
    )  # A condition forces a Spark job.
    assert rows.sort_by("id")["city"].to_pylist() == [*cities.values()]


@pytest.mark.parametrize("name", ["items.csv", "items.jsonl", "items.npy"])
def test_a_remote_file_over_2_gib_is_rejected(shortlist, remote_root, tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**31)  # Sparse, so it takes no disk space.
    result = shortlist("build-index", "--items", f"{remote_root}/{name}", "--index", tmp_path / "index")
    assert_input_error(result, name, "2 GiB", "Parquet")


def test_a_remote_output_keeps_its_mode(shortlist, parquet, remote_root, tmp_path):
    items = parquet("items", make_vector_table([1, 2], [[1, 0], [0, 1]]))
    arguments = ["run", "--items", items, "--users", items, "--output", f"{remote_root}/top"]
    assert shortlist(*arguments).status == 0
    (tmp_path / "top").chmod(0o750)
    result = shortlist(*arguments)
    assert result.status == 0, result.err
    assert (tmp_path / "top").stat().st_mode & 0o777 == 0o750


def test_an_executor_with_another_version_is_rejected(shortlist, parquet, tmp_path, monkeypatch):
    monkeypatch.setattr("shortlist.engines.spark.frame.get_installed_version", lambda: "0.0.1")
    items = parquet("items", make_vector_table([1, 2], [[1, 0], [0, 1]]))
    result = shortlist("run", "--items", items, "--users", items, "--output", tmp_path / "top")
    assert_input_error(result, "driver has Shortlist 0.0.1", "pack-environment")
