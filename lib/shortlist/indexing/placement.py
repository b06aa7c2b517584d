"""Whether an index fits in one process (the broadcast join) or must be sharded."""

from typing import NamedTuple

from shortlist.dataflow.engine import Engine
from shortlist.errors import SparkRequiredError
from shortlist.options import ModelOptions, SearchOptions

MB = 1 << 20


class JoinChoice(NamedTuple):
    name: str
    reason: str


def choose_join(engine: Engine, index_bytes: float, options: ModelOptions) -> JoinChoice:
    """A build without a search uses "auto", which determines whether the items fit on the driver."""
    requested = options.join if isinstance(options, SearchOptions) else "auto"
    limit = engine.resources.index_bytes
    source = engine.resources.index_limit
    if isinstance(options, SearchOptions) and options.shard_mb:
        limit = options.shard_mb * MB
        source = "the size given for a shard"
    name, relation = ("broadcast", "within") if index_bytes <= limit else ("sharded", "more than")
    choice = JoinChoice(
        name, f"The index takes {index_bytes / MB:,.1f} MB, {relation} {source} ({limit / MB:,.1f} MB)."
    )
    if requested != "auto":
        choice = JoinChoice(requested, "It was asked for.")
    if choice.name == "sharded" and engine.name == "local":
        raise SparkRequiredError(f"Only Spark has the sharded join. {choice.reason}")
    return choice
