"""The commands, and the options of each."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from cyclopts import Parameter, Token
from pydantic import Field, field_validator, model_validator

from shortlist.errors import format_option
from shortlist.limits import MAX_K
from shortlist.options import (
    CUMULATIVE,
    GENERAL,
    INDEX,
    INPUT,
    OUTPUT,
    RULES,
    SEARCH,
    TABLES,
    BuildOptions,
    Condition,
    EvaluateOptions,
    GuardOptions,
    IsoDate,
    ItemVectorOptions,
    Options,
    RecommendOptions,
    Requires,
    RunOptions,
    SaveOptions,
    SearchOptions,
    Text,
    Texts,
    UpdateOptions,
)


@dataclass(frozen=True, repr=False)
class CallerTable:
    """A table that a Python caller holds. It takes the place of an address in a table option."""

    open: Callable[[Any], Any]  # From an `Engine` to a `Table`.
    session: Any = None  # Its Spark session, if it is a Spark DataFrame.


def _get_token_text(annotation: Any, tokens: Sequence[Token]) -> str:
    return tokens[0].value


class Command(Options):
    """What every command takes. A subclass's docstring is its line in `--help`."""

    command: ClassVar[str] = ""

    summary: Annotated[Text | None, OUTPUT] = None
    """Also write the run summary, as JSON, to this file."""
    config: Annotated[Path | None, GENERAL] = None
    """TOML file with any of these options. Flags win, but add to its exclusions, matches and requirements."""
    engine: Annotated[Literal["auto", "local", "spark"], GENERAL] = "auto"
    """`auto` runs in this process, unless it is under spark-submit or the run needs Spark."""
    threads: Annotated[int | None, Field(ge=1), GENERAL] = None
    """Threads of the local engine. The default is the cores that this process may use."""
    remote: Annotated[Text | None, GENERAL] = None
    """Run through this Spark Connect server, such as `sc://host:15002`. Also `SPARK_REMOTE`."""
    as_of: Annotated[datetime | None, INPUT, Parameter(converter=_get_token_text)] = None
    """Read Delta and Iceberg inputs as they were at this time, such as `2031-05-04T03:00`. UTC unless it
    says otherwise."""

    @field_validator("as_of", mode="before", check_fields=False)
    @classmethod
    def _parse_iso_time(cls, value: Any) -> Any:
        try:
            time = value and datetime.fromisoformat(str(value))
        except ValueError:
            raise ValueError("it should be a time, written like 2031-05-04T03:00") from None
        return time and time.replace(tzinfo=time.tzinfo or UTC)

    def get_remote(self) -> str | None:
        return self.remote or os.environ.get("SPARK_REMOTE") or None

    def get_sources(self) -> dict[str, tuple[str | CallerTable, ...]]:
        """The values of each table option that is given, the index and the output included."""
        return {
            name: value if isinstance(value, tuple) else (value,)
            for name, field in type(self).model_fields.items()
            if TABLES in field.metadata and (value := getattr(self, name))
        }

    def list_addresses(self) -> list[tuple[str, str]]:
        """Each path or catalog name that is read or written, with its option's name."""
        sources = self.get_sources()
        return [(name, source) for name in sources for source in sources[name] if isinstance(source, str)]


ItemsTable = Annotated[Text, TABLES, Field(description="The items: an id and a vector column.")]
UsersTable = Annotated[Text, TABLES, Field(description="The users: an id and a vector column.")]
IndexDirectory = Annotated[Text, TABLES, Field(description="The directory of the index.")]
UserSample = Annotated[Text | None, TABLES, Field(description="Users to tune the buckets for.")]


class ReadsIndex(Command):
    index: IndexDirectory
    items: Annotated[Text | None, TABLES] = None
    """The current item table, for the columns that rules name."""
    index_version: Annotated[int | None, Field(ge=1), INDEX] = None
    """Use this older version of the index instead of the newest."""
    index_tag: Annotated[Text | None, INDEX] = None
    """Use the newest version that was built with this tag."""


class WritesIndex(Command, SaveOptions):
    items: ItemsTable
    index: IndexDirectory
    users: UserSample = None
    index_tag: Annotated[Text | None, INDEX] = None
    """A name by which later commands can ask for this very version, such as a scheduler's run id."""
    hold_for: Annotated[Texts, INDEX, CUMULATIVE] = ()
    """Keep this version until the named command has published from it, or for a week. May be repeated."""


class ServesUsers(RecommendOptions):
    users: UsersTable
    exclude: Annotated[Texts, TABLES, CUMULATIVE] = ()
    """`user_id`, `item_id` pairs never to recommend. May be repeated."""
    candidates: Annotated[Text | None, TABLES] = None
    """`user_id`, `item_id` pairs. Rank only these, exactly."""
    audience: Annotated[Text | None, TABLES] = None
    """Ids of the users to serve, instead of all. Those with no vector are cold users."""
    fallback: Annotated[Text | None, TABLES] = None
    """Item ids with a score: the ranked list that cold users get."""


class Publishes(GuardOptions):
    """`output` is required by commands, and None in a Python call that returns the rows."""

    output: Annotated[Text, TABLES]
    """Where the lists are published: a directory, or `table:db.name`."""
    changes_output: Annotated[Text | None, TABLES] = None
    """Also publish, in this directory, only the lists that differ from the previous output."""
    format: Annotated[Literal["parquet", "delta", "jsonl", "iceberg"] | None, OUTPUT] = None
    """Format of the output. An existing output keeps its own, and a new one is Parquet."""
    run_date: Annotated[IsoDate, OUTPUT] = None
    """YYYY-MM-DD. Adds a `run_date` column, and replaces only that date's slice of the output."""
    report: Annotated[Text | None, OUTPUT] = None
    """Also write a page about the run to this HTML file."""
    incremental: Annotated[bool, OUTPUT] = False
    """Reuse the previous output's lists wherever they still hold, and store what the next run needs."""
    min_agreement: Annotated[float, Field(ge=0, le=1), OUTPUT] = 0.25
    """Lowest agreement between the new lists and the previous output, as a fraction of the previous run's
    agreement. 0 disables the check."""
    require: Annotated[Texts, OUTPUT, CUMULATIVE, Parameter(allow_leading_hyphen=True)] = ()
    """SQL condition on the summary's fields, such as `ndcg >= 0.08 AND coverage.share > 0.1`. If it fails,
    nothing is published. May be repeated."""

    def find_ineffective_options(self, tables: Collection[str]) -> dict[str, str]:
        causes = super().find_ineffective_options(tables)
        if "output" not in tables:
            for name in (*Publishes.model_fields, "truth"):
                if (
                    name in self.model_fields_set
                    and getattr(self, name) not in (None, ())
                    and getattr(self, name) is not False
                ):
                    causes[name] = f"without {format_option('output')}"
        return causes


class EvaluatesLists(Options):
    truth: Annotated[Text | None, TABLES] = None
    """Held-out `user_id`, `item_id` pairs. The lists are evaluated before they are published."""
    truth_user_column: Annotated[Text | None, INPUT, Requires("truth")] = None
    """The truth's user id column, where there is more than one choice."""
    truth_item_column: Annotated[Text | None, INPUT, Requires("truth")] = None
    """The truth's item id column, where there is more than one choice."""


class Demo(Command):
    """Run the whole pipeline on small generated data."""

    command = "demo"

    as_of: ClassVar[None] = None  # type: ignore[misc]  # Not an option: the demo reads no stored table.


class Run(Command, Publishes, EvaluatesLists, ServesUsers, RunOptions):
    """Build an index of the items, then publish every user's best items."""

    command = "run"

    items: ItemsTable
    index: Annotated[Text | None, TABLES] = None
    """Keep the index in this directory: as Delta if the output is, and otherwise as Parquet."""
    keep_versions: Annotated[int, Field(ge=1), INDEX, Requires("index")] = 3
    """Index versions to keep for rollback, the new one included."""


class BuildIndex(WritesIndex, BuildOptions):
    """Encode and bucket the items, and store them as a new version of an index."""

    command = "build-index"


class UpdateIndex(WritesIndex, UpdateOptions):
    """Add, change and delete an index's items to match the whole current catalogue."""

    command = "update-index"


class Recommend(ReadsIndex, Publishes, EvaluatesLists, ServesUsers):
    """Publish every user's best items from an index."""

    command = "recommend"


class SimilarItems(ReadsIndex, Publishes, SearchOptions):
    """The options of `Index.similar_items`, which searches an existing index."""

    command = "similar-items"

    exclude: Annotated[Texts, TABLES, CUMULATIVE] = ()
    """`item_id`, `similar_item_id` pairs never to list. May be repeated."""
    audience: Annotated[Text | None, TABLES] = None
    """Ids of the items that get a list, instead of all."""


class SimilarItemsCommand(SimilarItems, BuildOptions):
    """Publish every item's nearest other items, from an item table or from an index."""

    index: Annotated[Text | None, TABLES] = None  # type: ignore[assignment]
    """The directory of the index. Without it, a temporary index of `--items` is built."""
    items: Annotated[Text | None, TABLES] = None
    """The items: an id and a vector column. With `--index`, only the columns that rules name are read."""

    # Not options here: this command reads no users.
    user_id_column: ClassVar[None] = None  # type: ignore[misc]
    user_vector_column: ClassVar[None] = None  # type: ignore[misc]
    users_where: ClassVar[None] = None  # type: ignore[misc]

    @model_validator(mode="after")
    def _check_has_items_or_index(self) -> Self:
        if not self.items and not self.index:
            raise ValueError(f"{format_option('items')} or {format_option('index')} is required")
        return self

    def find_ineffective_options(self, tables: Collection[str]) -> dict[str, str]:
        if "index" in tables:
            names = BuildOptions.model_fields.keys() - SimilarItems.model_fields.keys()
            cause = f"with {format_option('index')}"
        else:
            names = {"index_version", "index_tag"}
            cause = f"without {format_option('index')}"
        causes = dict.fromkeys(sorted(names & self.model_fields_set), cause)
        return super().find_ineffective_options(tables) | causes


class SimilarityJoin(Command, GuardOptions, BuildOptions):
    """Publish every pair that passes a threshold, in one table or between two."""

    command = "similarity-join"

    items: ItemsTable
    users: Annotated[Text | None, TABLES] = None
    """The left table. Without it, the items are joined with themselves."""
    exclude: Annotated[Texts, TABLES, CUMULATIVE] = ()
    """`left_id`, `right_id` pairs to omit. May be repeated."""
    output: Annotated[Text, TABLES]
    """Where the pairs are published: a directory, or `table:db.name`."""
    clusters_output: Annotated[Text | None, TABLES] = None
    """With one table, also publish each item's connected component here."""
    min_score: Annotated[float | None, SEARCH] = None
    """The lowest score of a pair, under the dot or cosine metric."""
    max_distance: Annotated[float | None, Field(ge=0), SEARCH] = None
    """The largest distance of a pair, under the Euclidean metric."""
    max_pairs: Annotated[int, Field(ge=1), SEARCH] = 100_000_000
    """A join with more pairs is an error: before the search, if the sample predicts it."""
    recall: Annotated[float, Field(gt=0, le=1), SEARCH] = 0.99
    """Fraction of the true pairs to find; 1 is exact search."""
    search: Annotated[Literal["auto", "buckets", "exact"], SEARCH] = "auto"
    """`buckets` probes the best buckets only; `auto` does so if that saves work."""
    join: Annotated[Literal["auto", "broadcast", "sharded"], SEARCH] = "auto"
    """`auto` broadcasts an index that fits an executor."""
    shard_mb: Annotated[float | None, Field(gt=0), SEARCH] = None
    """Largest shard, in megabytes. Chosen from executor memory unless given."""
    item_filter: Annotated[Condition, RULES] = None
    """SQL condition on the item table's columns. With one table, both items of a pair must pass it."""
    match: Annotated[Texts, RULES, CUMULATIVE] = ()
    """`LEFT_COLUMN=RIGHT_COLUMN`: the rows of a pair share a value; with `!=`, none. May be repeated."""
    exclude_where: Annotated[Condition, INPUT, Requires("exclude")] = None
    """SQL condition. Read only these rows of the exclusions."""
    exclude_user_column: Annotated[Text | None, INPUT, Requires("exclude")] = None
    """The exclusions' left id column, where there is more than one choice."""
    exclude_item_column: Annotated[Text | None, INPUT, Requires("exclude")] = None
    """The exclusions' right id column, where there is more than one choice."""
    format: Annotated[Literal["parquet", "delta", "jsonl", "iceberg"] | None, OUTPUT] = None
    """Format of the outputs. An existing output keeps its own, and a new one is Parquet."""
    run_date: Annotated[IsoDate, OUTPUT] = None
    """YYYY-MM-DD. Adds a `run_date` column, and replaces only that date's slice of the outputs."""
    report: Annotated[Text | None, OUTPUT] = None
    """Also write a page about the run to this HTML file."""
    require: Annotated[Texts, OUTPUT, CUMULATIVE, Parameter(allow_leading_hyphen=True)] = ()
    """SQL condition on the summary's fields, such as `pairs > 0`. If it fails, nothing is published. May be
    repeated."""

    def find_ineffective_options(self, tables: Collection[str]) -> dict[str, str]:
        causes = super().find_ineffective_options(tables)
        if "output" not in tables and "clusters_output" not in tables:
            names = self.model_fields_set & {"format", "run_date", "report", "max_shrink"}
            causes |= {name: f"without {format_option('output')}" for name in names if getattr(self, name)}
        return causes


class Explain(ReadsIndex, ServesUsers):
    """Show the plan for a run, its recall and its estimated cost. Publishes nothing."""

    command = "explain"

    # Not options here: a list limit applies after the search that this command plans.
    max_lists_per_item: ClassVar[None] = None  # type: ignore[misc]
    max_lists_column: ClassVar[None] = None  # type: ignore[misc]


class Evaluate(Command, EvaluateOptions):
    """Measure recommendations against held-out interactions, or against another job's."""

    command = "evaluate"

    recommendations: Annotated[Text, TABLES]
    """The lists to measure, nested or long."""
    truth: Annotated[Text | None, TABLES] = None
    """Held-out `user_id`, `item_id` pairs."""
    baseline: Annotated[Text | None, TABLES] = None
    """Other lists to compare with, such as the previous model's. With `--truth`, both are scored."""
    items: Annotated[Text | None, TABLES] = None
    """The catalogue, for coverage. Otherwise it is the items in the lists and the truth."""


class CompareHashes(Command, ItemVectorOptions):
    """Predict and measure which hash family and which buckets suit these vectors."""

    command = "compare-hashes"

    items: ItemsTable
    users: UsersTable
    k: Annotated[int, Field(ge=1, le=MAX_K), SEARCH] = 10
    """True neighbours of each user to look for."""
    recall: Annotated[float, Field(gt=0, lt=1), SEARCH] = 0.99
    """Mean recall@k at which the costs of bucketings are compared."""
    seed: Annotated[int, Field(ge=0), INDEX] = 0
    """Seed of the hashes and of the cells."""
    report: Annotated[Text | None, OUTPUT] = None
    """Also write a page of plots to this HTML file."""


class ReduceTables(Command, ItemVectorOptions):
    """The options of `reduce_tables`, which has no command."""

    items: ItemsTable
    users: UsersTable


COMMANDS: dict[str, type[Command]] = {
    model.command: model
    for model in (
        Demo,
        Run,
        BuildIndex,
        UpdateIndex,
        Recommend,
        SimilarItemsCommand,
        SimilarityJoin,
        Explain,
        Evaluate,
        CompareHashes,
    )
}
