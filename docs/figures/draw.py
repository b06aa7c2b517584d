"""Draws the pictures of method.md with Shortlist's own code: `python docs/figures/draw.py`."""

from itertools import pairwise
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Arc

from shortlist.hashing import FAMILIES
from shortlist.reductions import Reduction
from shortlist.report.layout import COLORS
from shortlist.theory import best_gamma, collision_probability, ranking_efficiency

BLUE, ORANGE, *_, GREY = COLORS


def draw_lift() -> Figure:
    figure = Figure(figsize=(6.4, 2.9), layout="constrained")
    axes = figure.subplots()
    items = np.array([[-0.7], [0.1], [0.45], [0.8], [1.0]])
    heights, coordinates = Reduction.fit(items, "dot", "euclidean").items(items).T
    axes.add_patch(Arc((0, 0), 2, 2, theta2=180, color=GREY, linewidth=0.8))
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.vlines(coordinates, 0, heights, color=GREY, linestyle=":")
    axes.scatter(coordinates, np.zeros(len(items)), color="white", edgecolor=BLUE, zorder=3, label="item y")
    axes.scatter(coordinates, heights, color=BLUE, zorder=3, label="lifted item")
    axes.scatter([0.5], [0], color=ORANGE, marker="*", s=150, zorder=4, label="user x")
    for rank, coordinate, height in zip(range(len(items), 0, -1), coordinates, heights, strict=True):
        axes.plot([0.5, coordinate], [0, height], color=ORANGE, linewidth=0.8)
        axes.text(coordinate * 1.09, height * 1.09 + 0.03, str(rank), ha="center")
    axes.set(aspect="equal", xlim=(-1.15, 1.75), ylim=(-0.1, 1.25))
    axes.legend(frameon=False, loc="upper right")
    axes.axis("off")
    return figure


def draw_bits() -> Figure:
    figure = Figure(figsize=(7.2, 2.6), layout="constrained")
    angles = np.linspace(0, 2 * np.pi, 721)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    panels = [("signrp", 1, "SignRP"), ("signrff", 1, "SignRFF, γ = 1"), ("signrff", 5, "SignRFF, γ = 5")]
    for axes, (family, gamma, title) in zip(figure.subplots(1, 3), panels, strict=True):
        codes = FAMILIES[family].fit(circle, 8, gamma, np.random.default_rng(1)).encode(circle)
        for ring, bit in enumerate(np.unpackbits(codes, axis=1).T[:4]):
            edges = np.concatenate([[0], np.flatnonzero(np.diff(bit)) + 1, [len(angles) - 1]])
            for start, stop in pairwise(edges):
                width, (first, last) = 2 - 0.35 * ring, np.degrees(angles[[start, stop]])
                colour = BLUE if bit[start] else "#d5d9de"
                axes.add_patch(
                    Arc((0, 0), width, width, theta1=first, theta2=last, color=colour, linewidth=9)
                )
        axes.set(aspect="equal", xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), title=title)
        axes.axis("off")
    return figure


def draw_efficiency() -> Figure:
    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    rhos = np.linspace(0.02, 0.98, 49)
    for family, colour in zip(FAMILIES, COLORS, strict=False):
        left.plot(rhos, collision_probability(family, rhos, 2), color=colour, label=family)
        best = ranking_efficiency(family, rhos, gamma=[best_gamma(rho, family) for rho in rhos])
        right.plot(rhos, best / ranking_efficiency("signrp", rhos), color=colour)
    left.set(xlabel="Cosine ρ", title="Collision probability, γ = 2")
    right.set(xlabel="Cosine ρ", title="Ranking Efficiency against SignRP, best γ")
    left.legend(frameon=False)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shortlist", "axes.titlesize": 10}):
        for name, draw in {"lift": draw_lift, "bits": draw_bits, "efficiency": draw_efficiency}.items():
            draw().savefig(Path(__file__).with_name(f"{name}.svg"), metadata={"Date": None})
