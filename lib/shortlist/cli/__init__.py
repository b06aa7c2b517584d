"""The `shortlist` command, which parses options and prints results. `shortlist.workflows` does the work.

The entry point is `main`, in `app`. `config` reads the TOML file, `handlers` pairs each command with its
workflow, and `printing` formats the results. `demo` and `environment` are the commands without a workflow.
"""

from shortlist.cli.app import main

__all__ = ["main"]
