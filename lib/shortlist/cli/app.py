"""The `shortlist` command: parse the options, choose an engine, and run the command's handler."""

import logging
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import cyclopts
from pydantic import ValidationError

from shortlist.cli.config import read_config
from shortlist.cli.environment import compile_kernels, pack_environment
from shortlist.errors import InputError, render_flags
from shortlist.options import GENERAL, format_validation_error
from shortlist.workflows.commands import COMMANDS, Command

HELP = """Every user's top-k items from tables of embeddings.

A table is the path of Parquet, Delta, CSV, JSON Lines, Arrow or .npy data, or `table:db.name`.
New here? Try `shortlist demo`.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status: 0 when done, 2 for invalid input, 130 if interrupted.

    Any other failure is raised.
    """
    logger = logging.getLogger("shortlist")
    handler = _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        _create_app()(arguments, print_error=False, exit_on_error=False, result_action="return_value")
    except InputError as error:
        message = error.template
    except cyclopts.CycloptsError as error:
        error.verbose = False
        message = (
            format_validation_error(error.__cause__)
            if isinstance(error.__cause__, ValidationError)
            else str(error)
        )
    except OSError as error:
        message = f"{str(error).strip().rstrip('.')}. Check the storage's address, space and permissions."
    except MemoryError:
        message = "This machine ran out of memory. Use fewer --threads, or run on Spark with --join sharded."
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    else:
        return 0
    finally:
        logger.removeHandler(handler)
    print(f"Error: {render_flags(message)}", file=sys.stderr)
    return 2


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up at each call, because the progress display replaces stderr while it is live.
        print(f"Warning: {record.getMessage()}", file=sys.stderr)


def _create_app() -> cyclopts.App:
    shared_options: set[str] = set()  # Filled while the arguments are parsed.
    app = cyclopts.App(
        name="shortlist",
        help=HELP,
        version=lambda: metadata.version("shortlist"),
        config=partial(_apply_config, shared_options),
        suppress_keyboard_interrupt=False,
    )
    for position, (name, options) in enumerate(COMMANDS.items()):
        app.command(
            _create_command_function(options, shared_options),
            name=name,
            help=options.__doc__,
            sort_key=position,
        )
    app.command(pack_environment, sort_key=len(COMMANDS), config=[])
    app.command(compile_kernels, sort_key=len(COMMANDS) + 1, config=[])
    return app


def _apply_config(
    shared_options: set[str], app: cyclopts.App, commands: tuple[str, ...], flags: cyclopts.ArgumentCollection
) -> None:
    """Merge the `--config` file into `flags`, and add its top-level options to `shared_options`."""
    for token in flags["--config"].tokens:
        flag_values = {
            flag.name.removeprefix("--"): [each.value for each in flag.tokens]
            for flag in flags
            if flag.tokens
        }
        config = read_config(Path(token.value), commands[0], flag_values)
        shared_options.update(config.shared_options)
        for name in config.settings:
            flags[f"--{name}"].tokens.clear()
        source = cyclopts.config.Dict(config.settings, source=token.value, use_commands_as_keys=False)
        source(app, commands, flags)


def _resolve_options(options: Command, shared_options: Collection[str]) -> Command:
    """Drop the `shared_options` that have no effect on this command, and reject any other that has none."""
    tables = options.get_sources()
    unused = options.find_ineffective_options(tables).keys() & shared_options
    options = options.parse(**options.model_dump(exclude_unset=True, exclude=unused))
    options.check_options_are_effective(tables)
    return options


def _create_command_function(model: type[Command], shared_options: Collection[str]) -> Callable[..., None]:
    def run(*, options: Command) -> None:
        _execute_command(_resolve_options(options, shared_options), shared_options)

    # Cyclopts reads the flags from this annotation; "*" lifts the model's fields to the top level.
    run.__annotations__["options"] = Annotated[model, GENERAL, cyclopts.Parameter(name="*")]
    if not any(field.is_required() for field in model.model_fields.values()):
        run.__kwdefaults__ = {"options": model()}
    return run


def _execute_command(options: Command, shared_options: Collection[str]) -> None:
    # Imported here so that `--help` and invalid options return quickly.
    from shortlist.workflows.engine_selection import run_on_engine

    def run_job(engine: Any, reason: str) -> None:
        from shortlist.cli.handlers import handle_command

        handle_command(engine, reason, options)

    run_on_engine(run_job, options, is_command=True, ignore_threads="threads" in shared_options)
