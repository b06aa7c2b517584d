import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.mllib.evaluation import RankingMetrics
from scipy import stats

from shortlist import InputError, evaluate

K = 5
RNG = np.random.default_rng(0)
# Lists from empty to longer than k. Users 0-4 have no truth, and users 40-44 no list.
LISTS = {user: RNG.permutation(25)[: user % 9].tolist() for user in range(40)}
TRUTH = {user: RNG.permutation(30)[: 1 + user % 11].tolist() for user in range(5, 45)}


def make_id_lists(lists):
    return pa.table({"user_id": list(lists), "items": pa.array(lists.values(), pa.list_(pa.int64()))})


def make_long_table(lists):
    rows = [
        {"user_id": user, "rank": rank, "item_id": item}
        for user in lists
        for rank, item in enumerate(lists[user])
    ]
    return pa.Table.from_pylist(rows).sort_by("item_id")


def make_nested_table(lists):
    """The schema of ALS's recommendForAllUsers."""
    entry = pa.struct({"movieId": pa.int32(), "rating": pa.float32()})
    entries = pa.array([[(item, 1.0) for item in items] for items in lists.values()], pa.list_(entry))
    return pa.table({"userId": pa.array(lists, pa.int32()), "recommendations": entries})


def make_scored_table(lists):
    rows = make_long_table(lists)
    return rows.select(["item_id", "user_id"]).append_column("Score", [rows["rank"].to_numpy() / -2])


def make_pair_table(lists):
    return make_long_table(lists).drop_columns("rank")


@pytest.fixture(scope="module")
def frame(frame, session):
    """A filtered DataFrame is evaluated by Spark jobs. The driver would evaluate a small plain scan."""
    return (lambda table: frame(table).where("true")) if session else frame


@pytest.fixture(scope="module")
def reference(spark):
    ranked_and_relevant = [(LISTS.get(user, []), relevant) for user, relevant in TRUTH.items()]
    metrics = RankingMetrics(spark.sparkContext.parallelize(ranked_and_relevant, 1))
    return {
        "precision": metrics.precisionAt(K),
        "recall": metrics.recallAt(K),
        "ndcg": metrics.ndcgAt(K),
        "map": metrics.meanAveragePrecisionAt(K),
        "hit_rate": np.mean(
            [bool(set(listed[:K]) & set(relevant)) for listed, relevant in ranked_and_relevant]
        ),
    }


@pytest.mark.parametrize("layout", [make_id_lists, make_nested_table, make_long_table, make_scored_table])
def test_metrics_agree_with_spark_in_every_layout(frame, reference, layout):
    result = evaluate(frame(layout(LISTS)), frame(pa.concat_tables([make_pair_table(TRUTH)] * 2)), k=K)
    assert {name: result[name] for name in reference} == pytest.approx(reference, rel=1e-12)
    assert result["truth_users"] == len(TRUTH)
    listed = {item for items in LISTS.values() for item in items[:K]}
    assert result["coverage"] == len(listed) / len(listed.union(*TRUTH.values()))


def test_overlap_and_coverage(frame):
    ours = {1: [1, 2, 3], 2: [4, 5], 3: [], 4: [7, 8], 5: [99]}
    theirs = {1: [1, 2, 9], 2: [5, 4], 3: [], 4: [7], 6: [1], 7: [1]}
    result = evaluate(
        frame(make_id_lists(ours)),
        baseline=frame(make_nested_table(theirs)),
        items=frame(pa.table({"id": range(20)})),
        k=2,
    )
    assert result == {
        "k": 2,
        "users": 5,
        "baseline_users": 6,
        "shared_users": 4,
        "overlap": (1 + 1 + 1 + 0.5) / 4,
        "identical_lists": 2 / 4,
        "catalogue_items": 20,
        "recommended_items": 6,
        "coverage": 6 / 20,
    }


def test_command_reads_one_date_and_names_columns(shortlist, tmp_path):
    for day, items in ((1, [7, 8]), (2, [8, 7])):
        (directory := tmp_path / f"lists/run_date=2024-05-0{day}").mkdir(parents=True)
        pq.write_table(make_long_table({1: items}), directory / "part.parquet")
    pq.write_table(make_pair_table({1: [7]}).rename_columns(["who.is", "what is"]), tmp_path / "truth")
    command = ["evaluate", "--recommendations", tmp_path / "lists", "--truth", tmp_path / "truth", "--k", 3]
    command += ["--truth-user-column", "WHO.is", "--summary", tmp_path / "summary.json"]

    mixed = shortlist(*command)
    assert mixed.status == 2
    assert "--run-date" in mixed.err
    assert not (tmp_path / "summary.json").exists()

    result = shortlist(*command, "--run-date", "2024-05-02")
    assert result.status == 0
    assert ["MAP@3", "0.5000"] in [line.split() for line in result.out.splitlines()]
    assert "Consider a k of 2" in result.err
    assert json.loads((tmp_path / "summary.json").read_text())["ndcg"] == pytest.approx(1 / np.log2(3))


def test_item_column_selects_among_array_columns():
    lists = pa.table({"user_id": [1], "recommendations": [[1]], "reranked": [[2]]})
    assert (
        evaluate(lists, make_pair_table({1: [2]}), k=1, recommendations_item_column="reranked")["precision"]
        == 1
    )


def test_equal_ids_match_whatever_their_types(frame):
    truth = pa.table({"user_id": [1.0], "item_id": ["002"]})
    assert evaluate(frame(make_id_lists({1: [1, 2]})), frame(truth), k=2)["precision"] == 0.5


@pytest.mark.only("local")
def test_invalid_inputs_are_rejected(frame):
    lists, truth = make_id_lists({1: [1, 2]}), make_pair_table({1: [2]})
    mistakes = [
        ("nothing to evaluate against", lists, {}),
        ("None of the 1 users", lists, {"truth": make_pair_table({2: [1]})}),
        ("No user is in both", lists, {"baseline": make_id_lists({2: [1]})}),
        ("ids such as 'two'", lists, {"truth": pa.table({"user_id": [1], "item_id": ["two"]})}),
        ("names an item of the lists", lists, {"truth": make_pair_table({1: [99]})}),
        ("no run_date column", lists, {"truth": truth, "run_date": "2024-05-01"}),
        ("no recommendations", lists[:0], {"truth": truth}),
        ("more than one list", pa.concat_tables([lists, make_id_lists({1: [3]})]), {"truth": truth}),
        ("same item twice", make_id_lists({1: [2, 2]}), {"truth": truth}),
        ("Found no ranking", truth, {"truth": truth}),
        ("neither whole numbers nor text", pa.table({"user_id": [1], "items": [[0.5]]}), {"truth": truth}),
    ]
    for message, recommendations, arguments in mistakes:
        with pytest.raises(InputError, match=message):
            evaluate(frame(recommendations), **arguments)


def compute_user_metrics(listed, relevant):
    hit_ranks = [rank for rank, item in enumerate(listed[:K], 1) if item in relevant]
    max_hits = min(K, len(relevant))
    return {
        "precision": len(hit_ranks) / K,
        "recall": len(hit_ranks) / len(relevant),
        "ndcg": sum(1 / np.log2(rank + 1) for rank in hit_ranks)
        / sum(1 / np.log2(rank + 1) for rank in range(1, max_hits + 1)),
        "map": sum(count / rank for count, rank in enumerate(hit_ranks, 1)) / max_hits,
        "hit_rate": float(bool(hit_ranks)),
    }


def test_paired_differences_match_t_test(frame):
    rng = np.random.default_rng(1)
    baseline = {user: rng.permutation(25)[:6].tolist() for user in range(8, 43)}
    result = evaluate(
        frame(make_id_lists(LISTS)),
        frame(make_pair_table(TRUTH)),
        baseline=frame(make_long_table(baseline)),
        k=K,
    )
    assert result["baseline"]["truth_users_without_list"] == 5
    assert result["differences"].keys() == {"precision", "recall", "ndcg", "map", "hit_rate"}
    for name, difference in result["differences"].items():
        scores, baseline_scores = (
            np.array([compute_user_metrics(lists.get(user, []), TRUTH[user])[name] for user in TRUTH])
            for lists in (LISTS, baseline)
        )
        assert result[name] == pytest.approx(scores.mean())
        assert result["baseline"][name] == pytest.approx(baseline_scores.mean())
        assert difference["mean"] == pytest.approx((scores - baseline_scores).mean())
        expected = stats.ttest_rel(scores, baseline_scores).confidence_interval()
        assert difference["confidence_interval"] == pytest.approx(list(expected), abs=1e-5)


@pytest.mark.only("local")
def test_command_compares_two_dates_of_one_table(shortlist, tmp_path):
    for day, items in ((1, [8, 7]), (2, [7, 8])):
        (directory := tmp_path / f"lists/run_date=2024-05-0{day}").mkdir(parents=True)
        pq.write_table(make_long_table({1: items}), directory / "part.parquet")
    pq.write_table(make_pair_table({1: [7]}), tmp_path / "truth")
    command = ["evaluate", "--recommendations", tmp_path / "lists", "--baseline", tmp_path / "lists"]
    command += ["--truth", tmp_path / "truth", "--k", 2, "--run-date", "2024-05-02"]
    for flags, expected in (
        ([], "1.0000 +0.0000"),
        (["--baseline-run-date", "2024-05-01"], "0.5000 +0.5000"),
    ):
        result = shortlist(*command, *flags)
        assert f"MAP@2 1.0000 {expected} -1.0000 to +1.0000" in " ".join(result.out.split())
    assert "--baseline-run-date" in shortlist(*command, "--baseline-run-date", "2024-05-03").err
