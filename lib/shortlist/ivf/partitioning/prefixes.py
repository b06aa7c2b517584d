"""Bucket keys, and the buckets that their prefixes make.

A key is 63 bits: ``band · cell · leading code bits · id hash``. The hash only ever separates items whose
codes are the same. An index that is not stored has no codes, and orders a cell's items by norm instead.
"""

import numpy as np

BAND_BITS = 5
CELL_BITS = 16
CODE_BITS = 26
HASH_BITS = 16
CELL_SHIFT = CODE_BITS + HASH_BITS
BAND_SHIFT = CELL_SHIFT + CELL_BITS
_KEY_BITS = BAND_SHIFT + BAND_BITS


def extract_code_bits(codes: np.ndarray) -> np.ndarray:
    leading = np.zeros((len(codes), 4), np.uint8)
    leading[:, : codes.shape[1]] = codes[:, :4]
    return leading.view(">u4")[:, 0].astype(np.int64) >> (32 - CODE_BITS)


def extract_norm_bits(norms: np.ndarray) -> np.ndarray:
    """Return key bits that sort (n,) float64 `norms` descending. Positive floats sort as their bits do."""
    return ~norms.view(np.int64) >> (63 - CODE_BITS) & ((1 << CODE_BITS) - 1)


def make_keys(bands: np.ndarray, cells: np.ndarray, bits: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    return bands << BAND_SHIFT | cells << CELL_SHIFT | bits << HASH_BITS | hashes & ((1 << HASH_BITS) - 1)


def _split_prefixes(
    sorted_keys: np.ndarray, max_size: float, starts: np.ndarray, free_bits: int
) -> np.ndarray:
    """Halve the prefixes at `starts` until none holds more than `max_size` keys. Empty ones are dropped."""
    final_starts = []
    for bits in range(free_bits, -1, -1):
        last = starts + ((1 << bits) - 1)
        counts = np.searchsorted(sorted_keys, last, "right") - np.searchsorted(sorted_keys, starts)
        is_large = (counts > max_size) & (bits > 0)
        final_starts.append(starts[(counts > 0) & ~is_large])
        if not is_large.any():
            break
        starts = np.concatenate([starts[is_large], starts[is_large] + (1 << (bits - 1))])
    return np.sort(np.concatenate(final_starts))


def find_prefix_starts(sorted_keys: np.ndarray, max_size: float) -> np.ndarray:
    """The lowest possible key of each shortest prefix that holds at most `max_size` of the keys."""
    return _split_prefixes(sorted_keys, max_size, np.zeros(1, np.int64), _KEY_BITS)


def assign_bucket_labels(keys: np.ndarray, max_size: float, floor: int = 0) -> np.ndarray:
    """Label each key with its bucket: the shortest prefix, within a cell, that holds at most `max_size`.

    A label is the prefix's lowest possible key, but not below `floor`. Labels therefore sort as keys do.
    """
    order = np.argsort(keys)
    sorted_keys = keys[order]
    labels = np.empty_like(keys)
    cells = sorted_keys >> CELL_SHIFT
    starts = _split_prefixes(
        sorted_keys, max_size, cells[np.diff(cells, prepend=-1) != 0] << CELL_SHIFT, CELL_SHIFT
    )
    sizes = np.diff(np.searchsorted(sorted_keys, starts), append=len(keys))
    labels[order] = np.repeat(np.maximum(starts, floor), sizes)
    return labels
