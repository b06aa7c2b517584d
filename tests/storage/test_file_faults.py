"""A fault at each file-system call of publishing. The previous output is intact, or is restored."""

import os
import shutil
from contextlib import suppress
from datetime import date
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from pyarrow import fs

from shortlist.engines.local import delta
from shortlist.engines.local.engine import LocalEngine
from shortlist.errors import InputError
from shortlist.publishing.publish import claim_destination
from shortlist.storage.locations import Location
from storage.publisher import publish_value

MONDAY = date(2026, 3, 2)


class FaultyFileSystem(fs.FileSystemHandler):
    """Local files, of which call number `failing_call` fails; with `is_persistent`, so do all later calls.

    With `renames_by_copy`, a rename copies each file and then deletes each, as object stores do.
    """

    def __init__(self, renames_by_copy):
        self.local = fs.LocalFileSystem()
        self.renames_by_copy = renames_by_copy
        self.inject_fault(0)

    def inject_fault(self, failing_call, is_persistent=False):
        self.call_count = 0
        self.failing_call = failing_call
        self.is_persistent = is_persistent

    def count_call(self):
        self.call_count += 1
        if self.failing_call and (
            self.call_count == self.failing_call
            or (self.is_persistent and self.call_count > self.failing_call)
        ):
            raise OSError("Injected fault")

    def move(self, source, target):
        self.count_call()
        if not self.renames_by_copy:
            return self.local.move(source, target)
        files = [os.path.join(directory, name) for directory, _, names in os.walk(source) for name in names]
        for file in files or [source]:
            self.count_call()
            os.makedirs(os.path.dirname(copy := target + file.removeprefix(source)), exist_ok=True)
            shutil.copy(file, copy)
        for file in files or [source]:
            self.count_call()
            os.unlink(file)
        return shutil.rmtree(source, ignore_errors=True)

    def open_output_stream(self, path, metadata):
        self.count_call()
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return self.local.open_output_stream(path, compression=None)

    def get_file_info_selector(self, selector):
        return self.get_file_info(selector)

    def create_dir(self, path, recursive):
        self.count_call()
        self.local.create_dir(path)

    def get_type_name(self):
        return "store"

    def normalize_path(self, path):
        return path


def create_delegate(name):
    return lambda self, *arguments, **keywords: (
        self.count_call(),
        getattr(self.local, name)(*arguments, **keywords),
    )[1]


for name in FaultyFileSystem.__abstractmethods__:
    setattr(FaultyFileSystem, name, create_delegate(name))
FaultyFileSystem.__abstractmethods__ = frozenset()


class FaultyEngine(LocalEngine):
    def __init__(self, prefix, renames_by_copy):
        super().__init__(threads=1)
        self.prefix = prefix
        self.store = FaultyFileSystem(renames_by_copy)

    def resolve_location(self, address):
        return Location(self.prefix, address, fs.PyFileSystem(self.store))


STORES = {
    "atomic": ("hdfs://", False),
    "non-atomic hdfs": ("hdfs://", True),
    "object store": ("s3://", True),
}


@pytest.fixture
def create_engine(monkeypatch):
    monkeypatch.setattr(delta, "_uri", lambda location: location.path)
    return lambda store: FaultyEngine(*STORES[store])


def read_values(path, format):
    if not path.exists() or not any(path.rglob("*.parquet")):
        return None
    table = pa.table(DeltaTable(path).scan()) if format == "delta" else pq.read_table(path)
    return table["value"].to_pylist()


@pytest.mark.parametrize("is_persistent", [False, True], ids=["transient", "persistent"])
@pytest.mark.parametrize(
    ("store", "format", "run_date"),
    [
        ("atomic", "parquet", None),
        ("atomic", "parquet", MONDAY),
        ("non-atomic hdfs", "parquet", None),
        ("object store", "delta", None),
    ],
)
def test_replacement_survives_a_fault_at_each_call(
    create_engine, tmp_path, store, format, run_date, is_persistent
):
    engine = create_engine(store)
    path = tmp_path / "top"
    options = {"format": format, "run_date": run_date}
    latest = 0
    outcomes = set()
    publish_value(engine, path, latest, **options)
    for step in count(1):
        engine.store.inject_fault(step, is_persistent)
        try:
            publish_value(engine, path, step, **options)
            allowed = [step]
        except (OSError, InputError):
            allowed = [latest, step]
        fault_was_reached = engine.store.call_count >= step
        engine.store.inject_fault(0)
        if not is_persistent and store == "atomic":
            assert read_values(path, format) in [[value] * 3 for value in allowed], step

        # The first thing that the next run does.
        destination = claim_destination(engine, str(path), format, run_date, [])
        values = read_values(path, format)
        assert values in [[value] * 3 for value in allowed], step
        assert list(tmp_path.iterdir()) == [path]
        assert destination.find_previous().summary == {"value": values[0]}, step
        outcomes.add("new" if values[0] == step else "old")
        latest = values[0]
        if not fault_was_reached:
            break
    assert step > 50
    assert outcomes == {"old", "new"}


@pytest.mark.parametrize("is_persistent", [False, True], ids=["transient", "persistent"])
def test_parquet_on_an_object_store_is_complete_and_never_replaced(create_engine, tmp_path, is_persistent):
    engine = create_engine("object store")
    for step in count(1):
        path = tmp_path / str(step) / "top"
        engine.store.inject_fault(step, is_persistent)
        with suppress(OSError, InputError):
            publish_value(engine, path, 1)
        fault_was_reached = engine.store.call_count >= step
        engine.store.inject_fault(0)
        try:
            publish_value(engine, path, 2)
            expected = [2] * 3
        except InputError as error:
            expected = [1] * 3 if "format='delta'" in str(error) else error
        assert read_values(path, "parquet") == expected, step
        if not fault_was_reached:
            break
    assert expected == [1] * 3
