"""The searchable index, and its bucket statistics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shortlist.ivf.index.packing import Entries, Packer, choose_scale
from shortlist.ivf.index.space import VectorSpace, find_zero_vectors
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.topk.items import BUCKET, NO_GROUP, IndexArrays

__all__ = ["NO_GROUP", "BucketStats", "PackedIndex"]

_MIN_BUCKET_SIZE = 32  # Two tiles. A visit to a smaller bucket is mostly overhead.
_SCALED_FIELDS = [name for name in BUCKET.names or () if BUCKET[name] == np.float32]


@dataclass(frozen=True, eq=False)
class BucketStats:
    """The per-bucket data that routing needs."""

    buckets: np.ndarray  # (b,) BUCKET
    centroids: np.ndarray  # (b, padded width) float32
    scale: float

    def __len__(self) -> int:
        return len(self.buckets)

    @property
    def sizes(self) -> np.ndarray:
        return self.buckets["size"]

    @property
    def labels(self) -> np.ndarray:
        return self.buckets["label"]

    @classmethod
    def concatenate(cls, parts: Sequence["BucketStats"]) -> "BucketStats":
        """Combine the statistics of shards, given in label order, under one scale."""
        scale = max(part.scale for part in parts)
        factors = np.concatenate([np.full(len(part), part.scale / scale, np.float32) for part in parts])
        buckets = np.concatenate([part.buckets for part in parts], dtype=BUCKET)
        for name in _SCALED_FIELDS:
            buckets[name] *= factors
        return cls(buckets, np.concatenate([part.centroids for part in parts]) * factors[:, None], scale)


@dataclass(frozen=True, eq=False)
class PackedIndex:
    """A query searches one *section*: a range of buckets. Only pools and match copies have several."""

    space: VectorSpace
    scale: float  # The unit of all packed norms.
    sections: np.ndarray  # (sections + 1,) bucket offsets
    arrays: IndexArrays

    @classmethod
    def pack(
        cls,
        space: VectorSpace,
        vectors: np.ndarray,
        labels: np.ndarray,
        *,
        keys: np.ndarray | None = None,
        ranks: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        threads: int = 1,
    ) -> "PackedIndex":
        """Pack (n, d) `vectors` by their (n,) bucket `labels`. Adds about ``width + 30`` bytes per item.

        Exclusions refer to `keys` (default: rows), distinct `ranks` break ties (default: keys), and caps
        apply to `groups`. All are (n,). `vectors` is not copied. Under cosine, zero vectors are omitted.
        """
        rows = np.argsort(labels)
        if space.metric == "cosine":
            rows = rows[~find_zero_vectors(vectors)[rows]]
        keys = rows if keys is None else keys[rows]
        ranks = keys if ranks is None else ranks[rows]
        entries = Entries(rows, keys, ranks, None if groups is None else groups[rows])
        vectors = as_readonly_array(vectors, np.float32 if vectors.dtype == np.float32 else np.float64)
        scale = choose_scale(space, vectors, threads)
        return _pack_entries(space, vectors, scale, entries, labels[rows], np.array([0, len(rows)]), threads)

    def repack(
        self,
        positions: np.ndarray,
        labels: np.ndarray,
        sections: np.ndarray,
        threads: int = 1,
        *,
        keep_order: bool = False,
    ) -> "PackedIndex":
        """Pack the items at `positions`, which may repeat. `sections` has offsets into `positions`.

        `labels` has one element per position, and is sorted within each section. For `keep_order`,
        see `Entries`.
        """
        arrays = self.arrays
        groups = arrays.groups[positions] if len(arrays.groups) else None
        entries = Entries(
            arrays.rows[positions], arrays.keys[positions], arrays.ranks[positions], groups, keep_order
        )
        return _pack_entries(self.space, self.vectors, self.scale, entries, labels, sections, threads)

    def __len__(self) -> int:
        return len(self.arrays.rows)

    @property
    def vectors(self) -> np.ndarray:
        return self.arrays.vectors32 if len(self.arrays.vectors32) else self.arrays.vectors64

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def bucket_stats(self) -> BucketStats:
        return BucketStats(self.arrays.buckets, self.arrays.centroids, self.scale)


def _pack_entries(
    space: VectorSpace,
    vectors: np.ndarray,
    scale: float,
    entries: Entries,
    labels: np.ndarray,
    sections: np.ndarray,
    threads: int,
) -> PackedIndex:
    """Merge adjacent small buckets, which item filters produce, and pack."""
    bounds = np.union1d(np.flatnonzero(np.diff(labels)) + 1, sections)
    is_small = np.diff(bounds) < _MIN_BUCKET_SIZE
    is_merged = is_small[1:] & is_small[:-1] & (np.diff(bounds[:-1] // _MIN_BUCKET_SIZE) == 0)
    bounds = np.union1d(bounds[1:-1][~is_merged], sections)
    arrays = Packer(space, vectors, scale, entries, bounds, labels[bounds[:-1]]).pack(threads)
    return PackedIndex(space, scale, np.searchsorted(bounds, sections), arrays)
