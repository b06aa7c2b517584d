"""The interfaces between the pipeline and an engine. The pipeline is written once against them.

- `engine`: `Engine` opens tables, creates frames and shares objects with tasks.
- `table`: `Table` is an input that is pinned to its files or version. `Table.scan` returns a frame.
- `frame`: `Frame` is a lazy collection of Arrow batches, with relational operations and actions.
- `tasks`: the functions that `Frame.map` applies, and the counters that they return to the driver.
- `conditions`: the analysis of SQL conditions. `progress`: stage timing and the progress bar.
"""
