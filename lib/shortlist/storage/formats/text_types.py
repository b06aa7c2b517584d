"""The types of the columns of a text table.

A file records only the *forms* of each column's values. The type follows from the forms in all files of the
table, and values are converted from their original text, so the file that holds a value never affects it.
"""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import get_string_buffers

ValueForms = frozenset[str]

TEXT = frozenset({"text"})
_NUMERIC_FORMS = {"integer", "finite", "code", "real", "non_finite", "non_id"}
_TEMPORAL_TYPES = {
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "instant": pa.timestamp("us", "UTC"),
}
ID_WORDS = {"id", "ids", "uuid", "guid", "uid", "sku"}


def split_words(name: str) -> list[str]:
    """The lower-case words of a column name, without a RecBole type suffix such as `:token`."""
    name = re.sub(r":(token|float)(_seq)?$", "", name)
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)]


def is_id_name(name: str) -> bool:
    """Whether the last word marks an id, as in `id`, `movieId` and `ITEMID`, or the name is a role."""
    words = split_words(name)
    return bool(ID_WORDS & {*words[-1:]}) or "".join(words) in ("user", "item", "userid", "itemid")


def classify_values(values: pa.Array) -> ValueForms:
    """The forms that occur in a string array. The union over batches is independent of the batching."""
    values = values.drop_null()
    if not len(values):
        return frozenset()
    if (numbers := _try_cast(values, pa.float64())) is not None:
        return _classify_numbers(values, numbers.to_numpy())
    for form, data_type in _TEMPORAL_TYPES.items():
        if _try_cast(values, data_type) is not None:
            return frozenset({form})
    is_boolean = pc.all(pc.is_in(pc.ascii_lower(values), pa.array(["true", "false"]))).as_py()
    return frozenset({"boolean"}) if is_boolean else TEXT


def resolve_type(forms: ValueForms, is_id: bool) -> pa.DataType:
    """The type of a column with these `forms`. Ids are numbers only if all of them are whole numbers."""
    if not forms:
        return pa.null()
    if forms <= {"integer", "finite"}:
        return pa.int64()
    if forms <= _NUMERIC_FORMS:
        is_real = "real" in forms or {"finite", "non_finite"} <= forms
        return pa.float64() if is_real and not (is_id and "non_id" in forms) else pa.string()
    if is_id:
        return pa.string()
    if forms == {"boolean"}:
        return pa.bool_()
    form, *other_forms = forms - {"date"} if forms == {"date", "timestamp"} else forms
    return pa.string() if other_forms else _TEMPORAL_TYPES.get(form, pa.string())


def _try_cast(values: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    with suppress(pa.ArrowInvalid):
        values[:1].cast(data_type)  # A failing cast is slow, and most fail on the first value.
        return values.cast(data_type)
    return None


def _classify_numbers(values: pa.Array, numbers: np.ndarray) -> ValueForms:
    data, offsets = get_string_buffers(values)
    starts = offsets[:-1][np.diff(offsets) > 1]
    next_bytes = data[starts[data[starts] == ord("0")] + 1]
    if ((next_bytes >= ord("0")) & (next_bytes <= ord("9"))).any():  # A leading zero, as in 007.
        return TEXT
    text = data.tobytes()
    is_finite = np.isfinite(numbers)
    is_real = any(marker in text for marker in (b".", b"e+", b"e-", b"E+", b"E-"))
    is_integer = not is_real and b"+" not in text and _try_cast(values, pa.int64()) is not None
    forms = {
        "integer": is_integer,
        "code": not is_integer,  # Alone, this is 12e3, +49 or an integer beyond int64, and stays text.
        "real": is_real,
        "finite": is_finite.any(),
        "non_finite": b"n" in text or b"N" in text,
        # Spreadsheets round long ids to the form 9.78062E+12.
        "non_id": b"E+" in text or (np.floor(numbers) < numbers).any(),
    }
    return frozenset(form for form, occurs in forms.items() if occurs)
