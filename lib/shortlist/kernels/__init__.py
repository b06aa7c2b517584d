"""All code that Numba compiles, in three layers. Each imports only the layers before it.

* `jit`: the `kernel`, `inner` and `outlined` decorators, and the on-disk cache of machine code.
* `simd`: intrinsics written in LLVM IR, for float vectors and for the int8 scoring loop of each CPU type.
* Kernels: the search in `topk`, `neighbour_graph` and `graph_search`;
  vector preparation in `points`, `projection` and
  `quantisation`; k-means in `clustering`; hashing in `signs` and `xxhash`; and `selection`, `sorting` and
  `grouping`.

`parallel` runs kernels on threads.

Kernels cannot allocate, so a Python wrapper passes their output and scratch arrays. Docstrings give shapes
as (rows, columns). docs/architecture.md defines the tile layout in which items are stored.
"""
