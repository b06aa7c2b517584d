"""What an index stores, and how it is updated."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from pipeline.oracle import (
    assert_same,
    compute_mean_recall,
    generate_vectors,
    get_lists_by_user,
    make_vector_table,
    search_brute_force,
)
from shortlist import Index, InputError


def read_stored_items(version):
    rows = pq.read_table(version / "items").sort_by("id")
    codes = np.unpackbits(np.frombuffer(b"".join(rows["code"].to_pylist()), np.uint8)).reshape(len(rows), -1)
    return rows, np.array(rows["augmented"].to_pylist()), codes


def test_stored_vectors_and_codes_follow_the_papers(frame, rng, tmp_path):
    vectors = generate_vectors(rng, 3_000, 9).astype(np.float64) * rng.lognormal(size=(3_000, 1))
    Index.build(frame(make_vector_table(range(3_000), vectors)), buckets="signrff", bits=32, gamma=1.5).save(
        tmp_path
    )
    rows, augmented, codes = read_stored_items(tmp_path / "v1")
    model = np.load(tmp_path / "v1/model.npz")
    assert rows.column_names == ["id", "augmented", "code", "bucket"]

    # The Xbox reduction, with φ the true maximum of each band: the top five bits of a bucket's label.
    bands, squares = rows["bucket"].to_numpy() >> 58, (vectors**2).sum(axis=1)
    phi_squared = np.array([squares[bands == band].max() for band in bands])
    assert len(set(bands)) > 1
    np.testing.assert_array_equal(augmented[:, 1:], vectors)
    np.testing.assert_allclose(augmented[:, 0], np.sqrt(phi_squared - squares), atol=1e-5)

    # SignRFF: sign(cos(w·x + τ)) on unit vectors, with w ~ N(0, γ²).
    features = np.cos(
        augmented / np.sqrt(phi_squared)[:, None] @ model["family.weights"] + model["family.phases"]
    )
    is_unambiguous = np.abs(features) > 1e-4
    np.testing.assert_array_equal(codes[is_unambiguous], (features >= 0)[is_unambiguous])
    assert model["family.weights"].std() == pytest.approx(1.5, rel=0.15)


def test_updated_index_gives_the_results_of_a_rebuilt_one(shortlist, session, frame, parquet, rng, tmp_path):
    vectors, index, summary = generate_vectors(rng, 3_100, 8), tmp_path / "index", tmp_path / "summary.json"
    old_items = parquet("yesterday", make_vector_table(range(3_000), vectors[:3_000]))
    assert not shortlist(
        "build-index", "--items", old_items, "--index", index, "--bits", 16, "--model-version", "a"
    ).status
    vectors[500:520] = generate_vectors(rng, 20, 8)
    vectors[3_050] *= 30  # Far longer than φ.
    new_items = make_vector_table(range(50, 3_100), vectors[50:])
    result = shortlist(
        "update-index", "--items", parquet("today", new_items), "--index", index, "--summary", summary
    )

    assert "100 added, 20 changed, 50 deleted. The fitted model was kept." in " ".join(result.out.split())
    assert {"model_version": "a", "index_version": 2}.items() <= json.loads(summary.read_text()).items()
    _, augmented, codes = read_stored_items(index / "v2")
    assert np.isfinite(augmented).all()
    assert (augmented[3_000, 0], codes.shape[1]) == (0, 16)

    users = make_vector_table(range(300), generate_vectors(rng, 300, 8))
    truth, updated = search_brute_force(users, new_items, 10), Index.load(session, index)
    exact = get_lists_by_user(updated.recommend(frame(users), recall=1))
    assert exact == get_lists_by_user(Index.build(frame(new_items)).recommend(frame(users), recall=1))
    assert_same(exact, truth)
    assert (
        compute_mean_recall(
            get_lists_by_user(updated.recommend(frame(users), recall=0.9, search="buckets")), truth
        )
        >= 0.9
    )
    assert repr(Index.load(session, index, version=1)).startswith("<Index of 3,000 items")


def test_drift_triggers_a_refit(frame, rng, tmp_path):
    def make_clusters(axes):
        centres = np.zeros((40, 32))
        centres[:, axes] = rng.normal(size=(40, 16))
        return frame(
            make_vector_table(
                range(6_000), centres[np.arange(6_000) % 40] + rng.normal(scale=0.1, size=(6_000, 32))
            )
        )

    old, moved = (
        Index.build(make_clusters(slice(16)), metric="cosine", buckets="cells"),
        make_clusters(slice(16, 32)),
    )
    for index in old, old.update(moved, max_drift=100), old.update(moved, max_drift=1.05):
        index.save(tmp_path)
    first, kept, refitted = (dict(np.load(tmp_path / f"v{number}/model.npz")) for number in (1, 2, 3))
    cells = [name for name in first if name.startswith("cells.")]
    assert all(np.array_equal(first[name], kept[name]) for name in cells)
    assert not all(np.array_equal(first[name], refitted[name]) for name in cells)


def test_mismatched_model_metric_or_format_is_rejected(session, frame, tmp_path):
    vectors = frame(make_vector_table([1, 2], np.eye(2)))
    Index.build(vectors, metric="cosine", model_version="monday").save(tmp_path)
    index = Index.load(session, tmp_path)

    with pytest.raises(InputError, match="for model version 'monday', but this run is for 'tuesday'"):
        index.recommend(vectors, model_version="tuesday")
    with pytest.raises(InputError, match="'monday', but this run is for 'tuesday'"):
        index.update(vectors, model_version="tuesday")
    with pytest.raises(InputError, match="built for the cosine metric, not dot"):
        index.similar_items(metric="dot")
    with pytest.raises(InputError, match="item table with `items`"):
        index.recommend(vectors, item_filter="id > 1")

    manifest = tmp_path / "v1/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="has format 99, and this Shortlist reads up to"):
        Index.load(session, tmp_path)


@pytest.mark.only("local")
@pytest.mark.parametrize("hash_options", [{"gamma": 40}, {"bits": 8}, {"seed": 3}])
def test_unchanged_catalogue_has_no_drift(shortlist, parquet, rng, tmp_path, hash_options):
    """With the same items and hash options, the reference fit equals the stored one."""
    items = parquet("items", make_vector_table(range(3_000), generate_vectors(rng, 3_000, 8)))
    paths = ["--items", items, "--index", tmp_path / "index"]
    flags = [f"--{name}={value}" for name, value in hash_options.items()]
    assert shortlist("build-index", *paths, "--buckets", "signrff", *flags).status == 0
    assert (
        shortlist("update-index", *paths, "--max-drift=1", f"--summary={tmp_path}/summary.json").status == 0
    )
    assert json.loads((tmp_path / "summary.json").read_text())["update"]["drift"] == pytest.approx(1)


@pytest.mark.only("local")
def test_backfill_version_neither_replaces_nor_prunes_the_default(shortlist, parquet, tmp_path):
    index = tmp_path / "index"
    users = make_vector_table([1], [[1.0, 0.0]])
    for item_id, tag in enumerate(["scheduled__1", "scheduled__2", "backfill__1", "backfill__2"]):
        items = parquet(tag, make_vector_table([item_id], [[1.0, 0.0]]))
        options = ["--index", index, "--index-tag", tag, "--keep-versions", 1]
        assert shortlist("build-index", "--items", items, *options).status == 0

    assert sorted(path.name for path in index.glob("v*")) == ["v2", "v4"]
    assert get_lists_by_user(Index.load(None, index).recommend(users)) == {1: [(1, 1.0)]}
    assert get_lists_by_user(Index.load(None, index, version=4).recommend(users)) == {1: [(3, 1.0)]}
