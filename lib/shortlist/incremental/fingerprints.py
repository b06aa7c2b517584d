"""64-bit hashes of everything that a list depends on. Copied columns are omitted: each run reads them."""

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import encode_blobs
from shortlist.columnar.ids import compute_hashes
from shortlist.kernels.parallel import map_in_threads, split_row_blocks
from shortlist.publishing.list_diff import mix_bits
from shortlist.rules.columns import CANDIDATES, EXCLUDED, GROUPS, MATCH_COLUMNS, as_ragged


def compute_item_fingerprints(rows: np.ndarray, items: pa.RecordBatch, threads: int) -> np.ndarray:
    """(items,) fingerprints of the (items, width) stored `rows` and the rule columns of `items`."""

    def hash_block(block: slice) -> np.ndarray:
        return compute_hashes(encode_blobs(rows[block], np.arange(len(rows[block]) + 1)))

    hashes = np.concatenate(map_in_threads(hash_block, split_row_blocks(*rows.shape), threads))
    return _add_rule_columns(hashes, items)


def compute_user_fingerprints(requests: pa.RecordBatch) -> np.ndarray:
    """(users,) fingerprints of the vectors, exclusions, candidates and match values."""
    return _add_rule_columns(compute_hashes(requests["vector"]), requests)


def _add_rule_columns(hashes: np.ndarray, batch: pa.RecordBatch) -> np.ndarray:
    """Each rule column is a list of integers, whose order is irrelevant."""
    names = batch.schema.names
    for name in (GROUPS, EXCLUDED, CANDIDATES, *sorted(MATCH_COLUMNS.filter_names(names))):
        hashes = mix_bits(hashes)
        if name in names:
            lists = as_ragged(batch[name])
            hashes += lists.sum_rows(mix_bits(lists.values))
    return hashes
