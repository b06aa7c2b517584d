"""The `max_shrink` check, which keeps a much smaller output or index from replacing the previous one."""

import math
from collections.abc import Mapping

from shortlist.errors import InputError, format_option


def find_shrinkage_errors(
    previous_counts: Mapping[str, float], counts: Mapping[str, float], previous_name: str, max_shrink: float
) -> dict[str, str]:
    """An error message for each named count that fell by more than the fraction `max_shrink`."""
    shrinkages = {
        name: round(1 - counts[name] / count, 9) for name, count in previous_counts.items() if count
    }
    sufficient_limit = math.ceil(round(max(shrinkages.values(), default=0) * 100, 7)) / 100
    override = format_option("max_shrink", 1 if sufficient_limit == 1 else sufficient_limit)
    return {
        name: f"This run has {format_count(counts[name])} {name}, {shrinkage:.0%} fewer than the "
        f"{format_count(previous_counts[name])} of {previous_name}, which is unchanged. Check the inputs. If "
        f"the decrease is intended, pass {override}."
        for name, shrinkage in shrinkages.items()
        if shrinkage > max_shrink
    }


def check_max_shrink(
    name: str, previous_count: int, count: int, previous_name: str, max_shrink: float
) -> None:
    if errors := find_shrinkage_errors({name: previous_count}, {name: count}, previous_name, max_shrink):
        raise InputError(errors[name])


def format_count(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
