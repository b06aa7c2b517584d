"""Every option of every command and public method changes the outcome, or is rejected by name.

Options are discovered from the models and signatures. Each is set to a non-default value in an otherwise
minimal call. A text option gets `UNKNOWN_NAME`. Any other new option
fails here until it has an entry in `VALUES`.

A Python function that shares a command's model and workflow is covered by that command's flags, except for
the keywords that Python handles differently: tables, the engine, and the output.
"""

import inspect
import re
from contextlib import chdir
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shortlist
from inputs.call_observer import UNKNOWN_NAME, create_observer
from pipeline.oracle import make_pair_table, make_vector_table
from shortlist import ArrayIndex, Index, InputError
from shortlist import options as option_models
from shortlist.als import ALSRecommender
from shortlist.api.calls import CALLS
from shortlist.cli import app
from shortlist.errors import render_flags
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.spark.reductions import reduce_tables
from shortlist.workflows.commands import COMMANDS, SimilarItems

RNG = np.random.default_rng(0)
ITEM_VECTORS = RNG.normal(size=(60, 4))
USER_VECTORS = RNG.normal(size=(200, 4))
TABLES = {
    "items": make_vector_table(
        range(59), ITEM_VECTORS[:59] + RNG.normal(scale=0.3, size=(59, 4)), "item_id", genre=np.arange(59) % 2
    ),
    "users": make_vector_table(
        range(199), USER_VECTORS[:199] + RNG.normal(scale=0.5, size=(199, 4)), "user_id"
    ),
    "exclude": make_pair_table({0: range(20)}),
    "candidates": make_pair_table({user: range(user % 9, user % 9 + 30) for user in range(199)}),
    "audience": pa.table({"user_id": range(150)}),
    "fallback": pa.table({"item_id": [1], "score": [1.0]}),
    "truth": make_pair_table({0: [1, 2]}),
    "recommendations": pa.table({"user_id": [0], "recommendations": [list(range(10))]}),
    "baseline": pa.table({"user_id": [0], "recommendations": [list(range(2, 12))]}),
}
INVALID_TABLES = {
    "items": make_vector_table(range(60), np.vstack([ITEM_VECTORS[:59], np.full(4, np.nan)]), "item_id"),
    "users": make_vector_table(range(200), np.vstack([USER_VECTORS[:199], np.full(4, np.nan)]), "user_id"),
}
VALUES = {
    "k": 3,
    "layout": "long",
    "recall": 0.5,
    "metric": "cosine",
    "buckets": "pca-tree",
    "search": "buckets",
    "routing": "boosting",
    "join": "sharded",
    "format": "delta",
    "engine": "spark",
    "bits": 16,
    "gamma": 7.0,
    "seed": 1,
    "threads": 5,
    "shard_mb": 7,
    "cap": 1,
    "max_lists_per_item": 30,
    "min_score": 1.5,
    "max_distance": 1.0,
    "max_pairs": 1,
    "max_invalid": 0.5,
    "max_drift": 0.001,
    "max_shrink": 0,  # The stored output and index have one more user and item than `TABLES`.
    "min_agreement": 1,
    "incremental": True,
    "keep_versions": 1,
    "index_version": 9,
    "version": 9,
    "total_users": 1,
    "run_date": "2031-05-04",
    "baseline_run_date": "2031-05-04",
    "as_of": "2031-05-04",
    "match": f"{UNKNOWN_NAME}={UNKNOWN_NAME}",
    "summary": "other.json",
}
# Options that are set in both of the compared calls, where accepted, because the named option needs them.
CONTEXTS = {
    "cap": {"cap_by": "genre", "cap": 9},
    "cap_by": {"cap_by": "genre", "cap": 9},
    "routing": {"buckets": "pca-tree"},
    "users": {"max_drift": 0.001},  # An update samples the users only when it refits.
}
# Tested in test_options.py, or positional alternatives to a path.
EXEMPT = {"config", "spark", "path"}


@pytest.fixture(scope="module")
def stored_state(tmp_path_factory):
    """A directory with the input tables, an index, and the outputs of a previous run."""
    directory = tmp_path_factory.mktemp("state")
    previous = {
        "previous-items": make_vector_table(range(60), ITEM_VECTORS, "item_id"),
        "previous-users": make_vector_table(range(200), USER_VECTORS, "user_id"),
    }
    invalid = {f"invalid-{role}": rows for role, rows in INVALID_TABLES.items()}
    for name, rows in (TABLES | previous | invalid).items():
        pq.write_table(rows, directory / name)
    with chdir(directory):
        paths = ["--items", "previous-items", "--index", "index"]
        assert app.main(["run", *paths, "--users", "previous-users", "--output", "output"]) == 0
        assert app.main(["similar-items", "--index", "index", "--output", "similar-output"]) == 0
        join = ["--items", "previous-items", "--min-score", "2", "--output", "pairs-output"]
        assert app.main(["similarity-join", *join]) == 0
    return directory


@pytest.fixture
def observe_call(stored_state, tmp_path, monkeypatch):
    return create_observer(stored_state, tmp_path, monkeypatch)


def choose_value(name, annotation, tables):
    if name in tables or name in VALUES:
        return (VALUES | tables)[name]
    is_text = "str" in repr(annotation) and "Literal" not in repr(annotation)
    assert is_text, f"Add a non-default value of {name} to VALUES."
    return UNKNOWN_NAME


def identify_context(context):
    return frozenset((name, id(value)) for name, value in context.items())


def find_ignored_options(observe_call, call, required, values, tables, invalid_tables):
    """Return the names in `values` that neither change the outcome of `call` nor are named in an error."""
    control = observe_call(call, required)
    assert not isinstance(control, InputError), control
    assert observe_call(call, required) == control, "The outcome must be deterministic."

    controls = {identify_context(required): control}

    def get_control(context):
        key = identify_context(context)
        if key not in controls:
            controls[key] = observe_call(call, context)
        return controls[key]

    def is_effective(name, context):
        outcome = observe_call(call, context | {name: values[name]})
        if not isinstance(outcome, InputError):
            return outcome != get_control(context)
        message = render_flags(outcome.template)
        flags = re.findall(r"--([a-z-]+)", message)
        if missing := {
            role: tables[role] for role in flags if role in tables.keys() - context.keys() - {name}
        }:
            return is_effective(name, context | missing)
        return "no effect" not in message and (
            name.replace("_", "-") in flags or str(values[name]) in message
        )

    def build_context(name):
        context = {key: value for key, value in CONTEXTS.get(name, {}).items() if key in values}
        if name in ("cap", "cap_by", "max_shrink") and "items" in values:
            context["items"] = tables["items"]
        if name == "max_shrink" and "output" in values:
            context["output"] = tables["output"]
        if name == "max_invalid":
            role = "users" if "users" in required else "items"
            context[role] = invalid_tables[role]
        return required | context

    return [name for name in values if not is_effective(name, build_context(name))]


def find_ignored_flags(observe_call, model, names, minimal_options):
    """`minimal_options` are set in every call, besides the options that `model` requires."""
    paths = {name: name for name in [*TABLES, "index"]}
    fields = model.model_fields
    required = {name: name for name, field in fields.items() if field.is_required()}
    values = {
        name: choose_value(name, fields[name].annotation, paths)
        for name in names
        if name not in required.keys() | EXEMPT
    }
    required |= {"summary": "summary.json"} | minimal_options

    def run_command(**options):
        app._execute_command(app._resolve_options(model.parse(**options), ()), ())

    values = {name: value for name, value in values.items() if required.get(name) != value}
    invalid_paths = {role: f"invalid-{role}" for role in INVALID_TABLES}
    return find_ignored_options(observe_call, run_command, required, values, paths, invalid_paths)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_an_effect(observe_call, command):
    model = COMMANDS[command]
    names = (SimilarItems if command == "similar-items" else model).model_fields
    minimal_options = {
        "evaluate": {"truth": "truth"},
        "similar-items": {"index": "index", "output": "similar-output"},
        "similarity-join": {"output": "pairs-output", "min_score": 2.0},
    }
    assert not find_ignored_flags(observe_call, model, names, minimal_options.get(command, {}))


def test_build_flags_affect_similar_items_without_an_index(observe_call):
    model = COMMANDS["similar-items"]
    names = sorted(model.model_fields.keys() - SimilarItems.model_fields.keys())
    assert not find_ignored_flags(observe_call, model, names, {"items": "items", "output": "similar-output"})


def list_python_specific_keywords(call):
    if call.model not in COMMANDS.values():
        return sorted(call.keywords)
    groups = (option_models.TABLES, option_models.GENERAL, option_models.OUTPUT)
    fields = call.model.model_fields
    return [
        name
        for name in sorted(call.keywords)
        if name in CONTEXTS["users"] or any(group in fields[name].metadata for group in groups)
    ]


def list_public_functions():
    functions = [shortlist.recommend, shortlist.evaluate, reduce_tables]
    for owner in (Index, ArrayIndex):
        functions += [getattr(owner, name) for name in vars(owner) if not name.startswith("_")]
    # `Index.recommend` passes its keywords to the same code as `Index.run`.
    return [function for function in functions if function is not Index.recommend]


@pytest.mark.parametrize("function", list_public_functions(), ids=lambda function: function.__qualname__)
def test_every_keyword_has_an_effect(observe_call, tmp_path, function):
    is_array_method = function.__qualname__.startswith("ArrayIndex")
    tables = TABLES
    arguments = {"path": "index", "source": "dot", "target": "cosine"}
    if is_array_method:
        tables = {"items": ITEM_VECTORS, "users": USER_VECTORS, "exclude": [range(30)] * 200}
        arguments["self"] = ArrayIndex.build(ITEM_VECTORS, buckets="pca-tree")
        arguments["path"] = tmp_path / "array.index"
        arguments["self"].save(arguments["path"])
        tables["plan"] = arguments["self"].plan(USER_VECTORS, k=2)
    elif function is Index.save:
        arguments["self"] = Index.build(TABLES["items"])
    else:
        arguments["self"] = Index.build(
            make_vector_table(range(60), ITEM_VECTORS, "item_id", genre=np.arange(60) % 2)
        )
    parameters = inspect.signature(function).parameters
    required = {
        name: (tables | arguments)[name]
        for name, parameter in parameters.items()
        if (parameter.default is parameter.empty and name != "options") or name == "path"
    }
    declared = {name: parameter.annotation for name, parameter in parameters.items()}
    if declared.pop("options", None):
        call = next(
            CALLS[name] for name in CALLS if name.removeprefix("spark.reductions.") == function.__qualname__
        )
        declared |= {
            name: call.model.model_fields[name].annotation for name in list_python_specific_keywords(call)
        }
        declared.pop("index", None)  # It is the parameter `path`.
    if function is reduce_tables:
        del declared["metric"]  # It is the parameter `source`.
    if "output" in declared:
        tables = tables | {"output": "output" if "users" in required else "similar-output"}
    if function is shortlist.evaluate:
        required["truth"] = tables["truth"]
    values = {
        name: choose_value(name, annotation, tables)
        for name, annotation in declared.items()
        if name not in required.keys() | EXEMPT
    }
    assert not find_ignored_options(observe_call, function, required, values, tables, INVALID_TABLES)


@pytest.mark.parametrize("flags", [["--engine", "spark"], ["--join", "sharded"]])
def test_threads_flag_is_rejected_on_spark(observe_call, command, tmp_path, flags):
    (tmp_path / "shared.toml").write_text("threads = 2")
    arguments = ["similar-items", "--index", "index", "--output", "similar-output", *flags]
    outcome, _, _ = observe_call(lambda: command(*arguments, "--threads", 2), {})
    assert "--threads has no effect on Spark" in outcome
    outcome, _, _ = observe_call(lambda: command(*arguments, "--config", tmp_path / "shared.toml"), {})
    assert outcome == repr(({},))  # The arguments of `Intercepted`: Spark would have started.


@pytest.mark.only("spark")
def test_threads_keyword_is_rejected_on_spark(frame):
    with pytest.raises(InputError, match="`threads` has no effect on Spark"):
        shortlist.recommend(frame(TABLES["users"]), TABLES["items"], threads=2)


@pytest.mark.parametrize("options", [{"bits": 16}, {"gamma": 7.0}])
def test_hash_options_affect_an_index_that_is_not_stored(options):
    """By default, such an index of 2,000 items or more has no codes."""
    fit = partial(
        Partitioner.fit, np.random.default_rng(1).normal(size=(2_000, 4)), 2_000, metric="dot", total_users=10
    )
    assert fit().is_sorted_by_norm
    assert not fit(**options).is_sorted_by_norm


@pytest.mark.parametrize(
    "options",
    [{"layout": "long"}, {"user_columns": "a"}, {"item_columns": "a"}, {"threads": 2}, {"items_where": "a"}],
)
def test_als_recommender_rejects_options_that_it_cannot_apply(options):
    """It forwards every other option to `Index.recommend`."""
    with pytest.raises(InputError, match=next(iter(options))):
        ALSRecommender("model", **options)
