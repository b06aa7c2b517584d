"""Engine-independent analysis of a Spark SQL condition. Import it lazily: sqlglot is slow to import."""

import re
from collections.abc import Collection

import pyarrow as pa
from sqlglot import TokenType, errors, exp, parse_one, tokenize

from shortlist.columnar.types import is_number
from shortlist.dataflow.conditions.operands import OperandRole

_DATE = r"\d{4}-\d\d-\d\d"
_ORDERINGS = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between)
_EQUALITIES = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.In)
_ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod, exp.Neg, exp.Abs)
_TIME_FUNCTIONS = (exp.CurrentDate, exp.CurrentTimestamp, exp.TsOrDsAdd, exp.TsOrDsToDate)
_ROLE_PRECEDENCE = ("time", "number", "boolean", "date text", "ordered text", "text")
_OPENING_TOKENS = (TokenType.L_PAREN, TokenType.L_BRACKET, TokenType.CASE)
_CLOSING_TOKENS = (TokenType.R_PAREN, TokenType.R_BRACKET, TokenType.END)


def select_partition_terms(condition: str, partition_names: Collection[str]) -> list[str]:
    """The conjuncts that read only partition columns, verbatim: generated SQL may differ in meaning."""
    names = {name.lower() for name in partition_names}
    try:
        terms = {term: parse_one(term, read="spark") for term in _split_conjunction(condition)}
    except errors.SqlglotError:
        return []
    selected = []
    for term, tree in terms.items():
        columns = {(column.table or column.name).lower() for column in tree.find_all(exp.Column)}
        if columns and columns <= names and not tree.find(exp.Rand, exp.Randn, exp.Uuid):
            selected.append(term)
    return selected


def _split_conjunction(condition: str) -> list[str]:
    tree = parse_one(condition, read="spark")
    tokens = tokenize(condition, read="spark")
    if isinstance(tree, exp.Paren):
        return _split_conjunction(condition[tokens[0].end + 1 : tokens[-1].start])
    if not isinstance(tree, exp.And):
        return [condition[tokens[0].start : tokens[-1].end + 1]]
    depth = 0
    is_in_between = False
    for token in tokens:
        depth += (token.token_type in _OPENING_TOKENS) - (token.token_type in _CLOSING_TOKENS)
        if depth == 0 and token.token_type == TokenType.AND and not is_in_between:
            left_terms = _split_conjunction(condition[: token.start])
            return left_terms + _split_conjunction(condition[token.end + 1 :])
        if depth == 0 and token.token_type in (TokenType.AND, TokenType.BETWEEN):
            is_in_between = token.token_type == TokenType.BETWEEN
    return []


def infer_operand_roles(
    conditions: Collection[str], schema: pa.Schema, text_names: Collection[str]
) -> dict[str, OperandRole]:
    """The role of each of the columns `text_names` whose type in `schema` does not fit its use."""
    names = {name.lower(): name for name in text_names}
    roles: dict[str, set[OperandRole]] = {}
    for condition in conditions:
        try:
            tree = parse_one(condition, read="spark")
        except errors.SqlglotError:
            continue  # The engine reports it.
        for column in tree.find_all(exp.Column):
            if not column.table and (name := names.get(column.name.lower())):
                role = _infer_role(column, schema)
                type_role = _get_type_role(schema.field(name).type)
                is_mismatch = type_role == "number" and role in ("boolean", "time")
                if role and (type_role is None or role == "text" or is_mismatch):
                    roles.setdefault(name, set()).add(role)
    return {name: min(found, key=_ROLE_PRECEDENCE.index) for name, found in roles.items()}


def _infer_role(node: exp.Expr, schema: pa.Schema) -> OperandRole | None:
    """The role that the enclosing expression gives to `node`."""
    parent = node.parent
    if parent is None or isinstance(parent, exp.And | exp.Or | exp.Not):
        return "boolean"
    if isinstance(parent, exp.Paren):
        return _infer_role(parent, schema)
    if isinstance(parent, exp.Like | exp.Length):
        return "text"
    if not isinstance(parent, (*_ORDERINGS, *_EQUALITIES, *_ARITHMETIC, exp.Coalesce, exp.Is)):
        return None
    operands = [operand.unnest() for operand in parent.iter_expressions() if operand is not node]
    roles = [role for operand in operands if (role := _get_expression_role(operand, schema))]
    if isinstance(parent, _ARITHMETIC):
        return None if "time" in roles or parent.find(exp.Interval) else "number"
    is_date_literal = (operand.is_string and re.fullmatch(_DATE, operand.name) for operand in operands)
    if isinstance(parent, _EQUALITIES) and any(is_date_literal):
        return "date text"
    if roles:
        return roles[0]
    if isinstance(parent, _ORDERINGS):
        return "ordered text"
    if isinstance(parent, exp.Coalesce):
        return _infer_role(parent, schema)
    return "text" if any(operand.is_string for operand in operands) else None


def _get_expression_role(node: exp.Expr, schema: pa.Schema) -> OperandRole | None:
    if isinstance(node, exp.Column):
        types = (field.type for field in schema if field.name.lower() == node.name.lower())
        return _get_type_role(next(types, pa.null()))
    if node.is_string:
        return "time" if re.match(rf"{_DATE}($|[ T]\d\d:)", node.name) else None
    if isinstance(node, exp.Boolean):
        return "boolean"
    if isinstance(node, _TIME_FUNCTIONS) or (
        isinstance(node, exp.Cast) and node.to.is_type(*exp.DataType.TEMPORAL_TYPES)
    ):
        return "time"
    if isinstance(node, _ARITHMETIC):
        is_time = any(
            _get_expression_role(part.unnest(), schema) == "time" for part in node.iter_expressions()
        )
        return "time" if is_time else "number"
    return "number" if node.is_number else None


def _get_type_role(data_type: pa.DataType) -> OperandRole | None:
    if pa.types.is_boolean(data_type):
        return "boolean"
    if pa.types.is_temporal(data_type):
        return "time"
    return "number" if is_number(data_type) else None
