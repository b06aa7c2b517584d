"""Every family, and the PCA-tree, inside a whole index."""

import numpy as np
import pytest

from shortlist.array_index import ArrayIndex
from shortlist.errors import InputError
from shortlist.hashing import FAMILIES
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.ivf.search.request import Plan

RNG = np.random.default_rng(0)
TOPICS = RNG.normal(size=(12, 16))
ITEMS, USERS = (
    (TOPICS[RNG.integers(12, size=n)] + RNG.normal(0, 0.6, (n, 16))) * RNG.lognormal(0, 0.2, (n, 1))
    for n in (4_000, 2_000)
)
SAMPLE, TEST_USERS = USERS[:1_500], USERS[1_500:]
TRUTH = (-TEST_USERS @ ITEMS.T).argsort(axis=1)[:, :10]


@pytest.mark.parametrize(
    ("buckets", "routing"),
    [*((buckets, "summaries") for buckets in (*FAMILIES, "pca-tree")), ("pca-tree", "boosting")],
)
def test_the_recall_target_is_met_on_unseen_users(buckets, routing):
    index = ArrayIndex.build(ITEMS, users=SAMPLE, buckets=buckets)
    planned = index.explain(SAMPLE, k=10, recall=0.9, search="buckets", routing=routing)

    rows, _ = index.search(TEST_USERS, planned.plan)

    assert index.model.buckets == buckets
    assert planned.scanned_fraction < 0.5
    assert 0.89 < (rows[:, :, None] == TRUTH[:, None]).any(axis=2).mean() < 1


@pytest.mark.parametrize("buckets", [*FAMILIES, "pca-tree"])
def test_a_saved_model_gives_the_same_codes_and_keys(buckets):
    # Enough bits that some are within rounding of a boundary.
    model = Partitioner.fit(ITEMS, len(ITEMS), metric="dot", buckets=buckets, bits=2048, gamma=0.33)
    restored = Partitioner.from_bytes(model.to_bytes())

    def encode_items(partitioner):
        bands = partitioner.assign_bands(ITEMS)
        codes = partitioner.compute_codes(partitioner.augment_items(ITEMS, bands), bands)
        return codes, partitioner.compute_keys(ITEMS, np.arange(len(ITEMS)))

    np.testing.assert_equal(encode_items(restored), encode_items(model))


def test_boosting_scans_the_leaves_that_the_paper_scans():
    index = ArrayIndex.build(ITEMS, buckets="pca-tree")
    tree = index.model.tree
    squares = (ITEMS**2).sum(axis=1)
    leaves = tree.find_leaves(
        np.column_stack([np.sqrt(squares.max() - squares), ITEMS]) / squares.max() ** 0.5
    )
    query_leaves = tree.find_leaves(
        np.pad(TEST_USERS / np.linalg.norm(TEST_USERS, axis=1, keepdims=True), ((0, 0), (1, 0)))
    )
    scanned = np.bitwise_count(query_leaves[:, None] ^ leaves) <= 1

    rows, _ = index.search(
        TEST_USERS, Plan(10, probes=tree.depth + 1, probe_override=index.model.make_boosting_override())
    )

    np.testing.assert_array_equal(
        rows, np.where(scanned, -TEST_USERS @ ITEMS.T, np.inf).argsort(axis=1)[:, :10]
    )


def test_boosting_needs_a_tree():
    with pytest.raises(InputError, match="pca-tree"):
        ArrayIndex.build(ITEMS[:100], buckets="signrff").plan(SAMPLE, routing="boosting")


def test_gamma_is_chosen_from_the_data_unless_given():
    def fit_gamma(items, **options):
        return Partitioner.fit(items, len(items), metric="cosine", buckets="signrff", **options).gamma

    assert fit_gamma(np.random.default_rng(0).normal(size=(500, 200))) < 1.2
    assert fit_gamma(ITEMS) > 2
    assert fit_gamma(ITEMS, gamma=0.7) == 0.7
