"""The search comparison as Markdown tables and as plots."""

from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import format_markdown
from benchmarks.sweep import JOIN
from benchmarks.workloads import CASES, JOIN_GOALS

PEER_COLOURS = {
    **{"ivf-flat": "C0", "ivf-pq": "C2", "ivf-rabitq": "C4", "hnsw": "C9", "scann": "C8", "scann-soar": "C1"},
    **{"rabitq": "C6", "symphonyqg": "C5", "lorann": "C7"},
}


def format_tables(rows: list[dict]) -> str:
    """Ratios against their goals, the speeds behind them, the cost of building, and the whole join."""
    ratios = []
    speeds = []
    builds = []
    joins = []
    for name, goals in ({name: case.goals for name, case in CASES.items()} | {JOIN: JOIN_GOALS}).items():
        if by_set := {row["set"]: row["ratio"] for row in rows if row["case"] == name}:
            mean = geometric_mean(by_set.values())
            ratios.append({"case": name, **by_set, "geometric_mean": mean})
            if goals:
                each, overall = goals
                met = min(by_set.values()) >= each and mean >= overall
                ratios[-1] |= {"goal (each, mean)": f"{each}, {overall}", "met": met}
    for row in rows:
        shortlist, peer = row["shortlist"], row["peers"][0]
        label = {"set": row["set"], "case": row["case"]}
        if row["case"] == JOIN:
            joins.append(
                {"set": row["set"], "users": shortlist["users"], "Shortlist s": shortlist["join_seconds"]}
                | {"of which build": shortlist["build_seconds"], "recall": f"{shortlist['recall']:.4f}"}
                | {"best peer": peer["name"], "peer s": peer["join_seconds"]}
                | {"of which peer build": peer["build_seconds"], "peer recall": f"{peer['recall']:.4f}"}
            )
            continue
        speeds.append(
            label
            | {"Shortlist users/s": shortlist["users_per_second"], "recall": f"{shortlist['recall']:.4f}"}
            | {"best peer": peer["name"], "peer users/s": peer["users_per_second"]}
            | {"peer recall": f"{peer['recall']:.4f}"}
        )
        builds.append(
            label
            | {
                "build s": shortlist["build_seconds"],
                "plan s": shortlist["plan_seconds"],
                "MB": shortlist["megabytes"],
            }
            | {"peer build s": peer["build_seconds"], "peer MB": peer["megabytes"]}
        )
    return "\n".join(format_markdown(table) for table in (ratios, speeds, builds, joins) if table)


def plot_recall_curves(rows: list[dict], trials: dict[str, list[dict]], path: Path) -> None:
    """Recall@10 against speed under the dot product. `trials` holds each set's trials from the sweep."""
    columns = min(3, len(trials))
    lines = -(-len(trials) // columns)
    figure = Figure(figsize=(4.2 * columns, 3.2 * lines + 0.6), layout="constrained")
    handles = {}
    for position, name in enumerate(trials, 1):
        axes = figure.add_subplot(lines, columns, position)
        axes.set(title=name, xlabel="Recall@10", ylabel="Users a second", yscale="log", xlim=(0.9, 1.004))
        axes.grid(which="both", color="#ececec")
        _draw_frontiers(axes, trials[name])
        shown = [row for row in rows if row["set"] == name and row["case"] in ("k10-95", "k10-99", "exact")]
        for label, style, points in (
            ("Best peer", "ks", [row["peers"][0] for row in shown]),
            ("Shortlist", "C3o-", [row["shortlist"] for row in shown]),
        ):
            axes.plot(
                [p["recall"] for p in points], [p["users_per_second"] for p in points], style, label=label
            )
        handles |= {line.get_label(): line for line in axes.lines}
    figure.legend(handles=handles.values(), loc="outside lower center", ncols=2 + columns, frameon=False)
    figure.savefig(path, dpi=110)


def _draw_frontiers(axes: Axes, trials: list[dict]) -> None:
    """Plot the Pareto frontier of recall and speed for each kind of peer."""
    frontiers = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: -trial["recall"]):
        frontier = frontiers[trial["recipe"]["kind"].removesuffix("-l2").rstrip("124")]
        faster = not frontier or trial["users_per_second"] > frontier[-1][1]
        if trial["k"] == 10 and trial["recall"] >= 0.9 and faster:
            frontier.append((trial["recall"], trial["users_per_second"]))
    for kind, colour in PEER_COLOURS.items():
        if frontiers[kind]:
            axes.plot(
                *zip(*frontiers[kind], strict=True), ".-", color=colour, lw=1, ms=3, label=f"{kind} (sweep)"
            )
