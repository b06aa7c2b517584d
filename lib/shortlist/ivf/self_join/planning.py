"""Choosing between the graph and the ordinary search for a self-join, and tuning the graph."""

from dataclasses import replace

import numpy as np

from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.search.request import Plan
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.self_join.graph import GraphBuilder
from shortlist.ivf.self_join.searcher import MIN_GRAPH_K, GraphSearcher, count_build_work, count_search_work
from shortlist.ivf.tuning.planner import PlanOptions, TuningResult, choose_plan
from shortlist.ivf.tuning.samples import SearchSample
from shortlist.ivf.tuning.scan_options import choose_probe_weight
from shortlist.limits import get_memory_budget

MAX_GRAPH_K = 32  # The graph search costs k² for each item.
_DEGREE_RATIO = 1.6  # Edges that each item finds, relative to k.
_MIN_PROBES = 4
# Measured: where the probes alone lose a fraction x of the neighbours, the graph loses at best about x^1.8.
_LOSS_EXPONENT = 1.8
_PLANNED_LOSS = 0.7  # Of the allowed loss. The criterion's margin takes the rest.
_DOUBLING_LOSS_RATIO = 0.6  # Measured: the loss with twice the probes, relative to the loss before.
_SLACKS = (1.0, 1.03, 1.05, 1.07, 1.09, 1.11, 1.14, 1.17, 1.2)
_TUNED_WORK_RATIO = 0.6  # Measured: the work of a tuned ordinary search, relative to a fixed probe count.
_TUNING_SEARCHES = 1_500  # Measured: tuning the ordinary search costs as much as this many exact searches.
_QUANTISING_WORK = 400  # For each coordinate of an item.


def plan_graph_search(sample: SearchSample, options: PlanOptions) -> tuple[TuningResult, Searcher]:
    """Return the cheaper plan and its searcher. `sample` holds indexed items, which exclude themselves."""
    index = sample.searcher.packed_index
    degree = round(_DEGREE_RATIO * max(options.k, MIN_GRAPH_K))
    if not (sample.truth.rows >= 0).all() or len(sample) < 2:
        outcome = "needs more items"
    elif index.nbytes + _count_graph_bytes(index, degree) > get_memory_budget().index_bytes:
        outcome = "would exceed the memory budget"
    elif result := _tune_graph(sample, options, degree):
        return result
    else:
        outcome = "would take more work"
    planned = choose_plan(sample, options)
    return replace(planned, reason=f"{planned.reason} A neighbour graph {outcome}."), sample.searcher


def _count_graph_bytes(index: PackedIndex, degree: int) -> int:
    """Two int8 copies of each item, its int64 edges, and those merged with their reverses."""
    return len(index) * (2 * index.space.dimension + 8 * 5 * degree)


def _tune_graph(
    sample: SearchSample, options: PlanOptions, degree: int
) -> tuple[TuningResult, Searcher] | None:
    """Widen the graph search until it meets the target, or double the probes where that costs less.

    Returns None if neither is expected to meet it with less further work than the ordinary search.
    """
    index = sample.searcher.packed_index
    tuning_set, validation_set = sample.split()
    start = Plan(options.k, shrink=index.space.error_deviation)
    ordinary_plan = choose_probe_weight(tuning_set, start, options.recall)
    exact_work = float(sample.truth.work.mean())
    ordinary_work = _TUNED_WORK_RATIO * tuning_set.estimate_cost(ordinary_plan).work
    max_work = min(ordinary_work + _TUNING_SEARCHES * exact_work / len(index), exact_work)
    allowed_loss = 1 - options.recall
    probe_recall = 1 - (_PLANNED_LOSS * allowed_loss) ** (1 / _LOSS_EXPONENT)
    probes = max(tuning_set.locate_neighbours(ordinary_plan).count_probes(probe_recall), _MIN_PROBES)
    search_work = float(count_search_work(index, degree**2 / _DEGREE_RATIO))
    if _QUANTISING_WORK * index.space.dimension + count_build_work(index, probes) + search_work > max_work:
        return None

    builder = GraphBuilder(index, degree, sample.threads)
    while True:
        graph = builder.build_graph(probes)
        plan = Plan(options.k, probes)
        build_work = count_build_work(index, probes)  # Doubling the probes would cost this much again.
        doubling_work = np.inf  # The least further work with which twice the probes should meet the target.
        curve = []
        for slack in _SLACKS:
            searcher = GraphSearcher(index, graph, slack)
            tuning = replace(tuning_set, searcher=searcher)
            validation = replace(validation_set, searcher=searcher)
            scanned, work = tuning.measure_cost(plan)
            curve.append((float(tuning.measure_recalls(plan).mean()), scanned / len(index), work))
            if work - build_work > min(doubling_work, max_work):
                break
            loss = tuning.measure_loss(plan)
            if _DOUBLING_LOSS_RATIO * loss <= allowed_loss:
                loss = max(loss, validation.measure_loss(plan, is_validation=True))
            if loss <= allowed_loss:
                reason = (
                    f"Scanning about {probes} buckets for each item, then reverse edges and neighbours of "
                    f"neighbours, meets the target, for {work / exact_work:.0%} of the work of exact search."
                )
                planned = TuningResult(plan, reason, scanned / len(index), work, exact_work, curve=curve)
                planned = replace(planned, validation_indices=validation.indices)
                planned = planned.add_accuracy(validation.search(plan), validation.truth, index.space.metric)
                return planned, searcher
            if _DOUBLING_LOSS_RATIO * loss <= allowed_loss:
                doubling_work = min(doubling_work, work)
        if probes >= len(index.bucket_stats) or doubling_work > max_work:
            return None
        probes *= 2
