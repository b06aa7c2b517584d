"""Errors caused by inputs or options.

A message refers to an option or a command with `format_option` or `format_command`, which return a delimited
token. The command line renders a token as `--max-shrink 1` and Python as `max_shrink=1`. All other text,
such as a user's path, is left unchanged.
"""

import json
from collections.abc import Callable

_DELIMITER = "\ufdd0\ufdef"  # Unicode noncharacters, which are reserved for a program's internal use.
_SERIALIZED_PREFIX = "shortlist-input-error:"
_PYTHON_KEYWORDS = {"index": "path", "index_version": "version"}
_PYTHON_FUNCTIONS = {
    "run": "recommend",
    "build-index": "Index.build",
    "update-index": "Index.update",
    "recommend": "Index.recommend",
    "similar-items": "Index.similar_items",
    "explain": "Index.explain",
}


def format_option(name: str, value: str | float | None = None) -> str:
    """Return the token for the option with the Python keyword `name`, optionally set to `value`."""
    return _DELIMITER + json.dumps([name, value]) + _DELIMITER


def format_command(name: str) -> str:
    """Return the token for a command, such as `build-index`."""
    return _DELIMITER + json.dumps(name) + _DELIMITER


def render_flags(template: str) -> str:
    """Return `template` with its tokens in command-line syntax."""

    def render_option(name: str, value: object) -> str:
        return "--" + name.replace("_", "-") + ("" if value is None else f" {value}")

    return _render_tokens(template, render_option, str)


def render_keywords(template: str) -> str:
    """Return `template` with its tokens in Python syntax."""

    def render_option(name: str, value: object) -> str:
        keyword = _PYTHON_KEYWORDS.get(name, name)
        return f"`{keyword}`" if value is None else f"{keyword}={value!r}"

    return _render_tokens(template, render_option, lambda name: _PYTHON_FUNCTIONS.get(name, name))


def _render_tokens(
    template: str, render_option: Callable[[str, object], str], render_command: Callable[[str], str]
) -> str:
    parts = template.split(_DELIMITER)
    tokens = map(json.loads, parts[1::2])
    parts[1::2] = [
        render_command(token) if isinstance(token, str) else render_option(*token) for token in tokens
    ]
    return "".join(parts)


class InputError(ValueError):
    """Bad input or options. The message names the cause and the remedy; commands exit with status 2."""

    def __init__(self, template: str) -> None:
        super().__init__(render_keywords(template))
        self.template = template  # Embed this in another error's message, to keep the tokens.


class SparkRequiredError(InputError):
    """The local engine cannot do this faithfully. With `--engine auto`, the command starts again on Spark."""


def serialize_error(error: InputError) -> str:
    """Return one ASCII line that carries `error` through a channel that transmits only text."""
    return _SERIALIZED_PREFIX + json.dumps(error.template)


def deserialize_error(text: str) -> InputError | None:
    """Return the error that `serialize_error` encoded somewhere in `text`, or None."""
    _, prefix, encoded = text.partition(_SERIALIZED_PREFIX)
    return InputError(json.JSONDecoder().raw_decode(encoded)[0]) if prefix else None
