"""The stored format of the gate's state, which saves the next run from reading the output."""

import base64
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shortlist.columnar.arrays import combine_chunks
from shortlist.publishing.gate.agreement import Agreement
from shortlist.results.list_profile import ListSample
from shortlist.results.tasks import SampleBounds

_REFERENCE_KEYS = ("value", "standard_error", "user_count")  # In the order of `Agreement`'s fields.


def serialize_state(sample: ListSample, reference: Agreement | None) -> dict[str, Any]:
    """JSON values. The lists are a Parquet file in base64."""
    sink = pa.BufferOutputStream()
    table = pa.table({"owner_hash": sample.query_hashes, "items": sample.lists, "ids": sample.integer_ids})
    pq.write_table(table, sink, compression="zstd", use_dictionary=["items.list.element", "ids.list.element"])
    return {
        "max_hash": sample.bounds.max_hash,
        "max_full_list_hash": sample.bounds.max_full_list_hash,
        "lists": base64.b64encode(sink.getvalue()).decode(),
        "reference": reference and dict(zip(_REFERENCE_KEYS, reference, strict=True)),
    }


def deserialize_state(state: dict[str, Any]) -> tuple[ListSample, Agreement | None]:
    table = pq.ParquetFile(pa.BufferReader(base64.b64decode(state["lists"]))).read()
    hashes, lists, integer_ids = (combine_chunks(table[name]) for name in ("owner_hash", "items", "ids"))
    bounds = SampleBounds(state["max_hash"], state["max_full_list_hash"])
    reference = state["reference"] and Agreement(*(state["reference"][key] for key in _REFERENCE_KEYS))
    return ListSample(bounds, hashes.to_numpy(), lists, integer_ids), reference
