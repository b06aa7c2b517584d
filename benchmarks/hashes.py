"""The findings of the SignRFF and Xbox papers, measured again. Prints the tables of docs/hashing.md."""

import argparse
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy import optimize
from threadpoolctl import threadpool_limits

from benchmarks import ground_truth
from shortlist.array_index import ArrayIndex
from shortlist.hashing import FAMILIES, SignRFF
from shortlist.hashing.hamming import HammingTrial
from shortlist.ivf.partitioning.pca_tree import PcaTree
from shortlist.reductions import Reduction
from shortlist.theory import best_gamma, ranking_efficiency

SEEDS = range(5)
GAMMAS = (0.25, 0.5, 1, 1.5, 2, 2.5, 3, 4)
HAMMING_SETS = ("spacy-lg", "sift10k", "fashion-mnist")
TREE_SETS = ("gowalla-als", "goodreads-als", "goodreads-bpr")
K = 10

Rows = Iterator[dict[str, str]]


def measure_theory(_: Path) -> Rows:
    """Where SignRFF, at its best γ, overtakes SignRP by Ranking Efficiency."""

    def compute_advantage(rho: float, c: float) -> float:
        signrff = ranking_efficiency("signrff", rho, c, best_gamma(rho, c=c))
        return signrff - ranking_efficiency("signrp", rho, c)

    rhos = np.linspace(0.01, 0.99, 99)[:, None]
    gammas = np.linspace(0.1, 4, 40)
    for c in (0.9, 0.95):
        crossing = optimize.brentq(compute_advantage, 0.1, 0.95, args=(c,))
        signrff, sqrff = (ranking_efficiency(family, rhos, c, gammas) for family in ("signrff", "sqrff"))
        yield {
            "c": f"{c}",
            "Crossing ρ": f"{crossing:.3f}",
            "Best γ there": f"{best_gamma(crossing, c=c):.2f}",
            "SignRFF beats SQ-RFF": f"{(signrff > sqrff).sum():,} of {signrff.size:,} (ρ, γ) pairs",
        }


def measure_hamming(data: Path) -> Rows:
    """Recall of the cosine top 100 in the Hamming top 100 at 512 bits: 9,700 items, 300 queries."""
    for name in HAMMING_SETS:
        vectors = np.load(data / name / "items.npy")
        trials = [
            HammingTrial.prepare(*np.split(sample_nonzero_rows(vectors, 10_000, seed), [9_700]), 100)
            for seed in SEEDS
        ]
        rho = float(np.mean([trial.rho for trial in trials]))
        for family in FAMILIES:
            predicted = best_gamma(rho, family)
            gammas = [predicted] if family == "signrp" else [predicted, *GAMMAS]
            recalls = np.array([compute_hamming_recalls(trials, family, gamma) for gamma in gammas])
            best = recalls.mean(axis=1).argmax()
            yield {
                "Set": name,
                "ρ": f"{rho:.2f}",
                "Family": family,
                "Efficiency": f"{ranking_efficiency(family, rho, gamma=predicted):.3f}",
                "Predicted γ": f"{predicted:.2f}" if len(gammas) > 1 else "",
                "Recall there": format_mean_and_deviation(recalls[0]),
                "Best γ tried": f"{gammas[best]:.2f}" if len(gammas) > 1 else "",
                "Best recall": format_mean_and_deviation(recalls[best]),
            }


def compute_hamming_recalls(trials: list[HammingTrial], family: str, gamma: float) -> list[float]:
    return [
        trial.compute_recall(
            FAMILIES[family].fit(trial.items, 512, gamma, np.random.default_rng(seed)), [512]
        )[0]
        for seed, trial in zip(SEEDS, trials, strict=True)
    ]


def measure_boosting(data: Path) -> Rows:
    """The paper's PCA-tree, when each way of choosing leaves scans one item in 16: 5 samples of 200 users."""
    for name in TREE_SETS:
        items, users = (np.load(data / name / f"{role}.npy") for role in ("items", "users"))
        users = sample_nonzero_rows(users, 200 * len(SEEDS), 0)
        reduction = Reduction.fit(items, "dot", "euclidean")
        lifted = reduction.items(items)
        queries = reduction.queries(users / np.linalg.norm(users, axis=1, keepdims=True))
        queries *= np.sqrt(reduction.phi_squared)
        shallow = PcaTree.fit(lifted, 4)
        deep = PcaTree.fit(lifted, 7)
        leaves = deep.find_leaves(lifted)
        routings = {
            "own leaf of 16": (shallow.find_leaves(lifted), shallow.find_leaves(queries)[:, None]),
            "boosting, 8 leaves of 128": (leaves, deep.find_boosted_leaves(queries)),
            "summaries, 8 leaves of 128": (leaves, select_leaves_by_summaries(items, leaves, users, 8)),
        }
        truth = ground_truth.compute_top_scores(users, items, K)
        for routing, (leaf_of_item, probes) in routings.items():
            found = scan_leaves(items, leaf_of_item, users, probes)
            precision = ground_truth.compute_recalls(users, items, found, truth)
            gaps = truth - np.einsum("ud,ukd->uk", users, items[found], dtype=np.float64)
            yield {
                "Set": name,
                "Routing": routing,
                f"Precision@{K}": format_mean_and_deviation(precision.reshape(len(SEEDS), -1).mean(axis=1)),
                f"RMSE@{K}": format_mean_and_deviation(
                    np.sqrt(np.mean(gaps**2, axis=1)).reshape(len(SEEDS), -1).mean(axis=1)
                ),
            }


def select_leaves_by_summaries(
    items: np.ndarray, leaves: np.ndarray, users: np.ndarray, count: int
) -> np.ndarray:
    """The leaves with the highest x·centroid + |x|·radius / 2. The weight of the radius is not tuned."""
    members = [items[leaves == leaf] for leaf in range(leaves.max() + 1)]
    centroids = np.array([vectors.mean(axis=0) for vectors in members])
    radii = np.sqrt([vectors.var(axis=0).sum() for vectors in members])
    priorities = users @ centroids.T + np.outer(np.linalg.norm(users, axis=1), radii) / 2
    return priorities.argsort(axis=1)[:, -count:]


def scan_leaves(items: np.ndarray, leaves: np.ndarray, users: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """The rows of each user's K best items in the leaves that it probes, best first."""
    members = [np.flatnonzero(leaves == leaf) for leaf in range(leaves.max() + 1)]
    vectors = [items[rows] for rows in members]
    found = np.empty((len(users), K), np.int64)
    for position, (user, probed_leaves) in enumerate(zip(users, probes, strict=True)):
        scores = np.concatenate([vectors[leaf] @ user for leaf in probed_leaves])
        found[position] = np.concatenate([members[leaf] for leaf in probed_leaves])[(-scores).argsort()[:K]]
    return found


def measure_targets(data: Path) -> Rows:
    """Whole indexes on gowalla-als: planned on 4,000 users, evaluated on 8,000 others by brute force."""
    items, users = (np.load(data / "gowalla-als" / f"{role}.npy") for role in ("items", "users"))
    sample, test_users = np.split(sample_nonzero_rows(users, 12_000, 0), [4_000])
    truth = ground_truth.compute_top_scores(test_users, items, K)
    choices = [(buckets, "summaries") for buckets in (*FAMILIES, "cells", "pca-tree")]
    for buckets, routing in [*choices, ("pca-tree", "boosting")]:
        index = ArrayIndex.build(items, users=sample, buckets=buckets)
        row = {"Buckets": buckets, "Routing": routing}
        for target in (0.9, 0.95, 0.99):
            planned = index.explain(sample, k=K, recall=target, search="buckets", routing=routing)
            recall = ground_truth.compute_recalls(
                test_users, items, index.search(test_users, planned.plan)[0], truth
            ).mean()
            row[f"Target {target}: recall, scanned"] = f"{recall:.3f}, {planned.scanned_fraction:.1%}"
        yield row


def measure_encoding(_: Path) -> Rows:
    """SignRFF at 256 bits, against the float32 BLAS product alone into an existing array: best of 7."""
    rng = np.random.default_rng(0)
    for dimension in (64, 300, 784, 1536):
        vectors = rng.standard_normal((2**22 // dimension, dimension), np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        hashes = SignRFF.fit(vectors, 256, 1.5, rng)
        out = np.empty((len(vectors), 256), np.float32)
        product = measure_min_seconds(partial(np.matmul, vectors, hashes.weights, out=out))
        encode = measure_min_seconds(partial(hashes.encode, vectors))
        yield {
            "Dimension": f"{dimension:,}",
            "Product, µs a vector": f"{product / len(vectors) * 1e6:.2f}",
            "Encoding, µs a vector": f"{encode / len(vectors) * 1e6:.2f}",
            "Ratio": f"{encode / product:.2f}",
        }


def measure_min_seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, timer=time.thread_time, repeat=7, number=1))


def sample_nonzero_rows(vectors: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Non-zero rows, in a random order."""
    return vectors[np.random.default_rng(seed).permutation(np.flatnonzero(vectors.any(axis=1)))[:count]]


def format_mean_and_deviation(values: np.ndarray) -> str:
    return f"{values.mean():.3f} ± {values.std(ddof=1):.3f}"


def main() -> None:
    parts = {
        "theory": measure_theory,
        "hamming": measure_hamming,
        "boosting": measure_boosting,
        "targets": measure_targets,
        "encoding": measure_encoding,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory of NAME/items.npy and NAME/users.npy")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    with threadpool_limits(1):
        for part in options.parts:
            rows = list(parts[part](options.data))
            print(f"\n{parts[part].__doc__}\n")
            for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
