"""Search speed on one core: Shortlist against tuned peers. Peers are swept once, then cached."""

import argparse
import os
from collections.abc import Iterator

import faiss
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks import results, search_report, sweep
from benchmarks.compare import compare_with_peers
from benchmarks.recipes import Recipe, get_best_recipes
from benchmarks.workloads import CASES, SETS, Case, Workload

# OpenBLAS falls back to these SSE kernels on a CPU that is newer than itself.
SLOW_BLAS = {"Katmai", "Prescott", "Core2", "Nehalem", "Barcelona"}
AVX2_BLAS = {"Haswell", "Zen"}
LIMITS = ("SHORTLIST_PRIMITIVE", "FAISS_SIMD_LEVEL", "OPENBLAS_CORETYPE")


def iterate_workloads(options: argparse.Namespace) -> Iterator[tuple[Workload, dict[str, Case]]]:
    """Each chosen set under each metric, with its chosen cases."""
    for name in options.sets:
        cases = {label: CASES[label] for label in options.cases if name in CASES[label].sets}
        for metric in dict.fromkeys(case.metric for case in cases.values()):
            workload = Workload(options.data, options.cache, name, metric)
            yield workload, {label: case for label, case in cases.items() if case.metric == metric}


def check_peer_environment() -> dict:
    """The code paths that the peers will take. Exits if their BLAS is slower than this CPU allows."""
    metadata = {
        "blas": [pool["architecture"] for pool in threadpool_info() if "architecture" in pool],
        "faiss_simd": faiss.SIMDConfig.get_level_name(),
        "limits": {name: os.environ[name] for name in LIMITS if name in os.environ},
    }
    has_avx512 = metadata["faiss_simd"].startswith("AVX512")
    if SLOW_BLAS.intersection(metadata["blas"]) or (has_avx512 and AVX2_BLAS.intersection(metadata["blas"])):
        best = "SkylakeX" if has_avx512 else "Haswell"
        raise SystemExit(
            f"OpenBLAS chose slower kernels than this CPU supports. Set OPENBLAS_CORETYPE={best}."
        )
    return metadata


def run_comparison(options: argparse.Namespace, metadata: dict) -> None:
    rows = []
    trials = {}
    for workload, cases in iterate_workloads(options):
        rows += compare_with_peers(workload, cases)
        results.save_results(options.out, "search", rows, **metadata)
        if workload.metric == "dot":
            trials[workload.name] = sweep.load_sweep(workload)["trials"]
    text = search_report.format_tables(rows)
    (options.out / "search.md").write_text(text)
    print(text)
    if trials:
        search_report.plot_recall_curves(rows, trials, options.out / "search.png")


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("stage", choices=("sweep", "compare"), help="tune the peers afresh, or time all")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--thorough", action="store_true", help="sweep the slow builders on large sets too")
    parser.add_argument(
        "--quick", action="store_true", help="sweep only the indexes known to be fastest on each set"
    )
    parser.add_argument(
        "--recipes", nargs="+", type=Recipe.parse, help="sweep only these, as ivf-flat-273-lifted"
    )
    options = parser.parse_args()
    metadata = check_peer_environment()
    with threadpool_limits(1):
        if options.stage == "compare":
            run_comparison(options, metadata)
        else:
            for workload, cases in iterate_workloads(options):
                known = get_best_recipes(workload.name) if options.quick and workload.metric == "dot" else []
                sweep.run_sweep(workload, cases, options.thorough, options.recipes or known)


if __name__ == "__main__":
    main()
