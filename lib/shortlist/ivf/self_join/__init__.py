"""The self-join: each item's nearest other items, under a metric by which nearness is mutual.

`planning.plan_graph_search` decides whether it is cheaper than the ordinary search, and tunes it.

    graph      each item scans a few buckets, and every edge that it finds is also reversed
    searcher   each item searches that graph from its own edges, and its candidates are ranked exactly
    planning   chooses the probes and the width of the graph search on a sample with ground truth
"""
