"""Measuring recommendations."""

from typing import Any

from shortlist.api.calls import CALLS
from shortlist.api.frames import AnyTable
from shortlist.workflows import evaluation


def evaluate(recommendations: AnyTable, truth: "AnyTable | None" = None, **options: Any) -> dict[str, Any]:
    """Measure the first `k` items of each list.

    Parameters
    ----------
    recommendations
        The lists, nested or long, from Shortlist or any other job.
    truth
        Held-out (user, item) pairs, for precision, recall, NDCG, MAP and hit rate.
    baseline
        Other lists, for the overlap of the two. With `truth`, they are scored too, and `differences` has
        each metric's paired mean difference and its 95% confidence interval.
    items
        The catalogue that coverage is a share of.
    **options
        The other options of `shortlist evaluate`, with underscores.

    Examples
    --------
    >>> import pyarrow as pa, shortlist
    >>> lists = pa.table({"user_id": [1], "recommendations": [[7, 8]]})
    >>> shortlist.evaluate(lists, pa.table({"user_id": [1], "item_id": [8]}), k=2)["precision"]
    0.5
    """
    keywords = {"recommendations": recommendations, "truth": truth, **options}
    return CALLS["evaluate"].run_workflow(evaluation.evaluate, keywords).metrics
