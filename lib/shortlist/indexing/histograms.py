"""Distributions, in the form that the run summary keeps."""

import numpy as np

from shortlist.reductions import compute_squared_norms

Histogram = dict[str, list[float]]


def compute_histogram(values: np.ndarray, top: float | None = None, bins: int = 40) -> Histogram:
    # Edges come from a division, as recalls do, so that a recall of 0.3 is not just below its bin.
    counts, edges = np.histogram(values, np.arange(bins + 1) / bins * (top or values.max(initial=0) or 1))
    return {"edges": edges.tolist(), "counts": counts.tolist()}


def compute_norm_histogram(vectors: np.ndarray) -> Histogram:
    norms = np.sqrt(compute_squared_norms(vectors))
    return compute_histogram(norms[np.isfinite(norms)])
