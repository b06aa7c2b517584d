"""Shared by all benchmarks: the common options, and the recording of results."""

import argparse
import json
import os
import platform
from importlib.metadata import distributions
from pathlib import Path

import platformdirs
import psutil
from llvmlite.binding import get_host_cpu_name

# Their versions are recorded where they are installed.
PACKAGES = ("numba", "pyspark", "faiss-cpu", "scann", "rabitqlib", "lorann", "pynndescent")


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that every benchmark takes."""
    argument_parser = argparse.ArgumentParser(description=description)
    argument_parser.add_argument("data", type=Path, help="the directory that benchmarks.datasets filled")
    argument_parser.add_argument(
        "--cache",
        type=Path,
        default=platformdirs.user_cache_path("shortlist-benchmarks"),
        help="keeps ground truth, peer indexes and input tables (default: %(default)s)",
    )
    argument_parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="receives results (default: %(default)s)"
    )
    return argument_parser


def save_results(out: Path, name: str, rows: list[dict], **metadata: object) -> None:
    """Write `rows` to NAME.json, with the machine that measured them."""
    machine = {
        "cpu": get_host_cpu_name(),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "python": platform.python_version(),
        **{package.name: package.version for package in distributions() if package.name in PACKAGES},
    }
    out.mkdir(parents=True, exist_ok=True)
    (out / f"{name}.json").write_text(
        json.dumps({"machine": machine, **metadata, "rows": rows}, indent=1) + "\n"
    )


def write_report(out: Path, name: str, rows: list[dict], **metadata: object) -> None:
    """Save `rows`, and print them."""
    save_results(out, name, rows, **metadata)
    print(format_markdown(rows))


def format_markdown(rows: list[dict]) -> str:
    """A table with a column for each key of `rows` that holds a plain value."""
    columns = list(dict.fromkeys(key for row in rows for key in row if not isinstance(row[key], dict)))
    lines = [[name.replace("_", " ") for name in columns], ["---"] * len(columns)]
    lines += [[_format_cell(row.get(name)) for name in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{4 if value < 1 else 3}g}"
    return "" if value is None else str(value)
