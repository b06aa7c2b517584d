"""Whether the quality gate rejects broken runs and publishes legitimate ones, on real factors.

Each scenario follows a run on the stored factors. The simulated nights follow one another. The exit status
is 1 if any result is unexpected.
"""

import argparse
import contextlib
import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from benchmarks import results
from shortlist import cli
from shortlist.columnar.arrays import as_lists

NIGHTLY_ITEM_CHURN = 0.02  # The share of the items that is removed, and the share that is added.
NIGHTLY_PAIR_SHARE = 0.95  # The share of the interactions that a night's model is trained on.


class Inputs(NamedTuple):
    """An id is a row index. `is_indexed` and `in_stock` are masks over the items."""

    users: np.ndarray
    items: np.ndarray
    seen: sparse.csr_matrix
    is_indexed: np.ndarray
    in_stock: np.ndarray


def run_command(inputs: Inputs, directory: Path, *options: str) -> tuple[dict | None, str]:
    """Run on `directory`/output. Returns the summary, or None and the error message."""
    items = {
        "item_id": np.arange(len(inputs.items)),
        "vector": as_lists(inputs.items),
        "in_stock": inputs.in_stock,
    }
    tables = {
        "users": pa.table({"user_id": np.arange(len(inputs.users)), "vector": as_lists(inputs.users)}),
        "items": pa.table(items).filter(inputs.is_indexed),
        "exclude": pa.table(list(inputs.seen.nonzero()), ["user_id", "item_id"]),
    }
    for role, table in tables.items():
        pq.write_table(table, directory / role, compression="none", use_dictionary=False)
    paths = [f"--{name}={directory / name}" for name in (*tables, "output", "summary")]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = cli.main(["run", *paths, "--item-filter=in_stock", *options])
    if status:
        return None, errors.getvalue().partition("Error: ")[2]
    return json.loads((directory / "summary").read_text()), ""


def train_model(inputs: Inputs, algorithm: str, factors: int, seed: int, seen: sparse.csr_matrix) -> Inputs:
    from implicit.cpu.als import AlternatingLeastSquares  # Only needed for retraining.
    from implicit.cpu.bpr import BayesianPersonalizedRanking
    from threadpoolctl import threadpool_limits

    if algorithm == "als":
        model = AlternatingLeastSquares(
            factors, 0.05, alpha=20, iterations=10, num_threads=1, random_state=seed
        )
    else:
        model = BayesianPersonalizedRanking(
            factors, 0.05, 0.01, iterations=40, num_threads=1, random_state=seed
        )
    with threadpool_limits(1, "blas"):
        model.fit(seen, show_progress=False)
    return inputs._replace(users=model.user_factors, items=model.item_factors)


def sample_pairs(seen: sparse.csr_matrix, share: float, generator: np.random.Generator) -> sparse.csr_matrix:
    sampled = seen.copy()
    sampled.data *= generator.random(seen.nnz) < share
    sampled.eliminate_zeros()
    return sampled


def generate_scenarios(
    base: Inputs, user_indices: np.ndarray, options: argparse.Namespace
) -> Iterator[tuple[str, bool, Inputs]]:
    """Each scenario's name, whether it must be published, and its inputs."""
    generator = np.random.default_rng(1)
    item_ranks = generator.permutation(len(base.items))
    yield "unchanged", True, base
    yield "rescaled", True, base._replace(users=base.users * 100, items=base.items / 7)
    yield "a fifth of the items sold out", True, base._replace(in_stock=item_ranks >= len(item_ranks) / 5)
    if options.replacement:
        users, items = load_factors(options.data / options.replacement)
        yield (
            f"replaced by {options.replacement}",
            True,
            base._replace(users=users[user_indices], items=items),
        )
    if options.nights:
        retrained = train_model(base, "als", base.items.shape[1], 1, base.seen)
        yield "ALS with another seed", True, retrained
        yield "ALS with 16 factors", True, train_model(base, "als", 16, 2, base.seen)
        yield "replaced by BPR", True, train_model(base, "bpr", 64, 3, base.seen)
        yield "new users, old items", False, base._replace(users=retrained.users)
    rotation = np.linalg.qr(generator.normal(size=(base.users.shape[1],) * 2))[0].astype(np.float32)
    shifted_users = np.roll(load_factors(options.data / options.set)[0], 1, axis=0)[user_indices]
    yield "rotated users", False, base._replace(users=base.users @ rotation)
    yield "shuffled user ids", False, base._replace(users=generator.permutation(base.users))
    yield "user ids shifted by 1", False, base._replace(users=shifted_users)
    yield "shuffled item ids", False, base._replace(items=base.items[item_ranks])
    yield "item ids shifted by 1", False, base._replace(items=np.roll(base.items, 1, axis=0))
    yield "item ids shifted by 10", False, base._replace(items=np.roll(base.items, 10, axis=0))
    yield "identical users", False, base._replace(users=base.users * 0 + base.users.mean(axis=0))
    yield "zero items", False, base._replace(items=base.items * 0)
    yield "30% of the exclusions", False, base._replace(seen=sample_pairs(base.seen, 0.3, generator))
    yield "12 items in stock", False, base._replace(in_stock=item_ranks < 12)


def generate_nights(base: Inputs, night_count: int) -> Iterator[Inputs]:
    """Retraining from a new seed on resampled interactions, while the catalogue and the stock change."""
    generator = np.random.default_rng(2)
    item_count = len(base.items)
    positions = generator.random(item_count)
    for night in range(night_count):
        is_indexed = (positions - night * NIGHTLY_ITEM_CHURN) % 1 < 0.8
        seen = sample_pairs(base.seen, NIGHTLY_PAIR_SHARE, generator)
        inputs = base._replace(seen=seen, is_indexed=is_indexed, in_stock=generator.random(item_count) < 0.9)
        yield train_model(inputs, "als", base.items.shape[1], 100 + night, seen)


def load_factors(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    return np.load(directory / "users.npy"), np.load(directory / "items.npy")


def measure_gate(options: argparse.Namespace, directory: Path) -> Iterator[dict]:
    users, items = load_factors(options.data / options.set)
    pairs = tuple(
        column.to_numpy() for column in pq.read_table(options.data / options.set / "seen.parquet").columns
    )
    seen = sparse.csr_matrix((np.ones(len(pairs[0]), np.float32), pairs), shape=(len(users), len(items)))
    user_indices = np.random.default_rng(0).permutation(len(users))[: options.users]
    all_items = np.ones(len(items), bool)
    base = Inputs(users[user_indices], items, seen[user_indices], all_items, all_items)
    if error := run_command(base, directory)[1]:
        sys.exit(error)
    shutil.copytree(directory / "output", directory / "baseline")

    def run_scenario(name: str, must_publish: bool, inputs: Inputs) -> dict:
        summary, error = run_command(inputs, directory)
        gate = next((flag for flag in ("--min-agreement", "--max-shrink") if flag in error), error)
        is_published = summary is not None
        if summary is None:  # Only a published run has a summary.
            summary, _ = run_command(inputs, directory, "--min-agreement=0", "--max-shrink=1")
        return {
            "scenario": name,
            "agreement": summary["agreement"],
            "overlap": summary["change"]["overlap"],
            "result": "published" if is_published else f"rejected by {gate}",
            "as_expected": is_published == must_publish,
        }

    for scenario in generate_scenarios(base, user_indices, options):
        yield run_scenario(*scenario)
        shutil.rmtree(directory / "output")
        shutil.copytree(directory / "baseline", directory / "output")
    for night, inputs in enumerate(generate_nights(base, options.nights), 1):
        yield run_scenario(f"night {night}", True, inputs)


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("--set", default="gowalla-als")
    parser.add_argument("--replacement", help="a set with another model of the same users and items")
    parser.add_argument("--users", type=int, default=8_000, help="size of the random subset of users")
    parser.add_argument("--nights", type=int, default=20, help="0 skips every scenario that needs training")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows = list(measure_gate(options, Path(directory)))
    results.write_report(options.out, f"gate-{options.set}", rows, users=options.users)
    sys.exit(not all(row["as_expected"] for row in rows))


if __name__ == "__main__":
    main()
