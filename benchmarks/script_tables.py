"""How the peers' scripts read vectors and write lists: the same Parquet as Shortlist, with no validation."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

K = 10


def read_vectors(path: str | Path, id_column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n,) ids and the (n, d) vectors."""
    table = pq.read_table(path, columns=[id_column, "vector"])
    values = table["vector"].combine_chunks().flatten().to_numpy()
    return table[id_column].to_numpy(), values.reshape(len(table), -1)


def write_lists(
    path: str | Path,
    id_column: str,
    ids: np.ndarray,
    item_ids: np.ndarray,
    rows: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Write the (m, K) `rows` of `item_ids`, except those that are -1, as the lists of the (m,) `ids`."""
    is_found = rows >= 0
    entries = pa.StructArray.from_arrays([item_ids[rows[is_found]], scores[is_found]], ["item_id", "score"])
    offsets = np.append(0, np.cumsum(is_found.sum(axis=1))).astype(np.int32)
    table = pa.table({id_column: ids, "recommendations": pa.ListArray.from_arrays(offsets, entries)})
    pq.write_table(table, path, use_dictionary=["recommendations.list.element.item_id"])
