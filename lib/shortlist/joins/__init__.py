"""The two joins of users with an index, which produce the lazy rows of the output.

Entry points: `requests.build_user_requests` prepares the users, and `broadcast.build_broadcast_join` or
`sharded.build_sharded_join` maps a `JoinInput` to a `JoinResult`. `indexing.placement` chooses between them.
For similar items, `self_join.plan_self_join` tries a neighbour graph first.
`allocation` applies a limit on the lists for each item to a `JoinResult`.

Driver: `interface` (input and result), `requests`, `fallback` (for cold users), `broadcast`, `sharded`.
Executors: `tasks`, `sharded_tasks`, `shard` (a search under the rules), `merging`, `layout` (output rows).
"""
