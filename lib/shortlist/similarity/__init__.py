"""The similarity join: every pair of rows that passes a threshold, in one table or between two.

Left rows are the requests of a top-k run, and right rows are its index, so both share reading, rules and
packing. The search is `ivf.search.pairs`, and its planner `ivf.tuning.pairs`. `workflows.similarity` calls:

- `inputs`: reads the tables, builds the index and applies the rules, which gives a `JoinInput`.
- `join`: estimates the pair count, plans the search, and returns the lazy pairs of either join.
- `tasks`: the executor side of `join`.
- `distinct`: merges the two directions of an approximate self-join.
- `clusters`: connected components of the pairs.
"""
