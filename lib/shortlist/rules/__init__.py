"""Business rules: reading their inputs, validating them, and encoding them as integers for the search.

Entry points: `attributes.read_attributes` and `attributes.estimate_rule_bytes` for the rules that read item
columns, and `pairs.read_pairs` for exclusions and candidates.

Module       Content                          Enforced by
attributes   The filter and copied columns    `joins.shard`, which packs only the items that pass
match        `--match`                        `kernels.topk.rules.passes_user_rules`
cap          `--cap`                          `ivf.search.searcher` in a search, `joins.merging` across them
pairs        Exclusions and candidates        `passes_user_rules` for exclusions, `Searcher` for candidates
list_limit   `--max-lists-per-item`           `joins.allocation`, after the join
pair_lookup  Pairs grouped by user in memory
columns      The internal names of rule columns
tasks        Executor code that reads the item columns

A rule that is the same for every user is a filter, and needs only `attributes`. To add any other rule:

1. Declare its option in `options`, and name its columns in `columns`. The sharded join's messages have only
   the user columns of `USER_COLUMN_PREFIXES`.
2. Give it a module like `match`. Call that from `attributes` and `tasks` for item columns, and from
   `TaskContext.prepare_requests` for user columns.
3. In `joins.shard`, add its parameters to `ListRules`, pass the item data to the `Searcher`, and the user
   data in a new field of `QueryBatch`, which `QueryBatch.take` must copy.
4. Encode both in `ivf.search.matching.Matcher`, and enforce it in `kernels.topk.rules.passes_user_rules`.
   Extend the test in `kernels.topk.visit` that skips `passes_user_rules` when there are no rules.
5. Keep its item columns and parameters in `joins.allocation.refill.Refiller`.

Executors import `match`, `cap`, `columns`, `pair_lookup` and `tasks`, so these must not import `options`.
"""
