"""The two joins give the same exact answer, and each meets a recall target."""

import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from pipeline.oracle import (
    assert_same,
    compute_mean_recall,
    generate_vectors,
    get_lists_by_user,
    make_pair_table,
    make_vector_table,
    search_brute_force,
)
from shortlist import Index
from shortlist.indexing import build
from shortlist.ivf.search.scanner import Scanner
from shortlist.ivf.tuning import scan_options
from shortlist.joins import broadcast

spark_only = pytest.mark.only("spark")


@pytest.fixture(scope="module")
def data(frame):
    """More users than the plan samples, so that most are new to it."""
    rng = np.random.default_rng(5)
    items, users = (
        make_vector_table(range(12_000), generate_vectors(rng, 12_000, 24)),
        make_vector_table(range(9_000), generate_vectors(rng, 9_000, 24)),
    )
    seen = {user: [id_ for id_, _ in top] for user, top in search_brute_force(users[:700], items, 3).items()}
    return SimpleNamespace(
        index=Index.build(frame(items)),
        users=frame(users),
        exclude=frame(make_pair_table(seen)),
        truth=search_brute_force(users[:700], items, 10, seen=seen),
    )


@spark_only
def test_exact_results_are_identical(data, monkeypatch, batch_size):
    unsharded = data.index.run(data.users, exclude=data.exclude, recall=1)
    expected = get_lists_by_user(unsharded.table)
    assert_same({user: expected[user] for user in data.truth}, data.truth)

    # Busy shards are then split over several tasks.
    monkeypatch.setattr("shortlist.joins.sharded.QUERIES_PER_TASK_RANGE", (500, 2_000))
    with batch_size(701):
        sharded = data.index.run(data.users, exclude=data.exclude, recall=1, shard_mb=0.27)
        assert get_lists_by_user(sharded.table) == expected
    first, second = unsharded.summary(), sharded.summary()
    assert (first["join"], first["shards"], first["search"]) == ("broadcast", 1, "exact")
    assert (second["join"], second["search"], second["recall_measured"]) == ("sharded", "exact", 1)
    assert 1 < second["shards_per_user"] < 8 <= second["shards"]


@spark_only
@pytest.mark.short
@pytest.mark.parametrize("max_amplification", [0, 100], ids=["shuffled", "read by tasks"])
def test_stored_index_is_sharded_across_row_groups(
    frame, session, rng, tmp_path, monkeypatch, max_amplification
):
    monkeypatch.setattr("shortlist.joins.sharded.MAX_READ_AMPLIFICATION", max_amplification)
    items = make_vector_table(range(3_000), generate_vectors(rng, 3_000, 8), in_stock=rng.random(3_000) < 0.5)
    users = make_vector_table(range(50), generate_vectors(rng, 50, 8))
    Index.build(items).save(tmp_path)
    for path in (tmp_path / "v1/buckets").glob("*.parquet"):
        buckets = pq.read_table(path)
        pq.write_table(buckets.take(rng.permutation(len(buckets))), path, row_group_size=3)

    run = Index.load(session, tmp_path).run(
        frame(users), items=frame(items), item_filter="in_stock", recall=1, shard_mb=0.13
    )
    assert run.summary()["shards"] > 1
    assert_same(get_lists_by_user(run.table), search_brute_force(users, items.filter(items["in_stock"]), 10))


@pytest.mark.short
def test_probing_meets_the_recall_target(data, join):
    run = data.index.run(
        data.users, exclude=data.exclude, recall=0.9, search="buckets", join=join, shard_mb=0.7
    )
    recall, summary = compute_mean_recall(get_lists_by_user(run.table), data.truth), run.summary()

    assert 0.89 <= recall < 1  # The 700 users measured here are themselves a sample.
    assert summary["recall_measured"] >= 0.9
    assert summary["recall_measured"] == pytest.approx(recall, abs=0.02)
    assert summary["precision_at_k"] == pytest.approx(summary["recall_measured"])
    assert summary["rmse_at_k"] > 0
    assert (summary["search"], summary["join"]) == ("buckets", join)
    assert summary["scanned_fraction"] < 0.25


def test_probing_does_not_depend_on_partitions_batches_or_the_drivers_limits(
    data, session, monkeypatch, batch_size, limits
):
    options = {"recall": 0.8, "search": "buckets", "exclude": data.exclude}
    expected = get_lists_by_user(data.index.recommend(data.users, **options))
    limits(collect_bytes=20_000)  # Exclusions are then joined to the users.
    monkeypatch.setattr(broadcast, "MIN_WORK_FOR_SHUFFLE", 0)
    with batch_size(333):
        users = data.users.repartition(3) if session else data.users[::-1]
        assert get_lists_by_user(data.index.recommend(users, **options)) == expected


@spark_only
def test_near_duplicate_items_in_many_blocks(frame, rng, monkeypatch, tmp_path, spark, limits):
    limits(index_bytes=1_000_000, collect_bytes=2_000_000)  # So that the executors build it.
    monkeypatch.setattr(build, "BLOCK_BYTES", 1)
    monkeypatch.setattr(build, "PARTITION_BYTES", 800_000)
    vectors = generate_vectors(rng, 60_000, 8)  # More than are sampled.
    vectors[:30_000] = vectors[0]
    vectors[30_000:55_000] = vectors[0] + 1e-6 * rng.normal(size=(25_000, 8))
    items, users = (
        make_vector_table(range(60_000), vectors),
        make_vector_table(range(150), generate_vectors(rng, 150, 8)),
    )
    Index.build(frame(items)).save(tmp_path)

    buckets = pq.read_table(tmp_path / "v1/buckets")
    assert buckets["size"].to_numpy().max() < 1_000
    assert len(set(buckets["bucket"].to_pylist())) == len(buckets)
    assert sorted(id_ for ids in buckets["ids"].to_pylist() for id_ in ids) == list(range(60_000))
    top = Index.load(spark, tmp_path).recommend(frame(users), recall=0.95, search="buckets", join="broadcast")
    assert compute_mean_recall(get_lists_by_user(top), search_brute_force(users, items, 10)) >= 0.95


@spark_only
def test_sharded_join_supports_boosting(frame, rng):
    items, users = (
        make_vector_table(range(1_500), generate_vectors(rng, 1_500, 8)),
        make_vector_table(range(400), generate_vectors(rng, 400, 8)),
    )
    index = Index.build(frame(items), buckets="pca-tree", metric="cosine")
    top = index.recommend(frame(users), routing="boosting", search="buckets", recall=0.9, shard_mb=0.08)
    assert compute_mean_recall(get_lists_by_user(top), search_brute_force(users, items, 10, "cosine")) >= 0.9


def test_spilled_copy_is_shared_and_meets_the_recall_target(frame, session, rng, monkeypatch, pytestconfig):
    monkeypatch.setattr(scan_options, "estimate_spill_work", lambda catalogue: 0)  # So few users amortize it.
    monkeypatch.setattr(scan_options, "_MIN_SPILL_SAVING", 0)
    topics = rng.normal(size=(60, 64))
    items, users = (
        make_vector_table(
            range(count), topics[rng.integers(60, size=(2, count))].sum(axis=0) + rng.normal(size=(count, 64))
        )
        for count in (8_000, 600)
    )
    tasks = []

    def record_task(function, *arguments, **keywords):
        tasks.append(keywords)
        return partial(function, *arguments, **keywords)

    monkeypatch.setattr(broadcast, "partial", record_task)
    index = Index.build(frame(items), metric="cosine", buckets="cells")
    get_lists_by_user(index.recommend(frame(users), recall=1))  # Shares the index without a spilled copy.
    lists = get_lists_by_user(index.recommend(frame(users), recall=0.95, search="buckets"))

    assert [task["plan"].spill for task in tasks] == [False, True]
    assert all(len(dict(entries)) == 10 for entries in lists.values())
    assert compute_mean_recall(lists, search_brute_force(users, items, 10, "cosine")) >= 0.95
    if session and pytestconfig.option.spark != "connect":  # Its client cannot open the server's files.
        worker_copy = pickle.loads(pickle.dumps(tasks[-1]["index"])).get().searcher
        monkeypatch.setattr(
            Scanner, "make_spilled_scanner", lambda *_: pytest.fail("A worker built its own copy.")
        )
        assert worker_copy.get_router(tasks[-1]["plan"]).bucket_stats.sizes.sum() == 2 * len(items)
