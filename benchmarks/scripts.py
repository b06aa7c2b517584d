"""Shortlist's whole commands against the tuned scripts of peer_settings.json, on all cores."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import results
from benchmarks.jobs import PARTS, SETTINGS_PATH, Job, QuerySample, select_jobs
from benchmarks.running import format_flags, monitor_process
from benchmarks.tables import Tables

Measurement = dict[str, float]


def run_shortlist(job: Job, tables: Tables, output: Path) -> Measurement:
    def run(command: str, **options: object) -> Measurement:
        return monitor_process([sys.executable, "-m", "shortlist", command, *format_flags(**options)])

    if job.part != "similar":
        exclusions = {"exclude": tables.seen} if job.part == "exclusions" else {}
        inputs = {"items": tables.items, "users": tables.users, **exclusions}
        return run("run", **inputs, metric=job.metric, recall=job.recall, output=output)
    return run("similar-items", items=tables.items, metric=job.metric, recall=job.recall, output=output)


def run_faiss(settings: dict, job: Job, tables: Tables, output: Path) -> Measurement:
    queries = {"similar": [], "exclusions": [tables.users, tables.seen]}.get(job.part, [tables.users])
    arguments = [job.metric, json.dumps(settings), tables.items, output, *queries]
    return monitor_process([sys.executable, "-m", "benchmarks.faiss_script", *arguments])


def run_pynndescent(settings: dict, job: Job, tables: Tables, output: Path) -> Measurement:
    from benchmarks import pynndescent_script  # Importing PyNNDescent compiles kernels.

    pynndescent_script.compile_kernels(tables.item_vectors, settings)
    start = time.perf_counter()
    cpu_start = time.process_time()
    pynndescent_script.run_script(tables.items, output, settings)
    return {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}


def select_programs(job: Job, only_best_peer: bool) -> dict[str, Callable[..., Measurement]]:
    """Return Shortlist, and each peer with the fastest settings that reached the job's recall in tuning."""
    runners = {"faiss": run_faiss, "pynndescent": run_pynndescent}
    programs: dict[str, Callable[..., Measurement]] = {"shortlist": run_shortlist}
    for trial in json.loads(SETTINGS_PATH.read_text())[str(job)]:  # Fastest first.
        if trial.get("recall", 0) >= job.recall:
            programs.setdefault(trial["peer"], partial(runners[trial["peer"]], trial["settings"]))
            if only_best_peer:
                break
    return programs


def measure_job(job: Job, options: argparse.Namespace) -> list[dict]:
    """Return a row for each program's fastest round. The programs are interleaved."""
    tables = Tables(options.data, options.cache, job.data_set)
    sample = QuerySample(job, tables, "test")
    programs = select_programs(job, options.only_best_peer)
    rounds: dict[str, list[Measurement]] = {name: [] for name in programs}
    for name, run_program in list(programs.items()) * options.rounds:
        with tempfile.TemporaryDirectory() as directory:
            output = Path(directory, "lists")
            measurement = run_program(job, tables, output)
            rounds[name].append(measurement | {"recall": sample.evaluate_output(output)})
        print(job, name, rounds[name][-1], flush=True)
    fastest = {name: min(runs, key=lambda run: run["seconds"]) for name, runs in rounds.items()}
    baseline = fastest["shortlist"]["seconds"]
    return [
        {"job": str(job), "program": name, **run, "times_shortlist": run["seconds"] / baseline}
        for name, run in fastest.items()
    ]


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--recalls", nargs="+", type=float, help="run only the jobs with these targets")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only-best-peer", action="store_true", help="skip a peer that was slower in tuning")
    options = parser.parse_args()
    jobs = select_jobs(options.parts, options.sets)
    jobs = [job for job in jobs if job.recall in (options.recalls or [job.recall])]
    rows = [row for job in jobs for row in measure_job(job, options)]
    results.write_report(options.out, "-".join(["scripts", *options.parts, *(options.sets or [])]), rows)


if __name__ == "__main__":
    main()
