"""Option and command names in error messages."""

import ast
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import shortlist
from pipeline.oracle import make_vector_table
from shortlist import Index, InputError
from shortlist.errors import deserialize_error, format_command, format_option, render_flags, serialize_error
from shortlist.workflows.commands import COMMANDS


def test_user_text_is_unchanged_in_both_front_ends(command, tmp_path):
    path = tmp_path / "build-index --k 3"
    with pytest.raises(InputError) as raised:
        Index.load(path)
    assert str(path) in str(raised.value)
    assert "run Index.build" in str(raised.value)

    message = command("similar-items", "--index", path, "--output", tmp_path / "output").err
    assert str(path) in message
    assert "run build-index" in message


def test_option_value_is_unchanged():
    with pytest.raises(InputError, match="`metric` cannot be 'a --k 3'"):
        Index.build(make_vector_table([1], np.eye(1)), metric="a --k 3")


def test_error_survives_pickling_and_text_transport():
    error = InputError(f"é\n{format_option('max_shrink', 1)} {format_command('update-index')} --k")
    traceback = f"Traceback:\nRuntimeError: {serialize_error(error)}\n\tat Worker.run"
    for copy in (pickle.loads(pickle.dumps(error)), deserialize_error(traceback)):
        assert str(copy) == "é\nmax_shrink=1 Index.update --k"
        assert render_flags(copy.template) == "é\n--max-shrink 1 update-index --k"
    assert deserialize_error("RuntimeError: other") is None


def test_messages_outside_the_cli_contain_no_literal_flag():
    """A literal flag would reach Python callers, who have keywords. Use `format_option` instead."""
    flags = {name.replace("_", "-") for model in COMMANDS.values() for name in model.model_fields}
    pattern = re.compile(rf"--(?:{'|'.join(flags)})(?![\w-])|(?:run|with) (?:build|update)-index")
    package = Path(shortlist.__file__).parent
    violations = []
    for path in package.rglob("*.py"):
        relative_path = path.relative_to(package)
        # The report and the hash comparison always use command-line syntax.
        if (
            relative_path.parts[0]
            in (
                "cli",
                "report",
            )
            or path.name == "hash_comparison.py"
        ):
            continue
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        violations += [
            f"{relative_path}:{node.lineno}"
            for node in nodes
            if isinstance(node, ast.Constant) and node not in docstrings and pattern.search(str(node.value))
        ]
    assert violations == []
