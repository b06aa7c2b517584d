"""Random-hyperplane hash families: in the input space (SignRP), or in a kernel's feature space (KLSH)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from shortlist.hashing.family import Family
from shortlist.kernels.projection import multiply_matrices
from shortlist.theory import gaussian_kernel

_MAX_LANDMARKS = 256
_SUBSET_SIZE = 30  # Landmarks summed for each bit: enough for the sum to be nearly normal.
_MIN_EIGENVALUE = 1e-5  # Whitening a direction below this would amplify float32 rounding.


@dataclass(frozen=True, eq=False)
class SignRP(Family):
    """Sign random projections: a bit is 1 when w·x ≥ 0. It ignores γ."""

    @classmethod
    def _draw_functions(cls, sample: np.ndarray, bits: int, gamma: float, rng: np.random.Generator) -> Self:
        return cls(rng.standard_normal((sample.shape[1], bits), np.float32))

    def _compute_bits(self, vectors: np.ndarray) -> np.ndarray:
        return multiply_matrices(vectors, self.weights) >= 0


@dataclass(frozen=True, eq=False)
class KLSH(Family):
    """Kernelised LSH: a bit is 1 when Σ aᵢ k(x, xᵢ) ≥ 0 over landmarks xᵢ taken from the sample.

    Each column of `weights` is a = K^(−1/2) e_S, for the landmarks' centred kernel matrix K and a random
    subset S of them.
    """

    landmarks: np.ndarray  # (d, landmarks) float32
    gamma: np.ndarray  # () float32

    @classmethod
    def _draw_functions(cls, sample: np.ndarray, bits: int, gamma: float, rng: np.random.Generator) -> Self:
        count = min(_MAX_LANDMARKS, len(sample))
        landmarks = sample[rng.choice(len(sample), count, replace=False)].astype(np.float64)
        centring = np.eye(count) - 1 / count
        cosines = np.minimum(landmarks @ landmarks.T, 1)
        eigenvalues, eigenvectors = np.linalg.eigh(centring @ gaussian_kernel(cosines, gamma) @ centring)
        kept = eigenvalues > _MIN_EIGENVALUE
        whitening = (eigenvectors[:, kept] / np.sqrt(eigenvalues[kept])) @ eigenvectors[:, kept].T
        subsets = rng.random((count, bits)).argsort(axis=0) < min(_SUBSET_SIZE, count // 2)
        weights = (whitening @ subsets).astype(np.float32)
        return cls(weights, np.ascontiguousarray(landmarks.T, np.float32), np.array(gamma, np.float32))

    def _compute_bits(self, vectors: np.ndarray) -> np.ndarray:
        cosines = np.minimum(multiply_matrices(vectors, self.landmarks), 1)
        # A saved model restores γ as a Python float, which would round the kernel differently.
        return multiply_matrices(gaussian_kernel(cosines, np.float32(self.gamma)), self.weights) >= 0
