"""Spark SQL conditions in DuckDB.

sqlglot translates far more than this allows, but not always to the same meaning: DuckDB counts array
elements from 1, and rounds in casts. So only constructs that the tests compare with Spark are accepted.
"""

import re
import weakref
from collections.abc import Callable
from contextlib import ExitStack

import duckdb
import pyarrow as pa
from sqlglot import errors, exp, parse_one

from shortlist.columnar.arrays import combine_chunks
from shortlist.columnar.types import format_type, is_list, is_number
from shortlist.dataflow.frame import ErrorFactory
from shortlist.errors import SparkRequiredError
from shortlist.storage.sql import connect

_ORDERINGS = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between)
_COMPARISONS = (*_ORDERINGS, exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.In, exp.Coalesce)
_COERCIONS = {  # For each type category, the others that are implicitly converted to it.
    "text": {"date text", "time text"},
    "date": {"date text"},
    "time": {"date text", "time text", "date"},
    "instant": {"date text", "time text", "date"},
    "number": set(),
    "boolean": set(),
}
_DATE = r"\d{4}-\d\d-\d\d"


class _UnsupportedExpressionError(Exception):
    """The expression's semantics in DuckDB may differ from those in Spark."""


def create_row_filter(
    condition: str, schema: pa.Schema, error_factory: ErrorFactory
) -> Callable[[pa.RecordBatch], pa.RecordBatch]:
    """Return a function that filters a batch by `condition`."""
    expression, columns = _translate_condition(condition, schema, error_factory)
    resources = ExitStack()
    database = resources.enter_context(connect(enable_external_access=False))

    def filter_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        operands = {f"c{index}": batch[name] for index, name in enumerate(columns)}
        table = pa.table(operands or {"c": batch.column(0).is_null()})
        try:
            with database.cursor() as cursor:
                mask = cursor.from_arrow(table).project(expression).to_arrow_table().column(0)
        except duckdb.Error as error:
            raise error_factory(f"{str(error).splitlines()[0]}.") from None
        return batch.filter(combine_chunks(mask).cast(pa.bool_()))

    weakref.finalize(filter_batch, resources.close)
    return filter_batch


def _translate_condition(
    condition: str, schema: pa.Schema, error_factory: ErrorFactory
) -> tuple[str, list[str]]:
    """Return `condition` in DuckDB's dialect, and the columns that it reads as `c0`, `c1` and so on."""
    try:
        tree = parse_one(condition, read="spark")
    except errors.SqlglotError:
        raise error_factory("it is not a complete SQL condition.") from None
    columns: dict[str, str] = {}
    try:
        if scope := tree.find(exp.Lambda, exp.Select):  # The names in these need not be columns.
            raise _UnsupportedExpressionError(scope.sql("spark"))
        for column in tree.find_all(exp.Column):
            matches = [name for name in schema.names if name.lower() == column.name.lower()]
            if column.table:
                raise _UnsupportedExpressionError(column.sql("spark"))
            if len(matches) != 1:
                raise error_factory(f"there is no single column {column.name!r}.")
            columns.setdefault(matches[0], f"c{len(columns)}")
        if _infer_category(tree, {name.lower(): schema.field(name).type for name in columns}) != "boolean":
            raise _UnsupportedExpressionError(condition)
    except _UnsupportedExpressionError as error:
        types = ", ".join(f"{name} is {format_type(schema.field(name).type)}" for name in columns)
        raise SparkRequiredError(
            f"Only Spark can be trusted to evaluate {error} in the condition {condition!r}"
            + (f", where {types}." if types else ".")
        ) from None

    aliases = {name.lower(): (alias, schema.field(name).type) for name, alias in columns.items()}

    def replace_column(node: exp.Expr) -> exp.Expr:
        if not isinstance(node, exp.Column):
            return node
        alias, data_type = aliases[node.name.lower()]
        # Spark widens a narrow column to meet a literal, where DuckDB narrows the literal.
        if pa.types.is_integer(data_type):
            return exp.cast(exp.column(alias), "BIGINT")
        return exp.cast(exp.column(alias), "DOUBLE") if pa.types.is_floating(data_type) else exp.column(alias)

    float32_names = {name.lower() for name in columns if schema.field(name).type == pa.float32()}
    for node in reversed(
        [node for node in tree.find_all(exp.Add, exp.Sub, exp.Mul) if _is_float32(node, float32_names)]
    ):
        # Spark rounds this result to float32. Computing in float64 first gives the same value.
        node.replace(exp.cast(exp.cast(node, "FLOAT"), "DOUBLE"))
    return tree.transform(replace_column).sql("duckdb"), list(columns)


def _is_float32(node: exp.Expr, float32_names: set[str]) -> bool:
    """Whether Spark types a numeric expression as float32, which it does if all of its operands are."""
    if isinstance(node, exp.Column):
        return node.name.lower() in float32_names
    operands = [operand for operand in node.iter_expressions() if not isinstance(operand, exp.Null)]
    return bool(operands) and all(_is_float32(operand, float32_names) for operand in operands)


def _infer_category(node: exp.Expr, types: dict[str, pa.DataType]) -> str:
    """Return the type category of `node`, or raise `_UnsupportedExpressionError`."""
    operands = [
        _infer_category(operand, types)
        for operand in node.iter_expressions()
        if not isinstance(operand, exp.Identifier | exp.DataType)
    ]
    categories = set(operands) - {"null"}
    category = None
    if isinstance(node, exp.Column):
        category = _get_type_category(types[node.name.lower()])
    elif isinstance(node, exp.Literal):
        category = _get_literal_category(node)
    elif isinstance(node, exp.Null | exp.Boolean | exp.CurrentDate) and not operands:
        category = {exp.Null: "null", exp.Boolean: "boolean", exp.CurrentDate: "date"}[type(node)]
    elif isinstance(node, exp.Paren):
        category = operands[0]
    elif (isinstance(node, exp.And | exp.Or | exp.Not) and categories <= {"boolean"}) or (
        isinstance(node, exp.Is) and (operands[1] == "null" or categories == {"boolean"})
    ):
        category = "boolean"
    elif isinstance(node, _COMPARISONS) and (common := _unify_categories(categories)):
        category = common if isinstance(node, exp.Coalesce) else "boolean"
    elif (isinstance(node, exp.Add | exp.Sub | exp.Mul | exp.Neg | exp.Abs) and categories == {"number"}) or (
        isinstance(node, exp.Mod)
        and categories == {"number"}
        and node.expression.is_int
        and node.expression.to_py()
    ):
        category = "number"
    elif isinstance(node, exp.Like) and _unify_categories(categories) == "text" and node.expression.is_string:
        category = None if "\\" in node.expression.name else "boolean"
    elif isinstance(node, exp.Length) and _unify_categories(categories) == "text":
        category = "number"
    elif isinstance(node, exp.Cast | exp.TryCast) and categories <= {"date text", "time text"}:
        category = "date" if node.to.is_type("date") and categories == {"date text"} else None
    elif isinstance(node, exp.ArrayContains) and isinstance(node.this, exp.Column):
        # With a null element and no match, Spark gives null and DuckDB false. Neither passes, unless negated.
        ancestor = node.parent
        while isinstance(ancestor, exp.And | exp.Or | exp.Paren):
            ancestor = ancestor.parent
        element = operands[0].removeprefix("array of ")
        is_supported = (
            ancestor is None and element != operands[0] and _unify_categories({element, operands[1]})
        )
        category = "boolean" if is_supported else None
    if category is None:
        raise _UnsupportedExpressionError(node.sql("spark"))
    return category


def _get_literal_category(literal: exp.Literal) -> str | None:
    if not literal.is_string:
        return "number"
    if "\\" in literal.name:
        return None
    if re.fullmatch(_DATE, literal.name):
        return "date text"
    return "time text" if re.fullmatch(rf"{_DATE}[ T]\d\d:\d\d:\d\d", literal.name) else "text"


def _get_type_category(data_type: pa.DataType) -> str:
    if is_list(data_type):
        return (
            "other"
            if data_type.value_type == pa.float32()
            else f"array of {_get_type_category(data_type.value_type)}"
        )
    if is_number(data_type):
        return "number"
    if pa.types.is_timestamp(data_type):
        return "instant" if data_type.tz else "time"
    return {pa.string(): "text", pa.bool_(): "boolean", pa.date32(): "date"}.get(data_type, "other")


def _unify_categories(categories: set[str]) -> str | None:
    """Return the category that `categories` are compared as, if both engines coerce them identically."""
    return next((name for name, sources in _COERCIONS.items() if categories <= {name, *sources}), None)
