"""Publishing a tiny table, without a search."""

import pyarrow as pa

from shortlist.publishing.publish import claim_destination


def publish_value(
    engine, address, value, *, format=None, run_date=None, inputs=(), id_column="user_id", rejects=0
):
    """Publish three rows that hold `value`, and return the destination."""
    rows = pa.table({id_column: [0, 1, 2], "value": [value] * 3})
    destination = claim_destination(engine, str(address), format, run_date, inputs)
    with destination.stage_rows(engine.create_frame(rows.to_batches(2), rows.schema)) as staged:
        staged.commit(
            {"value": value},
            engine.create_frame(rows[:rejects].to_batches(), rows.schema) if rejects else None,
        )
    return destination
