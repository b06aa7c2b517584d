"""Stateless operations on Arrow columns, shared by the engines and the features.

- `arrays`: conversion between Arrow and NumPy, and list offsets.
- `types`: the portable types, which every engine and table format supports.
- `ids`: id types, hashes and int64 keys.
- `values`: hashes of attribute values, and number parsing.
"""
