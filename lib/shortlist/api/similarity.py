"""The similarity join of tables."""

from typing import Any

from shortlist.api.calls import CALLS
from shortlist.api.frames import AnyTable, convert_rows, get_library
from shortlist.workflows.similarity import join_similar_rows


def similarity_join(left: AnyTable, right: "AnyTable | None" = None, **options: Any) -> Any:
    """Every pair of rows that passes `min_score` or `max_distance`, in one table or between two.

    Parameters
    ----------
    left, right
        Tables or paths, each with an id column and a vector column. In option names, `left` is the users and
        `right` the items. A single table is the items.
    **options
        The options of `shortlist similarity-join`, such as `metric`, `min_score`, `match` and `output`.

    Returns
    -------
    A table of the same type as `left`, with `left_id`, `right_id` and `score`. With one table, each pair
    appears once, with `left_id < right_id`. With `output`, the pairs are published, and the result is the
    run's summary.

    Examples
    --------
    >>> import pyarrow as pa, shortlist
    >>> items = pa.table({"item_id": [7, 8, 9], "vector": [[2.0, 0.0], [0.0, 1.0], [3.0, 0.0]]})
    >>> shortlist.similarity_join(items, metric="cosine", min_score=0.9).to_pylist()
    [{'left_id': 7, 'right_id': 9, 'score': 1.0}]
    """
    tables = {"items": left} if right is None else {"users": left, "items": right}
    result = CALLS["similarity_join"].run_workflow(join_similar_rows, dict(**tables, **options))
    return result.get_summary() if result.rows is None else convert_rows(result.rows, get_library(left))
