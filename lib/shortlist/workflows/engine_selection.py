"""Choosing the engine of a command or a Python call, and starting Spark."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module, util
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from shortlist.errors import InputError, SparkRequiredError, format_option, render_flags
from shortlist.options import ModelOptions, create_no_effect_error
from shortlist.storage.locations import get_scheme, resolve_local_path
from shortlist.workflows.commands import Command

if TYPE_CHECKING:
    from shortlist.dataflow.engine import Engine

T = TypeVar("T")

SMALL_INPUT_BYTES = 512 << 20  # Inputs for a run of about a minute.
_EXPLICIT_REASON = f"Asked for with {render_flags(format_option('engine'))}."


def run_on_engine(
    action: Callable[["Engine", str], T],
    options: Command,
    *,
    is_command: bool,
    session: Any = None,
    ignore_threads: bool = False,
) -> T:
    """Return `action(engine, reason)`. If the local engine raises `SparkRequiredError`, repeat it on Spark.

    `session` is the Spark session that holds one of the tables or the index. A Python call whose tables are
    all in memory starts Spark only if `options` ask for it. With `ignore_threads`, Spark accepts `threads`.
    """
    local_option = format_option("engine", "local")
    if options.engine == "local" and options.remote:
        raise InputError(f"{format_option('remote')} needs Spark, so it conflicts with {local_option}.")
    if session and (options.engine == "local" or options.remote):
        name = "remote" if options.remote else "engine"
        raise create_no_effect_error(name, "when a Spark session holds a table or the index")
    may_start_spark = is_command or bool(options.remote) or options.engine == "spark"
    may_start_spark |= any(role != "index" for role, _ in options.list_addresses())
    if session:
        reason: str | None = "A Spark session holds a table or the index."
    else:
        reason = get_spark_reason(options) if may_start_spark else None
    is_fallback = reason is None
    if reason is None:
        from shortlist.engines.local.engine import LocalEngine

        try:
            is_explicit = options.engine == "local"
            return action(
                LocalEngine(options.threads), _EXPLICIT_REASON if is_explicit else "One machine will do."
            )
        except SparkRequiredError as error:  # Raised only before anything is published.
            if options.engine == "local":
                raise InputError(f"{error.template} Leave out {local_option}.") from None
            if not may_start_spark:
                raise InputError(f"{error.template} Give the tables as Spark DataFrames.") from None
            reason = render_flags(error.template)
    if options.threads and not ignore_threads:
        raise create_no_effect_error("threads", f"on Spark, which this run uses: {reason.rstrip('.')}")
    if session:
        return action(import_module("shortlist.engines.spark.engine").SparkEngine(session), reason)
    if is_fallback and is_command:
        print(f"{reason} Starting Spark.", file=sys.stderr)
    with ExitStack() as stack:
        engine = stack.enter_context(start_spark(options, reason, is_command))
        if not is_command:  # The DataFrames and indexes that a call returns need the session.
            atexit.register(stack.pop_all().close)
        return action(engine, reason)


def get_spark_reason(options: Command) -> str | None:
    """Why the run starts on Spark, or None if the local engine is tried first."""
    if options.engine != "auto":
        return _EXPLICIT_REASON if options.engine == "spark" else None
    reasons = {
        "A Spark Connect server was named.": options.get_remote(),
        "It was started by spark-submit.": "PYSPARK_GATEWAY_PORT" in os.environ,
        "PYSPARK_SUBMIT_ARGS is set.": "PYSPARK_SUBMIT_ARGS" in os.environ,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


@contextmanager
def start_spark(options: Command, reason: str, is_command: bool = True) -> Iterator["Engine"]:
    """Yield an engine on the active session, or on a new one that can read the addresses in `options`."""
    if not util.find_spec("pyspark"):
        raise InputError(
            f"{reason} But pyspark is not installed: install Shortlist's extra `spark`, or your own pyspark."
        )
    from shortlist.engines.spark.launch.session import open_session

    addresses = options.list_addresses()
    schemes = {get_scheme(address) for _, address in addresses}
    uses_catalog = any(address.startswith("table:") for _, address in addresses)
    is_local = not uses_catalog and schemes <= {"", "file"}
    paths = [(role, Path(resolve_local_path(address))) for role, address in addresses]
    delta_logs = (chain(path.glob("_delta_log"), path.glob("v*/*/_delta_log")) for _, path in paths)
    session = open_session(
        f"shortlist {options.command}",
        options.get_remote(),
        delta=not is_local or getattr(options, "format", None) == "delta" or any(map(any, delta_logs)),
        s3=bool(schemes & {"s3", "s3a"}),
        catalog=uses_catalog,
        brief=is_command and is_local and _are_small([path for role, path in paths if "output" not in role]),
    )
    with ThreadPoolExecutor(1) as executor:  # Imports overlap with the start of the JVM.
        module = executor.submit(import_module, "shortlist.engines.spark.engine")
        if isinstance(options, ModelOptions):
            executor.submit(lambda: import_module("shortlist.ivf.search.searcher").load_search_kernels())
        with session as spark:
            yield module.result().SparkEngine(spark)


def _are_small(paths: list[Path]) -> bool:
    entries = (entry for path in paths for entry in chain([path], path.rglob("*")))
    try:
        sizes = (entry.stat().st_size for entry in entries if entry.is_file())
        return all(total <= SMALL_INPUT_BYTES for total in accumulate(sizes))
    except OSError:  # A concurrent run may be deleting its staging files.
        return False
