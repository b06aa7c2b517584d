"""Compares items in memory with an index, so that an update encodes only those that differ."""

from dataclasses import dataclass

import numpy as np

from shortlist.columnar.arrays import decode_blobs, find_in_sorted
from shortlist.columnar.ids import compute_keys
from shortlist.dataflow.frame import Frame, collect_table, keep_columns
from shortlist.indexing.item_index import ItemIndex
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.ivf.partitioning.prefixes import (
    BAND_SHIFT,
    CELL_BITS,
    CELL_SHIFT,
    assign_bucket_labels,
    extract_code_bits,
    make_keys,
)
from shortlist.kernels.parallel import map_in_threads, split_row_blocks


@dataclass(frozen=True)
class ItemDiff:
    """The arrays are aligned with the n new items."""

    old: ItemIndex
    keys: np.ndarray  # (n,) int64 item keys
    old_labels: np.ndarray  # (n,) int64: an unchanged item's bucket, and otherwise -1
    counts: dict[str, int]  # Of `added`, `changed` and `deleted` items.

    @classmethod
    def compute(cls, old: ItemIndex, keys: np.ndarray, rows: np.ndarray) -> "ItemDiff":
        """`rows` is (n, width) stored rows. The vectors of `old` are read one batch at a time."""
        order = np.argsort(keys)
        sorted_keys = keys[order]
        old_labels = np.full(len(keys), -1)
        retained_count = 0
        buckets = keep_columns(old.scan_buckets(), "bucket", "size", "keys", "vectors")
        for batch in buckets.stream(old.size_bytes):
            positions = find_in_sorted(batch["keys"].flatten().to_numpy(), sorted_keys)
            is_retained = positions >= 0
            retained_count += int(is_retained.sum())
            if old.format.width == rows.shape[1]:
                indices = order[positions]
                is_equal = is_retained & (old.format.read_rows(batch["vectors"]) == rows[indices]).all(axis=1)
                labels = np.repeat(batch["bucket"].to_numpy(), batch["size"].to_numpy())
                old_labels[indices[is_equal]] = labels[is_equal]
        counts = {
            "added": len(keys) - retained_count,
            "changed": retained_count - int((old_labels >= 0).sum()),
            "deleted": old.metadata.item_count - retained_count,
        }
        return cls(old, keys, old_labels, counts)

    def assign_buckets(
        self, stored_codes: Frame, vectors: np.ndarray, hashes: np.ndarray, threads: int
    ) -> tuple[Partitioner, np.ndarray, np.ndarray]:
        """Return what `partitioning.build.assign_buckets` does, and the (n, bits / 8) codes.

        `vectors` is (n, d) folded vectors, and `hashes` is (n,) id hashes. An unchanged item's bucket key
        is restored from its bucket, which has its band and cell, and from its row of `stored_codes`.
        """
        old_partitioner = partitioner = self.old.partitioner
        is_stale = self.old_labels < 0
        if is_stale.any():
            partitioner = partitioner.with_max_norms(
                partitioner.compute_band_max_norms(vectors[is_stale], threads)
            )
        bands = np.maximum(self.old_labels, 0) >> BAND_SHIFT
        is_stale |= (partitioner.phi_squared != old_partitioner.phi_squared)[bands]  # Codes depend on φ.

        stored = collect_table(stored_codes).combine_chunks().to_batches()[0]
        stored_keys = compute_keys(stored["id"])
        order = np.argsort(stored_keys)
        positions = find_in_sorted(self.keys, stored_keys[order])
        is_stale |= positions < 0
        codes = decode_blobs(stored["code"], "uint8", len(stored["code"][0].as_py()))[0][order[positions]]
        cells = self.old_labels >> CELL_SHIFT & ((1 << CELL_BITS) - 1)
        bucket_keys = make_keys(bands, cells, extract_code_bits(codes), hashes)

        stale_indices = np.flatnonzero(is_stale)

        def encode_block(block: slice) -> None:
            indices = stale_indices[block]
            bucket_keys[indices] = partitioner.compute_keys(vectors[indices], hashes[indices])
            new_bands = bucket_keys[indices] >> BAND_SHIFT
            augmented = partitioner.augment_items(vectors[indices], new_bands)
            codes[indices] = partitioner.compute_codes(augmented, new_bands)

        if len(stale_indices):
            map_in_threads(encode_block, split_row_blocks(len(stale_indices), vectors.shape[1]), threads)
        return partitioner, assign_bucket_labels(bucket_keys, partitioner.bucket_size), codes
