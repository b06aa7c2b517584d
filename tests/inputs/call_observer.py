"""Records the outcome of a call: its result or error, its files, and the settings that affect only its speed.

Spark and the slow report renderers are intercepted.
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pyarrow as pa

import shortlist
from shortlist import Index, InputError
from shortlist.array_index import index as array_index
from shortlist.cli import demo
from shortlist.engines.local.engine import LocalEngine
from shortlist.evaluation import hash_comparison as comparison
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.report import page
from shortlist.results.planned_run import PlannedRun
from shortlist.workflows import engine_selection, hash_comparison, planning

UNKNOWN_NAME = "nonexistent"  # The value of a text option. It is looked for in manifests.
VOLATILE_SUMMARY_KEYS = {"seconds", "stages", "inputs", "output"}


class Intercepted(Exception):
    """Ends a call where it would start Spark or connect to it."""


def create_observer(stored_state, tmp_path, monkeypatch):
    """Return a function that observes one call, in a copy of the directory `stored_state`."""
    events = []
    comparisons = []

    def record_calls(target, name, describe):
        original = getattr(target, name)

        def record_call(*arguments, **keywords):
            result = original(*arguments, **keywords)
            events.append(describe(result, arguments, keywords))
            return result

        monkeypatch.setattr(target, name, record_call)

    def intercept_spark(*arguments, **keywords):
        raise Intercepted(keywords)

    def compare_once(items, users, **keywords):
        if not comparisons:
            comparisons.append(comparison.compare_hash_families(items, users[:20], **keywords))
        events[1:] = [keywords]  # The first event is the engine's thread count.
        return comparisons[0]

    record_calls(LocalEngine, "__init__", lambda _, arguments, __: arguments[0].resources.threads)
    record_calls(
        Partitioner, "fit", lambda fitted, _, keywords: (fitted.to_bytes(), keywords.get("total_users"))
    )
    record_calls(array_index, "plan_search", lambda _, arguments, keywords: (arguments[1], keywords))
    record_calls(PlannedRun, "verify_and_summarize", lambda fields, _, __: dict(fields))
    record_calls(array_index.PackedIndex, "pack", lambda _, __, keywords: keywords.get("threads"))
    record_calls(planning, "choose_join", lambda choice, _, __: choice)
    monkeypatch.setattr(engine_selection, "start_spark", intercept_spark)
    monkeypatch.setattr(hash_comparison, "compare_hash_families", compare_once)
    monkeypatch.setattr(hash_comparison.hashes, "render_hash_report", lambda result: "")
    monkeypatch.setattr(page, "render_run_report", lambda *arguments: "")
    monkeypatch.setattr(demo, "LISTENERS", 24)
    monkeypatch.setattr(demo, "ALBUMS", 120)

    def observe_call(call, options):
        events.clear()
        directory = tmp_path / "run"
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(stored_state, directory)
        with chdir(directory):
            try:
                result = call(**options)
            except InputError as error:
                return error
            except Intercepted as interception:
                result = interception.args
            return repr(normalize_result(result)), set(map(repr, events)), read_files()

    return observe_call


def normalize_result(result):
    if isinstance(result, shortlist.api.index.Run):
        return normalize_result(result.table), normalize_result(result.summary())
    if isinstance(result, Index):
        return result._handle.index.metadata
    if isinstance(result, pa.Table):
        return result.to_pylist()
    if isinstance(result, dict):
        return {key: value for key, value in result.items() if key not in VOLATILE_SUMMARY_KEYS}
    return result


def read_files():
    """List the directories and files, with the contents of those that are deterministic."""
    entries = []
    for path in Path().rglob("*"):
        if path.suffix == ".parquet":
            entries.append((str(path.parent), hash(path.read_bytes())))
        elif path.suffix == ".json" and len(path.parts) == 1:
            entries.append((path.name, normalize_result(json.loads(path.read_text()))))
        elif path.name == "manifest.json":
            entries.append((str(path), UNKNOWN_NAME in path.read_text()))
        elif path.suffix != ".json":
            entries.append((str(path), None))
    return sorted(map(repr, entries))
