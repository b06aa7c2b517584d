"""The one DuckDB configuration, for the driver and for Spark's Python workers."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shortlist.limits import count_usable_cores, get_memory_budget

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# DuckDB's CSV and JSON readers allocate buffers of 32 MB, and its operators need a few for each thread.
MIN_BYTES_PER_THREAD = 128 << 20

_spill_directories: dict[str, int] = {}  # Each with the id of the process that created it.


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def connect(threads: int = 1, **settings: Any) -> Iterator["DuckDBPyConnection"]:
    """An in-memory database that spills to a private directory beyond its share of the memory budget.

    The share is in proportion to `threads`, so one single-threaded connection for each core fits the budget.
    `settings` are further DuckDB options, such as `enable_external_access=False`.
    """
    import duckdb

    share = get_memory_budget().sql_bytes * min(threads / count_usable_cores(), 1)
    memory_limit = max(int(share), MIN_BYTES_PER_THREAD)
    with create_spill_directory() as spill_directory:
        config = {
            "threads": min(threads, memory_limit // MIN_BYTES_PER_THREAD),
            "memory_limit": f"{memory_limit}B",
            "temp_directory": spill_directory,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        with duckdb.connect(config=config) as database:
            database.execute("SET enable_progress_bar = false; SET GLOBAL TimeZone = 'UTC'")
            for name, value in settings.items():
                database.execute(f"SET {name} = ?", [value])
            yield database


def install_sigterm_handler() -> None:
    """Make SIGTERM remove the spill directories, unless the application handles the signal itself.

    Only the main thread can install a handler, so code that connects from other threads calls this first.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _handle_sigterm)


def _handle_sigterm(signal_number: int, frame: object) -> None:
    for directory, process_id in list(_spill_directories.items()):
        if process_id == os.getpid():  # A forked child inherits its parent's entries.
            shutil.rmtree(directory, ignore_errors=True)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # The default action does not apply to a container's process 1.


@contextmanager
def create_spill_directory() -> Iterator[str]:
    install_sigterm_handler()
    with tempfile.TemporaryDirectory(prefix="shortlist-") as directory:
        _spill_directories[directory] = os.getpid()
        try:
            yield directory
        finally:
            del _spill_directories[directory]
