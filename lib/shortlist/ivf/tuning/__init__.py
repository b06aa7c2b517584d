"""Planning: choosing the cheapest search parameters that meet a recall target on a sample of users.

`planner.choose_plan` splits a sample into a tuning set and a validation set, tunes each strategy that
applies with `tune_strategy`, and keeps the plan with the least counted work. The sharded join calls it
directly. The broadcast join and `ArrayIndex` call `planner.plan_search`, which first computes the sample.

    choose_plan ── tune_strategy ──┬── Strategy: maps one number, a nominal loss, to a `Plan`
                                   │     ExactStrategy                         strategy.py
                                   │     ProbeStrategy, ShardedProbeStrategy   probes.py, scan_options.py
                                   │     PoolStrategy                          pool_strategy.py, votes.py
                                   └── Sample: users with ground truth; measures a plan's loss and cost
                                         SearchSample    by trial searches (broadcast join)   samples.py
                                         ShardedSample   from bucket statistics (sharded join)

A *loss* is 1 − recall. `recall.compute_loss` reduces users' recalls to the one loss that must be within the
target, and `neighbours` predicts a plan's misses without a search. Work is counted, not timed, so the same
input gives the same plan. docs/method.md explains the method. `benchmarks.ablation` measures each heuristic.

`pairs` plans the range search of a similarity join, whose criterion counts pairs instead of lists.
"""
