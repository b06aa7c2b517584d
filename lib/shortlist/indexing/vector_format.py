"""How an index keeps its original vectors: as rows of bytes, which Spark moves far faster than arrays."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import decode_blobs


@dataclass(frozen=True)
class VectorFormat:
    """A stored row is the vector y as given or, when weighted, `[y, boost, bias]` in float64.

    A search sees *folded* vectors: floats, in which the weights are part of a plain dot product, since
    `[x, 1] · [boost·y, bias] = boost·(x·y) + bias`.
    """

    dimension: int
    dtype: str
    weighted: bool

    @property
    def width(self) -> int:
        return self.dimension + 2 * self.weighted

    @property
    def row_bytes(self) -> int:
        return self.width * np.dtype(self.dtype).itemsize

    @property
    def folded_dimension(self) -> int:
        return self.dimension + self.weighted

    @property
    def folded_dtype(self) -> str:
        return np.result_type(self.dtype, np.float32).name

    @property
    def item_bytes(self) -> int:
        """Memory for one item while it is searched: its vector, its int8 copy, its id and bookkeeping."""
        return self.width * np.dtype(self.folded_dtype).itemsize + self.dimension + 64

    def read_rows(self, blobs: pa.Array) -> np.ndarray:
        return decode_blobs(blobs, self.dtype, self.width)[0]

    def fold_items(self, rows: np.ndarray) -> np.ndarray:
        if not self.weighted:
            return rows.astype(self.folded_dtype, copy=False)
        return np.column_stack([rows[:, :-2] * rows[:, -2:-1], rows[:, -1]])

    def fold_users(self, vectors: np.ndarray) -> np.ndarray:
        # A zero user stays zero, and so stays cold.
        return np.column_stack([vectors, vectors.any(axis=1)]) if self.weighted else vectors
