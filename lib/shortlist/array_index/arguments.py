"""Checking the arguments of `ArrayIndex`."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from shortlist.errors import InputError
from shortlist.ivf.search.request import RaggedArray
from shortlist.kernels.parallel import map_in_threads, split_row_blocks
from shortlist.limits import MAX_DIMENSION, MAX_MAGNITUDE


@runtime_checkable
class SparseMatrix(Protocol):
    """Any of SciPy's."""

    def tocsr(self) -> Any: ...


Exclusions = SparseMatrix | np.ndarray | Iterable[Iterable[int]] | RaggedArray
_EXCLUSION_FORMS = (
    "a sparse users × items matrix, a boolean array of that shape, or a list of integer item rows for "
    "each user"
)


def check_count(name: str, value: int, minimum: int = 1, maximum: int | None = None) -> None:
    if not isinstance(value, Integral) or value < minimum or (maximum is not None and value > maximum):
        limits = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
        raise InputError(f"{name} must be an integer {limits}, not {value!r}.")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def as_vectors(name: str, vectors: ArrayLike, dimension: int | None = None) -> np.ndarray:
    """`vectors` as floats that hold every value exactly. Their values are not yet checked."""
    try:
        vectors = np.asarray(vectors)
    except ValueError as error:
        raise InputError(f"The {name} must be numbers, one row each, and all rows of one length.") from error
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiub":
        raise InputError(
            f"The {name} must be numbers, one row each, not {vectors.dtype} of shape {vectors.shape}."
        )
    if dimension not in (None, vectors.shape[1]):
        raise InputError(f"The {name} have dimension {vectors.shape[1]}, but the items have {dimension}.")
    if not 1 <= vectors.shape[1] <= MAX_DIMENSION:
        raise InputError(
            f"The {name} have dimension {vectors.shape[1]}; it must be from 1 to {MAX_DIMENSION:,}."
        )
    return vectors.astype(np.result_type(vectors, np.float32), copy=False)


def check_values(name: str, vectors: np.ndarray, threads: int = 1) -> None:
    limit = np.float64(MAX_MAGNITUDE)

    def is_block_valid(block: slice) -> bool:
        return bool(-limit <= vectors[block].min(initial=0) <= vectors[block].max(initial=0) <= limit)

    if not all(map_in_threads(is_block_valid, split_row_blocks(*vectors.shape), threads)):
        invalid_rows = np.flatnonzero(~(np.abs(vectors) <= limit).all(axis=1))
        raise InputError(
            f"{len(invalid_rows):,} of the {name} hold NaN, infinity or a value beyond {MAX_MAGNITUDE:g}, "
            f"such as rows {', '.join(map(str, invalid_rows[:5]))}. Remove or correct those rows."
        )


def as_exclusions(exclude: Exclusions | None, user_count: int, item_count: int) -> RaggedArray | None:
    """Return each user's excluded item indices, all of which are below `item_count`."""
    if exclude is None:
        return None
    if isinstance(exclude, SparseMatrix):
        matrix = exclude.tocsr()
        if matrix.dtype == bool and not matrix.data.all():
            matrix = matrix.copy()
            matrix.eliminate_zeros()
        exclude = RaggedArray(matrix.indptr, matrix.indices)
    elif not isinstance(exclude, RaggedArray):
        try:
            lists = [
                _parse_excluded_row(np.asarray(_as_sequence(row)), item_count)
                for row in _as_sequence(exclude)
            ]
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"exclude must be {_EXCLUSION_FORMS}.") from error
        sizes = np.array([*map(len, lists)], np.int64)
        exclude = RaggedArray.from_sizes(sizes, np.concatenate([np.zeros(0, np.int64), *lists]))
    if len(exclude) != user_count:
        raise InputError(f"There are {user_count:,} users, but exclusions for {len(exclude):,}.")
    indices = exclude.values[exclude.offsets[0] : exclude.offsets[-1]]
    for index in (indices.min(initial=0), indices.max(initial=0)):
        if not 0 <= index < item_count:
            raise InputError(
                f"exclude contains the item index {index}, outside the range 0 to {item_count - 1:,}. "
                "Pass row indices of the item array, without padding, and not item ids."
            )
    return exclude


def _as_sequence(values: Any) -> Any:
    """Convert an array-like to an array, since iterating over a DataFrame yields its column names."""
    return np.asarray(values) if hasattr(values, "__array__") else list(values)


def _parse_excluded_row(row: np.ndarray, item_count: int) -> np.ndarray:
    """Return the item indices of one user's `row`, which is a boolean mask or a list of indices."""
    if row.ndim != 1 or (row.size and row.dtype.kind not in "biu"):
        raise InputError(
            f"exclude must be {_EXCLUSION_FORMS}, but has a row of {row.dtype} with shape {row.shape}."
        )
    if row.dtype == bool:
        if len(row) != item_count:
            raise InputError(
                f"A boolean exclude mask needs one column for each of the {item_count:,} items, "
                f"not {len(row):,}."
            )
        return np.flatnonzero(row)
    if len(row) == item_count > 2 and row.min() >= 0 and row.max() <= 1:
        raise InputError(
            "exclude has a row of 0s and 1s with one entry for each item, which could be a mask or item "
            "indices. For a mask, pass exclude.astype(bool)."
        )
    return row.astype(np.int64, copy=False)
