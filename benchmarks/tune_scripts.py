"""Tune the peers' scripts for each whole job, and record every index that was tried in peer_settings.json.

The objective is the one-thread CPU time of building and searching, at the job's recall on the tuning split.
"""

import argparse
import itertools
import json
import math
import time
from typing import Any, NamedTuple

import faiss
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import faiss_script, results
from benchmarks.faiss_script import Settings
from benchmarks.jobs import PARTS, SETTINGS_PATH, Job, QuerySample, select_jobs
from benchmarks.tables import Tables

K_FACTORS = (1.5, 2, 3, 5, 8, 14, 24)
FETCH_RATIOS = (0.5, 1)
MIN_PCA_DIMENSION = 192
NEIGHBOUR_COUNTS = (12, 14, 17, 20, 24, 29, 35, 42, 50)
PYNNDESCENT_VARIANTS = {
    "trees": {"n_trees": 6},
    "trees-int8": {"n_trees": 6, "progressive_build": True},
    "leaders-int8": {"tree_init": "leaders", "progressive_build": True},
}


class IndexChoice(NamedTuple):
    list_count: int
    code_dimensions: int  # For each 4-bit fast-scan code, or 0 for uncompressed vectors.
    transform: str  # "", "RR" (a random rotation) or "PCAR" (to a quarter of the dimension).

    def make_settings(self, dimension: int) -> Settings:
        multiple = 4 if self.code_dimensions else 8
        width = math.ceil(dimension / multiple) * multiple
        coded_width = math.ceil(width / 32) * 8 if self.transform == "PCAR" else width
        parts = [
            self.transform and f"{self.transform}{coded_width}",
            f"IVF{self.list_count}",
            f"PQ{coded_width // self.code_dimensions}x4fs" if self.code_dimensions else "Flat",
            "RFlat" if self.code_dimensions or self.transform == "PCAR" else "",
        ]
        return Settings(",".join(filter(None, parts)), width)


class FaissTuner:
    """Coordinate descent over `IndexChoice`, for jobs that differ only in their recall."""

    def __init__(self, jobs: list[Job], tables: Tables, sample: QuerySample, max_index_count: int) -> None:
        self._max_index_count = max_index_count
        self._jobs = jobs
        self._job = jobs[0]
        self._items = np.asarray(tables.item_vectors)
        self._sample = sample
        self.trials: dict[Job, dict[IndexChoice, dict]] = {job: {} for job in jobs}

    def tune(self) -> None:
        item_count, dimension = self._items.shape
        is_wide = dimension >= MIN_PCA_DIMENSION
        self._try_index(IndexChoice(round(item_count**0.5), 2, "" if is_wide else "RR"))
        for job in self._jobs:
            for code_dimensions in (4 if is_wide else 1, 0):
                self._try_index(self._get_best(job)._replace(code_dimensions=code_dimensions))
            for transform in ("", "RR", "PCAR") if is_wide else ("",):
                self._try_index(self._get_best(job)._replace(transform=transform))
            for factor in (2, 0.5):
                previous = None
                while (best := self._get_best(job)) != previous:
                    self._try_index(best._replace(list_count=round(best.list_count * factor)))
                    previous = best

    def _get_best(self, job: Job) -> IndexChoice:
        return min(self.trials[job], key=lambda choice: self.trials[job][choice]["seconds"] or math.inf)

    def _try_index(self, choice: IndexChoice) -> None:
        if choice in self.trials[self._job] or len(self.trials[self._job]) >= self._max_index_count:
            return
        metric = self._job.metric
        settings = choice.make_settings(self._items.shape[1] + (metric == "dot"))
        points = faiss_script.transform_vectors(self._items, metric, settings.width, are_items=True)
        start = time.process_time()
        index = faiss_script.build_index(points, metric, settings.factory)
        build_seconds = time.process_time() - start
        for job, trials in self.trials.items():
            # A setting is abandoned once it is a quarter slower than the best so far.
            max_seconds = 1.25 * min(
                (trial["seconds"] or math.inf for trial in trials.values()), default=math.inf
            )
            best = {"peer": "faiss", "seconds": None, "settings": settings._asdict()}
            k_factors = K_FACTORS if "RFlat" in settings.factory else (1,)
            fetch_ratios = FETCH_RATIOS if job.part == "exclusions" else (0,)
            for fetch_ratio, k_factor in itertools.product(fetch_ratios, reversed(k_factors)):
                candidate = settings._replace(k_factor=k_factor, fetch_ratio=fetch_ratio)
                if trial := self._tune_nprobe(index, candidate, job.recall, max_seconds - build_seconds):
                    max_seconds = build_seconds + trial["seconds"]
                    best |= trial | {"seconds": round(max_seconds, 1)}
                    settings = settings._replace(nprobe=trial["settings"]["nprobe"])
            trials[choice] = best
            print(job, best, flush=True)

    def _tune_nprobe(self, index: Any, settings: Settings, recall: float, max_seconds: float) -> dict | None:
        """Find the lowest nprobe, to within a tenth, that reaches `recall` in `max_seconds` of search."""
        sample = self._sample
        queries = faiss_script.transform_vectors(
            sample.vectors, self._job.metric, settings.width, are_items=False
        )
        excluded = sample.rows if self._job.part == "similar" else sample.excluded
        list_count = faiss.extract_index_ivf(index).nlist
        nprobe = settings.nprobe
        failed_nprobe = 0
        passed = None
        while True:
            settings = settings._replace(nprobe=nprobe)
            start = time.process_time()
            rows, _ = faiss_script.search_index(index, queries, settings, excluded)
            seconds = (time.process_time() - start) * sample.query_count / len(queries)
            if (measured_recall := sample.compute_recall(rows)) >= recall:
                passed = {"seconds": seconds, "recall": round(measured_recall, 4)}
                passed["settings"] = settings._asdict()
            elif seconds > max_seconds or nprobe >= list_count:
                return None
            else:
                failed_nprobe = nprobe
            if not passed:
                nprobe *= 2
            elif (gap := passed["settings"]["nprobe"] - failed_nprobe) > max(1, failed_nprobe / 10):
                nprobe = failed_nprobe + gap * 3 // 4 if not failed_nprobe else failed_nprobe + gap // 2
            else:
                return passed if passed["seconds"] < max_seconds else None


def tune_pynndescent(
    jobs: list[Job], tables: Tables, sample: QuerySample, options: argparse.Namespace
) -> dict[Job, list[dict]]:
    """Raise n_neighbors, in each variant, until every job's recall is reached."""
    from benchmarks import pynndescent_script  # Importing PyNNDescent compiles kernels.

    trials: dict[Job, list[dict]] = {job: [] for job in jobs}
    for variant in options.variants:
        pending_jobs = list(jobs)
        for neighbour_count in options.neighbours:
            settings = {"n_neighbors": neighbour_count, **PYNNDESCENT_VARIANTS[variant]}
            pynndescent_script.compile_kernels(tables.item_vectors, settings)
            start = time.process_time()
            rows, _ = pynndescent_script.find_neighbours(np.asarray(tables.item_vectors), settings)
            seconds = round(time.process_time() - start, 1)
            recall = round(sample.compute_recall(rows[sample.rows]), 4)
            print(settings, seconds, recall, flush=True)
            for job in pending_jobs:
                trial = {"peer": "pynndescent", "seconds": seconds, "recall": recall, "settings": settings}
                trials[job].append(trial)
            if not (pending_jobs := [job for job in pending_jobs if recall < job.recall]):
                break
    return trials


def record_trials(job: Job, trials: list[dict]) -> None:
    """Add `trials` to the job's recorded trials, replacing any with the same settings."""
    recorded = json.loads(SETTINGS_PATH.read_text()) if SETTINGS_PATH.exists() else {}
    by_settings = {str(trial["settings"]): trial for trial in [*recorded.get(str(job), []), *trials]}
    recorded[str(job)] = sorted(by_settings.values(), key=lambda trial: trial["seconds"] or math.inf)
    sections = (
        f'"{name}": [\n  ' + ",\n  ".join(map(json.dumps, rows)) + "\n]" for name, rows in recorded.items()
    )
    SETTINGS_PATH.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("peer", choices=("faiss", "pynndescent"))
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--max-indexes", type=int, default=30, help="the most Faiss indexes to try for a set")
    parser.add_argument("--neighbours", nargs="+", type=int, default=NEIGHBOUR_COUNTS)
    parser.add_argument("--variants", nargs="+", choices=PYNNDESCENT_VARIANTS, default=PYNNDESCENT_VARIANTS)
    options = parser.parse_args()
    for _, group in itertools.groupby(select_jobs(options.parts, options.sets), lambda job: job[:2]):
        jobs = list(group)
        tables = Tables(options.data, options.cache, jobs[0].data_set)
        sample = QuerySample(jobs[0], tables, "tuning")
        with threadpool_limits(1):
            if options.peer == "pynndescent":
                trials = tune_pynndescent(jobs, tables, sample, options)
            else:
                tuner = FaissTuner(jobs, tables, sample, options.max_indexes)
                tuner.tune()
                trials = {job: list(tuner.trials[job].values()) for job in jobs}
        for job in jobs:
            record_trials(job, trials[job])


if __name__ == "__main__":
    main()
