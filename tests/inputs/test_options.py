"""Flags, config files and Python keywords. None of this starts Spark."""

import re
from datetime import UTC, date, datetime
from pathlib import Path
from typing import get_args

import pytest

from shortlist import options as settings
from shortlist.cli import app as cli
from shortlist.errors import InputError
from shortlist.hashing import FAMILIES
from shortlist.limits import METRICS
from shortlist.workflows.commands import COMMANDS

ROOT = Path(__file__).parents[2]
RUN = ["run", "--items", "i", "--users", "u", "--output", "o"]


@pytest.fixture
def parse_arguments(monkeypatch, capsys):
    """The options that a command line gives to its command, or else its error message."""

    def parse_command_line(*arguments):
        given = []
        monkeypatch.setattr(cli, "_execute_command", lambda options, shared_options: given.append(options))
        status = cli.main([str(argument) for argument in arguments])
        assert status == (0 if given else 2)
        return given[0] if given else capsys.readouterr().err

    return parse_command_line


@pytest.fixture
def write_config(tmp_path):
    def write_file(content):
        path = tmp_path / "my settings.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def test_defaults(parse_arguments):
    options = parse_arguments(*RUN)
    assert (options.k, options.metric, options.recall, options.max_invalid) == (10, "dot", 0.99, 0)
    assert (options.format, options.layout, options.engine, options.max_shrink) == (
        None,
        "nested",
        "auto",
        0.5,
    )
    assert options.model_fields_set == {"items", "users", "output"}


def test_text_values_are_not_converted(parse_arguments):
    options = parse_arguments(*RUN[:-1], "{a} [b]", "--model-version", "007", "--item-filter", "-price > -5")
    assert (options.output, options.model_version, options.item_filter) == ("{a} [b]", "007", "-price > -5")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--k", "0"], "--k cannot be '0'"),
        (["--k", "10001"], "10000"),
        (["--k", "2.5"], "--k"),
        (["--recall", "95"], "--recall"),
        (["--recall", "nan"], "--recall"),
        (["--metric", "l2"], "'dot', 'cosine' or 'euclidean'"),
        (["--bits", "12"], "multiple of 8"),
        (["--run-date", "86400"], "YYYY-MM-DD"),
        (["--cap", "2"], "--cap-by"),
        (["--match", "market"], "market=markets"),
        (["--match", "!=brand"], "market=markets"),
        (["--as-of", "yesterday"], "--as-of"),
        (["--index", ""], "--index"),
        (["--recal", "0.9"], "--recall"),
        (["--buckets", "signrp", "--gamma", "2"], "--gamma has no effect with --buckets signrp"),
        (["--buckets", "pca-tree", "--routing", "boosting", "--search", "exact"], "--routing has no effect"),
    ],
)
def test_invalid_flags_are_rejected(parse_arguments, arguments, expected):
    assert expected in parse_arguments(*RUN, *arguments)


def test_repeated_options(parse_arguments, write_config):
    options = parse_arguments(
        *RUN, "--exclude", "a b", "--exclude", "[c]", "--match", "a=b", "--as-of", "2031-05-04"
    )
    assert (options.exclude, options.match) == (("a b", "[c]"), ("a=b",))
    assert options.as_of == datetime(2031, 5, 4, tzinfo=UTC)
    options = parse_arguments(
        *RUN,
        "--config",
        write_config('exclude = "a"\nmatch = ["a=b", "c!=d"]\nas-of = 2031-05-04T03:00:00+02:00'),
    )
    assert (options.exclude, options.match) == (("a",), ("a=b", "c!=d"))
    assert options.as_of == datetime(2031, 5, 4, 1, tzinfo=UTC)


def test_missing_table_is_named_in_the_error(parse_arguments):
    assert "--output" in parse_arguments(*RUN[:-2])


def test_a_command_takes_only_its_own_options(parse_arguments):
    assert "--k" in parse_arguments("build-index", "--items", "i", "--index", "x", "--k", "3")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_option(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    assert cli.main([name, "--help"]) == 0
    fields = COMMANDS[name].model_fields
    shown = set(re.findall(r"^│ [* ]*--([a-z-]+) (?:[A-Z]|--no-)", capsys.readouterr().out, re.MULTILINE))
    assert shown == {field.replace("_", "-") for field in fields}
    assert all(field.description for field in fields.values())


def test_choices_match_the_implementations():
    fields = settings.BuildOptions.model_fields
    assert set(get_args(fields["buckets"].annotation)) == {"auto", "cells", "pca-tree", *FAMILIES}
    assert get_args(fields["metric"].annotation) == METRICS


def test_flags_override_the_command_table_which_overrides_top_level_keys(parse_arguments, write_config):
    path = write_config(
        'index = "x"\nusers = "u"\noutput = "o"\nk = 1\nrecall = 0.5\n[similar_items]\nk = 2\n'
    )
    assert parse_arguments("recommend", "--config", path).k == 1
    assert parse_arguments("similar-items", "--config", path).k == 2
    options = parse_arguments("similar-items", "--k", 3, "--config", path)
    assert (options.k, options.recall) == (3, 0.5)


@pytest.mark.parametrize("name", ["exclude", "match", "require"])
def test_flags_add_to_config_restrictions(parse_arguments, write_config, name):
    path = write_config(f'{name} = ["a=b", "c=d"]\n[run]\n{name} = "e=f"\n[recommend]\n{name} = []')
    flags = ["--config", path, f"--{name}", "g=h", f"--{name}", "a=b"]
    assert getattr(parse_arguments(*RUN, *flags), name) == ("a=b", "c=d", "e=f", "g=h")
    recommend_arguments = ["recommend", "--index", "x", *RUN[3:]]
    assert getattr(parse_arguments(*recommend_arguments, *flags), name) == ("g=h", "a=b")
    assert getattr(parse_arguments(*recommend_arguments, "--config", path), name) == ()


def test_top_level_keys_apply_only_where_effective(parse_arguments, write_config):
    keys = 'keep-versions = 7\nexclude-where = "a"\n'
    options = parse_arguments(*RUN, "--config", write_config(keys))
    assert (options.keep_versions, options.exclude_where) == (3, None)
    options = parse_arguments(*RUN, "--config", write_config(keys), "--index", "x", "--exclude", "e")
    assert (options.keep_versions, options.exclude_where) == (7, "a")
    expected = "--keep-versions has no effect without --index"
    assert expected in parse_arguments(*RUN, "--config", write_config(keys), "--keep-versions", 7)
    assert expected in parse_arguments(*RUN, "--config", write_config("[run]\nkeep-versions = 7"))


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_config_accepts_editor_encodings_and_line_endings(parse_arguments, write_config, start, end):
    lines = [b"max_invalid = 0.1", b"run-date = 2026-03-01", b"model-version = 7", 'cap-by = "é"'.encode()]
    options = parse_arguments(*RUN, "--cap", 1, "--config", write_config(start + end.join(lines) + end))
    assert (options.max_invalid, options.run_date) == (0.1, date(2026, 3, 1))
    assert (options.model_version, options.cap_by) == ("7", "é")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("recal = 0.9", "Did you mean 'recall'?"),
        ("[recomend]\nk = 1", "Did you mean 'recommend'?"),
        ("[build-index]\nk = 1", "under [build-index]"),
        ("max-invalid = 0\nmax_invalid = 1", "Keep one"),
        ("k = 0", "--k"),
        ("k = true", "k"),
        ("k = [1, 2]", "k"),
        ("metric = dot", "line 1"),
        ("k = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_config_is_rejected(parse_arguments, write_config, content, expected):
    assert expected in parse_arguments(*RUN, "--config", write_config(content))


def test_missing_config_is_rejected(parse_arguments, tmp_path):
    assert "No such file" in parse_arguments(*RUN, "--config", tmp_path / "absent.toml")


@pytest.mark.parametrize("name", ["laptop", "cluster"])
def test_example_configs_are_valid_for_every_nightly_command(parse_arguments, name):
    commands = ["run", "build-index", "update-index", "recommend", "similar-items", "explain"]
    options = {
        command: parse_arguments(command, "--config", ROOT / "conf" / f"{name}.toml") for command in commands
    }
    assert len({each.index for each in options.values()}) == 1
    assert options["recommend"].output != options["similar-items"].output


def test_python_keywords():
    assert settings.RecommendOptions.parse(k=3).k == 3
    with pytest.raises(InputError, match="Did you mean 'item_filter'"):
        settings.RecommendOptions.parse(item_filtr="a")
    with pytest.raises(InputError, match="`k` cannot be 0"):
        settings.RecommendOptions.parse(k=0)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_a_launcher(name):
    assert f'main(["{name}", ' in (ROOT / "jobs" / f"{name.replace('-', '_')}.py").read_text()
