"""The time of `shortlist run` with a limit on the lists for each item, against a plain run."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import results
from benchmarks.running import format_flags
from benchmarks.tables import Tables


def measure_run(**options: object) -> dict[str, float]:
    """Run the command in a new process, and return its times and the summary's `allocation`."""
    with tempfile.TemporaryDirectory() as directory:
        summary_path = Path(directory, "summary.json")
        flags = format_flags(**options, output=Path(directory, "lists"), summary=summary_path)
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, "-m", "shortlist", "run", *flags], check=True, capture_output=True)
        cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
        summary = json.loads(summary_path.read_text())
    times = {"cpu_seconds": cpu_seconds, "seconds": summary["seconds"]}
    allocation = summary["allocation"] or dict.fromkeys(("rounds", "refills", "items_at_limit"), 0)
    return times | {"max_lists": summary["top_items"][0]["count"]} | allocation


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("--limits", nargs="+", type=int, default=[1000])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    tables = Tables(options.data, options.cache, "goodreads-als")
    inputs = {"items": tables.items, "users": tables.users, "threads": options.threads}
    measure_run(**inputs, users_where="user_id < 100", max_lists_per_item=1)  # Compiles the kernels.
    plain = measure_run(**inputs)
    rows = [{"limit": 0, **plain}]
    for limit in options.limits:
        limited = measure_run(**inputs, max_lists_per_item=limit)
        ratios = {f"{name}_ratio": limited[name] / plain[name] for name in ("seconds", "cpu_seconds")}
        rows.append({"limit": limit, **limited, **ratios})
    results.write_report(options.out, "list_limit", rows)


if __name__ == "__main__":
    main()
