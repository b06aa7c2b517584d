"""A limit on the number of lists that each item is in. The entry point is `join.allocate_lists`.

The join's lists are only the first candidates. The driver takes all users' pairs in descending score order.
When it reaches a user whose candidates are used up, a *refill* searches the items that still have capacity,
for that user and for those who are likely to be next. No accepted pair is ever withdrawn. Deferred acceptance
would need withdrawals under a cap on an array column, where one rejection can displace another item.

join    Checks the memory limit, collects the join's lists, and builds the output rows.
greedy  The loop around `kernels.allocation`, which decides whom to refill.
refill  Searches among the items with capacity: on the driver, or shard by shard.
tasks   Executor code that looks up the allocated lists.
"""
