"""Find each peer's fastest settings that reach a case's recall on the tuning users."""

import json
import math
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from benchmarks import peers
from benchmarks.peers import Peer
from benchmarks.recipes import Recipe, SearchParameters
from benchmarks.workloads import EVALUATED_USER_COUNT, JOIN_CASE, Case, Workload

BEST_SETTINGS_COUNT = 3
JOIN = "join"  # The case name for the settings with the lowest build + search time.
# A setting is abandoned once it is this much slower than the best and still below the target recall.
ABANDON_SLOWDOWN = 2.0
# Retained settings are at most this much slower than the best.
MAX_SLOWDOWN = 1.4
# Above this dimension, searches are slow enough to time on fewer users, and coarser codes pay.
HIGH_DIMENSION = 128
# Above this many values, graphs, Faiss's RaBitQ and plain lifted ScaNN need a thorough sweep.
MAX_VALUES_FOR_SLOW_BUILDS = 50_000_000
K_FACTORS = (1, 2, 3, 5, 8, 13, 20, 30, 50, 100)
LENGTHS = tuple(2.0**power for power in range(-5, 6))


def run_sweep(
    workload: Workload, names: Collection[str], thorough: bool = False, recipes: Sequence[Recipe] = ()
) -> None:
    """Tune the peers for those of the named cases that are approximate, and add the outcome to the cache.

    Given `recipes`, only those are tried, and the previous best settings stay unless outperformed.
    """
    if cases := {name: case for name, case in workload.cases.items() if name in names and case.recall < 1}:
        previous = load_sweep(workload)
        outcome = Sweep(workload, cases, thorough).run(recipes)
        outcome["finalists"] = previous["finalists"] | outcome["finalists"]
        outcome["trials"] += previous["trials"]
        (workload.cache / "sweep.json").write_text(json.dumps(outcome, indent=1))


def load_sweep(workload: Workload) -> dict:
    """The cached sweep, if any."""
    path = workload.cache / "sweep.json"
    return json.loads(path.read_text()) if path.exists() else {"finalists": {}, "trials": []}


def get_best_settings(workload: Workload, case: str) -> list[tuple[Recipe, SearchParameters]]:
    """The best settings for the named case, or for JOIN, best first. Sweeps if the case is new."""
    if case not in load_sweep(workload)["finalists"]:
        run_sweep(workload, workload.cases.keys() - load_sweep(workload)["finalists"].keys())
    return [
        (trial.recipe, trial.knobs) for trial in map(_parse_trial, load_sweep(workload)["finalists"][case])
    ]


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    knobs: SearchParameters
    k: int
    recall: float
    users_per_second: float
    build_seconds: float


class Tuner:
    """Tunes one index on the first `users` of the sample, remembering every trial."""

    def __init__(self, peer: Peer, workload: Workload, users: int) -> None:
        self.peer = peer
        self.workload = workload
        self.users = workload.sample[:users]
        self.trials: dict[tuple[SearchParameters, int], Trial] = {}

    def run(self, parameters: SearchParameters, k: int) -> Trial:
        if (parameters, k) not in self.trials:
            timings: list[float] = []
            while len(timings) < 3 and sum(timings) < 0.06:
                start = time.thread_time()
                rows, _ = self.peer.search(self.users, k, parameters)
                timings.append(time.thread_time() - start)
            recall = self.workload.compute_tuning_recall(rows)
            speed = len(rows) / min(timings)
            self.trials[parameters, k] = Trial(
                self.peer.recipe, parameters, k, recall, speed, self.peer.metadata["build_seconds"]
            )
        return self.trials[parameters, k]

    def find_min_effort(
        self, case: Case, parameters: SearchParameters, min_throughput: float, step: float = 1.5
    ) -> Trial | None:
        """Bracket, then bisect, the effort that reaches the recall. None if slower than `min_throughput`."""
        max_effort = self.peer.recipe.lists or 4096
        failing_effort = 0
        passing_trial = None
        effort = min(parameters.effort, max_effort)
        while True:
            trial = self.run(replace(parameters, effort=effort), case.k)
            if trial.recall >= case.recall:
                if trial.users_per_second * ABANDON_SLOWDOWN < min_throughput and passing_trial is None:
                    return trial
                passing_trial = trial
            elif passing_trial is None and (trial.users_per_second < min_throughput or effort == max_effort):
                return None
            else:
                failing_effort = effort
            if passing_trial is None:
                effort = min(math.ceil(effort * step), max_effort)
            elif passing_trial.knobs.effort - failing_effort <= max(1, 0.05 * failing_effort):
                return passing_trial
            else:
                effort = max(
                    (failing_effort + passing_trial.knobs.effort) // 2, int(passing_trial.knobs.effort / step)
                )

    def find_fastest(self, case: Case, start: SearchParameters, min_throughput: float) -> Trial | None:
        """Coordinate ascent on throughput from `start`. None if no setting reaches the recall in time."""
        recipe = self.peer.recipe
        grids = {"length": LENGTHS} if recipe.lists and recipe.lifted and recipe.by_distance("dot") else {}
        if recipe.refines:
            grids["k_factor"] = K_FACTORS
        best = self.find_min_effort(case, start, min_throughput)
        if best is None and recipe.refines:  # Coarse codes may only lack candidates.
            best = self.find_min_effort(case, replace(start, k_factor=30), min_throughput)
        if best is None or best.users_per_second < min_throughput:
            return best
        for parameter, grid in grids.items():
            position = grid.index(getattr(best.knobs, parameter))
            for direction in (grid[position + 1 :], grid[:position][::-1]):
                previous_best = best
                for value in direction:
                    parameters = replace(best.knobs, **{parameter: value})
                    trial = self.find_min_effort(case, parameters, best.users_per_second, step=1.25)
                    if trial is None or trial.users_per_second <= best.users_per_second:
                        break
                    best = trial
                if best is not previous_best:
                    break
        return best


class Sweep:
    """All peers on one workload, for the named cases."""

    def __init__(self, workload: Workload, cases: dict[str, Case], thorough: bool) -> None:
        self.workload = workload
        self.cases = cases
        self.thorough = thorough
        self.tuned: dict[str, list[Trial]] = {name: [] for name in cases}
        self.trials: list[Trial] = []
        self.built: set[Recipe] = set()

    def run(self, recipes: Sequence[Recipe]) -> dict:
        if recipes:
            self._resume(recipes)
        for recipe in recipes or self._generate_recipes():
            if recipe not in self.built:
                self._tune_recipe(recipe)
        best = {name: self._validate_best(name, self._estimate_search_seconds) for name in self.cases}
        if JOIN_CASE in self.cases:
            best[JOIN] = self._validate_best(JOIN_CASE, self._estimate_join_seconds)
        best_entries = [*best.values(), *load_sweep(self.workload)["finalists"].values()]
        kept = {Recipe(**entry["recipe"]) for entries in best_entries for entry in entries}
        for recipe in self.built - kept:
            shutil.rmtree(self.workload.cache / str(recipe))
        return {
            "finalists": best,
            "trials": [asdict(trial) for trial in self.trials],
        }

    def _resume(self, retuned: Collection[Recipe]) -> None:
        """Start from the cached best settings, except those of the `retuned` recipes."""
        previous = load_sweep(self.workload)["finalists"]
        for name, tuned in self.tuned.items():
            entries = previous.get(name, []) + (previous.get(JOIN, []) if name == JOIN_CASE else [])
            tuned += {
                trial.recipe: trial for trial in map(_parse_trial, entries) if trial.recipe not in retuned
            }.values()
            tuned.sort(key=self._estimate_search_seconds)

    def _estimate_search_seconds(self, trial: Trial) -> float:
        return len(self.workload.all_users) / trial.users_per_second

    def _estimate_join_seconds(self, trial: Trial) -> float:
        return trial.build_seconds + self._estimate_search_seconds(trial)

    def _get_min_throughput(self, name: str, peer: Peer) -> float:
        """The users per second below which `peer` can be best in neither search nor the whole join."""
        if not (tuned := self.tuned[name]):
            return 0
        min_throughput = tuned[0].users_per_second / ABANDON_SLOWDOWN
        seconds_left = (
            MAX_SLOWDOWN * min(map(self._estimate_join_seconds, tuned)) - peer.metadata["build_seconds"]
        )
        if name == JOIN_CASE and seconds_left > 0:
            return min(min_throughput, len(self.workload.all_users) / seconds_left)
        return min_throughput

    def _generate_recipes(self) -> Iterator[Recipe]:
        """Every kind at 2√n lists, likely fastest first; then the best with more and fewer lists."""
        count, dimension = self.workload.items.shape
        lists = round(2 * math.sqrt(count))
        lifted = self.workload.metric == "dot"
        for kind in (
            ("ivf-pq2", "ivf-pq1", "ivf-pq4")
            if dimension > HIGH_DIMENSION
            else ("ivf-flat", "ivf-pq2", "ivf-pq1")
        ):
            yield Recipe(kind, lists, lifted)
        yield Recipe(self._get_best_recipes()[0].kind, lists)
        yield Recipe("ivf-flat", lists, self._get_best_recipes()[0].lifted)
        yield Recipe("scann", lists)
        if self.workload.metric != "euclidean":
            yield Recipe("scann-soar", lists, self._get_best_recipes()[0].lifted)
        yield Recipe("rabitq", lists // 2, self._get_best_recipes()[0].lifted)
        for axes in (128, 192) if dimension > 192 else (0,):
            yield Recipe("lorann", lists // 2, self._get_best_recipes()[0].lifted, axes)
        if self.thorough or count * dimension <= MAX_VALUES_FOR_SLOW_BUILDS:
            yield Recipe("scann", lists, lifted)
            yield Recipe("ivf-rabitq", lists, lifted)
            yield Recipe("hnsw")
            yield Recipe("symphonyqg")
        for best_recipe in self._get_best_recipes():
            for factor in (2, 0.5):
                recipe = best_recipe
                while self._is_close(recipe) and lists / 20 < recipe.lists * factor <= lists * 4:
                    recipe = replace(recipe, lists=int(recipe.lists * factor))
                    yield recipe
        if joins := [trial for trial in self.tuned.get(JOIN_CASE, []) if trial.recipe.lists]:
            recipe = min(joins, key=self._estimate_join_seconds).recipe
            yield from (replace(recipe, lists=max(recipe.lists // factor, 1)) for factor in (2, 4))

    def _get_best_recipes(self) -> list[Recipe]:
        """The fastest index with lists for each case."""
        listed = ([trial for trial in trials if trial.recipe.lists] for trials in self.tuned.values())
        return list(dict.fromkeys(trials[0].recipe for trials in listed if trials))

    def _is_close(self, recipe: Recipe) -> bool:
        """Whether `recipe` is near the best in some case. The tolerance absorbs timing noise."""
        return any(
            trial.recipe == recipe and trial.users_per_second * MAX_SLOWDOWN >= trials[0].users_per_second
            for trials in self.tuned.values()
            for trial in trials
        )

    def _build_peer(self, recipe: Recipe) -> Peer:
        return peers.build_index(recipe, self.workload.items, self.workload.metric, self.workload.cache)

    def _tune_recipe(self, recipe: Recipe) -> None:
        peer = self._build_peer(recipe)
        self.built.add(recipe)
        wide = self.workload.items.shape[1] > HIGH_DIMENSION
        tuner = Tuner(peer, self.workload, EVALUATED_USER_COUNT // (4 if wide else 2))
        for name, case in self.cases.items():
            tuned = self.tuned[name]
            min_throughput = self._get_min_throughput(name, peer)
            if best := tuner.find_fastest(
                case, _choose_initial_parameters(recipe, case, tuned), min_throughput
            ):
                tuned.append(best)
                tuned.sort(key=lambda trial: -trial.users_per_second)
            outcome = f"{best.users_per_second:,.0f} users/s, {best.knobs}" if best else "abandoned"
            print(
                f"{self.workload.name} {name} {recipe} ({peer.metadata['build_seconds']:.1f} s): {outcome}",
                flush=True,
            )
        self.trials += tuner.trials.values()

    def _validate_best(self, name: str, seconds: Callable[[Trial], float]) -> list[dict]:
        """Retune the best trials' effort on all tuning users, and measure their recall on held-out users."""
        case = self.cases[name]
        tuned = sorted(self.tuned[name], key=seconds)
        best = []
        for trial in tuned[:BEST_SETTINGS_COUNT]:
            if seconds(trial) > MAX_SLOWDOWN * seconds(tuned[0]):
                break
            peer = self._build_peer(trial.recipe)
            tuner = Tuner(peer, self.workload, EVALUATED_USER_COUNT)
            if final := tuner.find_min_effort(
                case, trial.knobs, trial.users_per_second / ABANDON_SLOWDOWN, step=1.1
            ):
                rows, _ = peer.search(self.workload.timed[:EVALUATED_USER_COUNT], case.k, final.knobs)
                best.append(asdict(final) | {"judged_recall": self.workload.compute_test_recall(rows)})
        return sorted(best, key=lambda entry: seconds(_parse_trial(entry)))


def _parse_trial(entry: dict) -> Trial:
    numbers = (entry[name] for name in ("k", "recall", "users_per_second", "build_seconds"))
    return Trial(Recipe(**entry["recipe"]), SearchParameters(**entry["knobs"]), *numbers)


def _choose_initial_parameters(recipe: Recipe, case: Case, tuned: list[Trial]) -> SearchParameters:
    """Start from the settings of the fastest similar index."""
    if not recipe.lists:
        return SearchParameters(effort=2 * case.k)
    similar = [trial for trial in tuned if trial.recipe.lists and trial.recipe.lifted == recipe.lifted]
    parameters = similar[0].knobs if similar else SearchParameters(effort=16)
    same_kind = (trial.knobs.k_factor for trial in tuned if trial.recipe.kind == recipe.kind)
    return replace(parameters, k_factor=next(same_kind, 5) if recipe.refines else 1)
