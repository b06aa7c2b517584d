"""The Spark engine, for classic sessions and Spark Connect. The entry point is `engine.SparkEngine`.

- `engine` and `frame` implement the `dataflow` protocols, with `conditions`, `data_types` and `errors`.
- `launch` starts Spark, and `resources` derives size limits from its settings.
- `files` and `catalog_table` give access to the cluster's paths and tables.
- `worker` and `sharing` run on executors.
- `compat` has the differences between Spark versions, and `internals` every private PySpark call.
"""
