"""The `require` conditions: SQL over the summary, which DuckDB sees as a table of one row."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from shortlist.errors import InputError, format_option
from shortlist.publishing.gate.guards import GateResult
from shortlist.results.summary import TRUTH_FIELDS, Summary
from shortlist.storage.sql import connect


def _create_struct(numbers: str, **others: pa.DataType) -> pa.StructType:
    return pa.struct(dict.fromkeys(numbers.split(), pa.float64()) | others)


_COUNTS_BY_NAME = pa.map_(pa.string(), pa.float64())
_PAIR_COUNTS = _create_struct("read matched dropped")
# The nested fields that can be null or empty, so that their types cannot be inferred from their values.
_FIELD_TYPES = {
    "coverage": _create_struct("items share items_for_half top_percent_share"),
    "change": _create_struct(
        "compared_lists overlap identical_lists new_lists lost_lists",
        previous=pa.string(),
        unreadable=pa.string(),
        before=_create_struct("k users cold_users short_lists items listed_items"),
    ),
    "top_items": pa.list_(_create_struct("count", item_id=pa.string())),
    "excluded_pairs": _PAIR_COUNTS,
    "candidate_pairs": _PAIR_COUNTS,
    "allocation": _create_struct("rounds refills refill_recall items_at_limit"),
    "fallback_items": _create_struct("read used"),
    "recall_by_group": pa.list_(_create_struct("users recall", group=pa.string())),
    "curve": pa.list_(_create_struct("recall scanned_fraction work")),
    "cold_users_by_cause": _COUNTS_BY_NAME,
    "short_lists_by_cause": _COUNTS_BY_NAME,
    "stages": _COUNTS_BY_NAME,
    "rejected": pa.map_(pa.string(), _COUNTS_BY_NAME),
    "warnings": pa.list_(pa.string()),
    "model_version": pa.string(),
}
_HIDDEN_FIELDS = ("gates", "histograms", "update")


def evaluate_requirements(conditions: Sequence[str], summary: Summary, has_truth: bool) -> list[GateResult]:
    """One result for each condition, where null is a failure. Raises `InputError` for invalid SQL.

    On a summary whose run has not been searched yet, this validates the conditions.
    """
    if not conditions:
        return []
    import duckdb  # Slow to import.

    row = _create_row(summary, has_truth)
    gates = []
    with connect(enable_external_access=False) as database:
        relation = database.from_arrow(row)
        for condition in conditions:
            subject = f"The {format_option('require')} condition {condition!r}"
            try:
                result = relation.select(duckdb.SQLExpression(condition))
                ((value,),) = result.fetchall()
            except (duckdb.Error, ValueError) as error:
                raise _create_sql_error(subject, condition, error, has_truth) from None
            if [*map(str, result.types)] != ["BOOLEAN"]:
                raise InputError(f"{subject} is not true or false. Write a comparison, such as users > 0.")
            fields = ", ".join(_describe_fields(condition, summary))
            message = (
                f"{subject} is {'null' if value is None else 'false'}{fields and f' ({fields})'}, so "
                "nothing was published. Check the inputs, or change the condition."
            )
            gates.append(GateResult(condition, value, None, bool(value), message))
    return gates


def _create_row(summary: Summary, has_truth: bool) -> pa.Table:
    omitted = {*_HIDDEN_FIELDS, *(() if has_truth else TRUTH_FIELDS)}
    top_items = [top | {"item_id": str(top["item_id"])} for top in summary["top_items"] or ()]
    return pa.table(
        {
            name: pa.array([value], _FIELD_TYPES.get(name, pa.float64() if value is None else None))
            for name, value in (summary | {"top_items": top_items}).items()
            if name not in omitted
        }
    )


def _create_sql_error(subject: str, condition: str, error: Exception, has_truth: bool) -> InputError:
    metrics = [name for name in re.findall(r"\w+", condition.lower()) if name in TRUTH_FIELDS]
    if metrics and not has_truth:
        return InputError(
            f"{subject} uses {metrics[0]}, which needs held-out pairs in {format_option('truth')}."
        )
    cause = " ".join(str(error).partition("\n\n")[0].split())
    return InputError(
        f"{subject} is invalid: {cause.rstrip('.')}. Write a SQL condition on the summary's fields, with "
        "text in single quotes, such as coverage.share > 0.1."
    )


def _describe_fields(condition: str, summary: Summary) -> Iterator[str]:
    """`name = value` for each scalar field that the condition mentions."""
    for path in dict.fromkeys(re.findall(r"[a-z_][\w.]*", condition.lower())):
        value: Any = summary
        for name in path.split("."):
            value = value.get(name, ...) if isinstance(value, Mapping) else value
        if value is None or isinstance(value, int | float):
            yield f"{path} = {'null' if value is None else round(value, 6)}"
