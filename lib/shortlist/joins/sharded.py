"""The driver side of the sharded join: each task holds one shard, and users are shuffled to shards.

The first round searches the shard of each user's best bucket. Its k-th score prunes most other shards, the
second round searches the rest, and the partial lists are merged. `joins.sharded_tasks` is the executor side.
"""

from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from shortlist.columnar.arrays import as_single_batch, combine_chunks, get_parent_indices
from shortlist.columnar.values import HASH_LIST_TYPE
from shortlist.dataflow.frame import Frame, collect_splits, collect_table, keep_columns
from shortlist.dataflow.progress import Progress
from shortlist.indexing.placement import MB
from shortlist.ivf.index.packed_index import BucketStats
from shortlist.ivf.search.request import QueryBatch, SearchResult
from shortlist.ivf.search.router import Router
from shortlist.ivf.tuning.planner import PlanOptions, choose_plan, choose_sample_size
from shortlist.ivf.tuning.samples import DEEP_RANK, DEEP_USERS, ShardedSample, get_deep_rank
from shortlist.joins.interface import JoinInput, JoinResult, check_eligible_items
from shortlist.joins.merging import get_padded_scores, pad_lists
from shortlist.joins.sharded_tasks import (
    MessageType,
    RoundTasks,
    ShardedPasses,
    ShardFiles,
    ShardProfile,
    ShardReader,
    ShardRouter,
    attach_ground_truth,
    get_list_message_columns,
    profile_shards,
)
from shortlist.rules.columns import GROUPS, USER_COLUMN_PREFIXES

# Each task packs a copy of its shard. The lower bound amortises that cost.
QUERIES_PER_TASK_RANGE = (20_000, 1_000_000)
MERGED_ENTRIES_PER_TASK = 5_000_000
SAMPLE_ENTRIES = 8_000_000  # Bounds the sample's exact lists on the driver, and so its size at a large k.
MAX_READ_AMPLIFICATION = 8  # A task reads whole row groups, at about a tenth of the cost of shuffling them.
DEEP_ENTRIES = 2_000_000  # Bounds the deep lists that the driver collects from all shards.


def build_sharded_join(join_input: JoinInput, progress: Progress) -> JoinResult:
    context = join_input.context
    engine = join_input.index.engine
    user_count = join_input.requests.user_count
    k = context.rules.k
    cores = engine.resources.cores
    with progress.track_stage("Sharding the index"):
        stream = ShardStream(join_input)

    with progress.track_stage("Planning"):
        options = PlanOptions(**join_input.planner_options)
        sample = join_input.sample[: SAMPLE_ENTRIES // k]
        if not options.exact_reason:
            exact_work = join_input.index.metadata.item_count * context.space.dimension
            sample = sample[: choose_sample_size(options, exact_work)]
        single_sample = join_input.single_vector_sample[: len(sample)]
        requests = single_sample
        if join_input.single_vector_sample is not join_input.sample:
            requests = as_single_batch(pa.Table.from_batches([single_sample, sample]))
        queries = context.get_user_vectors(single_sample)
        profiles, lists = _run_planning_pass(stream, join_input, requests, queries.vectors)
        routes = _build_router(join_input, profiles)
        single_truth = lists[: len(sample)]
        truth = lists[len(lists) - len(sample) :]
        labels = pad_lists(single_truth, single_truth.flatten().field("bucket"), k, -1)
        scores = get_padded_scores(single_truth, k)
        thresholds = context.rules.make_thresholds(len(sample))
        deep_truth = _merge_deep_lists(join_input, profiles)
        planning_sample = ShardedSample(
            QueryBatch(queries.vectors, thresholds=thresholds),
            SearchResult.from_lists(labels, scores),
            np.arange(len(sample)),
            routes.router,
            queries.vectors[: len(deep_truth.rows)],
            deep_truth,
        )
        planned = choose_plan(planning_sample, options)
        first = routes.find_first_round_shards(queries, planned.plan)
        second = routes.find_second_round_shards(queries, scores[:, -1].copy(), planned.plan, first)
        loads = np.bincount(first, minlength=routes.shard_count), second.sum(axis=0)
        tasks = [_allocate_tasks(load * user_count / max(len(sample), 1), cores) for load in loads]

    # Recall is measured on the join's results for the validation users, which an exact plan does not have.
    if not len(planned.validation_indices):
        planned = replace(planned, validation_indices=np.flatnonzero(labels[:, 0] >= 0))
    message = _make_message_schema(join_input)
    hashes = sample["hash"].to_numpy()[planned.validation_indices]
    serving_context, plan = context.add_lookahead(planned.plan)
    shards = replace(stream.shards, context=serving_context)
    passes = ShardedPasses(shards, engine.share(routes), plan, tasks, message, hashes)
    messages = join_input.requests.frame.map(passes.route_users, message, has_counters=True)
    for number, round_tasks in enumerate(tasks):
        search_round = partial(passes.search_round, first_round=number == 0)
        messages = stream.shuffle_with(round_tasks, messages).map(search_round, message, has_counters=True)
    entries = (user_count + sum(loads[1]) * user_count // max(len(sample), 1)) * k
    parts = _shuffle_by_user(keep_columns(messages, *get_list_message_columns(message)), entries, cores)
    rows = parts.map(passes.merge_results, context.layout.schema, has_counters=True)
    sizes = routes.router.bucket_stats.sizes
    return JoinResult(rows, planned, sizes, routes.shard_count, truth.take(planned.validation_indices))


def search_all_shards(join_input: JoinInput, requests: pa.RecordBatch) -> pa.ListArray:
    """The exact lists of the warm `requests`, of which there is at least one, on the driver."""
    vectors = join_input.context.get_user_vectors(requests).vectors
    return _run_planning_pass(ShardStream(join_input), join_input, requests, vectors[:1])[1]


class ShardStream:
    """Sends every shard's buckets and attributes to its tasks, ahead of the users.

    The buckets of an index on a mounted file system are not shuffled: each task reads its own.
    """

    def __init__(self, join_input: JoinInput) -> None:
        index = join_input.index.persist_for_run()
        attributes = join_input.attributes
        self._engine = index.engine
        bucket_rows = index.scan_buckets()
        split_buckets = collect_splits(bucket_rows, "bucket", "size")
        tables = split_buckets or [collect_table(keep_columns(bucket_rows, "bucket", "size"))]
        buckets = pa.concat_tables(tables).sort_by("bucket")
        limit = (join_input.options.shard_mb or 0) * MB or index.engine.resources.shard_bytes
        sizes = buckets["size"].to_numpy()
        starts = _find_shard_starts(sizes * join_input.item_bytes, limit)
        self._labels = np.split(buckets["bucket"].to_numpy(), starts[1:])
        files = _assign_splits(bucket_rows, split_buckets, self._labels) if split_buckets else None
        self._parts = {} if files else {MessageType.BUCKET: bucket_rows}
        if attributes is not None:
            assignments = keep_columns(index.scan_bucket_assignments(), "key", "bucket")
            bucketed = assignments.join(attributes.frame, "key", "inner")
            names = {f"item_{name}": name for name in attributes.frame.schema.names}
            self._parts[MessageType.ATTRIBUTES] = bucketed.select({"bucket": "bucket", **names})
        self.shards = ShardReader(
            join_input.context,
            np.add.reduceat(sizes, starts),
            attributes and attributes.frame.schema,
            index.engine.share(files) if files else None,
        )

    def shuffle_with(self, tasks: RoundTasks, messages: Frame | None = None) -> Frame:
        """Partition the shards' rows and `messages` by task, sorted by message type."""
        labels = [self._labels[shard] for shard in tasks.shards]
        task_indices = get_parent_indices(np.array([*map(len, labels)])).astype(np.int32)
        frames = [] if messages is None else [messages]
        if self.shards.files:
            types = np.full(len(labels), MessageType.BUCKET, np.int32)
            batch = pa.record_batch({"task": np.arange(len(labels), dtype=np.int32), "message_type": types})
            frames.append(self._engine.create_frame([batch], batch.schema))
        for message_type, part in self._parts.items():
            types = np.full(len(task_indices), message_type, np.int32)
            batch = pa.record_batch(
                {"bucket": np.concatenate(labels), "task": task_indices, "message_type": types}
            )
            routing = self._engine.create_frame([batch], batch.schema)
            frames.append(part.join(routing, "bucket", "inner", small=True))
        stream = reduce(lambda a, b: a.union(b), frames)
        return stream.shuffle(len(labels), ["task", "message_type"], numbered=True)


def _assign_splits(
    bucket_rows: Frame, split_buckets: list[pa.Table], shard_labels: list[np.ndarray]
) -> list[ShardFiles] | None:
    """Return each shard's splits, or None if reading them costs more than a shuffle.

    `split_buckets` has the `bucket` and `size` columns of each split of `bucket_rows`.
    """
    files = [ShardFiles([], int(labels[0]), int(labels[-1])) for labels in shard_labels]
    max_labels = np.array([shard.max_label for shard in files])
    item_counts = []
    read_counts = []
    splits = bucket_rows.list_splits(bucket_rows.schema.names) or ()
    for split, buckets in zip(splits, split_buckets, strict=True):
        shard_indices = np.unique(np.searchsorted(max_labels, buckets["bucket"].to_numpy()))
        for shard_index in shard_indices:
            files[shard_index].splits.append(split)
        item_counts.append(buckets["size"].to_numpy().sum())
        read_counts.append(len(shard_indices))
    return files if np.average(read_counts, weights=item_counts) <= MAX_READ_AMPLIFICATION else None


def _find_shard_starts(bucket_bytes: np.ndarray, limit: float) -> list[int]:
    """Where each run of consecutive buckets under `limit` bytes starts. No run is empty."""
    ends = np.cumsum(bucket_bytes)
    starts = [0]
    while True:
        used = ends[starts[-1] - 1] if starts[-1] else 0
        stop = max(int(np.searchsorted(ends, used + limit, "right")), starts[-1] + 1)
        if stop >= len(ends):
            return starts
        starts.append(stop)


def _run_planning_pass(
    stream: ShardStream, join_input: JoinInput, requests: pa.RecordBatch, vectors: np.ndarray
) -> tuple[list[ShardProfile], pa.ListArray]:
    """Each shard's profile, and the exact lists of `requests`. The first `vectors` also get deep lists."""
    context = join_input.context
    engine = join_input.index.engine
    count = len(stream.shards.sizes)
    entry = pa.struct([*_make_partial_entry_type(join_input), ("bucket", pa.int64())])
    schema = pa.schema({"id": pa.int64(), "list": pa.list_(entry)})
    users = int(np.clip(DEEP_ENTRIES / count / DEEP_RANK, 16, DEEP_USERS))
    depth = min(get_deep_rank(int(stream.shards.sizes.sum())), DEEP_ENTRIES // count // users + 1)
    task = partial(
        profile_shards,
        shards=stream.shards,
        sample=engine.share(requests),
        entry=entry,
        deep_vectors=vectors[:users].copy(),
        depth=depth,
    )
    lists = stream.shuffle_with(RoundTasks(np.ones(count, np.int64))).map(task, schema, has_counters=True)
    merged = _shuffle_by_user(lists, len(requests) * count * context.rules.k, engine.resources.cores)
    counters = merged.map(partial(attach_ground_truth, context=context), schema, has_counters=True).run()

    tables = [each for each in counters.attachments if isinstance(each, pa.Table)]
    shards = sorted(each for each in counters.attachments if isinstance(each, ShardProfile))
    return shards, combine_chunks(pa.concat_tables([schema.empty_table(), *tables]).sort_by("id")["list"])


def _build_router(join_input: JoinInput, shards: list[ShardProfile]) -> ShardRouter:
    stats = {shard.shard_index: shard.stats for shard in shards if len(shard.stats)}
    check_eligible_items(len(stats))
    shard_of_bucket = np.repeat(np.array(list(stats), np.int32), [len(part) for part in stats.values()])
    router = Router(join_input.context.space, BucketStats.concatenate(list(stats.values())))
    return ShardRouter(router, shard_of_bucket, len(shards))


def _merge_deep_lists(join_input: JoinInput, shards: list[ShardProfile]) -> SearchResult:
    """The labels and scores of the shards' deep lists, merged."""
    labels = np.hstack([shard.deep_labels for shard in shards])
    scores = np.hstack([shard.deep_scores for shard in shards])
    sign = 1 if join_input.context.space.metric == "euclidean" else -1
    order = np.argsort(sign * scores, axis=1, kind="stable")
    order = order[:, : get_deep_rank(sum(int(shard.stats.sizes.sum()) for shard in shards))]
    return SearchResult.from_lists(*(np.take_along_axis(part, order, axis=1) for part in (labels, scores)))


def _allocate_tasks(query_counts: np.ndarray, cores: int) -> RoundTasks:
    """Task counts that use all `cores`, from the (shards,) expected `query_counts`."""
    queries_per_task = np.clip(query_counts.sum() / (2 * cores), *QUERIES_PER_TASK_RANGE)
    return RoundTasks(np.maximum(np.round(query_counts / queries_per_task), 1).astype(np.int64))


def _shuffle_by_user(lists: Frame, entries: int, cores: int) -> Frame:
    return lists.shuffle(max(cores, int(entries // MERGED_ENTRIES_PER_TASK)), ["id"])


def _make_partial_entry_type(join_input: JoinInput) -> pa.StructType:
    """The merge applies the cap again, and so needs each item's groups."""
    groups = [(GROUPS, HASH_LIST_TYPE)] if join_input.context.rules.cap else []
    return pa.struct([*join_input.context.layout.entry_type, *groups])


def _make_message_schema(join_input: JoinInput) -> pa.Schema:
    user_fields = [field for field in join_input.sample.schema if field.name.startswith(USER_COLUMN_PREFIXES)]
    fields = {
        "task": pa.int32(),
        "message_type": pa.int32(),
        "id": join_input.context.layout.query_id_field.type,
        "hash": pa.int64(),
        "cause": pa.int8(),
        "vector": pa.binary(),
        "threshold": pa.float64(),
        **{field.name: field.type for field in user_fields},
        "list": pa.list_(_make_partial_entry_type(join_input)),
    }
    return pa.schema(fields)
