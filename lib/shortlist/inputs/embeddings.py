"""Embedding tables: their columns, a sample of their rows, and the check of `max_invalid`."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import as_single_batch, take_rows
from shortlist.columnar.ids import compute_hashes
from shortlist.dataflow.frame import Frame, FrameProfile, keep_columns
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import TaskCounters
from shortlist.errors import InputError, format_option
from shortlist.inputs.columns import has_column, resolve_column, select_id_column
from shortlist.inputs.id_columns import IdColumn, check_no_duplicate_ids, scan_with_ids
from shortlist.inputs.tables import WHERE_OPTIONS
from shortlist.inputs.validation import MAX_EXAMPLE_COUNT, REJECTS_SCHEMA, VectorDecoder
from shortlist.inputs.vector_columns import select_vector_columns
from shortlist.inputs.vectors import get_nesting_depth, get_number_type, get_vector_lengths, is_vector_column
from shortlist.limits import MAX_DIMENSION
from shortlist.options import InputOptions

logger = logging.getLogger(__name__)

_TRANSPOSE_REMEDY = "If a matrix is transposed, save it with one row for each id."


@dataclass
class EmbeddingTable:
    """A table of user or item vectors.

    `compute_profile` sets `row_count` and `sample`, and `check_invalid_rows` sets `rejected_counts`.
    """

    table: Table
    id_name: str
    vector_names: list[str]
    frame: Frame  # `id`, the vectors as the table holds them, and any extra columns.
    decoder: VectorDecoder
    max_invalid: float
    row_count: int = 0
    sample: pa.RecordBatch | None = None  # The rows with the lowest id hashes, in that order.
    rejected_counts: dict[str, int] | None = None  # The number of skipped rows, by reason.
    _has_vectors: bool = False

    @property
    def dimension(self) -> int:
        return self.decoder.dimension

    @property
    def valid_row_count(self) -> int:
        return self.row_count - sum((self.rejected_counts or {}).values())

    @property
    def columns(self) -> dict[str, str]:
        names = self.vector_names
        return {"id": self.id_name, "vector": names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"}

    @property
    def ids(self) -> IdColumn:
        name = self.table.id_column_alias or self.id_name
        id_type = self.frame.schema.field("id").type
        return IdColumn(self.table.label, name, id_type, lambda: scan_with_ids(self.table, self.id_name, {}))

    def scan_rejects(self) -> Frame:
        """`table`, `id` (as text) and `reason` of the invalid rows."""
        return self._scan_vectors().map(self.decoder.list_rejects, REJECTS_SCHEMA)

    def compute_profile(self, sample_size: int) -> None:
        """Count the rows, reject duplicate ids, draw the sample, and infer the dimension from it."""
        profile = self.frame.compute_profile(sample_size, "id")
        self.validate_unique_ids(profile)
        self.sample = take_lowest_hashes(profile.sample, sample_size)
        self.infer_dimension([self.sample])

    def validate_unique_ids(self, profile: FrameProfile) -> None:
        if not profile.row_count:
            raise self.table.make_no_rows_error()
        check_no_duplicate_ids(profile, self.table.label, WHERE_OPTIONS[self.decoder.role])
        self.row_count = profile.row_count

    def infer_dimension(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Set the dimension to the most frequent vector length."""
        lengths: Counter[int] = Counter()
        for batch in batches:
            values, counts = np.unique(get_vector_lengths(batch), return_counts=True)
            lengths.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        dimension = max(sorted(lengths.keys() - {0}), key=lengths.__getitem__, default=0)
        if dimension > MAX_DIMENSION:
            is_matrix = len(self.vector_names) > 1 or self.id_name == "row_number"
            is_transposed = is_matrix and self.row_count <= MAX_DIMENSION
            remedy = _TRANSPOSE_REMEDY if is_transposed else "Reduce them first, for example by PCA."
            raise InputError(
                f"The vectors in {self.table.label} have dimension {dimension:,}, past the limit of "
                f"{MAX_DIMENSION:,}. {remedy}"
            )
        self.decoder = replace(self.decoder, dimension=dimension or 1)
        self._has_vectors = bool(dimension)

    def require_dimension(self, dimension: int) -> None:
        if self._has_vectors and self.dimension != dimension:
            raise InputError(
                f"The vectors in {self.table.label} have dimension {self.dimension}, but the items have "
                f"dimension {dimension}. Take both from the same model. {_TRANSPOSE_REMEDY}"
            )
        self.decoder = replace(self.decoder, dimension=dimension)

    def get_sample_vectors(self) -> np.ndarray:
        """The sample's valid vectors, of shape (n, dimension)."""
        return self.decoder.decode(self.sample).vectors

    def validate_rows(self) -> None:
        """Validate all rows in a separate pass, unless an earlier pass did."""
        if self.rejected_counts is None:
            schema = pa.schema({"id": pa.int64()})
            counters = self._scan_vectors().map(self.decoder.count_rows, schema, has_counters=True).run()
            self.check_invalid_rows(counters)

    def validate_if_sample_invalid(self) -> None:
        """Validate all rows before the search, if the invalid share of the sample exceeds `max_invalid`."""
        reasons = self.decoder.decode(self.sample).reject_reasons
        if not self.sample or (reasons is not None and reasons.astype(bool).mean() > self.max_invalid):
            self.validate_rows()

    def check_invalid_rows(self, counters: TaskCounters) -> None:
        """Enforce `max_invalid`, given the `counters` of a pass that decoded every row."""
        rejected = counters.get_counts_by_name("rejected")
        label = self.table.label
        if counters.counts["read"] != self.row_count or self.rejected_counts not in (None, rejected):
            raise InputError(
                f"{label[0].upper()}{label[1:]} changed during the run: it had {self.row_count:,} rows, and "
                f"then {counters.counts['read']:,}. Nothing was published. Run again once it is complete."
            )
        if rejected and self.rejected_counts is None:
            invalid_count = sum(rejected.values())
            share = invalid_count / self.row_count
            reasons = ", ".join(f"{reason}: {count:,}" for reason, count in rejected.items())
            message = f"{invalid_count:,} of the {self.row_count:,} rows in {label} are invalid ({reasons})"
            if share > self.max_invalid or invalid_count == self.row_count:
                rows = self.scan_rejects().head(1000).sort_by("id")[:MAX_EXAMPLE_COUNT].to_pylist()
                examples = ", ".join(f"{row['id'] or 'null'} ({row['reason']})" for row in rows)
                option = format_option("max_invalid", math.ceil(share * 1000) / 1000)
                alternative = f", or skip them with {option}" if invalid_count < self.row_count else ""
                raise InputError(f"{message}. Ids include {examples}. Correct those rows{alternative}.")
            logger.warning("%s, and were skipped.", message)
        self.rejected_counts = rejected

    def _scan_vectors(self) -> Frame:
        return keep_columns(self.frame, "id", *filter(is_vector_column, self.frame.schema.names))


def open_embeddings(
    table: Table,
    role: Literal["user", "item"],
    options: InputOptions,
    *,
    index_columns: Mapping[str, str] | None = None,
    extra_columns: Mapping[str, str] | None = None,
    rule_columns: Collection[str] = (),
) -> EmbeddingTable:
    """Select the id and vector columns, without scanning the table.

    `index_columns` has the columns that an index was built from. `extra_columns` maps new names to other
    columns to read. `rule_columns` are named by rules, and are the vector only if no other column can be.
    """
    if table.files and table.files.row_count == 0:
        raise table.make_no_rows_error()  # Column selection needs types, which an empty CSV file lacks.
    id_option = f"{role}_id_column"
    vector_option = f"{role}_vector_column"
    known = index_columns or {}
    extras = dict(extra_columns or {})
    given_id = getattr(options, id_option)
    given_vector = getattr(options, vector_option)
    if given_vector is None and has_column(table, known.get("vector")):
        given_vector = known["vector"]
    present = [name for name in [given_id, *rule_columns] if has_column(table, name)]
    reserved = [resolve_column(table, name, id_option) for name in present]
    try:
        vectors = select_vector_columns(table, vector_option, given_vector, [*reserved, *extras.values()])
    except InputError:  # A rule may name the vector itself, for example to copy it into the output.
        vectors = select_vector_columns(table, vector_option, given_vector, reserved[: given_id is not None])
    ids = select_id_column(table, role, id_option, given_id, known.get("id"), vectors)
    names = {"vector": vectors[0]} if len(vectors) == 1 else {f"vector_{n}": v for n, v in enumerate(vectors)}
    types = [table.schema.field(name).type for name in vectors]
    is_multi_vector = role == "user" and get_nesting_depth(types[0]) == 2
    decoder = VectorDecoder(f"{role}s", 1, _select_dtype(types, compact=role == "item"), is_multi_vector)
    frame = scan_with_ids(table, ids, names | extras)
    return EmbeddingTable(table, ids, vectors, frame, decoder, options.max_invalid)


def _select_dtype(column_types: Iterable[pa.DataType], compact: bool) -> str:
    """The dtype for the vectors: float32 or float64, or with `compact` their own 8- or 16-bit dtype."""
    types = map(get_number_type, column_types)
    dtype = np.result_type(*{np.float64 if pa.types.is_decimal(t) else t.to_pandas_dtype() for t in types})
    is_compact = compact and dtype.name in ("int8", "uint8", "float16")
    return dtype.name if is_compact else np.result_type(dtype, np.float32).name


def take_lowest_hashes(rows: pa.Table, count: int) -> pa.RecordBatch:
    return take_rows(as_single_batch(rows), np.argsort(compute_hashes(rows["id"]))[:count])
