"""Builds the arrays with which `kernels.topk.screen` skips most tiles of a bucket.

Sign codes take a quarter of the tiles' memory. They are built on demand, and never stored.
"""

import numpy as np

from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.kernels.parallel import map_in_threads
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.simd.operations import allocate_aligned, round_up
from shortlist.kernels.simd.scoring import TILE_SIZE
from shortlist.kernels.simd.screening import SCREEN_GROUP_SIZE, SIGN_BLOCK_SIZE, TABLE_SIZE
from shortlist.kernels.topk.screen import (
    SCREEN_USER,
    TILES_PER_BLOCK,
    ScreenArrays,
    SignCodes,
    build_tables,
    encode_signs,
)

_BATCH_BUCKETS = 32  # Per task of a thread.
_SPREAD_TILES = 128  # Enough to estimate each coordinate's variance.
_MIN_SPREAD = 0.25  # Below it, a coordinate's bytes are mostly rounding error.


def _allocate_sign_codes(
    axis: np.ndarray, spreads: np.ndarray, slots: np.ndarray, word_count: int
) -> SignCodes:
    first_blocks = np.append(0, np.cumsum(round_up(slots, SIGN_BLOCK_SIZE) // SIGN_BLOCK_SIZE))
    signs = allocate_aligned((first_blocks[-1], word_count, SIGN_BLOCK_SIZE), np.uint8)
    factors = allocate_aligned((first_blocks[-1], 2, SIGN_BLOCK_SIZE), np.float32)
    signs[first_blocks[1:] - 1] = 0  # `encode_signs` leaves the padding of a bucket's last block.
    factors[first_blocks[1:] - 1] = 0
    return SignCodes(axis, spreads, first_blocks, signs, factors)


NO_SIGN_CODES = _allocate_sign_codes(
    np.zeros(0, np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64), 0
)


def _compute_spreads(index: PackedIndex) -> np.ndarray:
    """Return the (padded width,) root mean squares of sampled residuals, relative to their mean."""
    tiles = index.arrays.tiles[:-1]
    sample = tiles[:: len(tiles) // _SPREAD_TILES + 1, :-1].astype(np.float32) - 128
    squares = np.zeros(index.arrays.centroids.shape[1], np.float32)
    sums = np.einsum("twi,twi->wi", sample, sample).reshape(-1, TILE_SIZE, 4).sum(axis=1)
    squares[: sums.size] = sums.ravel()
    return np.maximum(np.sqrt(squares / (squares.mean() or 1)), np.float32(_MIN_SPREAD))


def build_sign_codes(index: PackedIndex, threads: int) -> SignCodes:
    """The axis is the direction of the items' mean."""
    buckets = index.arrays.buckets
    mean = np.einsum("b,bd", buckets["size"].astype(np.float64), index.arrays.centroids)
    axis = (mean / (np.linalg.norm(mean) or 1)).astype(np.float32)
    codes = _allocate_sign_codes(axis, _compute_spreads(index), buckets["slots"], index.space.word_count)
    tiles = as_readonly_array(index.arrays.tiles)

    def encode_batch(start: int) -> None:
        batch = slice(start, start + _BATCH_BUCKETS)
        encode_signs(
            as_readonly_array(buckets[batch]), codes.first_blocks[batch], tiles, 1 / codes.spreads, codes
        )

    map_in_threads(encode_batch, range(0, len(buckets), _BATCH_BUCKETS), threads)
    return codes


def make_screen_arrays(
    codes: SignCodes, points: np.ndarray, deviations: np.ndarray, query_slot_count: int
) -> ScreenArrays:
    """`points` is (m, padded width), and `deviations` (m,): see `Plan.screen`. With m = 0, none screens."""
    max_tiles = TILES_PER_BLOCK * int(np.diff(codes.first_blocks).max(initial=0))
    screen = ScreenArrays(
        codes=SignCodes(*map(as_readonly_array, codes)),
        users=np.zeros(len(points), SCREEN_USER),
        tables=allocate_aligned((len(points), codes.signs.shape[1] * TABLE_SIZE), np.int8),
        sums=allocate_aligned((SCREEN_GROUP_SIZE, SIGN_BLOCK_SIZE), np.int16),
        tile_queries=np.zeros((max_tiles, round_up(query_slot_count, 64) // 64), np.uint64),
    )
    if len(points):
        inputs = (points, deviations.astype(np.float32), screen.codes.axis, screen.codes.spreads)
        build_tables(*inputs, screen.users, screen.tables, np.empty(points.shape[1], np.float32))
    return screen
