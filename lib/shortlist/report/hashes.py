"""A comparison of hashes as tables, a recommendation and a page of plots."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from shortlist.evaluation.hash_comparison import CODE_LENGTHS, HashComparison
from shortlist.report.layout import Chapter, ReportTable, Section, create_chart, render_page
from shortlist.theory import best_gamma, ranking_efficiency


def format_setting(result: HashComparison) -> str:
    return (
        f"Measured on {result.item_count:,} items and {result.user_count:,} users, by {result.metric}. "
        f"As hashes see them, a user and its {result.k} best items have a mean cosine of {result.rho:.2f}."
    )


def format_recommendation(result: HashComparison) -> str:
    share = result.bucketings[0].planned.work / result.exact_work
    predicted = result.predicted_best
    measured = result.measured_best
    return (
        f"Use {result.options}. At recall {result.recall:g}, the cheapest probes take {share:.0%} of the "
        f"work of exact search. For ranking by codes alone, theory predicts {predicted.family}, "
        f"{'and it' if predicted is measured else f'but {measured.family}'} measures best, "
        f"with recall {measured.recalls[-1]:.3f} at {CODE_LENGTHS[-1]} bits."
    )


def create_family_table(result: HashComparison) -> ReportTable:
    header = ["Family", "γ", "Efficiency", *(f"{bits} bits" for bits in CODE_LENGTHS)]
    rows = [
        [row.family, f"{row.gamma:.2f}" if row.gamma else "", f"{row.efficiency:.4f}"]
        + [f"{recall:.3f}" for recall in row.recalls]
        for row in result.families
    ]
    return ReportTable(header, rows, range(1, len(header)))


def create_bucketing_table(result: HashComparison) -> ReportTable:
    header = ["Buckets", "Recall", "Scanned", "Work against exact"]
    rows = [
        [
            row.name,
            f"{plan.recall:.3f}",
            f"{plan.scanned_fraction:.2%}",
            f"{plan.work / result.exact_work:.0%}",
        ]
        for row in result.bucketings
        for plan in [row.planned]
    ]
    return ReportTable(header, rows, range(1, len(header)))


def render_hash_report(result: HashComparison) -> str:
    sections = [
        Section("Recommendation", format_recommendation(result), wide=True),
        Section(
            "Recall against the share scanned",
            "What an index achieves as each user probes more buckets. Up and to the left is better.",
            _plot_bucketing_recall(result),
        ),
        Section(
            f"Cost of recall {result.recall:g}",
            "The cheapest plan for each bucketing. Work counts routing, scanning and re-scoring.",
            table=create_bucketing_table(result),
        ),
        Section(
            "Predicted: Ranking Efficiency",
            "How well one bit tells a true neighbour from an item with 0.9 of its cosine, at the best γ.",
            _plot_efficiency(result),
        ),
        Section(
            "Measured: ranking by codes alone",
            f"The share of the true top {result.k} among the {result.k} nearest codes by Hamming distance.",
            _plot_hamming_recall(result),
        ),
        Section(
            "Families",
            "Predicted efficiency, then measured recall.",
            table=create_family_table(result),
            wide=True,
        ),
    ]
    headlines = {
        "Neighbours' cosine": f"{result.rho:.2f}",
        "Best codes, predicted": result.predicted_best.family,
        "Best codes, measured": result.measured_best.family,
        "Cheapest buckets": result.bucketings[0].name,
    }
    return render_page(
        "Which hash fits these vectors", format_setting(result), [Chapter("", sections)], headlines
    )


def _plot_efficiency(result: HashComparison) -> Axes:
    axes = create_chart("Cosine of true neighbours", "Efficiency against SignRP")
    rhos = np.linspace(0.02, 0.98, 49)
    for row in result.families:
        best = ranking_efficiency(row.family, rhos, gamma=[best_gamma(rho, row.family) for rho in rhos])
        axes.plot(rhos, best / ranking_efficiency("signrp", rhos), label=row.family)
    axes.axvline(result.rho, color="black", linestyle=":", label="these vectors")
    axes.legend(frameon=False)
    return axes


def _plot_hamming_recall(result: HashComparison) -> Axes:
    axes = create_chart("Code length, bits", f"Recall@{result.k}")
    for row in result.families:
        axes.plot(CODE_LENGTHS, row.recalls, marker="o", label=row.family)
    axes.set_xscale("log", base=2)
    axes.set_xticks(CODE_LENGTHS, map(str, CODE_LENGTHS))
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return axes


def _plot_bucketing_recall(result: HashComparison) -> Axes:
    axes = create_chart("Share of the items scanned", f"Recall@{result.k}")
    # Families come first, so that each has the same colour in every chart.
    order = {row.family: position for position, row in enumerate(result.families)}
    for row in sorted(result.bucketings, key=lambda row: (order.get(row.name, len(order)), row.name)):
        recalls, shares, _ = np.reshape(row.planned.curve, (-1, 3)).T
        axes.plot(shares, recalls, marker=".", label=row.name)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    axes.tick_params(which="minor", labelbottom=False)
    axes.legend(frameon=False, fontsize="small")
    return axes
