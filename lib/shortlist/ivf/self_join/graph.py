"""Building an approximate k-nearest-neighbour graph of a packed index's items, by position."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.kernels.clustering import sum_clusters
from shortlist.kernels.neighbour_graph import (
    LINE_WORDS,
    NO_EDGE,
    POSITION_MASK,
    SQUARED_NORM_WORD,
    STEP_WORD,
    QuantisedPoints,
    add_reverse_edges,
    compute_squared_norms,
    scan_cells,
)
from shortlist.kernels.parallel import map_in_threads
from shortlist.kernels.points import normalise_vectors
from shortlist.kernels.quantisation import allocate_tiles, compute_min_steps, fill_tiles, quantise_users
from shortlist.kernels.simd.operations import MASK_WIDTH, allocate_aligned, round_up
from shortlist.kernels.simd.scoring import TILE_SIZE, USER_GROUP_SIZE

_VALUES_PER_BLOCK = 1 << 17  # Quantised together, so that temporary arrays stay in the CPU cache.
_MAX_BLOCK_ITEMS = 8_192  # Scanned together. They are neighbours, so they share most of their probes.
_SAMPLE_SIZE = 1_000
_MAX_PROBE_RATIO = 3  # The most probes of one item, relative to the mean.


class NeighbourGraph(NamedTuple):
    points: QuantisedPoints
    neighbours: np.ndarray  # (positions, 2 · degree) int32: see `add_reverse_edges`
    probes: int


class GraphBuilder:
    """Links each item to its `degree` nearest in the buckets that it probes, and to those that link to it."""

    def __init__(self, index: PackedIndex, degree: int, threads: int) -> None:
        offsets = np.append(0, np.cumsum(index.bucket_stats.sizes))
        self._points, means = _quantise_points(_create_point_reader(index), offsets, threads)
        self._centroids, _ = _quantise_points(means.__getitem__, np.array([0, len(means)]), 1)
        self._sample = _take_sources(self._points, _get_sample(index))
        self._edges = np.full((len(index), degree), NO_EDGE)
        self._probe_counts = np.zeros(len(index), np.int64)
        self._threads = threads

    def build_graph(self, probes: int) -> NeighbourGraph:
        """Scan until items have had `probes` probes on average, counting those of earlier calls.

        An item probes each bucket whose centroid is within a fixed ratio of its nearest centroid's distance.
        So an outlier, which is almost equally far from many centroids, gets more probes.
        """
        max_probes = min(_MAX_PROBE_RATIO * probes, len(self._centroids.steps))
        distances = (self._route_items(self._sample, max_probes, 0.0) >> 32).astype(np.int32).view(np.float32)
        ratios = distances / np.maximum(distances[:, :1], self._sample.steps[:, None] ** 2)
        max_ratio = float(np.quantile(ratios, min(probes / max_probes, 1), method="lower"))
        edges = self._edges
        scan_block = partial(self._scan_block, max_probes=max_probes, max_ratio=max(max_ratio, 1.0))
        block_count = round_up(len(edges) // _MAX_BLOCK_ITEMS + 1, self._threads)
        map_in_threads(scan_block, _split_range(len(edges), block_count), self._threads)
        neighbours = allocate_aligned((len(edges), 2 * edges.shape[1]), np.int32)

        def merge_edges(block: slice) -> None:
            add_reverse_edges(
                edges, block.start, np.empty_like(neighbours[block], np.int64), neighbours[block]
            )

        map_in_threads(merge_edges, _split_range(len(edges), self._threads), self._threads)
        return NeighbourGraph(self._points, neighbours, probes)

    def _route_items(self, items: QuantisedPoints, max_probes: int, max_ratio: float) -> np.ndarray:
        """Return the (m, max_probes) edges from m `items` to their nearest centroids."""
        routes = np.full((len(items.steps), max_probes), NO_EDGE)
        source_positions = np.arange(len(routes))
        _scan_cells(
            items, -1, self._centroids, source_positions, np.zeros_like(source_positions), max_ratio, routes
        )
        return routes

    def _scan_block(self, block: slice, max_probes: int, max_ratio: float) -> None:
        items = _take_sources(self._points, block)
        routes = self._route_items(items, max_probes, max_ratio)
        is_new = (routes != NO_EDGE) & (np.arange(max_probes) >= self._probe_counts[block, None])
        self._probe_counts[block] += is_new.sum(axis=1)
        source_positions, ranks = np.nonzero(is_new)
        cells = routes[source_positions, ranks] & POSITION_MASK
        # The nearest bucket is scanned first, since it sets a threshold that rejects most later items.
        for visits in (ranks == 0, ranks > 0):
            _scan_cells(
                items,
                block.start,
                self._points,
                source_positions[visits],
                cells[visits],
                0.0,
                self._edges[block],
            )


def _split_range(length: int, part_count: int) -> list[slice]:
    bounds = np.linspace(0, length, part_count + 1).astype(np.int64).tolist()
    return [slice(*pair) for pair in pairwise(bounds)]


def _get_sample(index: PackedIndex) -> slice:
    return slice(None, None, len(index) // _SAMPLE_SIZE + 1)


def _take_sources(points: QuantisedPoints, positions: slice) -> QuantisedPoints:
    """Return these points, for use as sources only."""
    names = ("codes", "steps", "squared_norms")
    return points._replace(**{name: np.ascontiguousarray(getattr(points, name)[positions]) for name in names})


def _create_point_reader(index: PackedIndex) -> Callable[[slice], np.ndarray]:
    """Return a function from positions to centred float32 points, whose distances rank as the metric does."""

    def read_points(positions: slice) -> np.ndarray:
        points = normalise_vectors(index.vectors, index.space.centre, 0.0, 0.0, index.arrays.rows[positions])
        if index.space.metric == "euclidean":
            points.rows[:] *= (points.lengths / index.scale).astype(np.float32)[:, None]
        return points.rows

    if index.space.metric == "euclidean":
        return read_points
    mean = read_points(_get_sample(index)).mean(axis=0)
    return lambda positions: read_points(positions) - mean


def _quantise_points(
    read_points: Callable[[slice], np.ndarray], offsets: np.ndarray, threads: int
) -> tuple[QuantisedPoints, np.ndarray]:
    """Return the points of the cells that `offsets` delimit, and the (cells, padded width) mean of each."""
    first_point = read_points(slice(1))
    width = first_point.shape[1]
    word_count = width // 4
    code_length = quantise_users(first_point, word_count)[0].shape[1]
    sizes = np.diff(offsets)
    first_tiles = np.append(0, np.cumsum(round_up(sizes, TILE_SIZE) // TILE_SIZE))
    tiles = allocate_tiles(int(first_tiles[-1]), word_count)
    codes = allocate_aligned((offsets[-1], round_up(code_length - STEP_WORD, LINE_WORDS)), np.int32)
    steps, squared_norms = np.empty((2, len(codes)), np.float32)

    def quantise_cells(bounds: tuple[int, int]) -> np.ndarray:
        first, last = bounds
        block = slice(offsets[first], offsets[last])
        points = read_points(block)
        steps[block] = np.maximum(
            *(compute_min_steps(points, word_count, for_users=flag) for flag in (True, False))
        )
        codes[block, :code_length] = quantise_users(points, word_count, steps[block])[0]
        compute_squared_norms(codes[block].view(np.int8), width, steps[block], squared_norms[block])
        codes[block, STEP_WORD] = steps[block].view(np.int32)
        codes[block, SQUARED_NORM_WORD] = squared_norms[block].view(np.int32)
        cells = np.repeat(np.arange(first, last), sizes[first:last])
        slots = np.arange(block.start, block.stop) - offsets[cells]
        slots += (first_tiles[cells] - first_tiles[first]) * TILE_SIZE
        fill_tiles(tiles[first_tiles[first] : first_tiles[last]], slots, points, steps[block])
        return sum_clusters(points, cells - first, last - first)

    block_starts = np.flatnonzero(np.diff(offsets[:-1] * width // _VALUES_PER_BLOCK, prepend=-1))
    sums = np.concatenate(map_in_threads(quantise_cells, pairwise([*block_starts, len(sizes)]), threads))
    means = sums / sizes[:, None].astype(np.float32)
    return QuantisedPoints(codes, tiles, steps, squared_norms, offsets, first_tiles), means


def _scan_cells(
    sources: QuantisedPoints,
    first_source: int,
    targets: QuantisedPoints,
    source_positions: np.ndarray,
    cells: np.ndarray,
    max_ratio: float,
    edges: np.ndarray,
) -> None:
    """Update the (m, degree) `edges` of m `sources` for each pair of `source_positions` and `cells`."""
    sizes = np.diff(targets.offsets)
    visit_offsets = np.append(0, np.cumsum(np.bincount(cells, minlength=len(sizes))))
    # NumPy uses a radix sort for integers of up to 16 bits.
    visits = np.argsort(cells.astype(np.min_scalar_type(len(sizes))), kind="stable")
    row_length = round_up(int(sizes.max()), MASK_WIDTH) + 2 * MASK_WIDTH
    scratch = (
        np.empty(USER_GROUP_SIZE, np.int64),
        allocate_aligned((USER_GROUP_SIZE + 1, row_length), np.float32),
        np.empty(USER_GROUP_SIZE, np.float32),
    )
    scan_cells(
        sources, first_source, targets, visit_offsets, source_positions[visits], max_ratio, *scratch, edges
    )
