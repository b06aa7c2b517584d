"""Outputs that are addressed as `table:db.name`. Requires Spark.

- `destination`: `claim_catalog_destination`, the entry point, selects how a table is written.
- `output`: an Iceberg or Delta table that is written through its catalog.
- `baseline`: the summary of such a table's previous run, which the quality gate compares with.
"""
