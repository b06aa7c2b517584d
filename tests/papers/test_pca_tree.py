import numpy as np
import pytest

from shortlist.ivf.partitioning.pca_tree import PcaTree


def draw_points(count, dimension):
    """Off-centre points, whose principal axes are well separated and not the coordinate axes."""
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(dimension, dimension))).Q
    return (rng.normal(size=(count, dimension)) * 0.6 ** np.arange(dimension) @ rotation + 3).astype(
        np.float32
    )


def split_at_medians(coordinates, rows, depth):
    """The paper's recursion: the leaves, as sets of rows."""
    if depth == 0:
        return {frozenset(rows)}
    ordered = rows[coordinates[rows, 0].argsort()]
    return set().union(
        *(split_at_medians(coordinates[:, 1:], half, depth - 1) for half in np.split(ordered, 2))
    )


def test_leaves_are_recursive_median_splits_along_the_principal_axes():
    points = draw_points(512, 6)
    centred = points - points.mean(axis=0, dtype=np.float64)
    rotated = centred @ np.linalg.svd(centred, full_matrices=False).Vh.T

    leaves = PcaTree.fit(points, 4).find_leaves(points)

    assert {frozenset(np.flatnonzero(leaves == leaf)) for leaf in range(16)} == split_at_medians(
        rotated, np.arange(512), 4
    )


@pytest.mark.parametrize(("count", "dimension", "depth"), [(1_001, 9, 5), (300, 2, 6), (7, 3, 0), (3, 3, 4)])
def test_leaves_are_balanced_at_any_depth(count, dimension, depth):
    points = draw_points(count, dimension)
    sizes = np.bincount(PcaTree.fit(points, depth).find_leaves(points), minlength=2**depth)
    assert len(sizes) == 2**depth
    assert sizes.max() - sizes.min() <= 1


def test_boosting_adds_the_leaves_at_hamming_distance_one():
    points = draw_points(200, 6)
    tree = PcaTree.fit(points, 5)
    for query_leaf, probes in zip(tree.find_leaves(points), tree.find_boosted_leaves(points), strict=True):
        assert probes[0] == query_leaf
        assert sorted(probes[1:]) == [leaf for leaf in range(32) if (leaf ^ query_leaf).bit_count() == 1]
