"""The Python API, which adapts tables and keywords to `shortlist.workflows`. `shortlist` exports its names.

- `index`, `evaluation`, `similarity`: the public functions and classes.
- `calls`: each function's keywords, and the execution of a workflow for them.
- `frames`: conversion from and to Spark, pandas, Polars and Arrow tables.
"""
