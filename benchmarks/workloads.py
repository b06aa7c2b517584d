"""The cases that the search benchmark runs, and each data set's split into tuning and test users."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks import ground_truth

SETS = (
    "gowalla-als",
    "goodreads-als",
    "goodreads-als10",
    "goodreads-bpr",
    "goodreads-1m-als",
    "spacy-lg",
    "fashion-mnist",
    "wordnet-minilm",
    "wordnet-mpnet",
)
SAMPLE_USERS = 4_000
TIMED_USERS = 20_000
EVALUATED_USER_COUNT = 2_000


@dataclass(frozen=True)
class Case:
    """What is searched for. `goals` are the ratios to reach on every set and in the geometric mean."""

    k: int
    recall: float
    metric: str = "dot"
    sets: tuple[str, ...] = SETS
    goals: tuple[float, float] | None = None


CASES = {
    "k10-95": Case(10, 0.95, goals=(3, 7)),
    "k10-99": Case(10, 0.99, goals=(3, 7)),
    "k100-95": Case(100, 0.95, goals=(3, 5)),
    "k1000-95": Case(1000, 0.95, sets=("gowalla-als", "goodreads-bpr")),
    "exact": Case(10, 1, goals=(4, 10)),
    "cosine": Case(10, 0.95, "cosine", ("spacy-lg",)),
    "euclidean": Case(10, 0.95, "euclidean", ("fashion-mnist",)),
}
JOIN_CASE = (
    "k10-95"  # The whole join is timed for this case: building, planning, and searching for all users.
)
JOIN_GOALS = (1.5, 4)


class Workload:
    """One data set under one metric.

    Every library tunes on `sample` and is timed on `timed`, whose first EVALUATED_USER_COUNT are evaluated
    and are never in the sample. `all_users` starts with `timed`, and is for the whole join. Users with a zero
    vector have no ranking, and are excluded.
    """

    def __init__(self, data: Path, cache: Path, name: str, metric: str = "dot") -> None:
        self.name = name
        self.metric = metric
        self.cache = cache / f"{name}-{metric}"
        self.cache.mkdir(parents=True, exist_ok=True)
        self.items = np.load(data / name / "items.npy")
        users = np.load(data / name / "users.npy")
        order = np.random.default_rng(0).permutation(np.flatnonzero(users.any(axis=1)))
        self.all_users = users[np.roll(order, -SAMPLE_USERS)]
        self.sample = users[order[:SAMPLE_USERS]]
        self.timed = self.all_users[:TIMED_USERS]
        self.cases = {
            label: case for label, case in CASES.items() if case.metric == metric and name in case.sets
        }

    @cached_property
    def _truth(self) -> np.ndarray:
        """(2, EVALUATED_USER_COUNT, k): the best scores of the first users of `sample`, then of `timed`."""
        k = max(case.k for case in self.cases.values())
        path = self.cache / f"truth-{k}.npy"
        if not path.exists():
            parts = (self.sample[:EVALUATED_USER_COUNT], self.timed[:EVALUATED_USER_COUNT])
            np.save(
                path, [ground_truth.compute_top_scores(users, self.items, k, self.metric) for users in parts]
            )
        return np.load(path)

    def compute_tuning_recall(self, rows: np.ndarray) -> float:
        """The mean recall of `rows`, found for the first users of `sample`."""
        return self._compute_recall(self.sample, self._truth[0], rows)

    def compute_test_recall(self, rows: np.ndarray) -> float:
        """The mean recall of `rows`, found for the first users of `timed`."""
        return self._compute_recall(self.timed, self._truth[1], rows)

    def _compute_recall(self, users: np.ndarray, truth: np.ndarray, rows: np.ndarray) -> float:
        count = min(len(rows), EVALUATED_USER_COUNT)
        found = ground_truth.compute_recalls(
            users[:count], self.items, rows[:count], truth[:count], self.metric
        )
        return float(found.mean())
