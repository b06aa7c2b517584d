"""Executes a `Plan`. The entry point is `Searcher.search`, and `request` defines its arguments and result.

    Searcher -+-> PoolScanner (`pools`) ----------+
              +-> MatchPostingLists (`matching`) -+-> Scanner -> kernels.topk
              +-----------------------------------+      +-> Router

* `searcher` splits queries into blocks, and sends each to pools, to match copies or to the whole index.
* `scanner` allocates buffers and calls the kernels for one `PackedIndex`. `queries` encodes their input.
* `router` is the coarse quantiser. `signals` detects the queries that it cannot route.
* `spilling` builds a copy of the index with each item in two buckets.
* `screening` builds the 1-bit codes that select tiles for int8 scoring.
* `work` is the cost model.
"""
