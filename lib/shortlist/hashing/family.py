"""The interface that every hash family has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np

from shortlist.errors import InputError

# Projections of this many values stay in the L2 cache while they are binarised.
_BLOCK_VALUES = 1 << 16


@dataclass(frozen=True, eq=False)
class Family(ABC):
    """Sampled hash functions. Every field is an array, so `type(family)(**vars(family))` restores one."""

    weights: np.ndarray  # (inputs, bits) float32: one column for each bit

    @classmethod
    def fit(cls, sample: np.ndarray, bits: int, gamma: float, rng: np.random.Generator) -> Self:
        """Draw `bits` functions for vectors like the (n, d) unit `sample`. Only KLSH reads its values."""
        if bits <= 0 or bits % 8:
            raise InputError(f"Codes are whole bytes: bits must be a positive multiple of 8, not {bits}.")
        if not 0 < gamma < np.inf:
            raise InputError(f"gamma must be a positive number, not {gamma}.")
        return cls._draw_functions(sample, bits, gamma, rng)

    @property
    def bits(self) -> int:
        return int(self.weights.shape[1])

    def encode(self, vectors: np.ndarray) -> np.ndarray:
        """(n, d) unit vectors -> (n, bits / 8) uint8. The first bit is the top bit of byte 0.

        A vector's code does not depend on the others in the batch. Working memory is under a megabyte.
        """
        codes = np.empty((len(vectors), self.bits // 8), np.uint8)
        block_rows = max(_BLOCK_VALUES // self.bits, 1)
        for start in range(0, len(vectors), block_rows):
            block = np.ascontiguousarray(vectors[start : start + block_rows], np.float32)
            codes[start : start + block_rows] = np.packbits(self._compute_bits(block)).reshape(len(block), -1)
        return codes

    @classmethod
    @abstractmethod
    def _draw_functions(
        cls, sample: np.ndarray, bits: int, gamma: float, rng: np.random.Generator
    ) -> Self: ...

    @abstractmethod
    def _compute_bits(self, vectors: np.ndarray) -> np.ndarray:
        """(n, d) float32 -> (n, bits) bool."""
