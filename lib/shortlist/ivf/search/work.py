"""The cost model. Work is counted rather than timed, so the same input always gives the same plan.

The unit is one int8 multiply-add. The weights are approximate ratios of measured times.
"""

import numpy as np

from shortlist.ivf.index.space import VectorSpace

_QUERY_OVERHEAD = 20_000  # Per query: state and result.
_ENCODE_WORK = 60  # Per coordinate of a query: normalisation and quantisation.
_TRANSFORM_WORK = 4  # Per float32 multiply-add of PCA and balancing.
_RANK_OVERHEAD = 60.0  # Per centroid: probe selection.
_VISIT_WORK = 15.0  # Per coordinate: the float32 product with a visited bucket's centroid.
_VISIT_OVERHEAD = 2_500  # Per visited bucket: scheduling and bounds.
_SCAN_OVERHEAD = 10.0  # Per scanned item: the comparison with the threshold.
_SCREEN_WORK = 0.3  # Per coordinate of a screened item.
_SCREEN_OVERHEAD = 20.0  # Per screened item: its bound.
_TILE_WORK = 36.0  # Per coordinate, for a tile that passes the screen. Groups of queries are not full.
_TABLE_WORK = 300.0  # Per coordinate of a query: its lookup tables.
_CANDIDATE_WORK = 2_000.0  # Per candidate: rule checks and insertion.
_RESCORE_WORK = 40.0  # Per coordinate of a re-scored item, in float64.
_RESCORE_OVERHEAD = 3_000  # Per re-scored item: the cache miss and the sort.

Count = np.ndarray | float


def count_work(
    space: VectorSpace, centroids: Count, visits: Count, scanned: Count, candidates: Count, rescored: Count
) -> np.ndarray:
    """Return the work per query, from scalar or (m,) counts of each operation."""
    width = 4 * space.word_count
    transform_work = _TRANSFORM_WORK * (space.basis.size + space.user_balance.size)
    return np.asarray(
        (_ENCODE_WORK * space.dimension + transform_work + _QUERY_OVERHEAD)
        + centroids * (width + _RANK_OVERHEAD)
        + visits * (_VISIT_WORK * width + _VISIT_OVERHEAD)
        + scanned * (width + _SCAN_OVERHEAD)
        + candidates * _CANDIDATE_WORK
        + rescored * (_RESCORE_WORK * space.dimension + _RESCORE_OVERHEAD)
    )


def count_screening_work(space: VectorSpace, screened: Count, tiles: Count) -> np.ndarray:
    """Return what screening adds to `count_work` for each query. A saving is negative."""
    width = 4 * space.word_count
    item_work = _SCREEN_WORK * width + _SCREEN_OVERHEAD - (width + _SCAN_OVERHEAD)
    return np.asarray(_TABLE_WORK * width + screened * item_work + tiles * _TILE_WORK * width)
