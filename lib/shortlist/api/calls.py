"""The keywords of each Python function, which are the options of a command, and the execution of a call."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from shortlist.api.frames import adapt_table
from shortlist.dataflow.engine import Engine
from shortlist.options import CUMULATIVE, TABLES, SaveOptions, check_option_names
from shortlist.workflows import commands
from shortlist.workflows.engine_selection import run_on_engine
from shortlist.workflows.job import Job

T = TypeVar("T")

# In Python, the `Index` class stores and selects index versions.
_COMMAND_ONLY = {"config", "index", "index_version", "index_tag", "hold_for", "keep_versions"}


@dataclass(frozen=True)
class Call:
    """A Python function that accepts the fields `keywords` of the options `model`."""

    model: type[commands.Command]
    keywords: Collection[str]

    @classmethod
    def from_command(cls, model: type[commands.Command], omitted: Collection[str] = ()) -> "Call":
        return cls(model, model.model_fields.keys() - _COMMAND_ONLY - set(omitted))

    def parse_keywords(self, keywords: Mapping[str, Any]) -> commands.Command:
        """Return validated options, whose table fields may hold a `CallerTable` instead of an address."""
        check_option_names(keywords, self.keywords)
        values = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in keywords.items()
        }
        tables: dict[str, Any] = {}
        for name, field in self.model.model_fields.items():
            value = values.get(name)
            if value is None:
                if field.is_required() and (name == "output" or name not in self.keywords):
                    tables[name] = None
            elif CUMULATIVE in field.metadata and TABLES in field.metadata:
                sources = value if isinstance(value, list | tuple) else [value]
                tables[name] = tuple(
                    adapt_table(source, name, f" {number}" if len(sources) > 1 else "")
                    for number, source in enumerate(sources, start=1)
                )
            elif (
                TABLES in field.metadata
                and name not in ("index", "output", "changes_output", "clusters_output")
                and not isinstance(value, str)
            ):
                tables[name] = adapt_table(value, name)
        # The model validates only addresses, so each of `tables` is validated as a placeholder.
        options = self.model.parse(**values | dict.fromkeys(tables, "placeholder")).model_copy(update=tables)
        options.check_options_are_effective(options.get_sources())
        return options

    def run_workflow(
        self,
        workflow: Callable[[Job, Any], T],
        keywords: Mapping[str, Any],
        session: Any = None,
        *,
        is_lazy: bool = False,
    ) -> T:
        """Return `workflow(job, options)`. `session` is the Spark session of the index, if it has one.

        With `is_lazy`, the engine's shared resources stay allocated, because the result still needs them.
        """
        options = self.parse_keywords(keywords)
        sources = (source for sources in options.get_sources().values() for source in sources)
        sessions = (source.session for source in sources if isinstance(source, commands.CallerTable))

        def run_job(engine: Engine, reason: str) -> T:
            with nullcontext() if is_lazy else engine.resource_scope():
                return workflow(Job(engine, reason, options, quiet=True), options)

        return run_on_engine(
            run_job, options, is_command=False, session=next(filter(None, sessions), session)
        )


# Keyed by the function's name under `shortlist`. The API reference is generated from this.
CALLS = {
    "recommend": Call.from_command(commands.Run),
    "similarity_join": Call.from_command(commands.SimilarityJoin),
    "evaluate": Call.from_command(commands.Evaluate),
    "Index.build": Call.from_command(commands.BuildIndex, ["summary", *SaveOptions.model_fields]),
    "Index.update": Call.from_command(commands.UpdateIndex, ["summary", *SaveOptions.model_fields]),
    "Index.load": Call(commands.ReadsIndex, ["index", "index_version"]),
    "Index.save": Call(commands.WritesIndex, ["index", *SaveOptions.model_fields]),
    "Index.run": Call.from_command(commands.Recommend),
    "Index.explain": Call.from_command(commands.Explain),
    "Index.similar_items": Call.from_command(commands.SimilarItems),
    "spark.reductions.reduce_tables": Call.from_command(commands.ReduceTables, ["summary"]),
}
