"""A production-sized `shortlist run`: ten times goodreads-als's users and exclusions, by thread count."""

import os
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shortlist
from benchmarks import results
from benchmarks.running import format_flags, monitor_process
from benchmarks.tables import Tables

COPY_COUNT = 10


def replicate_table(source: Path, columns: list[str], user_count: int) -> Path:
    """Return a directory with a file for each copy of `source`, with disjoint user ids."""
    directory = source.with_name(f"{source.name}-times-{COPY_COUNT}")
    if not directory.exists():
        staging_directory = directory.with_suffix(".partial")
        staging_directory.mkdir(exist_ok=True)
        table = pq.read_table(source, columns=columns)
        for copy in range(COPY_COUNT):
            ids = pc.add(table["user_id"], pa.scalar(copy * user_count, table["user_id"].type))
            path = staging_directory / f"part-{copy}.parquet"
            pq.write_table(table.set_column(0, "user_id", ids), path, use_dictionary=False)
        staging_directory.rename(directory)
    return directory


def run_shortlist(library: Path, threads: int, **options: object) -> dict[str, float]:
    """Run on exactly `threads` cores, so that reader threads cannot make a one-thread run faster."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
    with tempfile.TemporaryDirectory() as directory:
        flags = format_flags(**options, threads=threads, output=Path(directory, "lists"))
        command = ["taskset", "--cpu-list", cores, sys.executable, "-m", "shortlist", "run", *flags]
        return monitor_process(command, os.environ | {"PYTHONPATH": str(library)})


def compute_scaling(single: dict, parallel: dict) -> dict[str, float]:
    """Compare a run on several threads with the run on one.

    While one thread runs alone, the other cores are idle, so idle time measures the serial time. It includes
    waiting for the GIL and for storage. Karp and Flatt's metric also counts the slowdown of shared caches.
    """
    threads = parallel["threads"]
    speedup = single["seconds"] / parallel["seconds"]
    serial_seconds = (threads * parallel["seconds"] - parallel["cpu_seconds"]) / (threads - 1)
    return {
        "speedup": speedup,
        "serial_seconds": serial_seconds,
        "serial_share": serial_seconds / single["seconds"],
        "karp_flatt_share": (threads / speedup - 1) / (threads - 1),
    }


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--baseline", type=Path, help="another checkout's lib, to run with the most threads")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    tables = Tables(options.data, options.cache, "goodreads-als")
    inputs = {
        "items": tables.items,
        "users": replicate_table(tables.users, ["user_id", "vector"], tables.user_count),
        "exclude": replicate_table(tables.seen, ["user_id", "item_id"], tables.user_count),
    }
    current = Path(shortlist.__file__).parents[1]
    runs = [(current, threads) for threads in options.threads]
    if options.baseline:
        runs.append((options.baseline, max(options.threads)))
    for library, threads in dict(runs).items():  # Compiles the kernels of each checkout, which is not timed.
        run_shortlist(library, threads, items=tables.items, users=tables.users, exclude=tables.seen)
    rows = []
    for _ in range(options.rounds):
        single = None
        for library, threads in runs:
            row = {"library": str(library), "threads": threads, **run_shortlist(library, threads, **inputs)}
            if library == current and threads == 1:
                single = row
            elif library == current and single:
                row |= compute_scaling(single, row)
            rows.append(row)
            print(row, flush=True)
    results.write_report(options.out, "production", rows)


if __name__ == "__main__":
    main()
