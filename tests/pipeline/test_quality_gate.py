"""The quality gate rejects broken runs with the output unchanged, and publishes legitimate ones."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.oracle import (
    assert_input_error,
    compute_exact_scores,
    make_pair_table,
    make_vector_table,
    read_all_files,
    read_published_lists,
    search_brute_force,
)

USER_COUNT = 200
ITEM_COUNT = 400
DIMENSION = 8
generator = np.random.default_rng(0)
USERS = generator.normal(size=(USER_COUNT, DIMENSION))
ITEMS = generator.normal(size=(ITEM_COUNT, DIMENSION))
ROTATION = np.linalg.qr(generator.normal(size=(DIMENSION, DIMENSION)))[0]
SEEN = make_pair_table(
    {user: generator.choice(ITEM_COUNT, 10, replace=False).tolist() for user in range(USER_COUNT)}
)

local_only = pytest.mark.only("local")


def create_users(vectors=USERS, first_id=0):
    return make_vector_table(np.arange(len(vectors)) + first_id, vectors, "user_id")


def create_items(vectors=ITEMS, first_id=0, in_stock_count=ITEM_COUNT):
    indices = np.arange(len(vectors))
    return make_vector_table(indices + first_id, vectors, "item_id", in_stock=indices < in_stock_count)


def add_noise(vectors, scale):
    return vectors + np.random.default_rng(len(vectors)).normal(scale=scale, size=vectors.shape)


def remove_gate_state(output):
    """Make the record one of an earlier release, which has no sample of the lists."""
    path = output / "_shortlist/summary.json"
    record = json.loads(path.read_text())
    (output / "_shortlist/gate_state.json").unlink()
    path.write_text(json.dumps(record | {"coverage": None, "top_items": None}))


@pytest.fixture
def job(shortlist, parquet, tmp_path):
    output = tmp_path / "published/top"
    summary_path = tmp_path / "summary.json"

    def run_command(*options, command="run", **tables):
        if command == "run":
            tables = {"users": create_users(), "items": create_items()} | tables
        paths = [f"--{role}={parquet(role, rows)}" for role, rows in tables.items()]
        return shortlist(command, *paths, "--output", output, "--summary", summary_path, *options)

    def assert_published(*options, **tables):
        result = run_command(*options, **tables)
        assert result.status == 0, result.err
        return json.loads(summary_path.read_text())

    def assert_rejected(phrase, *options, **tables):
        files = read_all_files(output.parent)
        assert_input_error(run_command(*options, **tables), phrase)
        assert read_all_files(output.parent) == files

    return SimpleNamespace(assert_published=assert_published, assert_rejected=assert_rejected, output=output)


BROKEN_RUNS = {
    "users of another training": ("--min-agreement 0", {"users": create_users(USERS @ ROTATION)}),
    "shuffled user ids": ("--min-agreement 0", {"users": create_users(generator.permutation(USERS))}),
    "shifted user ids": ("--min-agreement 0", {"users": create_users(first_id=1)}),
    "shuffled item ids": ("--min-agreement 0", {"items": create_items(generator.permutation(ITEMS))}),
    "shifted item ids": ("--min-agreement 0", {"items": create_items(first_id=1)}),
    "identical users": ("--min-agreement 0", {"users": create_users(USERS * 0 + USERS[0])}),
    "nearly identical users": ("--min-agreement 0", {"users": create_users(USERS[::-1] * 1e-3 + USERS[0])}),
    "zero items": ("0 non-zero items", {"items": create_items(ITEMS * 0)}),
    "truncated exclusions": ("--max-shrink 0.7", {"exclude": SEEN[: 3 * USER_COUNT]}),
    "12 items in stock": ("12 eligible items", {"items": create_items(in_stock_count=12)}),
}
LEGITIMATE_RUNS = {
    "retrained": {
        "users": create_users(add_noise(USERS, 0.3) @ ROTATION),
        "items": create_items(add_noise(ITEMS, 0.3) @ ROTATION),
    },
    "another algorithm": {
        "users": create_users(add_noise(USERS[:, :4], 0.3)),
        "items": create_items(add_noise(ITEMS[:, :4], 0.3)),
    },
    "rescaled": {"users": create_users(USERS * 1e3), "items": create_items(ITEMS / 50)},
    "a fifth sold out": {"items": create_items(in_stock_count=320)},
    "a fifth removed": {"items": create_items(ITEMS[:320])},
    "other users": {
        "users": create_users(first_id=1000),
        "exclude": SEEN.set_column(0, "user_id", [SEEN["user_id"].to_numpy() + 1000]),
    },
}


@local_only
@pytest.mark.parametrize("name", BROKEN_RUNS)
def test_broken_run_is_rejected(job, name):
    phrase, tables = BROKEN_RUNS[name]
    job.assert_published("--item-filter=in_stock", exclude=SEEN)
    job.assert_rejected(phrase, "--item-filter=in_stock", **{"exclude": SEEN} | tables)


@local_only
@pytest.mark.parametrize("name", LEGITIMATE_RUNS)
def test_legitimate_run_is_published(job, name):
    job.assert_published("--item-filter=in_stock", exclude=SEEN)
    summary = job.assert_published("--item-filter=in_stock", **{"exclude": SEEN} | LEGITIMATE_RUNS[name])
    assert summary["change"]["before"]["users"] == USER_COUNT


@local_only
def test_empty_exclude_table_beside_a_non_empty_one_is_published(job, parquet):
    job.assert_published(exclude=SEEN)
    summary = job.assert_published("--exclude", parquet("empty", SEEN[:0]), exclude=SEEN)
    assert summary["excluded_pairs"]["matched"] == len(SEEN)


@local_only
@pytest.mark.parametrize("offset", [1, -2, 10_000])
def test_shifted_ids_of_similar_consecutive_items_are_rejected(job, offset):
    vectors = add_noise(np.repeat(ITEMS, 6, axis=0), 0.7)
    job.assert_published(items=create_items(vectors))
    job.assert_rejected(f"shifted by {offset:+,}", items=create_items(add_noise(vectors, 0.1), offset))
    job.assert_published("--min-agreement=0", items=create_items(vectors, offset))


@local_only
def test_list_entries_may_shrink_only_with_k(job):
    job.assert_published("--metric=cosine", "--k=100")
    job.assert_rejected("list entries", "--metric=cosine", "--k=100", "--min-score=0.6")
    assert job.assert_published("--metric=cosine", "--k=3")["change"]["identical_lists"] == 1


@local_only
@pytest.mark.parametrize("metric", ["dot", "cosine", "euclidean"])
def test_agreement_matches_brute_force_auc(job, metric):
    """Each user has two vectors, and a quarter of the previous items are gone."""

    def create_multi_vector_users(vectors):
        return pa.table({"user_id": range(len(vectors)), "vector": vectors.tolist()})

    vectors = USERS[:40].reshape(20, 2, DIMENSION)
    job.assert_published("--metric", metric, users=create_multi_vector_users(vectors))
    lists = {
        user: [item for item, _ in top if item < 300]
        for user, top in read_published_lists(job.output).items()
    }
    vectors = add_noise(vectors, 0.8)
    summary = job.assert_published(
        "--metric", metric, users=create_multi_vector_users(vectors), items=create_items(ITEMS[:300])
    )
    sign = -1 if metric == "euclidean" else 1
    aucs = []
    for user, own in lists.items():
        scores = np.max(
            [sign * compute_exact_scores(vector, ITEMS, metric) for vector in vectors[user]], axis=0
        )
        for other in lists.keys() - {user}:
            aucs.append((np.sign(scores[own][:, None] - scores[lists[other]]).mean() + 1) / 2)
    assert summary["agreement"] == pytest.approx(np.mean(aucs))


def test_gate_on_each_engine_and_join(job, join):
    options = ["--join", join, "--layout=long", *(["--shard-mb=0.03"] if join == "sharded" else [])]
    first = job.assert_published(*options)
    job.assert_rejected("--min-agreement", *options, users=create_users(USERS @ ROTATION))
    listed_items = pq.read_table(job.output)["item_id"].unique()
    assert first["coverage"]["items"] == len(listed_items)
    assert first["self_agreement"] > 0.95
    assert first["agreement"] is None
    assert "_gate_state" not in first


@local_only
@pytest.mark.parametrize("format", ["delta", "jsonl"])
def test_gate_compares_a_new_date_with_the_previous_one(job, format):
    job.assert_published("--format", format, "--run-date=2031-05-04")
    job.assert_rejected("for 2031-05-04", "--run-date=2031-05-05", users=create_users(USERS @ ROTATION))


@local_only
@pytest.mark.parametrize(
    "options", [[], ["--format=jsonl"], ["--format=jsonl", "--layout=long"]], ids=" ".join
)
def test_output_of_an_earlier_release_is_guarded(job, options):
    job.assert_published(*options)
    remove_gate_state(job.output)
    job.assert_rejected("--min-agreement", users=create_users(USERS @ ROTATION))
    assert job.assert_published()["change"]["identical_lists"] == 1


@local_only
def test_gate_stays_enabled_after_an_override(job):
    job.assert_published()
    assert job.assert_published("--min-agreement=0", users=create_users(USERS @ ROTATION))["agreement"] < 0.62
    job.assert_rejected("--min-agreement", users=create_users(USERS[::-1]))


@local_only
def test_similar_items_rejects_shuffled_ids_and_accepts_a_rotation(job, shortlist, parquet, tmp_path):
    def build_index(vectors):
        items = parquet("items", create_items(vectors))
        assert not shortlist("build-index", "--items", items, "--index", tmp_path / "index").status
        return "--index", tmp_path / "index"

    job.assert_published(*build_index(ITEMS), command="similar-items")
    job.assert_rejected("--min-agreement", *build_index(ITEMS[::-1]), command="similar-items")
    assert job.assert_published(*build_index(ITEMS @ ROTATION), command="similar-items")["agreement"] > 0.95


@local_only
@pytest.mark.parametrize("user_count", [3, 12, USER_COUNT])
def test_weakly_personalised_model_is_published(job, user_count):
    for seed in range(4):
        noise = np.random.default_rng(seed).normal(scale=0.03, size=USERS.shape)
        summary = job.assert_published(users=create_users((USERS[0] + 0.03 * USERS + noise)[:user_count]))
    assert (summary["agreement"] or 0.5) < 0.6


@local_only
def test_degenerate_first_run_is_rejected(job):
    job.assert_rejected("item vectors are zero", items=create_items(ITEMS * 0))
    job.assert_rejected("have the same vector", users=create_users(USERS * 0 + 1))
    unknown_items = np.where(np.arange(len(SEEN)) < 50, 0, ITEM_COUNT) + SEEN["item_id"].to_numpy()
    job.assert_rejected("Only 50 of the 2,000", exclude=SEEN.set_column(1, "item_id", [unknown_items]))
    assert (
        job.assert_published(users=create_users(USERS[:5]), exclude=SEEN)["excluded_pairs"]["matched"] == 50
    )


@local_only
def test_sample_is_bounded_and_covers_the_same_users(job):
    users = create_users(np.random.default_rng(1).normal(size=(2_500, DIMENSION)))
    job.assert_published("--k=100", users=users)
    assert (job.output / "_shortlist/gate_state.json").stat().st_size < 100_000
    change = job.assert_published("--k=100", users=users[:2_000])["change"]
    assert (change["identical_lists"], change["new_lists"]) == (1, 0)
    assert change["lost_lists"] == pytest.approx(0.2, abs=0.04)
    assert 120 < change["compared_lists"] < 200


@pytest.mark.parametrize("options", [["--format=jsonl"], ["--layout=long"]], ids=" ".join)
def test_truth_metrics_reach_the_summary_and_require(job, options):
    users = create_users(USERS[:20])
    expected = search_brute_force(users, create_items(), 20)
    truth = make_pair_table({user: [top[2][0], top[15][0]] for user, top in expected.items()})
    summary = job.assert_published(
        *options, "--require=map > 0.1 AND precision > 0.09 AND recall > 0", users=users, truth=truth
    )
    metrics = {
        "precision": 0.1,
        "recall": 0.5,
        "ndcg": 0.5 / (1 + 1 / np.log2(3)),
        "map": 1 / 6,
        "hit_rate": 1,
    }
    assert {name: summary[name] for name in metrics} == pytest.approx(metrics)


@local_only
def test_require_rejects_false_and_null(job):
    job.assert_rejected("is null (change.overlap = null)", "--require=change.overlap > 0.5")
    job.assert_rejected("is false (users = 200)", "--require=k = 10", "--require=users > 200")
    conditions = [
        "change IS NULL OR change.overlap > 0.5",
        "coverage.share > 0.1 AND top_items[1].count < users AND metric = 'dot' AND len(warnings) < 3",
        "coalesce(short_lists_by_cause['cold user'], 0) = 0 AND coalesce(agreement, 1) > 0.9",
    ]
    for _ in range(2):
        summary = job.assert_published(*(f"--require={condition}" for condition in conditions))
    assert [gate["name"] for gate in summary["gates"] if gate["value"] is True] == conditions


@local_only
@pytest.mark.parametrize(
    ("condition", "phrase"),
    [
        ("coverage.shares > 0", "shares"),
        ("users >", "is invalid"),
        ("users", "is not true or false"),
        ("ndcg > 0.1", "--truth"),
    ],
)
def test_invalid_condition_fails_before_the_search(job, monkeypatch, condition, phrase):
    monkeypatch.setattr(
        "shortlist.publishing.directory.DirectoryDestination.stage_rows", partial(pytest.fail, "Searched")
    )
    job.assert_rejected(phrase, "--require", condition)
