"""ArrayIndex on the inputs that break nearest-neighbour tools."""

import errno
import io
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from core.checks import assert_best, compute_true_recall, make_ragged_array, pack_index
from pipeline.oracle import generate_vectors
from shortlist import ArrayIndex
from shortlist.errors import InputError
from shortlist.ivf.search.request import Match, Plan, QueryBatch
from shortlist.ivf.search.searcher import Searcher

both_searches = pytest.mark.parametrize("search", ["exact", "buckets"])


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def search_top_k(users, items, k=10, search="exact", metric="dot", exclude=None):
    index = ArrayIndex.build(items, metric=metric)
    return index.search(users, index.plan(users, k=k, search=search, exclude=exclude), exclude=exclude)


def assert_all_best(result, users, items, metric="dot", seen=None):
    for index, (rows, scores) in enumerate(zip(*result, strict=True)):
        assert_best(rows, scores, users[index], items, metric, seen=() if seen is None else seen[index])


@both_searches
def test_dot_product_prefers_larger_norm(search):
    rows, scores = search_top_k([[1, 0]], [[1, 0], [10, 10]], 2, search)
    assert (rows.tolist(), scores.tolist()) == ([[1, 0]], [[10, 1]])


@both_searches
@pytest.mark.parametrize("k", [10, 50])
def test_search_handles_k_near_item_count(rng, search, k):
    users, items = rng.normal(size=(4, 8)), rng.normal(size=(20, 8))
    assert_all_best(search_top_k(users, items, k, search), users, items)


@both_searches
def test_every_score_negative(rng, search):
    users, items = rng.random((4, 8)), -rng.random((300, 8))
    assert_all_best(search_top_k(users, items, search=search), users, items)


@both_searches
@pytest.mark.parametrize(("count", "k"), [(20, 1), (20, 7), (20, 20), (5000, 300)])
def test_identical_items_come_in_row_order(search, count, k):
    assert search_top_k([[1.0, 2]], np.full((count, 2), 0.3), k, search)[0].tolist() == [list(range(k))]


@both_searches
def test_identical_users_with_different_exclusions(rng, search):
    users, items = np.ones((4, 8)), rng.normal(size=(3000, 8))
    top_rows = np.argsort(-items.sum(axis=1))
    seen = [top_rows[:5], np.tile(top_rows[3:40], 2), top_rows, []]
    assert_all_best(search_top_k(users, items, search=search, exclude=seen), users, items, seen=seen)


def test_a_user_with_100_000_exclusions_is_filled_at_no_cost_to_others(rng):
    users, items = generate_vectors(rng, 50, 8), generate_vectors(rng, 100_050, 8)
    seen = [np.argsort(-items @ users[0])[:100_000], *[[]] * 49]
    searcher, plan = Searcher(ArrayIndex.build(items).packed_index), Plan(10, probes=4)
    result, baseline = (
        searcher.search(QueryBatch(users, make_ragged_array(seen)), plan),
        searcher.search(QueryBatch(users), plan),
    )
    assert_best(result.rows[0], result.scores[0], users[0], items, seen=seen[0])
    np.testing.assert_array_equal(result.work[1:], baseline.work[1:])


@pytest.mark.parametrize("plan", [Plan.exact(10), Plan(10, probes=1, shrink=0.1)])
@pytest.mark.parametrize("count", [30, 3000])
def test_a_filter_that_leaves_ten_far_items(rng, plan, count):
    items, user = rng.normal(size=(count, 8)), np.ones((1, 8))
    worst = np.argsort(items.sum(axis=1))[:10]
    tags = make_ragged_array([[7] if row in worst else [] for row in range(count)])
    searcher = Searcher(pack_index(items), matches=[Match(tags)])
    assert (
        searcher.search(QueryBatch(user, values=(make_ragged_array([[7]]),)), plan).rows[0].tolist()
        == worst[::-1].tolist()
    )


@pytest.mark.parametrize("noise", [0, 1e-6])
def test_near_duplicate_items_have_bounded_buckets_and_meet_recall(rng, noise):
    items, users = generate_vectors(rng, 8000, 12), generate_vectors(rng, 1500, 12)
    items[800:] = 2 * items[0] + noise * rng.normal(size=(7200, 12))
    index = ArrayIndex.build(items)
    sizes = index.packed_index.bucket_stats.sizes
    assert sizes.sum() == len(items)
    assert sizes.max() <= index.model.bucket_size
    rows, _ = index.search(users[1000:], index.plan(users[:1000], recall=0.95, search="buckets"))
    assert compute_true_recall(rows, users[1000:], items) >= 0.95


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_one_item_a_thousand_times_longer(rng, scale):
    users, items = (generate_vectors(rng, count, 16) * np.float32(scale) for count in (20, 4000))
    items[7] *= 1000
    assert_all_best(search_top_k(users, items), users, items)


def test_euclidean_clusters_far_from_the_origin_and_each_other(rng):
    centres = 1e9 + 1e7 * rng.normal(size=(5, 6))
    users, items = (
        centres[rng.integers(5, size=count)] + rng.normal(size=(count, 6)) for count in (20, 4000)
    )
    assert_all_best(search_top_k(users, items, metric="euclidean"), users, items, "euclidean")


@pytest.mark.parametrize(
    ("metric", "lists"),
    [("dot", [[0, 1], [-1, -1]]), ("cosine", [[1, -1], [-1, -1]]), ("euclidean", [[0, 1], [0, 1]])],
)
def test_zero_items_and_zero_users(metric, lists):
    assert search_top_k([[1, 0], [0, 0]], [[0, 0], [-1, 0]], 2, metric=metric)[0].tolist() == lists


@pytest.mark.parametrize("metric", ["dot", "cosine", "euclidean"])
def test_search_handles_all_zero_items(metric):
    users, items = np.eye(3), np.zeros((2500, 3))
    assert_all_best(search_top_k(users, items, 2, "buckets", metric), users, items, metric)


def test_exclusions_as_a_sparse_matrix(rng):
    users, items, seen = rng.normal(size=(6, 4)), rng.normal(size=(50, 4)), rng.random((6, 50)) < 0.5
    result = search_top_k(users, items, exclude=sparse.csc_array(seen))
    assert_all_best(result, users, items, seen=[np.flatnonzero(row) for row in seen])


def test_build_copies_items():
    items = np.eye(2)
    index = ArrayIndex.build(items)
    items[:] = 0
    assert index.search([[0, 3]], Plan.exact(1))[1].tolist() == [[3]]


@pytest.mark.parametrize(
    ("users", "items", "options", "message"),
    [
        ([[1, 2]], [[1, 2], [np.nan, 0], [np.inf, 1]], {}, "2 of the items .* rows 1, 2"),
        ([[1e101, 2]], [[1, 2]], {}, "1 of the users"),
        ([[1, 2, 3]], [[1, 2]], {}, "dimension 3, but the items have 2"),
        ([1, 2], [[1, 2]], {}, "one row each"),
        ([[1, 2]], np.zeros((0, 2)), {}, "no items"),
        ([[1, 2]], np.zeros((1, 4097)), {}, "from 1 to 4,096"),
        ([[1, 2]], [[1, 2]], {"k": 10_001}, "from 1 to 10,000"),
        ([[1, 2]], [[1, 2]], {"metric": "l2"}, "dot, cosine, euclidean"),
        ([[1, 2]], [[1, 2]], {"exclude": [[], []]}, "1 users, but exclusions for 2"),
    ],
)
def test_invalid_input_is_rejected(users, items, options, message):
    with pytest.raises(InputError, match=message):
        search_top_k(users, items, **options)


def test_arrays_need_no_spark():
    code = "import sys, shortlist; shortlist.ArrayIndex.build([[1.0]]); print('pyspark' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.fixture(scope="module")
def dataset():
    """Items, users, their index, and its plan."""
    rng = np.random.default_rng(1)
    items, users = generate_vectors(rng, 6000, 12), generate_vectors(rng, 5000, 12)
    index = ArrayIndex.build(items, users=users)
    return items, users, index, index.plan(users, recall=0.9, search="buckets")


def test_automatic_plan_is_independent_of_thread_count(dataset):
    items, users, index, _ = dataset
    seen = np.argsort(-users @ items[:500].T)[:, :3]
    result = index.search(users, k=5, recall=0.95, exclude=seen)
    assert compute_true_recall(result[0][:1000], users[:1000], items, seen=seen) >= 0.95
    threaded = ArrayIndex.build(items, users=users, threads=3)
    np.testing.assert_array_equal(threaded.search(users, k=5, recall=0.95, exclude=seen, threads=3), result)


def test_no_users_give_no_lists(dataset):
    assert dataset[2].search(np.zeros((0, 12)), threads=2)[0].shape == (0, 10)


def test_only_an_exact_plan_serves_another_index(dataset):
    items, users, index, plan = dataset
    other = ArrayIndex.build(items[::-1])
    with pytest.raises(InputError, match="another index"):
        other.search(users, plan)
    assert_all_best(other.search(users[:9], index.plan(users, recall=1)), users[:9], items[::-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": 10}, "write k=10"),
        ({"plan": Plan.exact(3), "k": 3}, "either the plan"),
        ({"threads": 0}, "threads must be"),
        ({"k": 0}, "k must be"),
        ({"recall": "high"}, "recall must be"),
        ({"exclude": [1]}, "exclude must be"),
    ],
)
def test_invalid_search_options_are_rejected(dataset, options, message):
    with pytest.raises(InputError, match=message):
        dataset[2].search(dataset[1][:1], **options)


@pytest.mark.parametrize("metric", ["dot", "cosine", "euclidean"])
def test_loaded_index_accepts_plans_of_saved_index(dataset, metric, tmp_path):
    items, users = dataset[0].copy(), dataset[1][:1000]
    items[::50] = 0
    index = ArrayIndex.build(items, metric=metric, users=users, total_users=10**5)
    plan = index.plan(users, recall=0.8, search="buckets")
    index.save(tmp_path / "index")
    loaded = ArrayIndex.load(str(tmp_path / "index"), threads=2)
    np.testing.assert_array_equal(loaded.search(users, plan), index.search(users, plan))
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


def test_load_rejects_corrupt_file_or_gives_correct_results(rng, tmp_path):
    path, items = tmp_path / "index", rng.normal(size=(40, 3))
    ArrayIndex.build(items).save(path)
    original = path.read_bytes()
    for damaged in (b"", b"text", original[:-1], original[: len(original) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            ArrayIndex.load(path)
    for offset in range(0, len(original), 37):
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 0x10]) + original[offset + 1 :])
        with suppress(InputError):  # Some bytes of a ZIP file, such as dates, mean nothing.
            assert_all_best(ArrayIndex.load(path).search(items[:1], Plan.exact(40)), items[:1], items)
    with pytest.raises(InputError, match="No such file"):
        ArrayIndex.load(tmp_path / "missing")


def test_a_failed_save_leaves_the_earlier_file(dataset, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "index").write_text("earlier")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        dataset[2].save(tmp_path / "index")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.ndarray.tolist,
        list,
        pd.DataFrame,
        sparse.coo_array,
        lambda mask: [set(np.flatnonzero(row)) for row in mask],
        lambda mask: sparse.csr_array((mask.ravel(), np.indices(mask.shape).reshape(2, -1))),  # Stores False.
    ],
)
def test_search_applies_exclusion_mask(rng, convert):
    users = rng.normal(size=(6, 4))
    items = rng.normal(size=(30, 4))
    mask = rng.random((6, 30)) < 0.5
    expected = np.argsort(np.where(mask, np.inf, -users @ items.T))[:, :5]
    rows, _ = ArrayIndex.build(items).search(users, k=5, exclude=convert(mask))
    np.testing.assert_array_equal(rows, expected)


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        ([[0.5]], "row of float64"),
        (np.ones((1, 4)), "row of float64"),
        ([["1"]], "exclude must be"),
        ([[4]], "index 4, outside"),
        ([[-1]], "index -1, outside"),
        (sparse.csr_array([[0, 0, 0, 0, 1]]), "index 4, outside"),
        (np.ones((1, 3), bool), "each of the 4 items"),
        (np.array([[0, 0, 1, 1]]), r"astype\(bool\)"),
    ],
)
def test_search_rejects_invalid_exclusions(exclude, message):
    with pytest.raises(InputError, match=message):
        ArrayIndex.build(np.eye(4)).search(np.ones((1, 4)), exclude=exclude)


def read_partitioner_arrays(path):
    with np.load(path) as archive:
        return dict(np.load(io.BytesIO(archive["partitioner"].tobytes())))


@pytest.mark.parametrize("buckets", ["cells", "pca-tree", "signrff", "signrp", "sqrff", "klsh"])
def test_format_1_file_is_loaded_and_saved_unchanged(rng, tmp_path, buckets):
    """The fixtures were saved by commit 71af3b6. Never regenerate them."""
    path = Path(__file__).parent / "data/array-index-format-1" / f"{buckets}.index"
    index = ArrayIndex.load(path)
    users = rng.normal(size=(10, 4))
    with np.load(path) as archive:
        expected = np.argsort(-users @ archive["items"].T)[:, :5]
    np.testing.assert_array_equal(index.search(users, k=5, recall=1)[0], expected)

    index.save(tmp_path / "copy")
    np.testing.assert_equal(read_partitioner_arrays(tmp_path / "copy"), read_partitioner_arrays(path))
