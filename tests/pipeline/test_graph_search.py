"""The graph search under the byte primitives of other CPUs, which are emulated."""

import importlib.util
import sys
from dataclasses import replace

import numpy as np
import pytest

from core.emulation import emulate_primitive
from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.self_join.graph import GraphBuilder
from shortlist.kernels import graph_search
from shortlist.kernels.simd.builder import I32, Vector
from shortlist.kernels.simd.primitives import PRIMITIVES, remove_bias


def emulate_sdot(builder, sums, items, user):
    product_type = Vector(I32, items.type.count)
    products = builder.mul(*(builder.sext(row, product_type) for row in (remove_bias(builder, items), user)))
    for offset in range(4):
        sums = builder.add(sums, builder.shuffle(products, range(offset, items.type.count, 4)))
    return sums


@pytest.mark.integration
@pytest.mark.parametrize(
    "primitive",
    [
        emulate_primitive(PRIMITIVES["avx512-vnni"]),
        emulate_primitive(PRIMITIVES["avx512"]),
        replace(PRIMITIVES["arm-dot"], accumulate=emulate_sdot),
        PRIMITIVES["portable"],
    ],
    ids=lambda primitive: primitive.name,
)
def test_scores_equal_the_distances_between_quantised_points(monkeypatch, rng, primitive):
    """The 80 dimensions end inside a cache line. A copy of the module outside the package is not cached."""
    spec = importlib.util.spec_from_file_location("graph_search_copy", graph_search.__file__)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    module.PRIMITIVE = primitive
    vectors = rng.normal(size=(40, 80))
    index = PackedIndex.pack(VectorSpace.fit(vectors, "cosine"), vectors, np.zeros(40, np.int64))
    points, neighbours, _ = GraphBuilder(index, degree=16, threads=1).build_graph(probes=1)
    scratch = module.SearchScratch.allocate(points)
    counts = np.zeros(1, np.int64)

    module.search_graph(
        points, neighbours, np.array([0]), 10, 2.0, scratch, np.zeros((1, 40), np.int32), counts
    )

    assert counts[0] == 40
    quantised = points.codes.view(np.int8)[:, :80] * points.steps[:, None]
    expected = -np.square(quantised[scratch.queue[1:40]] - quantised[0]).sum(axis=1)
    np.testing.assert_allclose(scratch.scores[1:40], expected, rtol=1e-5)
