"""Files on any file system, independent of the engine.

- `locations`: `Location`, a path and its file system.
- `filesets` and `formats`: discovering and reading the files of a table. `delta_log`: Delta versions.
- `staging`, `ownership` and `permissions`: replacing a directory safely.
- `sql`: DuckDB connections within the memory budget.
"""
