"""Time Shortlist and the best peers on the same users, interleaved."""

import pickle
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.recipes import Recipe, SearchParameters
from benchmarks.sweep import JOIN, get_best_settings
from benchmarks.workloads import EVALUATED_USER_COUNT, JOIN_CASE, Case, Workload
from shortlist import ArrayIndex
from shortlist.ivf.precompile import precompile_kernels

ROUNDS = 15
# A search is skipped in the remaining rounds once it has used this many seconds.
TIME_BUDGET_SECONDS = 3.0


@dataclass
class TimedSearch:
    """`search` takes users and returns rows and scores. `metadata` are recorded with its timings."""

    search: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    users: np.ndarray
    metadata: dict
    timings: list[float] = field(default_factory=list)


def compare_with_peers(workload: Workload, cases: dict[str, Case]) -> list[dict]:
    """One row for each case. Times are the process's CPU seconds, so a stray thread gains nothing."""
    precompile_kernels()  # So that compiling counts as neither building nor planning.
    index, build_seconds = _time_call(
        ArrayIndex.build, workload.items, metric=workload.metric, users=workload.sample
    )
    built = {
        "build_seconds": build_seconds,
        "megabytes": len(pickle.dumps((index.model, index.packed_index))) / 1e6,
    }
    rows = []
    for name, case in cases.items():
        plan, plan_seconds = _time_call(index.plan, workload.sample, k=case.k, recall=case.recall)
        metadata = {"name": "shortlist", "search": plan.search, "plan_seconds": plan_seconds, **built}
        shortlist_search = TimedSearch(partial(index.search, plan=plan), workload.timed, metadata)
        shortlist, *baselines = _time_searches(
            [shortlist_search, *_load_peer_searches(workload, name, case)], workload
        )
        baselines.sort(key=lambda baseline: -baseline["users_per_second"])
        ratio = shortlist["users_per_second"] / baselines[0]["users_per_second"]
        rows.append(
            {"set": workload.name, "case": name, "ratio": ratio, "shortlist": shortlist, "peers": baselines}
        )
        print(
            f"{workload.name} {name}: {ratio:.2f}x, {shortlist['users_per_second']:,.0f} users/s "
            f"at recall {shortlist['recall']:.4f}",
            flush=True,
        )
    return [*rows, _compare_whole_join(workload, cases[JOIN_CASE])] if JOIN_CASE in cases else rows


def _compare_whole_join(workload: Workload, case: Case) -> dict:
    """Time build, plan and search for all users, against the peer with the lowest build + search time.

    Each peer is rebuilt, and its search time is extrapolated from the timed users.
    """
    all_users = workload.all_users

    def join(users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        index, seconds = _time_call(
            ArrayIndex.build,
            workload.items,
            metric=case.metric,
            users=workload.sample,
            total_users=len(users),
        )
        builds.append(seconds)
        return index.search(users, k=case.k, recall=case.recall)

    builds: list[float] = []
    shortlist_search = TimedSearch(join, all_users, {"name": "shortlist"})
    shortlist, *baselines = _time_searches(
        [shortlist_search, *_load_peer_searches(workload, JOIN, case)], workload
    )
    shortlist |= {"build_seconds": min(builds), "join_seconds": min(shortlist["seconds"])}
    for baseline in baselines:
        with tempfile.TemporaryDirectory(dir=workload.cache) as build_directory:
            rebuilt = peers.build_index(
                Recipe(**baseline["recipe"]), workload.items, case.metric, Path(build_directory)
            )
        baseline["build_seconds"] = min(baseline["build_seconds"], rebuilt.metadata["build_seconds"])
        baseline["join_seconds"] = baseline["build_seconds"] + len(all_users) / baseline["users_per_second"]
    baselines.sort(key=lambda baseline: baseline["join_seconds"])
    ratio = baselines[0]["join_seconds"] / shortlist["join_seconds"]
    print(f"{workload.name} {JOIN}: {ratio:.2f}x, {shortlist['join_seconds']:.2f} s", flush=True)
    return {"set": workload.name, "case": JOIN, "ratio": ratio, "shortlist": shortlist, "peers": baselines}


def _load_peer_searches(workload: Workload, name: str, case: Case) -> list[TimedSearch]:
    if case.recall == 1:  # Brute force costs the same for every user, so a few thousand show its speed.
        settings = [(Recipe("flat"), SearchParameters())]
        users = workload.timed[:EVALUATED_USER_COUNT]
    else:
        settings = get_best_settings(workload, name)
        users = workload.timed
    baselines = []
    for recipe, parameters in settings:
        peer = peers.build_index(recipe, workload.items, workload.metric, workload.cache)
        metadata = {"name": str(recipe), "knobs": asdict(parameters), **peer.metadata}
        baselines.append(TimedSearch(partial(peer.search, k=case.k, parameters=parameters), users, metadata))
    return baselines


def _time_searches(searches: list[TimedSearch], workload: Workload) -> list[dict]:
    for _ in range(ROUNDS):
        for timed in searches:
            if sum(timed.timings) < TIME_BUDGET_SECONDS:
                (rows, _), seconds = _time_call(timed.search, timed.users)
                if not timed.timings:
                    timed.metadata["recall"] = workload.compute_test_recall(rows)
                timed.timings.append(seconds)
    return [
        timed.metadata
        | {
            "users": len(timed.users),
            "seconds": timed.timings,
            "users_per_second": len(timed.users) / min(timed.timings),
        }
        for timed in searches
    ]


def _time_call(function: Callable, *arguments: object, **keywords: object) -> tuple:
    start = time.process_time()
    result = function(*arguments, **keywords)
    return result, time.process_time() - start
