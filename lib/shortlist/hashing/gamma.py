"""Choosing γ from the data."""

import numpy as np

from shortlist.theory import best_gamma

_MAX_ITEMS = 16_384
_MAX_QUERIES = 128
# Ranking Efficiency is zero at ρ = 0, and duplicates (ρ = 1) would select the maximum γ.
_COSINE_RANGE = (0.05, 0.99)


def _compute_neighbour_cosine(items: np.ndarray, queries: np.ndarray | None = None, k: int = 10) -> float:
    """The mean cosine of unit `queries` (m, d) with their k nearest `items` (n, d), or 0 if none.

    If `queries` is None, the first 128 items are used, excluding self-matches. Allocates an (m, n) matrix.
    """
    self_matches = int(queries is None)
    cosines = (items[:_MAX_QUERIES] if queries is None else queries) @ items.T
    count = min(k + self_matches, len(items))
    if count <= self_matches or not cosines.size:
        return 0.0
    nearest = np.sort(np.partition(cosines, -count, axis=1)[:, -count:], axis=1)
    return float(nearest[:, : count - self_matches].mean(dtype=np.float64))


def choose_gamma(items: np.ndarray, users: np.ndarray | None = None, family: str = "signrff") -> float:
    """The family's best γ at the cosine of true neighbours.

    Reads only the first 16,384 unit `items` (n, d) and 128 unit `users` (m, d), so shuffle both.
    """
    rho = _compute_neighbour_cosine(items[:_MAX_ITEMS], None if users is None else users[:_MAX_QUERIES])
    return choose_gamma_for_cosine(rho, family)


def choose_gamma_for_cosine(rho: float, family: str) -> float:
    """`best_gamma` for a measured cosine, which may be negative or 1."""
    return best_gamma(float(np.clip(rho, *_COSINE_RANGE)), family)
