"""The report's sections about the gates and the accuracy metrics."""

from shortlist.report.layout import ReportTable, Section
from shortlist.results.summary import Summary

RESULT_LABELS = {True: "passed", False: "FAILED", None: "not checked"}
METRIC_LABELS = {
    "precision": "Precision",
    "recall": "Recall",
    "ndcg": "NDCG",
    "map": "MAP",
    "hit_rate": "Hit rate",
}


def create_gate_sections(summary: Summary) -> list[Section | None]:
    gates = sorted(summary["gates"], key=lambda gate: gate["passed"] is not False)  # Failures first.
    rows = [
        (gate["name"], *map(_format_value, (gate["value"], gate["threshold"])), RESULT_LABELS[gate["passed"]])
        for gate in gates
    ]
    text = "A gate fails if its value is below its threshold, or if its condition is not true."
    if not summary["change"]:
        text += " This output has no previous run, so its counts and agreement were not compared."
    if gates and gates[0]["passed"] is False:
        text += " If a built-in gate fails, metrics and conditions are not evaluated."
    table = ReportTable(("Gate", "Value", "Threshold", "Result"), rows, (1, 2)) if rows else None
    return [Section("Gates", text, table=table), _create_metrics_section(summary)]


def _create_metrics_section(summary: Summary) -> Section | None:
    if not summary["truth_users"]:
        return None
    rows = [(f"{label}@{summary['k']}", f"{summary[name]:.4f}") for name, label in METRIC_LABELS.items()]
    text = (
        f"Means over {summary['truth_users']:,} users with held-out items, of whom "
        f"{summary['truth_users_without_list']:,} have no list."
    )
    return Section("Metrics", text, table=ReportTable(("Metric", "Value"), rows, (1,)))


def _format_value(value: float | bool | None) -> str:
    if value is None:
        return "–"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
