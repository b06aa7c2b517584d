"""Whether bucket search meets its recall targets with seen items excluded, and how much it scans."""

import argparse
from collections.abc import Iterator

import numpy as np
import pyarrow.parquet as pq
from scipy import sparse

from benchmarks import ground_truth, results
from benchmarks.workloads import SAMPLE_USERS
from shortlist import ArrayIndex

K = 10


def measure_recall(name: str, options: argparse.Namespace) -> Iterator[dict]:
    items, users = (np.load(options.data / name / f"{role}.npy") for role in ("items", "users"))
    pairs = tuple(column.to_numpy() for column in pq.read_table(options.data / name / "seen.parquet").columns)
    seen = sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), shape=(len(users), len(items)))
    order = np.random.default_rng(0).permutation(np.flatnonzero(users.any(axis=1)))
    sample, evaluated_users = order[:SAMPLE_USERS], order[SAMPLE_USERS:][: options.evaluated_count]
    truth = ground_truth.compute_top_scores(users[evaluated_users], items, K, seen=seen[evaluated_users])
    index = ArrayIndex.build(items, users=users[sample], buckets=options.buckets)
    for target in options.targets:
        planned = index.explain(users[sample], k=K, recall=target, search="buckets", exclude=seen[sample])
        rows, _ = index.search(users[evaluated_users], planned.plan, exclude=seen[evaluated_users])
        recalls = ground_truth.compute_recalls(users[evaluated_users], items, rows, truth)
        yield {
            "set": name,
            "target": target,
            "recall_judged": recalls.mean(),
            "standard_error": recalls.std() / np.sqrt(len(recalls)),
            "recall_in_plan": planned.recall,
            "scanned_fraction": planned.scanned_fraction,
        }


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("--sets", nargs="+", default=["gowalla-als", "goodreads-als"])
    parser.add_argument("--buckets", default="signrff")
    parser.add_argument("--targets", nargs="+", type=float, default=[0.9, 0.95, 0.99])
    parser.add_argument(
        "--judged", dest="evaluated_count", type=int, default=4_000, help="users to evaluate by brute force"
    )
    options = parser.parse_args()
    rows = [row for name in options.sets for row in measure_recall(name, options)]
    results.write_report(options.out, "recall", rows, buckets=options.buckets)


if __name__ == "__main__":
    main()
