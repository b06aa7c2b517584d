"""Random Fourier features cos(w·x + τ), and the two families that keep one bit of each."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from shortlist.hashing.family import Family
from shortlist.kernels.projection import multiply_matrices
from shortlist.kernels.signs import compute_cosine_signs


@dataclass(frozen=True, eq=False)
class FourierFeatures:
    """Features whose inner product estimates the Gaussian kernel exp(−γ²|x − y|²/2)."""

    weights: np.ndarray  # (d, count) float32: w ~ N(0, γ²I)
    phases: np.ndarray  # (count,) float32: τ ~ U(0, 2π)

    @classmethod
    def draw(cls, dimension: int, count: int, gamma: float, rng: np.random.Generator) -> Self:
        weights = rng.normal(0, gamma, (dimension, count))
        return cls(weights.astype(np.float32), rng.uniform(0, 2 * np.pi, count).astype(np.float32))

    def compute_cosines(self, vectors: np.ndarray) -> np.ndarray:
        """(n, d) -> (n, count) float32: cos(w·x + τ)."""
        return np.cos(
            multiply_matrices(np.ascontiguousarray(vectors, np.float32), self.weights) + self.phases
        )

    def transform(self, vectors: np.ndarray) -> np.ndarray:
        """(n, d) -> (n, count): the cosines, scaled so that inner products of rows estimate the kernel."""
        return self.compute_cosines(vectors) * (2 / len(self.phases)) ** 0.5


@dataclass(frozen=True, eq=False)
class SignRFF(Family):
    """A bit is 1 when cos(w·x + τ) ≥ 0."""

    phases: np.ndarray

    @classmethod
    def _draw_functions(cls, sample: np.ndarray, bits: int, gamma: float, rng: np.random.Generator) -> Self:
        features = FourierFeatures.draw(sample.shape[1], bits, gamma, rng)
        return cls(features.weights, features.phases)

    def _compute_bits(self, vectors: np.ndarray) -> np.ndarray:
        return compute_cosine_signs(multiply_matrices(vectors, self.weights), self.phases)


@dataclass(frozen=True, eq=False)
class SQRFF(Family):
    """Stochastic quantisation: a bit is 1 when cos(w·x + τ) + ξ ≥ 0."""

    phases: np.ndarray
    dither: np.ndarray  # (bits,) float32: ξ ~ U(−1, 1), the same for every vector

    @classmethod
    def _draw_functions(cls, sample: np.ndarray, bits: int, gamma: float, rng: np.random.Generator) -> Self:
        features = FourierFeatures.draw(sample.shape[1], bits, gamma, rng)
        return cls(features.weights, features.phases, rng.uniform(-1, 1, bits).astype(np.float32))

    def _compute_bits(self, vectors: np.ndarray) -> np.ndarray:
        return FourierFeatures(self.weights, self.phases).compute_cosines(vectors) >= -self.dither
