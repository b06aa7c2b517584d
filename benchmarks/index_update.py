"""`update-index` against `build-index`, as whole commands, after a share of the items has changed."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import results
from benchmarks.running import format_flags, monitor_process


def measure_command(name: str, **options: object) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds of a command in a new process."""
    usage = monitor_process([sys.executable, "-m", "shortlist", name, *format_flags(**options)])
    return usage["seconds"], usage["cpu_seconds"]


def write_changed_items(source: Path, target: Path, share: float) -> None:
    """Replace `share` of the vectors, each with the mean of two others."""
    vectors = np.load(source)
    rng = np.random.default_rng(0)
    changed = rng.choice(len(vectors), round(share * len(vectors)), replace=False)
    vectors[changed] = vectors[rng.integers(len(vectors), size=(2, len(changed)))].mean(axis=0)
    np.save(target, vectors)


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("--sets", nargs="+", default=["wordnet-minilm", "spacy-lg"])
    parser.add_argument("--share", type=float, default=0.01)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    rows = []
    for name in options.sets:
        items = options.data / name / "items.npy"
        timings = []
        with tempfile.TemporaryDirectory() as directory:
            changed_items = Path(directory, "changed.npy")
            write_changed_items(items, changed_items, options.share)
            for _ in range(options.rounds):
                with tempfile.TemporaryDirectory() as index:
                    build = measure_command("build-index", items=items, index=index, metric="cosine")
                    timings.append(
                        [*build, *measure_command("update-index", items=changed_items, index=index)]
                    )
        build_seconds, build_cpu_seconds, update_seconds, update_cpu_seconds = np.min(timings, 0).tolist()
        rows.append(
            {
                "set": name,
                "build_seconds": build_seconds,
                "update_seconds": update_seconds,
                "speedup": build_seconds / update_seconds,
                "build_cpu_seconds": build_cpu_seconds,
                "update_cpu_seconds": update_cpu_seconds,
                "cpu_speedup": build_cpu_seconds / update_cpu_seconds,
            }
        )
    results.write_report(options.out, "index_update", rows)


if __name__ == "__main__":
    main()
