"""Write api.md from the public signatures and docstrings. Needs pyspark, for `shortlist.als`."""

import ast
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from shortlist.api.calls import CALLS

PAGE = Path(__file__).with_name("api.md")
PUBLIC = (
    "shortlist.recommend",
    "shortlist.similarity_join",
    "shortlist.evaluate",
    "shortlist.Index",
    "shortlist.api.index.Run",
    "shortlist.ArrayIndex",
    "shortlist.InputError",
    "shortlist.als.ALSRecommender",
    "shortlist.spark.reductions.reduce_tables",
)
FIXED_KEYWORDS = {"spark.reductions.reduce_tables": ["metric"]}  # Set from another parameter.
INTRODUCTION = """# API reference

Generated from the docstrings by `python docs/make_api.py`. [Python](python.md) is the guide, and
[Hashing](hashing.md) covers the reductions, the hash families and their theory. `AnyTable` is a Spark,
pandas, Polars or Arrow table, a path, or `table:db.name`.
[Keywords](#keywords) lists what `**options` may hold."""


def render_page() -> str:
    parts = [INTRODUCTION]
    for name in PUBLIC:
        target = resolve_name(name)
        parts += describe_member(f"## `{name}`", target)
        for method in vars(target) if inspect.isclass(target) else ():
            if not method.startswith("_") and inspect.isroutine(member := getattr(target, method)):
                parts += describe_member(f"### `{target.__name__}.{method}`", member)
    return "\n\n".join([*parts, format_keywords()]) + "\n"


def describe_member(heading: str, target: Any) -> Iterator[str]:
    yield heading
    if inspect.isroutine(target):
        yield f"```python\n{format_signature(target)}\n```"
    text, *sections = re.split(r"^(\w+)\n-+\n", inspect.getdoc(target) or "", flags=re.MULTILINE)
    yield from filter(None, [text.strip()])
    for title, body in zip(sections[::2], map(str.strip, sections[1::2]), strict=True):
        if title == "Examples":
            yield f"```pycon\n{body}\n```"
        elif entries := re.findall(r"^(\S.*)\n((?: {4}.*\n?)+)", body, re.MULTILINE):
            rows = (f"| `{name}` | {' '.join(meaning.split())} |" for name, meaning in entries)
            yield "\n".join([f"| {title} | |", "|---|---|", *rows])
        else:
            yield f"**{title}:** {body}"


def format_signature(function: Any) -> str:
    """As the source writes it, since at run time the aliases of types are lost."""
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    text = f"{node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
    text = re.sub(r"(:|->) '([^']*)'", r"\1 \2", text).replace(": ", ":\0").replace(" | ", "\0|\0")
    return textwrap.fill(text, 100, subsequent_indent="    ").replace("\0", " ")


def format_keywords() -> str:
    """One row for each keyword and meaning, with the functions that accept it."""
    functions = defaultdict(list)
    for function, call in CALLS.items():
        parameters = inspect.signature(resolve_name(f"shortlist.{function}")).parameters
        for name in set(call.keywords) - {
            *parameters,
            "index",
            "index_version",
            *FIXED_KEYWORDS.get(function, ()),
        }:
            field = call.model.model_fields[name]
            has_default = not field.is_required() and field.default not in (None, ())
            default = f"`{field.default!r}`" if has_default else ""
            meaning = " ".join(field.description.split()).replace("May be repeated.", "May be a list.")
            meaning = re.sub(r"--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), meaning)
            functions[name, default, meaning].append(function.removeprefix("spark.reductions."))
    rows = (
        f"| `{name}` | {default} | {meaning} | {', '.join(names)} |"
        for (name, default, meaning), names in sorted(functions.items())
    )
    return "\n".join(
        ["## Keywords\n", "| Keyword | Default | Meaning | Accepted by |", "|---|---|---|---|", *rows]
    )


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
