"""Top-k search over an inverted file (IVF) of int8 residuals, with exact re-scoring.

* Data: `items` (the index), `users` (a batch of queries), `rules` and `sets` (filters).
* `routing` ranks the buckets (inverted lists) for each query, and selects its probes.
* `scan` is the main loop. It groups queries by bucket, and `visit` scores one bucket for its queries.
* `screen` selects the tiles of a bucket that a query scores, from 1-bit codes.
* `candidates` keeps each query's candidates with score bounds, and re-scores the survivors in float64.
* `direct` ranks explicit candidate lists. `spilling` assigns secondary buckets at build time.

A *row* indexes the original item vectors, and a *position* the packed entries, which are sorted by bucket.
Queries are searched in blocks, and a *query slot* is a query's index in its block. In shapes, m is the
query count and d the dimension. docs/architecture.md defines slots and tiles.
"""
