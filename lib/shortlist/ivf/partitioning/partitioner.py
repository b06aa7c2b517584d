"""The parameters that map an item to its bucket key. They are fitted to a sample, and broadcast."""

import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shortlist.errors import InputError
from shortlist.hashing import FAMILIES, KLSH, SQRFF, Family, SignRFF, SignRP, choose_gamma
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.partitioning.bands import find_bands, fit_band_min_norms
from shortlist.ivf.partitioning.budget import Budget
from shortlist.ivf.partitioning.cell_selection import CellLayout, CellLayoutSelector
from shortlist.ivf.partitioning.cells import Cells
from shortlist.ivf.partitioning.pca_tree import PcaTree
from shortlist.ivf.partitioning.prefixes import (
    CELL_BITS,
    CELL_SHIFT,
    assign_bucket_labels,
    extract_code_bits,
    extract_norm_bits,
    make_keys,
)
from shortlist.ivf.partitioning.sample import ProjectedSample, compute_point_norms, make_cell_points
from shortlist.ivf.partitioning.trial import SearchTrial
from shortlist.ivf.search.request import ProbeOverride
from shortlist.kernels.parallel import map_in_threads, split_row_blocks
from shortlist.reductions import augment, compute_squared_norms

BUCKETS = ("auto", "cells", "pca-tree", *FAMILIES)
_FITTING_ROWS = 16_384  # Enough to fit the hash family and the PCA-tree.
_MIN_ROWS_PER_LEAF = 16  # For reliable medians in a deep PCA-tree.
_DEFAULT_BITS = 64
_GAMMA_USERS = 128  # Enough to estimate the cosine of true neighbours.
_MIN_ITEMS_FOR_CELLS = 2_000  # Fewer items are scanned quickly in any partition.
_MAX_CELL_COST = 0.8  # Relative to code prefixes. A smaller gain may be sampling noise.
_BUCKET_SIZE_FACTOR = 0.8  # Times √items, which balances ranking buckets against scanning them.
_MIN_BUCKET_SIZE = 64  # A visit to a smaller bucket is mostly overhead.

_REQUESTED_REASON = "It was asked for."
_SINGLE_RUN_REASON = "The index serves one run, so it has cells where they save work, and no codes."
_FEW_USERS_REASON = (
    "There are too few users to amortise learning cells: each band is one cell, sorted by norm."
)


@dataclass(frozen=True, eq=False)
class Partitioner:
    space: VectorSpace
    buckets: str  # As chosen: never "auto".
    reason: str
    bucket_size: int  # The maximum item count of a bucket.
    band_min_norms: np.ndarray  # (bands - 1,) descending
    phi_squared: np.ndarray  # (bands,): the squared radius of the sphere onto which items are augmented
    gamma: float
    family: Family
    cells: Cells | None = None
    tree: PcaTree | None = None
    is_sorted_by_norm: bool = False  # Whether keys have norms instead of codes: see `prefixes`.

    @staticmethod
    def get_sample_size(total_items: int, dimension: int) -> int:
        return Budget(total_items, dimension).sample_size

    @classmethod
    def fit(
        cls,
        sample: np.ndarray,
        total_items: int,
        *,
        metric: str,
        buckets: str = "auto",
        users: np.ndarray | None = None,
        gamma: float | None = None,
        bits: int = _DEFAULT_BITS,
        seed: int = 0,
        total_users: int | None = None,
        threads: int = 1,
    ) -> "Partitioner":
        """Fit to valid vectors in random order. φ covers the sample only: see `with_max_norms`.

        `total_users` is given only for an index that serves one run and is not stored.
        """
        budget = Budget(total_items, sample.shape[1], total_users)
        space = VectorSpace.fit(sample, metric, users, transform=budget.allows_transforms)
        projected = ProjectedSample.from_vectors(space, sample, threads)
        band_min_norms = np.zeros(0)
        if metric == "dot" and buckets != "pca-tree":  # The tree keeps its paper's single φ.
            band_min_norms = fit_band_min_norms(projected.norms, total_items)
        bands = find_bands(projected.norms, band_min_norms)
        phi_squared = _compute_band_maxima(bands, projected.lengths**2, band_min_norms)

        def get_unit_items(count: int) -> np.ndarray:
            return _normalise_items(space.reduce_items(sample[:count]), phi_squared[bands[:count]])

        name = buckets if buckets in FAMILIES else "signrff"
        has_few_items = buckets == "auto" and total_items < _MIN_ITEMS_FOR_CELLS
        needs_codes = has_few_items or gamma is not None or bits != _DEFAULT_BITS
        is_sorted_by_norm = total_users is not None and buckets in ("auto", "cells") and not needs_codes
        unit = get_unit_items(1 if is_sorted_by_norm else _FITTING_ROWS)
        if not gamma:
            queries = None if users is None else _normalise_queries(space, users[:_GAMMA_USERS])
            gamma = 1.0 if is_sorted_by_norm else choose_gamma(unit, queries, name)
        family = FAMILIES[name].fit(unit, bits, gamma, np.random.default_rng(seed))
        size = max(int(_BUCKET_SIZE_FACTOR * total_items**0.5), _MIN_BUCKET_SIZE)
        model = cls(
            space,
            name,
            _REQUESTED_REASON,
            size,
            band_min_norms,
            phi_squared,
            gamma,
            family,
            is_sorted_by_norm=is_sorted_by_norm,
        )
        if buckets in FAMILIES:
            return model
        if buckets == "pca-tree":
            depth = int(np.clip(np.ceil(np.log2(total_items / size)), 0, CELL_BITS))
            tree = PcaTree.fit(get_unit_items(max(_FITTING_ROWS, _MIN_ROWS_PER_LEAF << depth)), depth)
            return replace(model, buckets=buckets, bucket_size=2 * size, tree=tree)
        if has_few_items:
            return replace(model, reason="There are too few items for learned cells to pay.")
        if not budget.allows_cells:
            return replace(model, buckets="cells", bucket_size=2 * size, reason=_FEW_USERS_REASON)

        trial = SearchTrial(
            space, sample, total_items, users, is_single_run=is_sorted_by_norm, threads=threads
        )
        layout = CellLayoutSelector(projected, trial, budget, 2 * size, seed, threads).select_layout(
            band_min_norms
        )
        return (
            model._with_cells(layout) if buckets == "cells" else model._with_cells_if_cheaper(layout, trial)
        )

    def assign_bands(self, vectors: np.ndarray) -> np.ndarray:
        return find_bands(compute_point_norms(self.space.project_items(vectors)), self.band_min_norms)

    def compute_band_max_norms(self, vectors: np.ndarray, threads: int = 1) -> np.ndarray:
        """The greatest squared norm of these items in each band. Combine several with `np.maximum`."""
        space = self.space if len(self.band_min_norms) else self.space.without_transforms()

        def measure_block(block: slice) -> np.ndarray:
            points = space.project_items(vectors[block])
            return _compute_band_maxima(
                find_bands(compute_point_norms(points), self.band_min_norms),
                points.lengths**2,
                self.band_min_norms,
            )

        return np.max(map_in_threads(measure_block, split_row_blocks(*vectors.shape), threads), axis=0)

    def with_max_norms(self, max_squared_norms: np.ndarray) -> "Partitioner":
        """This partitioner, with each band's φ² raised to cover `max_squared_norms`."""
        return replace(self, phi_squared=np.maximum(self.phi_squared, max_squared_norms))

    def augment_items(self, vectors: np.ndarray, bands: np.ndarray) -> np.ndarray:
        """Return the (n, reduced dimension + 1) augmented `vectors`, in their own float type."""
        if self.space.metric == "cosine" and vectors.dtype == np.float32:  # Avoids a float64 copy.
            norms = np.sqrt(compute_squared_norms(vectors))
            augmented = np.empty((len(vectors), vectors.shape[1] + 1), np.float32)
            augmented[:, 0] = np.sqrt(np.maximum(self.phi_squared[bands] - np.sign(norms), 0))
            np.divide(vectors, np.where(norms > 0, norms, 1)[:, None], out=augmented[:, 1:])
            return augmented
        reduced = vectors if self.space.metric == "dot" else self.space.reduce_items(vectors)
        with np.errstate(over="ignore"):
            return augment(reduced, self.phi_squared[bands]).astype(vectors.dtype, copy=False)

    def compute_codes(self, augmented: np.ndarray, bands: np.ndarray) -> np.ndarray:
        """Return the (n, bits / 8) uint8 hash codes of the output of `augment_items`."""
        return self.family.encode(_divide_by_phi(augmented, self.phi_squared[bands]))

    def compute_keys(self, vectors: np.ndarray, hashes: np.ndarray, threads: int = 1) -> np.ndarray:
        """Return (n,) int64 keys (see `prefixes`) for (n, d) `vectors` and (n,) `hashes` of their ids."""
        blocks = split_row_blocks(*vectors.shape)
        return np.concatenate(
            map_in_threads(
                lambda rows: self._compute_block_keys(vectors[rows], hashes[rows]), blocks, threads
            )
        )

    def make_boosting_override(self) -> ProbeOverride:
        """Neighbourhood boosting: probe a user's own leaf first, and those one bit away from it."""
        if self.tree is None:
            raise InputError(
                f"Routing by boosting needs an index built with pca-tree buckets, not {self.buckets}."
            )
        return _Boosting(self.space, self.tree)

    def measure_drift(self, sample: np.ndarray, total_items: int, **hash_options: Any) -> float:
        """The work of searching the current items with this partitioner, over that after a new fit.

        `hash_options` are the `gamma`, `bits` and `seed` that the new fit would use.
        """
        trial = SearchTrial(self.space, sample, total_items, None)
        refitted = Partitioner.fit(
            sample, total_items, metric=self.space.metric, buckets=self.buckets, **hash_options
        )
        return self.with_max_norms(self.compute_band_max_norms(sample))._measure_work(
            trial
        ) / refitted._measure_work(trial)

    def to_bytes(self) -> bytes:
        """A NumPy .npz archive, with no pickled objects. Its keys are a stored format: never rename one."""
        arrays: dict[str, Any] = {
            "space.metric": self.space.metric,
            "space.centre": self.space.centre,
            "space.level": self.space.item_offset,
            "space.lift": self.space.query_constant,
            "space.basis": self.space.basis,
            "space.item_balance": self.space.item_balance,
            "space.user_balance": self.space.user_balance,
            "buckets": self.buckets,
            "reason": self.reason,
            "bucket_size": self.bucket_size,
            "floors": self.band_min_norms,
            "phi_squared": self.phi_squared,
            "gamma": self.gamma,
            "by_length": self.is_sorted_by_norm,
            **_serialize_family(self.family),
        }
        if self.cells is not None:
            arrays["cells.centres"] = self.cells.centres
            arrays["cells.biases"] = self.cells.biases
            arrays["cells.offsets"] = self.cells.offsets
            arrays["cells.words"] = self.cells.quantised_word_count
        if self.tree is not None:
            arrays["tree.axes"] = self.tree.axes
            arrays["tree.medians"] = self.tree.medians
        np.savez(archive := io.BytesIO(), **arrays)
        return archive.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Partitioner":
        stored = {
            key: array if array.ndim else array.item() for key, array in np.load(io.BytesIO(data)).items()
        }
        space = VectorSpace(
            metric=stored["space.metric"],
            centre=stored["space.centre"],
            item_offset=stored["space.level"],
            query_constant=stored["space.lift"],
            basis=stored["space.basis"],
            item_balance=stored["space.item_balance"],
            user_balance=stored["space.user_balance"],
        )
        cells = tree = None
        if "cells.centres" in stored:
            cells = Cells(
                centres=stored["cells.centres"],
                biases=stored["cells.biases"],
                offsets=stored["cells.offsets"],
                quantised_word_count=stored.get("cells.words", 0),
            )
        if "tree.axes" in stored:
            tree = PcaTree(axes=stored["tree.axes"], medians=stored["tree.medians"])
        return cls(
            space=space,
            buckets=stored["buckets"],
            reason=stored["reason"],
            bucket_size=stored["bucket_size"],
            band_min_norms=stored["floors"],
            phi_squared=stored["phi_squared"],
            gamma=stored["gamma"],
            family=_deserialize_family(stored),
            cells=cells,
            tree=tree,
            is_sorted_by_norm=stored.get("by_length", False),
        )

    def _with_cells(self, layout: CellLayout) -> "Partitioner":
        phi_squared = self.phi_squared if len(layout.band_min_norms) else self.phi_squared.max(keepdims=True)
        return replace(
            self,
            buckets="cells",
            bucket_size=layout.selector.bucket_size,
            band_min_norms=layout.band_min_norms,
            phi_squared=phi_squared,
            cells=layout.cells,
        )

    def _with_cells_if_cheaper(self, layout: CellLayout, trial: SearchTrial) -> "Partitioner":
        if self.is_sorted_by_norm:
            return replace(self._with_cells(layout), reason=_SINGLE_RUN_REASON)
        share = layout.cost.work / self._measure_work(trial)
        reason = f"On a sample, learned cells took {share:.0%} of the work that SignRFF prefixes took."
        return replace(self._with_cells(layout) if share <= _MAX_CELL_COST else self, reason=reason)

    def _compute_block_keys(self, vectors: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        points = self.space.project_items(vectors)
        norms = compute_point_norms(points)
        bands = find_bands(norms, self.band_min_norms)
        cells = np.zeros(len(vectors), np.int64)
        if self.cells:
            cells = self.cells.assign_points(make_cell_points(self.space, points), bands)
        if self.is_sorted_by_norm:
            return make_keys(bands, cells, extract_norm_bits(norms), hashes)
        unit = _normalise_items(self.space.reduce_items(vectors), self.phi_squared[bands])
        cells = self.tree.find_leaves(unit) if self.tree else cells
        return make_keys(bands, cells, extract_code_bits(self.family.encode(unit)), hashes)

    def _measure_work(self, trial: SearchTrial) -> float:
        keys = self.compute_keys(trial.items, np.arange(len(trial.items)))
        return trial.measure_cost(assign_bucket_labels(keys, self.bucket_size * trial.item_share)).work


@dataclass(frozen=True, eq=False)
class _Boosting:
    space: VectorSpace
    tree: PcaTree

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        lowest = self.tree.find_boosted_leaves(_normalise_queries(self.space, vectors)) << CELL_SHIFT
        return np.stack([lowest, lowest + ((1 << CELL_SHIFT) - 1)], axis=2)


def _serialize_family(family: Family) -> dict[str, np.ndarray]:
    arrays = {"family.weights": family.weights}
    if isinstance(family, SignRFF | SQRFF):
        arrays["family.phases"] = family.phases
    if isinstance(family, SQRFF):
        arrays["family.dither"] = family.dither
    if isinstance(family, KLSH):
        arrays["family.landmarks"] = family.landmarks
        arrays["family.gamma"] = family.gamma
    return arrays


def _deserialize_family(stored: dict[str, Any]) -> Family:
    weights = stored["family.weights"]
    match stored["buckets"]:
        case "signrp":
            return SignRP(weights=weights)
        case "sqrff":
            return SQRFF(weights=weights, phases=stored["family.phases"], dither=stored["family.dither"])
        case "klsh":
            return KLSH(weights=weights, landmarks=stored["family.landmarks"], gamma=stored["family.gamma"])
    return SignRFF(weights=weights, phases=stored["family.phases"])


def _compute_band_maxima(bands: np.ndarray, values: np.ndarray, band_min_norms: np.ndarray) -> np.ndarray:
    maxima = np.zeros(len(band_min_norms) + 1)
    np.maximum.at(maxima, bands, values)
    return maxima


def _normalise_items(reduced: np.ndarray, phi_squared: np.ndarray) -> np.ndarray:
    return _divide_by_phi(augment(reduced, phi_squared), phi_squared)


def _divide_by_phi(augmented: np.ndarray, phi_squared: np.ndarray) -> np.ndarray:
    """Return float32 unit vectors."""
    phi = np.sqrt(np.where(phi_squared > 0, phi_squared, 1))
    return np.divide(augmented, phi[:, None], out=np.empty(augmented.shape, np.float32))


def _normalise_queries(space: VectorSpace, users: np.ndarray) -> np.ndarray:
    """``[0, x] / |x|``, where x is a user after the metric's reduction."""
    return np.pad(space.compute_query_directions(users), ((0, 0), (1, 0)))
