"""`reductions.reduce_tables`, at its documented import path, with its executor code in `tasks`.

The Spark engine is `shortlist.engines.spark`.
"""
