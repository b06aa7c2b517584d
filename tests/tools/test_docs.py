"""The documentation is consistent with the code."""

import doctest
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest

from shortlist.results.summary import make_empty_summary
from shortlist.workflows.commands import COMMANDS

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [*sorted(DOCS.glob("*.md")), ROOT / "CONTRIBUTING.md", ROOT / "README.md"]


def read_page(page):
    return page.read_text(encoding="utf-8")


def test_api_reference_is_current():
    generated = runpy.run_path(str(DOCS / "make_api.py"))["render_page"]()
    assert read_page(DOCS / "api.md") == generated, "Run python docs/make_api.py"


@pytest.mark.parametrize(
    "module", ["api.index", "api.evaluation", "api.similarity", "array_index.index", "spark.reductions"]
)
def test_examples_in_docstrings(module):
    failed, attempted = doctest.testmod(import_module(f"shortlist.{module}"))
    assert attempted
    assert not failed


def test_every_field_of_the_summary_is_described():
    first_cells = re.findall(r"^\| (`.*?) \|", read_page(DOCS / "summary.md"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(first_cells))) == make_empty_summary().keys()


def test_options_in_the_manual_exist():
    known = {name.replace("_", "-") for command in COMMANDS.values() for name in command.model_fields}
    for name in (
        "options",
        "tables",
        "rules",
        "publishing",
        "report",
        "summary",
        "index",
        "joins",
        "evaluation",
    ):
        text = re.sub(r"--set [^`]*", "", read_page(DOCS / f"{name}.md"))  # Flags of the benchmarks.
        assert set(re.findall(r"--([a-z]+(?:-[a-z]+)*)", text)) <= known | {"help"}


def test_links_resolve():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_page(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_architecture_page_names_existing_modules():
    paths = re.findall(r"`(\w+/[\w/.]*)`", read_page(DOCS / "architecture.md"))
    assert [path for path in paths if not (ROOT / "lib/shortlist" / path).exists()] == ["lib/shortlist/"]
