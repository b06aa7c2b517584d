"""Every option, declared once. Flags, `--help`, config keys and Python keywords all come from here.

These classes are what the pipeline takes. `workflows.commands` adds each command's tables to them.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import date
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from cyclopts import Group, Parameter
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from shortlist.errors import InputError, format_option
from shortlist.limits import MAX_K

# The panels of `--help`, in order.
TABLES, SEARCH, RULES, INDEX, OUTPUT, INPUT, GENERAL = (
    Parameter(group=Group(name, sort_key=position))
    for position, name in enumerate(["Tables", "Search", "Rules", "Index", "Output", "Input", "General"])
)

Text = Annotated[str, Field(min_length=1)]
Condition = Annotated[Text | None, Parameter(allow_leading_hyphen=True)]
# An option that may be repeated. In Python and in the config file it is one value or a list.
Texts = Annotated[
    tuple[Text, ...],
    BeforeValidator(lambda value: () if value is None else (value,) if isinstance(value, str) else value),
    Parameter(negative=(), consume_multiple=False),
]

# Marks a repeated option that restricts the output. Its flags add to the config file's values.
CUMULATIVE = object()


def _parse_iso_date(value: Any) -> date | None:
    """Pydantic's own parser would read a number as a Unix time."""
    try:
        return None if value is None else date.fromisoformat(str(value))
    except ValueError:
        raise ValueError("it should be a date, written YYYY-MM-DD") from None


IsoDate = Annotated[date | None, BeforeValidator(_parse_iso_date)]


@dataclass(frozen=True)
class Requires:
    """Marks an option that has no effect unless the table `option` is given."""

    option: str


@dataclass(frozen=True)
class DisabledBy:
    """Marks an option that has no effect when `option` equals `value`."""

    option: str
    value: str


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, **keywords: Any) -> Self:
        """Validate a Python call's keywords, raising `InputError` for any that are wrong."""
        check_option_names(keywords, cls.model_fields)
        try:
            return cls(**keywords)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from None

    def find_ineffective_options(self, tables: Collection[str]) -> dict[str, str]:
        """Map each given option that would have no effect to the cause. `tables` names the given tables."""
        causes = {}
        for name, field in type(self).model_fields.items():
            if name not in self.model_fields_set or getattr(self, name) is None:
                continue
            for marker in field.metadata:
                if isinstance(marker, Requires) and marker.option not in tables:
                    causes[name] = f"without {format_option(marker.option)}"
                if (
                    isinstance(marker, DisabledBy)
                    and getattr(self, marker.option) == marker.value
                    and getattr(self, name) != field.default
                ):
                    causes[name] = f"with {format_option(marker.option, marker.value)}"
        return causes

    def check_options_are_effective(self, tables: Collection[str]) -> None:
        for name, cause in self.find_ineffective_options(tables).items():
            raise create_no_effect_error(name, cause)


def check_option_names(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"Unknown option {name!r}. {suggest_name(name, known)}")


def create_no_effect_error(name: str, cause: str) -> InputError:
    return InputError(f"{format_option(name)} has no effect {cause}. Remove {format_option(name)}.")


def suggest_name(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped name to a known one."""
    close = get_close_matches(name.lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(sorted(known))}."


def format_validation_error(error: ValidationError) -> str:
    """One line for each invalid option, naming the option."""
    lines = []
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        flag = format_option(str(problem["loc"][0])) if problem["loc"] else None
        if problem["type"] == "missing":
            message = f"{flag} is required"
        elif flag:
            message = f"{flag} cannot be {problem['input']!r}: {message}"
        lines.append(f"{message}.")
    return "\n".join(lines)


class ItemOptions(Options):
    """How the item table is read and scored."""

    metric: Annotated[Literal["dot", "cosine", "euclidean"], SEARCH] = "dot"
    """How a user and an item are scored. An index keeps the metric that it was built with."""
    item_id_column: Annotated[Text | None, INPUT, Requires("items")] = None
    """The items' id column, where there is more than one choice."""
    items_where: Annotated[Condition, INPUT, Requires("items")] = None
    """SQL condition. Read only these rows of the items."""


class InputOptions(ItemOptions):
    """How the tables of vectors are read, by every command that takes users."""

    max_invalid: Annotated[float, Field(ge=0, le=1), INPUT] = 0
    """Share of invalid vector rows, from 0 to 1, to move to a rejects table instead of stopping."""
    user_id_column: Annotated[Text | None, INPUT, Requires("users")] = None
    """The users' id column, where there is more than one choice."""
    user_vector_column: Annotated[Text | None, INPUT, Requires("users")] = None
    """The users' vector column, where there is more than one choice."""
    users_where: Annotated[Condition, INPUT, Requires("users")] = None
    """SQL condition. Read only these rows of the users, such as `dt = '2031-05-04'`."""


class ItemVectorOptions(InputOptions):
    """For commands that read the item vectors from a table and not from an index."""

    item_vector_column: Annotated[Text | None, INPUT] = None
    """The items' vector column, where there is more than one choice."""


class ModelOptions(ItemOptions):
    """What ties an index to the vectors that are searched against it."""

    model_version: Annotated[Text | None, INDEX] = None
    """A name for the model behind the vectors. An index records it, and rejects another."""


class BuildOptions(ModelOptions, ItemVectorOptions):
    """How an index is built."""

    buckets: Annotated[Literal["auto", "signrff", "cells", "pca-tree", "signrp", "sqrff", "klsh"], INDEX] = (
        "auto"
    )
    """How items are grouped. `auto` keeps SignRFF prefixes unless learned cells save work."""
    bits: Annotated[int, Field(ge=8, le=4096, multiple_of=8), INDEX] = 64
    """Length of each item's code, a multiple of 8."""
    gamma: Annotated[float | None, Field(gt=0), INDEX, DisabledBy("buckets", "signrp")] = None
    """Width of the hash's Gaussian kernel. Chosen from the data unless given."""
    seed: Annotated[int, Field(ge=0), INDEX] = 0
    """Seed of the hash and of the cells."""
    bias_column: Annotated[Text | None, RULES] = None
    """Item column that is added to the score (dot only)."""
    boost_column: Annotated[Text | None, RULES] = None
    """Item column that multiplies the dot product (dot only)."""


class UpdateOptions(BuildOptions):
    """How an index follows a changed catalogue."""

    max_drift: Annotated[float, Field(gt=0), INDEX] = 1.25
    """Fit again once a search under the old model takes this many times the work of a new one."""


class SearchOptions(ModelOptions):
    """How an index is searched, for users or for similar items."""

    k: Annotated[int, Field(ge=1, le=MAX_K), SEARCH] = 10
    """Items in each list."""
    recall: Annotated[float, Field(gt=0, le=1), SEARCH] = 0.99
    """Mean recall@k to reach; 1 is exact search."""
    search: Annotated[Literal["auto", "buckets", "exact"], SEARCH] = "auto"
    """`buckets` probes the best buckets only; `exact` scans every bucket that could hold a top-k item;
    `auto` takes the cheapest, which may be a learned pool of items for most users."""
    routing: Annotated[Literal["summaries", "boosting"], SEARCH, DisabledBy("search", "exact")] = "summaries"
    """Bucket ranking: `summaries` by centroid and radius, or `boosting` by PCA-tree neighbourhood."""
    join: Annotated[Literal["auto", "broadcast", "sharded"], SEARCH] = "auto"
    """Join strategy. `auto` broadcasts an index that fits an executor."""
    shard_mb: Annotated[float | None, Field(gt=0), SEARCH] = None
    """Largest shard, in megabytes. Chosen from executor memory unless given."""
    item_filter: Annotated[Condition, RULES] = None
    """SQL condition on the item table's columns, such as `in_stock AND price < 100`."""
    cap: Annotated[int | None, Field(ge=1), RULES] = None
    """Most items that a list may take from one group; see `--cap-by`."""
    cap_by: Annotated[Text | None, RULES] = None
    """Item column that names the group, such as `author`. In an array, an item counts in each group."""
    min_score: Annotated[float | None, RULES] = None
    """Leave out items that score less than this."""
    max_distance: Annotated[float | None, Field(ge=0), RULES] = None
    """Under the Euclidean metric, leave out items that are further away than this."""
    match: Annotated[Texts, RULES, CUMULATIVE] = ()
    """`USER_COLUMN=ITEM_COLUMN`: a user gets only items that share a value with it; with `!=`, only items
    that share none. Either column may be an array. May be repeated."""
    max_lists_per_item: Annotated[int | None, Field(ge=1), RULES] = None
    """Most lists that one item may be in. The best-scoring pairs keep it; other lists are refilled."""
    max_lists_column: Annotated[Text | None, RULES] = None
    """Item column with each item's own limit on lists, such as `stock`."""
    item_columns: Annotated[Texts, OUTPUT] = ()
    """Item column to copy into each entry of the output. May be repeated."""
    layout: Annotated[Literal["nested", "long"], OUTPUT] = "nested"
    """One row for each list, or one for each recommendation."""
    exclude_where: Annotated[Condition, INPUT, Requires("exclude")] = None
    """SQL condition. Read only these rows of the exclusions."""
    exclude_user_column: Annotated[Text | None, INPUT, Requires("exclude")] = None
    """The exclusions' user id column, where there is more than one choice."""
    exclude_item_column: Annotated[Text | None, INPUT, Requires("exclude")] = None
    """The exclusions' item id column, where there is more than one choice."""
    audience_id_column: Annotated[Text | None, INPUT, Requires("audience")] = None
    """The audience's id column, where there is more than one choice."""

    @property
    def has_list_limit(self) -> bool:
        return bool(self.max_lists_per_item or self.max_lists_column)

    @field_validator("match")
    @classmethod
    def _check_match_syntax(cls, matches: tuple[str, ...]) -> tuple[str, ...]:
        if not all(all(parse_match(match)[:2]) for match in matches):
            raise ValueError("it should name a user column and an item column, as in market=markets")
        return matches

    @model_validator(mode="after")
    def _check_cap_has_groups(self) -> Self:
        if (self.cap is None) != (self.cap_by is None):
            raise ValueError(
                f"{format_option('cap')} and {format_option('cap_by')} must be given together, such as "
                f"{format_option('cap', 2)} with {format_option('cap_by', 'author')}"
            )
        return self


class RecommendOptions(SearchOptions, InputOptions):
    """The search, with the options that need a table of users."""

    user_columns: Annotated[Texts, OUTPUT] = ()
    """User column to copy into each row of the output. May be repeated."""
    candidates_user_column: Annotated[Text | None, INPUT, Requires("candidates")] = None
    """The candidates' user id column, where there is more than one choice."""
    candidates_item_column: Annotated[Text | None, INPUT, Requires("candidates")] = None
    """The candidates' item id column, where there is more than one choice."""
    fallback_id_column: Annotated[Text | None, INPUT, Requires("fallback")] = None
    """The fallback list's id column, where there is more than one choice."""


def parse_match(match: str) -> tuple[str, str, bool]:
    """The user's column, the item's column, and whether the match is negated."""
    user, _, item = match.partition("=")
    return user.removesuffix("!").strip(), item.removeprefix("=").strip(), user.endswith("!")


class EvaluateOptions(Options):
    """How recommendations are measured."""

    k: Annotated[int, Field(ge=1, le=MAX_K), SEARCH] = 10
    """Items of each list that count."""
    run_date: Annotated[IsoDate, INPUT] = None
    """YYYY-MM-DD. The slice to read, of recommendations that have a `run_date` column."""
    baseline_run_date: Annotated[IsoDate, INPUT, Requires("baseline")] = None
    """YYYY-MM-DD. The slice of the baseline to read. The default is `--run-date`."""
    recommendations_user_column: Annotated[Text | None, INPUT] = None
    """The recommendations' user id column, where there is more than one choice."""
    recommendations_item_column: Annotated[Text | None, INPUT] = None
    """The recommendations' item id column or struct field, where there is more than one choice."""
    truth_user_column: Annotated[Text | None, INPUT, Requires("truth")] = None
    """The truth's user id column, where there is more than one choice."""
    truth_item_column: Annotated[Text | None, INPUT, Requires("truth")] = None
    """The truth's item id column, where there is more than one choice."""
    baseline_user_column: Annotated[Text | None, INPUT, Requires("baseline")] = None
    """The baseline's user id column, where there is more than one choice."""
    baseline_item_column: Annotated[Text | None, INPUT, Requires("baseline")] = None
    """The baseline's item id column or struct field, where there is more than one choice."""
    item_id_column: Annotated[Text | None, INPUT, Requires("items")] = None
    """The items' id column, where there is more than one choice."""


class RunOptions(RecommendOptions, BuildOptions):
    """An index that is built and searched in one go."""

    @model_validator(mode="after")
    def _check_boosting_has_tree(self) -> Self:
        if self.routing == "boosting" and self.buckets != "pca-tree":
            raise ValueError(
                f"{format_option('routing', 'boosting')} needs {format_option('buckets', 'pca-tree')}"
            )
        return self


class GuardOptions(Options):
    max_shrink: Annotated[float, Field(ge=0, le=1), OUTPUT] = 0.5
    """Largest share by which a count may fall below that of the previous output or index version: users,
    non-empty lists, list entries, items, eligible items, non-zero items, and matched exclusion pairs for each
    user. 1 disables the check."""


class SaveOptions(GuardOptions):
    """How an index is stored."""

    format: Annotated[Literal["parquet", "delta"], OUTPUT] = "parquet"
    """Format of the index's tables."""
    keep_versions: Annotated[int, Field(ge=1), INDEX] = 3
    """Index versions to keep for rollback, the new one included."""


def get_matches(options: ModelOptions | InputOptions) -> list[tuple[str, str, bool]]:
    return [*map(parse_match, options.match)] if isinstance(options, SearchOptions) else []


def list_item_rule_columns(options: SearchOptions) -> list[str]:
    return [
        *(item for _, item, _ in get_matches(options)),
        *filter(None, [options.cap_by, options.max_lists_column]),
        *options.item_columns,
    ]
