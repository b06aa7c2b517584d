"""The implementations of `dataflow.engine.Engine`: `local.engine.LocalEngine` and `spark.engine.SparkEngine`.

`parquet` has the encoding choices of both.
"""
