"""Each command's workflow, and the function that prints its result."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from shortlist.cli import printing
from shortlist.dataflow.engine import Engine
from shortlist.workflows.commands import Command
from shortlist.workflows.job import Job

# Workflows are named as `module:function`, so that a command imports only its own.
HANDLERS: dict[str, tuple[str, Callable[[Any], None]]] = {
    "demo": ("cli.demo:run_demo", lambda _: None),
    "run": ("workflows.recommendations:build_and_recommend", printing.print_search_result),
    "build-index": ("workflows.indexes:build_stored_index", printing.print_summary),
    "update-index": ("workflows.indexes:update_stored_index", printing.print_summary),
    "recommend": ("workflows.recommendations:recommend", printing.print_search_result),
    "similar-items": ("workflows.recommendations:find_similar_items", printing.print_search_result),
    "similarity-join": ("workflows.similarity:join_similar_rows", printing.print_search_result),
    "explain": ("workflows.recommendations:explain", printing.print_explanation),
    "evaluate": ("workflows.evaluation:evaluate", printing.print_metrics),
    "compare-hashes": ("workflows.hash_comparison:compare_hashes", printing.print_hash_comparison),
}


def handle_command(engine: Engine, engine_reason: str, options: Command) -> None:
    workflow_name, print_result = HANDLERS[options.command]
    workflow = resolve_name(f"shortlist.{workflow_name}")
    with engine.resource_scope():
        print_result(workflow(Job(engine, engine_reason, options), options))
