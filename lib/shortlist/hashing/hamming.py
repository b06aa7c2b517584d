"""The recall of a ranking by Hamming distance."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from shortlist.hashing.family import Family

_WORD_BITS = 32
_QUERY_BLOCK_SIZE = 32


@dataclass(frozen=True, eq=False)
class HammingTrial:
    """Unit items and queries, with each query's true top k by cosine."""

    items: np.ndarray  # (n, d) float32
    queries: np.ndarray  # (m, d) float32
    k: int
    neighbours: list[np.ndarray]  # For each query, the rows of its top k and of any that tie with the k-th.
    rho: float  # The mean cosine of the top k.

    @classmethod
    def prepare(cls, items: np.ndarray, queries: np.ndarray, k: int) -> "HammingTrial":
        """Normalise the non-zero `items` (n, d) and `queries` (m, d), and find the neighbours in float64."""
        items, queries = (
            vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
            for vectors in (items.astype(np.float64), queries.astype(np.float64))
        )
        k = min(k, len(items))
        neighbours = []
        total = 0.0
        blocks = (
            queries[start : start + _QUERY_BLOCK_SIZE] for start in range(0, len(queries), _QUERY_BLOCK_SIZE)
        )
        for cosines in chain.from_iterable(block @ items.T for block in blocks):
            top_cosines = np.partition(cosines, -k)[-k:]
            neighbours.append(np.flatnonzero(cosines >= top_cosines[0]))
            total += top_cosines.mean()
        return cls(items.astype(np.float32), queries.astype(np.float32), k, neighbours, total / len(queries))

    def compute_recall(self, family: Family, lengths: Sequence[int]) -> np.ndarray:
        """Mean recall of the true top k in the Hamming top k, for each length of code prefix.

        Lengths are multiples of 32. Short codes tie often, so items tied at rank k count by their
        probability of selection: the result does not depend on the order of the items.
        """
        if any(length % _WORD_BITS or not 0 < length <= family.bits for length in lengths):
            raise ValueError(f"Lengths must be multiples of {_WORD_BITS} up to {family.bits}, not {lengths}.")
        words = np.ascontiguousarray(family.encode(self.items).view(np.uint32).T)
        hits = np.zeros(len(lengths))
        for query, neighbours in zip(
            family.encode(self.queries).view(np.uint32), self.neighbours, strict=True
        ):
            differences = _count_bits(words ^ query[:, None])
            for position, length in enumerate(lengths):
                distances = differences[: length // _WORD_BITS].sum(axis=0, dtype=np.uint16)
                distance_counts = np.bincount(distances)
                remaining_ranks = self.k - (distance_counts.cumsum() - distance_counts)
                neighbour_distances = distances[neighbours]
                hits[position] += (
                    (remaining_ranks[neighbour_distances] / distance_counts[neighbour_distances])
                    .clip(0, 1)
                    .sum()
                )
        return hits / (self.k * len(self.queries))


def _count_bits(words: np.ndarray) -> np.ndarray:
    """The number of set bits in each uint32 of the C-contiguous array `words`, as uint8 of the same shape."""
    if hasattr(np, "bitwise_count"):  # NumPy 1.26, which Spark 3.5 clusters have, lacks it.
        return np.bitwise_count(words)
    return np.unpackbits(words.view(np.uint8)).reshape(*words.shape, _WORD_BITS).sum(axis=-1, dtype=np.uint8)
