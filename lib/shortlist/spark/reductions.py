"""The six reductions on tables, for handing vectors to a tool that knows only another metric."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shortlist.api.calls import CALLS
from shortlist.api.frames import AnyTable, convert_rows, get_library
from shortlist.dataflow.frame import Frame
from shortlist.dataflow.tasks import MapBatches
from shortlist.errors import InputError
from shortlist.inputs.embeddings import EmbeddingTable, open_embeddings
from shortlist.reductions import Reduction
from shortlist.spark.tasks import measure_items, reduce_batch
from shortlist.workflows.commands import ReduceTables
from shortlist.workflows.job import Job

_SAMPLE_ROWS = 1_000  # Rows from which the dimension is inferred.


class Reduced(NamedTuple):
    """Tables of `id` and `vector` (array of double), and the reduction that makes them."""

    users: Any
    items: Any
    reduction: Reduction


def reduce_tables(users: AnyTable, items: AnyTable, source: str, target: str, **options: Any) -> Reduced:
    """Vectors that the `target` metric ranks as the `source` metric ranks these.

    Both tables are validated at once. The column options and `max_invalid` of `shortlist.recommend` apply.

    Examples
    --------
    >>> import pyarrow as pa
    >>> table = pa.table({"id": [1, 2], "vector": [[3.0], [5.0]]})
    >>> reduce_tables(table, table, "dot", "cosine").items["vector"].to_pylist()
    [[4.0, 3.0], [0.0, 5.0]]
    """
    workflow = partial(_reduce_frames, reduction=Reduction(source, target))
    keywords = dict(users=users, items=items, metric=source, **options)
    user_rows, item_rows, reduction = CALLS["spark.reductions.reduce_tables"].run_workflow(
        workflow, keywords, is_lazy=True
    )
    return Reduced(
        convert_rows(user_rows, get_library(users)), convert_rows(item_rows, get_library(items)), reduction
    )


def _reduce_frames(job: Job, options: ReduceTables, reduction: Reduction) -> tuple[Frame, Frame, Reduction]:
    catalogue, queries = (open_embeddings(job.tables[f"{role}s"], role, options) for role in ("item", "user"))
    for table in (catalogue, queries):
        table.decoder = replace(table.decoder, is_multi_vector=False)
        table.compute_profile(_SAMPLE_ROWS)
        table.require_dimension(catalogue.dimension)
        table.validate_rows()
    measure = partial(measure_items, decoder=catalogue.decoder, reduction=reduction)
    counters = catalogue.frame.map(measure, catalogue.frame.schema, has_counters=True).run()
    if zeros := counters.counts["zeros"]:
        raise InputError(
            f"{zeros:,} rows of the items table are zero, and have no cosine. Ids include "
            f"{sorted(counters.attachments)[:5]}. Leave them out."
        )
    reduction = replace(reduction, phi_squared=max(counters.attachments, default=0.0))

    def reduce_table(table: EmbeddingTable, function: Callable[[np.ndarray], np.ndarray]) -> Frame:
        schema = pa.schema({"id": table.ids.type, "vector": pa.list_(pa.float64())})
        task = MapBatches(partial(reduce_batch, decoder=table.decoder, function=function))
        return table.frame.map(task, schema)

    return reduce_table(queries, reduction.queries), reduce_table(catalogue, reduction.items), reduction
