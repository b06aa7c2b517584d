"""Time and peak memory of `shortlist similarity-join` at ten times the size, and on inputs with many ties."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import results
from benchmarks.running import format_flags, monitor_process
from benchmarks.similarity import load_vectors

TIE_DIMENSION = 64


def generate_cases(vectors: np.ndarray) -> Iterator[tuple[str, dict[str, np.ndarray], float]]:
    """Yield a name, the vectors of each table option, and the threshold."""
    yield "a tenth of the rows", {"items": vectors[::10]}, 0.8
    yield "all rows", {"items": vectors}, 0.8
    yield "a tenth of the rows, more pairs", {"items": vectors[::10]}, 0.5
    rng = np.random.default_rng(0)
    others = rng.standard_normal((10_000, TIE_DIMENSION), np.float32)
    copies = others[:1].repeat(100_000, axis=0)
    yield "100,000 copies, rejected", {"items": copies}, 0.9
    for count in (10, 100):
        users = np.vstack([copies[:count], others[1:]])
        yield f"100,000 copies, matched by {count} rows", {"users": users, "items": copies}, 0.9
    yield "3,000 copies among other rows", {"items": np.vstack([copies[:3_000], others[1:]])}, 0.9
    matches = others[0] + 0.1 * rng.standard_normal((1_000_000, TIE_DIMENSION), np.float32)
    yield "one row with a million matches", {"users": others[:100], "items": matches}, 0.9


def measure_join(tables: dict[str, np.ndarray], threshold: float) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        paths = {name: Path(directory, f"{name}.npy") for name in tables}
        for name, vectors in tables.items():
            np.save(paths[name], vectors)
        summary_path = Path(directory, "summary.json")
        options = {"metric": "cosine", "min_score": threshold, "summary": summary_path}
        flags = format_flags(**paths, **options, output=Path(directory, "pairs"))
        command = [sys.executable, "-m", "shortlist", "similarity-join", *flags]
        usage = monitor_process(["sh", "-c", '"$@" || test $? = 2', "sh", *command])  # 2 is a rejection.
        pair_count = json.loads(summary_path.read_text())["pairs"] if summary_path.exists() else "rejected"
    return {
        "input_mb": sum(vectors.nbytes for vectors in tables.values()) / 1e6,
        "pairs": pair_count,
        **usage,
    }


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("--set", default="spacy-lg")
    parser.add_argument("--items", type=int, help="use a random subset of this size")
    options = parser.parse_args()
    cases = generate_cases(load_vectors(options.data / options.set, options.items))
    rows = [{"case": name, **measure_join(tables, threshold)} for name, tables, threshold in cases]
    results.write_report(options.out, "similarity_growth", rows)


if __name__ == "__main__":
    main()
