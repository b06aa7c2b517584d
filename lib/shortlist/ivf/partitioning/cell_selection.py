"""Choosing the cells: how many each band gets, and whether there are bands at all."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shortlist.ivf.partitioning.bands import find_bands
from shortlist.ivf.partitioning.budget import Budget
from shortlist.ivf.partitioning.cells import Cells
from shortlist.ivf.partitioning.prefixes import assign_bucket_labels, extract_norm_bits, make_keys
from shortlist.ivf.partitioning.sample import ProjectedSample
from shortlist.ivf.partitioning.trial import SearchCost, SearchTrial
from shortlist.ivf.search.work import count_work
from shortlist.ivf.tuning.scan_options import MIN_SCREEN_WIDTH

_MAX_SINGLE_BAND_COST = 0.65  # Relative to bands. The margin is wide, as exact search needs bands too.
_MIN_REFIT_GROWTH = 1.4  # The factor in cell count that justifies a second k-means.
_EXPECTED_SAVING = 0.05  # The share of search work that trying a layout saves. Most trials change nothing.
_SCANNED_SHARE = 0.05  # Of the items of a single band, for a typical query.
_PROBE_DISCOUNT = 0.7  # Doubling the cells does not halve the scanned items, as queries need more probes.
_SCREENED_DISCOUNT = 0.35  # The cost of a screened item, relative to one that is scored in int8.
_RANKING_WORK = 250  # Per cell, excluding its product with the query.
_IDEAL_PROBES = 3  # The counts per query if the cells are the true clusters, for k = 10.
_IDEAL_CANDIDATES = 30
_IDEAL_RESCORED = 10


@dataclass(frozen=True, eq=False)
class CellLayoutSelector:
    """The inputs that all candidate layouts share."""

    sample: ProjectedSample
    trial: SearchTrial
    budget: Budget
    bucket_size: int
    seed: int
    threads: int

    def select_layout(self, band_min_norms: np.ndarray) -> "CellLayout":
        """Compare these bands with a single band, then refit with more cells if queries scan many."""
        layout = CellLayout(self, band_min_norms, self.budget.assumed_probes)
        if len(band_min_norms):  # Their cell counts need the trial's neighbours anyway.
            saving = _EXPECTED_SAVING * self.trial.exact_work
        else:
            saving = _EXPECTED_SAVING * _SCANNED_SHARE * self.budget.items * self.trial.space.width
        if not self.budget.is_cost_amortized(self.trial.evaluation_work, saving):
            return layout
        if len(band_min_norms):
            # Bands split every cluster, so data with many clusters may need more cells than a band has.
            unbanded = CellLayout(self, np.zeros(0), layout.probes)
            max_work = _MAX_SINGLE_BAND_COST * layout.cost.work
            if (
                unbanded.min_work < max_work
                and self._is_trial_amortized(unbanded, layout)
                and unbanded.cost.work < max_work
            ):
                layout = unbanded
        finer = CellLayout(self, layout.band_min_norms, layout.adjusted_probes)
        return finer if finer.counts.sum() > _MIN_REFIT_GROWTH * layout.counts.sum() else layout

    def _is_trial_amortized(self, other: "CellLayout", current: "CellLayout") -> bool:
        training = sum(self.budget.schedule) * float(other.counts @ other.counts) * self.trial.space.width
        return self.budget.is_cost_amortized(
            training + self.trial.evaluation_work, _EXPECTED_SAVING * current.cost.work
        )


@dataclass(frozen=True, eq=False)
class CellLayout:
    """Bands, with cells sized for queries that scan about `probes` of them. Fitted lazily."""

    selector: CellLayoutSelector
    band_min_norms: np.ndarray
    probes: float

    @cached_property
    def cells(self) -> Cells:
        selector = self.selector
        space = selector.trial.space
        return Cells.fit(
            selector.sample.points,
            self._bands,
            self.counts,
            quantised_word_count=0 if space.is_euclidean else space.word_count,
            schedule=selector.budget.schedule,
            seed=selector.seed,
            threads=selector.threads,
        )

    @cached_property
    def counts(self) -> np.ndarray:
        is_euclidean = self.selector.trial.space.is_euclidean
        return self.selector.budget.compute_cell_counts(
            np.bincount(self._bands), self._hits, self.probes, is_euclidean
        )

    @cached_property
    def cost(self) -> SearchCost:
        sample = self.selector.sample
        trial = self.selector.trial
        bands = self._bands[trial.rows]
        cells = self.cells.assign_points(sample.points[trial.rows], bands)
        keys = make_keys(bands, cells, extract_norm_bits(sample.norms[trial.rows]), np.arange(len(bands)))
        return trial.measure_cost(assign_bucket_labels(keys, self.selector.bucket_size * trial.item_share))

    @property
    def min_work(self) -> float:
        """An optimistic estimate of `cost.work` that needs no fit."""
        cells = int(self.counts.sum())
        scanned = _IDEAL_PROBES * self.selector.budget.items / cells
        space = self.selector.trial.space
        return float(count_work(space, cells, _IDEAL_PROBES, scanned, _IDEAL_CANDIDATES, _IDEAL_RESCORED))

    @property
    def adjusted_probes(self) -> float:
        """The trial's probe count, discounted for the ranking and visit cost of smaller cells."""
        cell_sizes = np.bincount(self._bands) / len(self._bands) * self.selector.budget.items / self.counts
        measured = self.cost.scanned / (self._hits @ cell_sizes)
        width = self.selector.trial.space.width
        measured *= _SCREENED_DISCOUNT if width >= MIN_SCREEN_WIDTH else 1
        return max(measured * _PROBE_DISCOUNT * width / (width + _RANKING_WORK), self.probes)

    @cached_property
    def _bands(self) -> np.ndarray:
        return find_bands(self.selector.sample.norms, self.band_min_norms)

    @cached_property
    def _hits(self) -> np.ndarray:
        """Each band's share of the trial's top items."""
        if not len(self.band_min_norms):
            return np.ones(1)
        trial = self.selector.trial
        top_bands = self._bands[trial.rows][trial.neighbours[trial.neighbours >= 0]]
        counts = np.bincount(
            top_bands if len(top_bands) else self._bands, minlength=len(self.band_min_norms) + 1
        )
        return counts / counts.sum()
