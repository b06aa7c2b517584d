"""Top-k search over an inverted file (IVF), on NumPy arrays. It knows nothing of tables or engines.

* `partitioning` assigns each item to a bucket (an inverted list): `Partitioner`.
* `index` packs the buckets into int8 tiles: `PackedIndex`.
* `search` executes a `Plan` for a batch of queries: `Searcher`.
* `tuning` finds the cheapest `Plan` that meets a recall target: `plan_search`.
* `self_join` finds the items' own neighbours over a graph, where that is cheaper: `plan_graph_search`.
* `precompile` compiles every kernel ahead of its first use.

In shapes, n is the item count, m the query count, b the bucket count and d the dimension. `width` is the
dimension after projection into the `VectorSpace`. A *row* indexes the original item vectors, and a *position*
the packed entries. A bucket's *label* is an int64 that identifies it across shards.
"""
