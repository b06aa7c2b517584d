"""Executor code that writes an index's `items` table, which other tools read: see docs/index.md."""

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import Batches, as_lists, encode_blobs
from shortlist.dataflow.tasks import Shared
from shortlist.indexing.tasks import list_bucket_assignments
from shortlist.indexing.vector_format import VectorFormat
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.ivf.partitioning.prefixes import BAND_SHIFT


def encode_items(
    batches: Batches,
    partitioner: Shared[Partitioner],
    format: VectorFormat,
    known_codes: Shared[tuple[np.ndarray, np.ndarray]] | None,
) -> Batches:
    """Convert bucket rows to `id`, `augmented`, `code` and `bucket`.

    `known_codes` has all (n,) item keys, sorted, and their (n, bits / 8) codes.
    """
    for buckets in batches:
        vectors = format.fold_items(format.read_rows(buckets["vectors"]))
        items = list_bucket_assignments(buckets)
        bands = items["bucket"].to_numpy() >> BAND_SHIFT
        augmented = partitioner.get().augment_items(vectors, bands)
        if known_codes is None:
            codes = partitioner.get().compute_codes(augmented, bands)
        else:
            sorted_keys, all_codes = known_codes.get()
            codes = all_codes[np.searchsorted(sorted_keys, items["key"].to_numpy())]
        yield pa.record_batch(
            {
                "id": items["id"],
                "augmented": as_lists(augmented),
                "code": encode_blobs(codes, np.arange(len(vectors) + 1)),
                "bucket": items["bucket"],
            }
        )
