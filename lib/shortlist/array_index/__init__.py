"""Top-k search of NumPy arrays, with no Spark and no tables.

`index` defines `ArrayIndex`, `arguments` validates its arguments, and `file` is its stored format.
"""

from shortlist.array_index.index import ArrayIndex

__all__ = ["ArrayIndex"]
