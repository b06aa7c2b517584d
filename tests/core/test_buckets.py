import numpy as np
import pytest

from core.checks import assert_best
from pipeline.oracle import generate_vectors
from shortlist import ArrayIndex
from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.partitioning.build import fit_and_assign
from shortlist.ivf.partitioning.partitioner import BUCKETS, Partitioner
from shortlist.ivf.partitioning.prefixes import CELL_SHIFT, assign_bucket_labels
from shortlist.kernels.clustering import QuantisedCentroids, quantise_points
from shortlist.kernels.projection import multiply_matrices
from shortlist.limits import METRICS


@pytest.fixture(scope="module")
def items():
    return generate_vectors(np.random.default_rng(0), 6000, 9)


def test_a_bucket_is_the_shortest_prefix_that_is_small_enough():
    rng = np.random.default_rng(0)
    keys = rng.integers(3, size=400) << CELL_SHIFT | (rng.random(400) ** 6 * 2**CELL_SHIFT).astype(np.int64)
    for key, label in zip(keys, assign_bucket_labels(keys, 20), strict=True):
        free = max(bits for bits in range(CELL_SHIFT + 1) if np.sum(keys >> bits == key >> bits) <= 20)
        assert label == key >> free << free


@pytest.mark.parametrize("buckets", BUCKETS)
@pytest.mark.parametrize("metric", METRICS)
def test_a_restored_model_encodes_identically_in_any_batches(items, metric, buckets):
    model, hashes = (
        Partitioner.fit(items, len(items), metric=metric, buckets=buckets, users=items[::-9]),
        np.arange(6000),
    )
    restored = Partitioner.from_bytes(model.to_bytes())

    def encode_rows(partitioner, rows):
        bands = partitioner.assign_bands(items[rows])
        augmented = partitioner.augment_items(items[rows], bands)
        return (
            augmented,
            partitioner.compute_codes(augmented, bands),
            partitioner.compute_keys(items[rows], rows),
        )

    pieces = [encode_rows(restored, rows) for rows in np.split(hashes, [1, 8, 500])]
    for original, parts in zip(encode_rows(model, hashes), zip(*pieces, strict=True), strict=True):
        np.testing.assert_array_equal(np.concatenate(parts), original)


def test_each_band_has_its_longest_items_phi(items):
    model = Partitioner.fit(items[:2000], len(items), metric="dot")
    model = model.with_max_norms(model.compute_band_max_norms(items))
    bands, squares = model.assign_bands(items), (items.astype(float) ** 2).sum(axis=1)
    assert bands.max() > 1
    np.testing.assert_allclose(
        model.phi_squared, [squares[bands == band].max() for band in range(bands.max() + 1)]
    )


def test_cells_are_chosen_only_if_they_reduce_work():
    rng = np.random.default_rng(0)
    clustered = rng.normal(size=(300, 32))[rng.integers(300, size=30_000)] + 0.4 * rng.normal(
        size=(30_000, 32)
    )
    assert Partitioner.fit(clustered, len(clustered), metric="cosine").buckets == "cells"
    noise = rng.normal(size=(8500, 200))
    assert Partitioner.fit(noise[:8000], 8000, metric="cosine", users=noise[8000:]).buckets == "signrff"


def test_fitting_is_bounded_for_a_hundred_million_items():
    assert Partitioner.get_sample_size(100_000_000, 128) * 128 * 4 <= 256 << 20


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 3, 5), (200, 65, 33)])
def test_projection(shape):
    rng = np.random.default_rng(0)
    vectors, weights = rng.normal(size=shape[:2]), rng.normal(size=shape[1:])
    np.testing.assert_allclose(multiply_matrices(vectors, weights), vectors @ weights, atol=1e-4)


def test_bands_are_dropped_where_each_would_have_too_few_cells_for_the_clusters():
    rng = np.random.default_rng(0)
    items = rng.normal(size=(500, 96))[rng.integers(500, size=60_000)] + rng.normal(size=(60_000, 96))
    items *= rng.lognormal(sigma=0.2, size=(60_000, 1))
    model = Partitioner.fit(items, len(items), metric="dot")
    assert (model.buckets, len(model.band_min_norms)) == ("cells", 0)
    assert model.phi_squared == pytest.approx([(items**2).sum(axis=1).max()])


@pytest.mark.parametrize("total_users", [None, 300, 10**6])
@pytest.mark.parametrize("metric", METRICS)
def test_a_build_depends_on_neither_threads_nor_the_order_of_rows(metric, total_users):
    rng = np.random.default_rng(0)
    items, hashes = generate_vectors(rng, 20_000, 24), rng.integers(-(2**63), 2**63, 20_000)
    items[:300] = items[300]
    options = {"metric": metric, "users": generate_vectors(rng, 400, 24), "total_users": total_users}
    builds = []
    for threads, order in ((1, np.arange(len(items))), (3, rng.permutation(len(items)))):
        model, labels = fit_and_assign(items[order], hashes[order], threads=threads, **options)
        packed = PackedIndex.pack(model.space, items[order], labels, keys=order, threads=threads).arrays
        builds.append(
            (labels[np.argsort(order)], packed.buckets, packed.centroids, packed.tiles, packed.keys)
        )
    np.testing.assert_equal(*builds)


def test_a_build_in_batches_gives_the_labels_of_a_build_in_memory():
    rng = np.random.default_rng(0)
    items, hashes = generate_vectors(rng, 60_000, 8), rng.integers(-(2**63), 2**63, 60_000)
    sample = items[np.argsort(hashes)[: Partitioner.get_sample_size(*items.shape)]]
    model, batches = (
        Partitioner.fit(sample, len(items), metric="dot"),
        np.array_split(np.arange(len(items)), 7),
    )
    model = model.with_max_norms(
        np.max([model.compute_band_max_norms(items[rows]) for rows in batches], axis=0)
    )
    keys = np.concatenate([model.compute_keys(items[rows], hashes[rows]) for rows in batches])
    np.testing.assert_array_equal(keys, model.compute_keys(items, hashes))
    np.testing.assert_array_equal(
        assign_bucket_labels(keys, model.bucket_size), fit_and_assign(items, hashes, metric="dot")[1]
    )


def test_small_run_only_sorts_items_by_norm(items):
    model, labels = fit_and_assign(items, np.arange(len(items)), metric="dot", users=items, total_users=300)
    assert model.cells is None
    assert (np.diff(labels[np.argsort(-np.linalg.norm(items.astype(float), axis=1))]) >= 0).all()
    assert np.unique(labels, return_counts=True)[1].max() <= model.bucket_size


def test_single_run_index_skips_cells_for_low_norm_items_but_finds_them():
    rng = np.random.default_rng(0)
    items, users = rng.normal(size=(40_000, 16)), rng.normal(size=(400, 16))
    items[3000:] *= 0.1
    index = ArrayIndex.build(items, users=users, total_users=5000)
    counts = np.diff(index.model.cells.offsets)
    assert counts[0] > 1
    assert np.median(counts[index.model.assign_bands(items[3000:])]) == 1
    rows, scores = index.search(users[:1], recall=1, exclude=[range(3000)])
    assert_best(rows[0], scores[0], users[0], items, seen=range(3000))


@pytest.mark.parametrize(("count", "dimension"), [(2, 3), (33, 64), (700, 200)])
def test_quantised_assignment_is_near_optimal(count, dimension):
    rng = np.random.default_rng(0)
    space = VectorSpace.fit(np.eye(dimension), "cosine", transform=False)
    points, centres = (space.project_items(rng.normal(size=(rows, dimension))).rows for rows in (501, count))
    best = QuantisedCentroids(centres, space.word_count).assign_points(
        quantise_points(points, space.word_count)
    )
    products = points.astype(float) @ centres.T
    assert (products[np.arange(501), best] >= products.max(axis=1) - 0.02).all()
