"""The build budget, in the units of `count_work`.

A stored index minimises search cost. A single-run index minimises the sum of build and search cost.
"""

from dataclasses import dataclass

import numpy as np

from shortlist.ivf.tuning.planner import SAMPLE_USERS

# The sample grows with √items, as the cell count does, within limits of time and memory.
_SAMPLE_FACTOR = 200
_MIN_SAMPLE_SIZE = 50_000
_MIN_SINGLE_RUN_SAMPLE_SIZE = 16_384
_BAND_SAMPLE_SIZE = 4_096  # Suffices if no cells are fitted.
_MAX_SAMPLE_SIZE = 400_000
_MAX_SAMPLE_BYTES = 192 << 20
_MAX_CELLS = 8_192  # Bounds the training time.
_MIN_CELL_ITEMS = 40  # On average in a band. A visit to a smaller cell is mostly overhead.
_MIN_CELL_SAMPLES = 12  # Fewer give an unreliable centre.
# The assumed number of cells that a query scans, until a trial measures it. It grows with the dimension in a
# single-run index, which can seldom amortise that trial.
_PROBES_PER_DIMENSION = 1 / 16
_ASSUMED_PROBE_LIMITS = (6.25, 25)
# Training points per cell in each k-means iteration. Early iterations need fewer.
_FULL_SCHEDULE = (16, 16, 32, 32, 32, 64, 64, 64)
_SHORT_SCHEDULE = (12, 12, 24, 32)
_UNIFORM_SHARE = 0.1  # A stored index assumes this share of top items is uniform, for filters and large k.
_ASSIGNMENT_WORK = 60_000  # To assign one item to a cell, excluding its products with the centres.
_TRANSFORM_USERS = 80  # Per dimension: the break-even point, as a transform costs width² per item.
_BUILD_PASSES = 2  # A centre is compared with each item of its band once, and about as often in training.
_FLOAT_COST = 4  # Euclidean cells are assigned in float32, which costs this many int8 products.


@dataclass(frozen=True)
class Budget:
    items: int
    dimension: int
    users: int | None = None  # None for a stored index.

    @property
    def allows_cells(self) -> bool:
        """Whether cells may cost less than scanning every item for every user."""
        return self.users is None or self.users > max(_ASSIGNMENT_WORK / self.dimension, SAMPLE_USERS)

    @property
    def allows_transforms(self) -> bool:
        """Whether PCA and balancing may save more than they cost."""
        return self.users is None or (self.allows_cells and self.users > _TRANSFORM_USERS * self.dimension)

    @property
    def sample_size(self) -> int:
        size = max(int(_SAMPLE_FACTOR * self.items**0.5), _MIN_SAMPLE_SIZE)
        if self.users is not None:
            size = max(size // 2, _MIN_SINGLE_RUN_SAMPLE_SIZE) if self.allows_cells else _BAND_SAMPLE_SIZE
        return min(self.items, size, _MAX_SAMPLE_SIZE, _MAX_SAMPLE_BYTES // (4 * self.dimension))

    @property
    def schedule(self) -> tuple[int, ...]:
        return _FULL_SCHEDULE if self.users is None else _SHORT_SCHEDULE

    @property
    def assumed_probes(self) -> float:
        probes = _PROBES_PER_DIMENSION * self.dimension if self.users else 0
        return float(np.clip(probes, *_ASSUMED_PROBE_LIMITS))

    def is_cost_amortized(self, cost: float, saving_per_user: float) -> bool:
        return self.users is None or self.users * saving_per_user > cost

    def compute_cell_counts(
        self, sampled: np.ndarray, hits: np.ndarray, probes: float, is_euclidean: bool
    ) -> np.ndarray:
        """Return each band's cell count, from its `sampled` item count and its share `hits` of top items.

        A query ranks every cell, and scans ``probes · hits · items / cells`` items of the band, so the sum is
        minimal at cells = √(probes · hits · items). A single-run index adds the build cost per user.
        """
        shares = sampled / sampled.sum()
        items = shares * self.items
        uniform = _UNIFORM_SHARE if self.users is None else 0
        passes = _BUILD_PASSES * (_FLOAT_COST if is_euclidean else 1)
        cell_cost = 1 + (0 if self.users is None else passes * items / max(self.users, 1))
        counts = np.sqrt(probes * ((1 - uniform) * hits + uniform * shares) * items / cell_cost)
        counts *= min(_MAX_CELLS / counts.sum(), 1)
        limited = np.min([counts, items / _MIN_CELL_ITEMS, sampled / _MIN_CELL_SAMPLES], axis=0)
        return np.maximum(limited, 1).astype(np.int64)
