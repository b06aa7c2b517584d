"""The tables that the API takes and returns: Spark, pandas, Polars or Arrow."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from shortlist.dataflow.engine import Engine
from shortlist.dataflow.frame import Frame, collect_table
from shortlist.dataflow.table import Table, create_in_memory_table
from shortlist.engines.local.frame import LocalFrame
from shortlist.errors import InputError
from shortlist.workflows.commands import CallerTable

if TYPE_CHECKING:
    import pandas
    import polars
    import pyspark.sql

AnyTable: TypeAlias = (
    "pyspark.sql.DataFrame | pandas.DataFrame | polars.DataFrame | pa.Table | str | os.PathLike[str]"
)


def get_library(table: object) -> str | None:
    """The package that defines the type of `table`. It is detected by name, to import none of them."""
    for base in type(table).__mro__:
        library = base.__module__.partition(".")[0]
        if (
            base.__name__ in ("DataFrame", "LazyFrame", "Table", "RecordBatch")
            and library in ("pyspark", "pandas", "polars", "pyarrow")
            and not base.__module__.startswith("pyspark.pandas")
        ):
            return library
    return None


def adapt_table(table: Any, role: str, label_suffix: str = "") -> str | CallerTable:
    """Return the argument `role` as a workflow takes it."""
    if isinstance(table, str | os.PathLike) and os.fspath(table):
        return str(os.fspath(table))
    label = f"the {role} table{label_suffix}"
    match get_library(table):
        case "pyspark":
            return CallerTable(lambda engine: engine.wrap_dataframe(table, label), table.sparkSession)
        case "pandas":
            return CallerTable(partial(_open_pandas, frame=table, label=label))
        case "polars":
            rows = table.lazy().collect().to_arrow()
        case "pyarrow":
            rows = pa.table(table)
        case _:
            raise InputError(
                f"`{role}` must be a path or a Spark, pandas, Polars or Arrow table, not "
                f"{type(table).__name__}. For NumPy arrays, use ArrayIndex."
            )
    return CallerTable(lambda engine: create_in_memory_table(engine, label, rows.schema, rows.select))


def convert_rows(rows: Frame, library: str | None) -> Any:
    """Return `rows` as a table of `library`, or of the engine's own library if that is None."""
    if isinstance(rows, LocalFrame):
        table = rows.collect_in_order()[0]
    elif library in (None, "pyspark"):
        return rows.to_dataframe()  # type: ignore[attr-defined]  # Every other frame is a SparkFrame.
    else:
        table = collect_table(rows)
    if library == "polars":
        import polars

        return polars.from_arrow(table)
    return table.to_pandas() if library == "pandas" else table


def _open_pandas(engine: Engine, frame: Any, label: str) -> Table:
    """A named index counts as a column. A column that Arrow cannot convert is an error only if it is read."""
    if len(frame.columns) != len(set(frame.columns)):
        raise InputError(f"Two columns of {label} have the same name. Rename one.")
    columns = {name: frame.index.get_level_values(name) for name in frame.index.names if name is not None}
    columns |= {name: frame.iloc[:, position] for position, name in enumerate(frame.columns)}
    arrays = {str(name): _convert_column(column.copy()) for name, column in columns.items()}

    def select_columns(names: list[str]) -> pa.Table:
        for name in names:
            if isinstance(error := arrays[name], Exception):
                raise InputError(
                    f"The column {name!r} of {label} has values of several types ({error}). Give it one type."
                )
        return pa.table({name: arrays[name] for name in names})

    types = {
        name: pa.string() if isinstance(array, Exception) else array.type for name, array in arrays.items()
    }
    return create_in_memory_table(engine, label, pa.schema(types), select_columns)


def _convert_column(column: Any) -> pa.Array | Exception:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        first_value = next(iter(column), None)
        if isinstance(first_value, np.ndarray) and first_value.ndim == 2:  # Several vectors in each row.
            return pa.array([list(vectors) for vectors in column])
        return error
