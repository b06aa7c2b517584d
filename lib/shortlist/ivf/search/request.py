"""The arguments and the result of a search."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shortlist.kernels.topk.sets import KeyIndex

ANY_LABEL = np.iinfo(np.int64).max
EVERY_BUCKET = np.iinfo(np.int32).max  # As a number of probes.

# Selects buckets to probe first, as neighbourhood boosting does. It maps (m, d) query vectors to
# (m, ranges, 2): the lowest and the highest label of each range of buckets.
ProbeOverride = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class RaggedArray:
    """Ragged lists of int64: list i is ``values[offsets[i]:offsets[i + 1]]``."""

    offsets: np.ndarray
    values: np.ndarray

    @classmethod
    def from_sizes(cls, sizes: np.ndarray, values: np.ndarray) -> "RaggedArray":
        return cls(np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]), values)

    @classmethod
    def concatenate(cls, parts: Sequence["RaggedArray"]) -> "RaggedArray":
        """The lists of each part in turn."""
        if not parts:
            return cls(np.zeros(1, np.int64), np.zeros(0, np.int64))
        values = [part.values[part.offsets[0] : part.offsets[-1]] for part in parts]
        return cls.from_sizes(np.concatenate([part.sizes for part in parts]), np.concatenate(values))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def parent_indices(self) -> np.ndarray:
        """For each value, the index of its list."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def take(self, rows: np.ndarray | slice) -> "RaggedArray":
        if isinstance(rows, slice) and rows.step is None:
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1].astype(np.int64)
            return RaggedArray(offsets - offsets[0], self.values[offsets[0] : offsets[-1]])
        starts = self.offsets[:-1][rows]
        sizes = self.offsets[1:][rows] - starts
        shifts = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
        return RaggedArray.from_sizes(sizes, self.values[shifts + np.arange(len(shifts))])

    def concatenate_rows(self, other: "RaggedArray") -> "RaggedArray":
        """Append list i of `other` to list i, for every i."""
        both = RaggedArray.concatenate([self, other]).take(np.arange(2 * len(self)).reshape(2, -1).T.ravel())
        return RaggedArray(both.offsets[::2], both.values)

    def sum_rows(self, weights: np.ndarray) -> np.ndarray:
        """Return each list's sum of `weights`, which has one element per value."""
        return np.diff(np.append(0, np.cumsum(weights))[self.offsets])

    def filter_values(self, mask: np.ndarray) -> "RaggedArray":
        return RaggedArray(np.append(0, np.cumsum(mask))[self.offsets], self.values[mask])

    def lookup_in(self, index: KeyIndex) -> "RaggedArray":
        """Replace each value with its position in `index`. Absent values are dropped."""
        indices = index.find(self.values)
        return RaggedArray(self.offsets, indices).filter_values(indices >= 0)


@dataclass(frozen=True, eq=False)
class Match:
    """A rule that a user and an item share a value or, if `negated`, that they share none."""

    item_values: RaggedArray  # One list per item row. It may be unsorted or empty, and have duplicates.
    negated: bool = False


@dataclass(frozen=True, eq=False)
class QueryBatch:
    """Query vectors and their rules. Lists of item keys may have duplicates and unknown keys."""

    vectors: np.ndarray  # (m, d) float32 or float64
    excluded: RaggedArray | None = None  # Item keys that the user must not get.
    values: tuple[RaggedArray, ...] = ()  # One for each of the searcher's matches.
    candidates: RaggedArray | None = None  # Item keys. Only these are ranked, exactly, whatever the plan.
    thresholds: np.ndarray | None = None  # (m,) scores or distances, or NaN. Worse results are dropped.

    def __len__(self) -> int:
        return len(self.vectors)

    def take(self, rows: np.ndarray | slice) -> "QueryBatch":
        def take_rows(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return value[rows]
            if isinstance(value, RaggedArray):
                return value.take(rows)
            return None if value is None else tuple(map(take_rows, value))

        return QueryBatch(*(take_rows(getattr(self, field.name)) for field in fields(self)))


class PoolLimits(NamedTuple):
    """A result from a pool is kept only if it is within all of these limits."""

    min_score: float  # Its k-th score, in scan units.
    max_rarity: float  # The mean of `Pools.rarities` over its items.
    max_residual: float  # The norm of the user's direction along `Pools.minor_axes`.


@dataclass(frozen=True, eq=False)
class Pools:
    """Candidate items for each cluster of users: see `pools`. Directions are in the untransformed space."""

    k: int
    centres: np.ndarray  # (clusters, padded width) float32
    rows: RaggedArray  # Each cluster's pool, as item rows. No pool is empty.
    # For each of `rows.values`: 1 at the minimum vote count, and less for more votes. A query whose top items
    # are rare probably has better ones outside the pool.
    rarities: np.ndarray
    minor_axes: np.ndarray  # (width, axes): the directions in which sampled users have least variance
    limits: PoolLimits

    @cached_property
    def digest(self) -> bytes:
        """Equal for copies of the same pools, such as those that Spark tasks unpickle."""
        arrays = (self.centres, self.rows.offsets, self.rows.values, self.rarities, self.minor_axes)
        return hashlib.sha256(np.concatenate([*arrays, self.limits, self.k], axis=None).tobytes()).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pools) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


@dataclass(frozen=True)
class Plan:
    """Search parameters. A query's result does not depend on the other queries in its batch."""

    k: int
    probes: int | None = None  # The number of top-priority buckets that a query scans first. None is exact.
    probe_weight: float = 0.3  # The weight in the priority of probes: see `Router`.
    last_label: int = ANY_LABEL  # Buckets with higher labels are not ranked for probes.
    shrink: float = 1.0  # Scales the worst-case error bound of int8 scores. Below 1, pruning is approximate.
    # If positive, a tile is scored only if the 1-bit estimate of one of its items is within this many
    # standard deviations of the query's threshold: see `screening`.
    screen: float = 0.0
    spill: bool = False  # Scan the copy of the index that has every item in two buckets.
    probe_override: ProbeOverride | None = None
    # After its probes, a query measures a weight from its top items so far, and scans every bucket whose
    # priority under that weight reaches its k-th score. The next three fields adjust that weight.
    min_weight: float | None = None  # Its lower bound. With None, a full list ends the search.
    weight_margin: float = 0.0  # Added to it.
    bucket_weights: tuple[tuple[int, float], ...] = ()  # Sorted (label, lower bound) for some buckets.
    min_signal: float = 0.0  # Queries with a lower signal are searched exactly: see `signals`.
    pools: Pools | None = None  # Searched first. The other fields apply to the queries that they pass on.
    # Whether a list that `QueryBatch.thresholds` leaves short is searched again exactly. False if the
    # thresholds are the k-th scores of lists that are already full.
    complete_short_lists: bool = True

    @classmethod
    def exact(cls, k: int) -> "Plan":
        return cls(k)

    @property
    def search(self) -> str:
        return "exact" if self.probes is None and self.pools is None else "buckets"


class SearchResult(NamedTuple):
    rows: np.ndarray  # (m, k) int64, best first, padded with -1
    scores: np.ndarray  # (m, k) float64, padded with NaN
    scanned: np.ndarray  # (m,) items in the buckets that were scanned
    work: np.ndarray  # (m,) counted, in units of one int8 multiply-add

    @classmethod
    def empty(cls, query_count: int, k: int) -> "SearchResult":
        return cls.from_buffers(np.empty((query_count, k), np.int64), np.empty((query_count, k)))

    @classmethod
    def from_buffers(cls, rows: np.ndarray, scores: np.ndarray) -> "SearchResult":
        """Reset these (m, k) arrays to padding, and return them as a result."""
        rows[:] = -1
        scores[:] = np.nan
        return cls.from_lists(rows, scores)

    @classmethod
    def from_lists(cls, rows: np.ndarray, scores: np.ndarray) -> "SearchResult":
        """Return a result with zero cost."""
        return cls(rows, scores, np.zeros(len(rows), np.int64), np.zeros(len(rows)))

    @classmethod
    def concatenate(cls, parts: Sequence["SearchResult"]) -> "SearchResult":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, indices: np.ndarray | slice) -> "SearchResult":
        return SearchResult(*(column[indices] for column in self))

    def put(self, indices: np.ndarray | slice, part: "SearchResult") -> None:
        for column, values in zip(self, part, strict=True):
            column[indices] = values
