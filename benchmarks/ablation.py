"""Disable each heuristic of the planner and the index in turn, and report the change in recall and work.

    python -m benchmarks.ablation DATA [--sets SET ...] [--heuristics NAME ...]

Each set is a variant of a benchmark set on which no constant was tuned: a subset, under another metric or
with users and items swapped. The groups of users are those of `benchmarks.fairness`. A heuristic is disabled
by patching its constant or function. Rows that equal the baseline are omitted.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.fairness import JOINS, Measurement, Scenario, format_measurement, print_rows
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.tuning.scan_options import choose_probe_weight

TOTAL_USERS = 1_000_000  # Assumed by the planner, so that it considers every strategy.
HIDDEN_REGIONS = 3


class Variant(NamedTuple):
    source: str
    metric: str
    item_count: int
    swapped: bool = False


VARIANTS = {
    "goodreads-1m-subset": Variant("goodreads-1m-als", "dot", 150_000),
    "gowalla-swapped": Variant("gowalla-als", "dot", 30_000, swapped=True),
    "bpr-swapped": Variant("goodreads-bpr", "dot", 60_000, swapped=True),
    "gowalla-cosine": Variant("gowalla-als", "cosine", 40_000),
    "fashion-euclidean": Variant("fashion-mnist", "euclidean", 20_000),
    "wordnet-subset": Variant("wordnet-minilm", "cosine", 30_000),
}

# "exact" is the broadcast join at recall 1.
BROADCAST = ("broadcast",)
SHARDED = ("sharded",)
BOTH = BROADCAST + SHARDED
EXACT = ("exact",)


class Ablation(NamedTuple):
    target: str  # The constant or function, within `shortlist.ivf`.
    replacement: object
    joins: tuple[str, ...] = BROADCAST
    rebuilds_index: bool = False


HEURISTICS = {
    "tail-test": Ablation("tuning.recall._TAIL_LOSS_FACTOR", np.inf, BOTH),
    "bisection": Ablation("tuning.strategy._MAX_TRIALS", 1, BOTH),
    "last-label": Ablation("tuning.scan_options._limit_ranked_buckets", lambda _, plan: plan, BOTH),
    "probe-weight": Ablation("tuning.scan_options._PROBE_WEIGHTS", (0.3,), BOTH),
    "first-probe-weight": Ablation(
        "tuning.scan_options._choose_first_probe_weight", choose_probe_weight, SHARDED
    ),
    "shrunk-bounds": Ablation("tuning.scan_options._BOUND_DEVIATIONS", ()),
    "bound-search": Ablation("tuning.scan_options._BOUND_DEVIATIONS", (2,)),
    "screening": Ablation("tuning.scan_options.MIN_SCREEN_WIDTH", np.inf),
    "spilling": Ablation("tuning.scan_options._MAX_SPILL_BYTES", 0),
    "fewer-probes": Ablation("tuning.probes._PROBE_SHARE", 1),
    "min-weight": Ablation("tuning.probes._DEEP_LOSS_FACTOR", 1e9, BOTH),
    "shard-weight": Ablation("tuning.probes._SHARD_LOSS_FACTOR", 1e9, SHARDED),
    "bucket-weights": Ablation("tuning.probes._BUCKET_LOSS_FACTOR", 1e12, BOTH),
    "bucket-weight-margin": Ablation("tuning.probes._BUCKET_WEIGHT_MARGIN", 1e-6, BOTH),
    "simulated-exclusions": Ablation("tuning.probes._SIMULATED_EXCLUSIONS", ()),
    "signal": Ablation("tuning.probes._SIGNAL_SHARE", 0, BOTH),
    "signal-minor-axes": Ablation("search.signals._MINOR_AXIS_COUNT", 0, BOTH),
    "pools": Ablation("tuning.pool_strategy._MIN_USERS", np.inf),
    "pool-score-limit": Ablation("tuning.pool_strategy._SCORE_QUANTILES", (0,)),
    "pool-rarity-limit": Ablation(
        "tuning.pool_strategy._compute_rarities", lambda shares, _: np.zeros_like(shares, np.float32)
    ),
    "pool-residual-limit": Ablation("tuning.pool_strategy._MIN_RESIDUAL", np.inf),
    "strict-pools": Ablation("tuning.pool_strategy._STRICT_LOSS", 1e-9),
    "neighbour-votes": Ablation("tuning.votes._CLUSTER_WEIGHTS", (1,)),
    "global-votes": Ablation("tuning.votes._GLOBAL_WEIGHT", 1e-9),
    "exact-first-probes": Ablation(
        "search.scanner.Scanner._plan_exact_probes", lambda _, plan: replace(plan, probes=4), EXACT
    ),
    "bands": Ablation("partitioning.bands._MIN_BAND_ITEMS", 1e12, rebuilds_index=True),
    "single-band-trial": Ablation(
        "partitioning.cell_selection._MAX_SINGLE_BAND_COST", 0, rebuilds_index=True
    ),
    "screened-cells": Ablation("partitioning.cell_selection._SCREENED_DISCOUNT", 1, rebuilds_index=True),
    "cell-refit": Ablation("partitioning.cell_selection._MIN_REFIT_GROWTH", np.inf, rebuilds_index=True),
    "cell-spread": Ablation("partitioning.budget._UNIFORM_SHARE", 0, rebuilds_index=True),
    "cell-order": Ablation(
        "partitioning.cells._order_by_similarity", lambda centres: slice(None), SHARDED, True
    ),
    "pca": Ablation("index.space._PCA_DIMENSIONS", range(0), rebuilds_index=True),
    "balancing": Ablation("index.space._MIN_BALANCE_GAIN", np.inf, rebuilds_index=True),
}


def load_scenario(data: Path, variant: Variant, test_users: int) -> Scenario:
    sides = ("users", "items") if variant.swapped else ("items", "users")
    items, users = (np.load(data / variant.source / f"{side}.npy", mmap_mode="r") for side in sides)
    rows = np.sort(np.random.default_rng(0).permutation(len(items))[: variant.item_count])
    return Scenario(items[rows], users, variant.metric, test_users, hidden_regions=HIDDEN_REGIONS)


def measure_join(scenario: Scenario, searcher: Searcher, join: str, recall: float) -> Measurement:
    plan_join = JOINS["broadcast" if join == "exact" else join]
    searcher = Searcher(searcher.packed_index)  # Without state cached under another patch.
    return scenario.measure(
        plan_join(searcher, scenario.sample, 1 if join == "exact" else recall, TOTAL_USERS)
    )


def format_change(measurement: Measurement, baseline: Measurement) -> dict[str, str]:
    cells = {
        group: f"{recall - baseline.recalls[group]:+.3f}" for group, recall in measurement.recalls.items()
    }
    cells["Under 0.5"] = f"{measurement.under_half - baseline.under_half:+.2%}"
    return cells | {"Work": f"{measurement.work / baseline.work - 1:+.1%}"}


def run_ablations(options: argparse.Namespace) -> Iterator[dict[str, str]]:
    for name in options.sets:
        scenario = load_scenario(options.data, VARIANTS[name], options.users)
        searcher = scenario.build_searcher()
        baselines = {join: measure_join(scenario, searcher, join, options.recall) for join in BOTH + EXACT}
        for join, baseline in baselines.items():
            yield {"Set": name, "Join": join, "Disabled": "nothing"} | format_measurement(baseline)
        for heuristic in options.heuristics:
            ablation = HEURISTICS[heuristic]
            with mock.patch(f"shortlist.ivf.{ablation.target}", ablation.replacement):
                ablated = scenario.build_searcher() if ablation.rebuilds_index else searcher
                results = {
                    join: measure_join(scenario, ablated, join, options.recall) for join in ablation.joins
                }
            for join, result in results.items():
                if result != baselines[join]:
                    yield {"Set": name, "Join": join, "Disabled": heuristic} | format_change(
                        result, baselines[join]
                    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a directory of sets, each with items.npy and users.npy")
    parser.add_argument("--sets", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--heuristics", nargs="*", choices=HEURISTICS, default=list(HEURISTICS))
    parser.add_argument("--recall", type=float, default=0.99)
    parser.add_argument("--users", type=int, default=6_000, help="the number of test users")
    print_rows(run_ablations(parser.parse_args()))


if __name__ == "__main__":
    main()
