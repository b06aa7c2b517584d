"""Collision probabilities and Ranking Efficiency of the hash families, for unit vectors.

`rho` is a cosine, and `gamma` the width of the Gaussian kernel exp(−γ²(1 − ρ)). Numeric arguments may be
arrays, and broadcast against each other. Families are "signrff", "signrp", "sqrff" and "klsh".
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from shortlist.errors import InputError

# With a = γ²(1 − ρ), the Fourier series converge fast above this and the closed forms hold below it.
# On either side the error is under 1e-10.
_SERIES_THRESHOLD = 0.05
_TERMS = np.arange(1, 25)
_GAMMAS = np.arange(5, 2001) / 100


def gaussian_kernel(rho: ArrayLike, gamma: ArrayLike) -> np.ndarray:
    """exp(−γ²(1 − ρ)). scikit-learn's `gamma` is γ²/2."""
    return np.exp(-np.square(gamma) * np.subtract(1, rho))


def collision_probability(family: str, rho: ArrayLike, gamma: ArrayLike = 1.0) -> np.ndarray:
    """The probability that one bit is the same for both vectors.

    SignRP ignores γ. For KLSH this is the ideal, which real landmarks only approach.
    """
    rho, gamma = np.broadcast_arrays(np.asarray(rho, np.float64), np.asarray(gamma, np.float64))
    if not (np.abs(rho) <= 1 + 1e-6).all():  # A cosine computed in float32 may pass 1.
        raise InputError("rho is a cosine, and must lie between -1 and 1.")
    if not (np.isfinite(gamma) & (gamma > 0)).all():
        raise InputError("gamma must be a positive number.")
    rho = rho.clip(-1, 1)
    match family:
        case "signrp":
            return 1 - np.arccos(rho) / np.pi
        case "klsh":
            return 1 - np.arccos(gaussian_kernel(rho, gamma)) / np.pi
        case "signrff":
            return _compute_signrff_collision(gamma**2 * (1 - rho))[()]
        case "sqrff":
            return _compute_sqrff_collision(gamma**2 * (1 - rho))[()]
    raise InputError(f"Unknown hash family {family!r}. Choose signrff, signrp, sqrff or klsh.")


def ranking_efficiency(family: str, rho: ArrayLike, c: ArrayLike = 0.9, gamma: ArrayLike = 1.0) -> np.ndarray:
    """The signal-to-noise ratio with which one bit separates an item at cosine ρ from one at cρ.

    Twice the efficiency needs a quarter of the bits.
    """
    return _compute_separation(family, rho, np.multiply(c, rho), gamma, None)


def ranking_probability(
    family: str,
    rho_x: ArrayLike,
    rho_y: ArrayLike,
    *,
    bits: ArrayLike,
    gamma: ArrayLike = 1.0,
    rho_xy: ArrayLike | None = None,
) -> np.ndarray:
    """The probability that item x is nearer the query than item y in Hamming distance, ties counting half.

    `rho_x` and `rho_y` are the items' cosines with the query. Given `rho_xy`, their cosine with each other,
    this normal approximation includes the covariance of their collisions; otherwise it drops that term,
    as Ranking Efficiency does.
    """
    if not np.greater(bits, 0).all():
        raise InputError("bits must be positive.")
    z = np.sqrt(bits) * _compute_separation(family, rho_x, rho_y, gamma, rho_xy)
    return np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2)) / 2


def best_gamma(rho: float, family: str = "signrff", c: float = 0.9) -> float:
    """The γ with the highest Ranking Efficiency, in steps of 0.01 from 0.05 to 20. For SignRP, 1."""
    if not (0 < rho <= 1 and 0 < c < 1):
        raise InputError(f"The best gamma needs 0 < rho <= 1 and 0 < c < 1, not rho = {rho} and c = {c}.")
    if family == "signrp":
        return 1.0
    return float(_GAMMAS[ranking_efficiency(family, rho, c, _GAMMAS).argmax()])


def _compute_separation(
    family: str, rho_x: ArrayLike, rho_y: ArrayLike, gamma: ArrayLike, rho_xy: ArrayLike | None
) -> np.ndarray:
    """Mean over standard deviation, for one bit, of (x collides with the query) − (y does)."""
    x = collision_probability(family, rho_x, gamma)
    y = collision_probability(family, rho_y, gamma)
    if rho_xy is None:
        variance = x * (1 - x) + y * (1 - y)
    else:  # The difference is ±1 exactly when the bits of x and y differ.
        variance = 1 - collision_probability(family, rho_xy, gamma) - (x - y) ** 2
    return (x - y) / np.sqrt(np.maximum(variance, np.finfo(float).tiny))


def _compute_signrff_collision(a: np.ndarray) -> np.ndarray:
    odd = _TERMS[::2]
    series = 0.5 + 4 / np.pi**2 * (np.exp(-a[..., None] * odd**2) / odd**2).sum(axis=-1)
    return np.where(a > _SERIES_THRESHOLD, series, 1 - 2 * np.sqrt(a) / np.pi**1.5)


def _compute_sqrff_collision(a: np.ndarray) -> np.ndarray:
    terms = np.exp(-a[..., None] * _TERMS**2) / (4 * _TERMS**2 - 1)
    series = 1 - 4 / np.pi**2 + 8 / np.pi**2 * terms.sum(axis=-1)
    # Bits differ with probability (2/π)·E|sin z| for z ~ N(0, a/2), which is Dawson's integral at √a/2.
    x = np.sqrt(a) / 2
    dawson = x - 2 * x**3 / 3 + 4 * x**5 / 15 - 8 * x**7 / 105
    return np.where(a > _SERIES_THRESHOLD, series, 1 - 4 * dawson / np.pi**1.5)
