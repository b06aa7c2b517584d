"""The one orchestration under the commands and the Python API.

A front end parses an options model of `commands`, and calls `engine_selection.run_on_engine`. On that engine
it creates a `Job`, and passes it to a workflow: a function of `(job, options)`.

- `commands`: each command's options model. Flags, config keys and Python keywords all derive from these.
- `engine_selection`: chooses the engine, and starts Spark.
- `job`: opens the input tables, and writes the summary.
- `indexes`: the workflows that build, update, save and load an index.
- `recommendations`: the workflows `run`, `recommend`, `similar-items` and `explain`.
- `similarity`: the workflow `similarity-join`.
- `planning`: combines an index, requests and rules into a `PlannedRun`.
- `delivery`: publishes a `PlannedRun` and writes its report, or computes its rows for a Python caller.
- `evaluation`, `hash_comparison`: the workflows `evaluate` and `compare-hashes`.

A new option is one field, in `commands` or in `shortlist.options`. A new command is a model in `COMMANDS` and
a workflow; `cli.handlers` then prints its result, and `api.calls` exposes it to Python.

`commands` imports no numerical library, so that `--help` stays fast.
"""
