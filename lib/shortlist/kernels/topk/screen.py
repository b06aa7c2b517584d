"""Screening: 1-bit estimates select the tiles of a bucket that each query scores in int8.

With r an item's residual and s its signs, ``x·s · |r|² / (r·s)`` is an unbiased estimate of x·r, as in RaBitQ
(Gao and Long, SIGMOD 2024). Its error grows with |x|, so the component of x along one *axis*, which many
embeddings share, is removed from x and multiplied by each item's stored coordinate instead. The
estimate assumes coordinates of equal variance, so those of r are divided by their *spreads*, and those of x
multiplied.
"""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import kernel, outlined
from shortlist.kernels.simd.operations import compute_dot32, prefetch_row
from shortlist.kernels.simd.scoring import TILE_SIZE
from shortlist.kernels.simd.screening import (
    SCREEN_GROUP_SIZE,
    SIGN_BLOCK_SIZE,
    encode_tile,
    mask_estimates,
    sum_user_group_signs,
    write_tables,
)

TILES_PER_BLOCK = SIGN_BLOCK_SIZE // TILE_SIZE
_ERROR_DEVIATION = (1 - 2 / np.pi) ** 0.5  # Of an estimate, over |x| and the item's scale, for normal data.

SCREEN_USER = np.dtype(
    [
        ("inverse_step", np.float32),  # Table units per scan unit. The next two are in table units.
        ("margin", np.float32),  # Added to each sum of table entries.
        ("axis_coordinate", np.float32),
        ("screened", np.int32),  # Items. This and the next are work counters.
        ("tiles", np.int32),  # Tiles that passed.
    ],
    align=True,
)


class SignCodes(NamedTuple):
    """The signs of an index's residuals, in blocks of SIGN_BLOCK_SIZE slots. A bucket starts a block."""

    axis: np.ndarray  # (padded width,) float32: a unit vector, or zeros
    spreads: np.ndarray  # (padded width,) float32: relative standard deviations of the residuals
    first_blocks: np.ndarray  # (buckets + 1,) int64
    signs: np.ndarray  # (blocks, words, SIGN_BLOCK_SIZE) uint8: see `simd.screening`
    factors: np.ndarray  # (blocks, 2, SIGN_BLOCK_SIZE) float32: |r|² / (r·s), and r·axis


class ScreenArrays(NamedTuple):
    """A batch's screening state. `users` is empty if the plan does not screen."""

    codes: SignCodes
    users: np.ndarray  # (m,) SCREEN_USER
    tables: np.ndarray  # (m, words · TABLE_SIZE) int8
    sums: np.ndarray  # Scratch: (SCREEN_GROUP_SIZE, SIGN_BLOCK_SIZE) int16
    tile_queries: np.ndarray  # (max tiles of a bucket, words) uint64, zeros: a bit per admitted query


@kernel
def encode_signs(
    buckets: np.ndarray,  # (b,) BUCKET
    first_blocks: np.ndarray,  # (b,) int64
    tiles: np.ndarray,
    inverse_spreads: np.ndarray,
    codes: SignCodes,  # Output: `signs` and `factors`
) -> None:
    """Compute the sign codes of `buckets` from their int8 residuals."""
    for index in range(len(buckets)):
        bucket = buckets[index]
        for tile in range((bucket.slots + TILE_SIZE - 1) // TILE_SIZE):
            block = first_blocks[index] + tile // TILES_PER_BLOCK
            encode_tile(
                tiles[bucket.first_tile + tile],
                bucket.step,
                inverse_spreads,
                codes.axis,
                codes.signs[block],
                codes.factors[block],
                tile % TILES_PER_BLOCK * TILE_SIZE,
            )


@kernel
def build_tables(
    points: np.ndarray,  # (m, padded width) float32
    deviations: np.ndarray,  # (m,) float32: each margin, in standard deviations of an estimate's error
    axis: np.ndarray,
    spreads: np.ndarray,
    users: np.ndarray,  # This and the next are outputs: see `ScreenArrays`.
    tables: np.ndarray,
    vector: np.ndarray,  # Scratch: (padded width,) float32
) -> None:
    for user in range(len(points)):
        point = points[user]
        coordinate = compute_dot32(point, axis)
        for index in range(len(vector)):
            vector[index] = (point[index] - coordinate * axis[index]) * spreads[index]
        scale = write_tables(vector, tables[user])
        state = users[user]
        state.inverse_step = scale
        state.margin = deviations[user] * _ERROR_DEVIATION * scale * np.sqrt(compute_dot32(vector, vector))
        state.axis_coordinate = coordinate * scale


@outlined
def screen_bucket(
    screen: ScreenArrays,
    bucket_index: int,
    slot_count: int,
    users: np.ndarray,  # (≥ count + SCREEN_GROUP_SIZE,) int64, padded with valid users
    min_scores: np.ndarray,  # (≥ count,) float32: the residual score that each of `users` needs
    count: int,
) -> None:
    """Set bit i of a tile's row in `tile_queries` if one of its items may reach ``min_scores[i]``."""
    codes = screen.codes
    first_block = codes.first_blocks[bucket_index]
    block_count = codes.first_blocks[bucket_index + 1] - first_block
    for first in range(0, count, SCREEN_GROUP_SIZE):
        prefetch_index = first + SCREEN_GROUP_SIZE
        prefetch_stop = min(first + 2 * SCREEN_GROUP_SIZE, count)
        for block in range(block_count):
            # Prefetches are spread over the blocks, so that they overlap with computation.
            for _ in range(
                (prefetch_stop - prefetch_index + block_count - block - 1) // (block_count - block)
            ):
                prefetch_row(screen.tables, users[prefetch_index], screen.tables.shape[1])
                prefetch_row(screen.users, users[prefetch_index], 1)
                prefetch_index += 1
            sum_user_group_signs(codes.signs, first_block + block, screen.tables, users[first:], screen.sums)
            is_slot = ~np.uint64(0) >> np.uint64(max((block + 1) * SIGN_BLOCK_SIZE - slot_count, 0))
            for index in range(first, min(first + SCREEN_GROUP_SIZE, count)):
                state = screen.users[users[index]]
                mask = is_slot & mask_estimates(
                    screen.sums[index - first],
                    codes.factors[first_block + block],
                    state.margin,
                    state.axis_coordinate,
                    min_scores[index] * state.inverse_step,
                )
                for tile in range(TILES_PER_BLOCK):
                    passes = np.uint64(mask >> np.uint64(tile * TILE_SIZE) & np.uint64(0xFFFF) != 0)
                    row = screen.tile_queries[block * TILES_PER_BLOCK + tile]
                    row[index >> 6] |= passes << np.uint64(index & 63)
        for index in range(first, min(first + SCREEN_GROUP_SIZE, count)):
            screen.users[users[index]].screened += slot_count
