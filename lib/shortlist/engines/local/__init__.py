"""The local engine: threads of this process, with no JVM and no open port.

- `engine` (`LocalEngine`, the entry point) and `frame` implement the `dataflow` protocols.
- `threads` schedules batches, `writers` writes part files, and `delta` wraps the `deltalake` library.
- `sql` runs joins and sorts in DuckDB, and `conditions` translates Spark SQL conditions for it.
"""
