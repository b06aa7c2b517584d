"""Reads one data file as Arrow batches. The entry points are `describe_file` and `read_file` in `readers`.

`csv` parses delimited text as strings, and `text_types` infers the column types of a text table.
"""
