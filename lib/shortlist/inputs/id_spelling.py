"""Ids that an export or a spreadsheet altered. Treating them as unknown ids would drop their rows silently.

A *form* is a regular expression. A value is altered if it has a form that none of the reference ids has.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.columnar.arrays import as_numpy_mask
from shortlist.errors import InputError

MAX_ALIAS_COUNT = 10_000
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_EXPORT_AS_TEXT = "Export the table again with this column as text."
_JOINED = "which looks like several ids in one value, or a formatted number. Write one plain id in each row."

_SURROUNDING_SPACE = r"^\s|\s$"
_DECIMAL_POINT = r"^\d+\.\d+$"
_WHITESPACE = r"\s"
_REJECTED_FORMS = {
    r"^-?\d(([.,]\d+)?[eE]\+|\.\d+[eE])\d+$": f"a number rounded to scientific notation. {_EXPORT_AS_TEXT}",
    rf"^(\d\d?-{_MONTH}(-\d\d)?|{_MONTH}-\d\d)$": f"a value converted to a date. {_EXPORT_AS_TEXT}",
    **{rf"\S{separator}\S": _JOINED for separator in (",", ";", r"\|")},
    r"^[\[{].+[\]}]$": _JOINED,
}
# Free text, such as titles, has these forms by chance. They are rejected only if no id has whitespace.
_REJECTED_SPACED_FORMS = {r"[,;|]\s": _JOINED, r"^\S*\d\S*(\s+\S*\d\S*)+$": _JOINED}
_FORMS = (_SURROUNDING_SPACE, _DECIMAL_POINT, _WHITESPACE, *_REJECTED_FORMS)


@dataclass(frozen=True)
class IdFormat:
    """How the reference ids are written. The default describes integer ids."""

    width: int = 0  # To which leading zeros pad all-digit ids: 0 for no padding, -1 if it varies.
    forms: frozenset[str] = frozenset()
    aliases: tuple[str, ...] = ()  # Ids without their leading or trailing zeros, that are not ids themselves.

    @classmethod
    def from_examples(cls, examples: pa.Array) -> Self:
        """`examples` is the result of `select_examples`. `aliases` may still contain reference ids."""
        digits, widths, padded = _measure_digit_ids(examples)
        width = 0
        if padded.any():
            width = int(widths.min()) if (widths[padded] == widths.min()).all() else -1
        forms = frozenset(form for form in _FORMS if pc.any(_match_form(examples, form)).as_py())
        shortened = _remove_zeros(
            examples.filter(~as_numpy_mask(pc.is_in(examples, digits))) if width > 0 else examples
        )
        return cls(width, forms, tuple(shortened.drop_null().unique()[:MAX_ALIAS_COUNT].to_pylist()))

    def restore_text(self, values: pa.Array, description: str) -> pa.Array:
        """Undo the lossless alterations of text `values`, and raise InputError for the others."""
        if _SURROUNDING_SPACE not in self.forms:
            values = pc.ascii_trim_whitespace(values)
        is_plain = as_numpy_mask(pc.ascii_is_alnum(values))
        if not is_plain.all():
            self.check_forms(values.filter(~is_plain), description)
            if _DECIMAL_POINT not in self.forms and pc.any(pc.match_substring(values, ".0")).as_py():
                values = pc.replace_substring_regex(values, r"^(\d+)\.0+$", r"\1")
        if self.width > 0:
            values = pc.if_else(pc.ascii_is_decimal(values), pc.utf8_lpad(values, self.width, "0"), values)
        if self.aliases and len(shortened := values.filter(pc.is_in(values, pa.array(self.aliases)))):
            raise InputError(
                f"{description} has {shortened[0].as_py()!r}, which is an id without its leading or trailing "
                f"zeros. {_EXPORT_AS_TEXT}"
            )
        return values

    def check_forms(self, values: pa.Array, description: str) -> None:
        """Raise InputError if one of the text `values` has a rejected form that no reference id has."""
        rejected = {form: cause for form, cause in _REJECTED_FORMS.items() if form not in self.forms}
        if _WHITESPACE not in self.forms:
            rejected |= _REJECTED_SPACED_FORMS
        altered = values.filter(_match_form(values, "|".join(rejected))) if rejected else values[:0]
        for form, cause in rejected.items():
            if len(examples := altered.filter(_match_form(altered, form))):
                raise InputError(f"{description} has {examples[0].as_py()[:100]!r}, {cause}")


def select_examples(ids: pa.Array) -> pa.Array:
    """A bounded subset of text `ids` with the same forms and digit widths."""
    digits, widths, padded = _measure_digit_ids(ids)
    others = ids.filter(~as_numpy_mask(pc.ascii_is_alnum(ids)))
    others = others.filter(_match_form(others, "|".join(_FORMS)))
    numbers = pa.concat_arrays([digits.filter(padded)[:MAX_ALIAS_COUNT], others])
    return pa.concat_arrays(
        [
            digits.take(np.unique(2 * widths + padded, return_index=True)[1]),
            numbers.filter(_remove_zeros(numbers).is_valid())[:MAX_ALIAS_COUNT],
            *(others.filter(_match_form(others, form))[:1] for form in _FORMS),
        ]
    )


def find_rounded_numbers(ids: pa.Array) -> pa.Array:
    """The distinct long integer `ids`, if all end in the zeros that a spreadsheet's rounding leaves.

    A spreadsheet displays 6 significant digits of a number with 12 or more, and stores only 15.
    """
    numbers = ids.drop_null().unique().to_numpy().astype(np.int64)
    digit_counts = np.searchsorted(10 ** np.arange(19), numbers, "right")
    for kept_digits, min_digits in ((6, 12), (15, 16)):
        is_long = digit_counts >= min_digits
        if is_long.any() and not (numbers[is_long] % 10 ** (digit_counts[is_long] - kept_digits)).any():
            return pa.array(numbers[is_long])
    return pa.array([], pa.int64())


def _match_form(values: pa.Array, form: str) -> pa.Array:
    return pc.match_substring_regex(values, form)


def _measure_digit_ids(ids: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The all-digit `ids`, their widths, and whether each has a leading zero."""
    digits = ids.filter(pc.ascii_is_decimal(ids))
    widths = pc.binary_length(digits).to_numpy().astype(np.int64)
    return digits, widths, as_numpy_mask(pc.starts_with(digits, "0")) & (widths > 1)


def _remove_zeros(ids: pa.Array) -> pa.Array:
    """Numeric `ids` as a spreadsheet writes them, or null where that is the same text."""
    shortened = pc.replace_substring_regex(ids, r"^0*(\d+?)(?:(\.\d*[1-9])0*|\.0+)?$", r"\1\2")
    return pc.if_else(pc.equal(shortened, ids), None, shortened)
