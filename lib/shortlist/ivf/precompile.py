"""Compiling every kernel ahead of its first use."""

from pathlib import Path

import numpy as np

from shortlist.errors import InputError
from shortlist.ivf.index.packed_index import PackedIndex
from shortlist.ivf.index.space import VectorSpace
from shortlist.ivf.search.request import Match, Plan, QueryBatch, RaggedArray
from shortlist.ivf.search.searcher import Searcher
from shortlist.ivf.self_join.graph import GraphBuilder
from shortlist.ivf.self_join.searcher import GraphSearcher
from shortlist.ivf.tuning.planner import plan_search
from shortlist.kernels.allocation import compile_allocation_kernels
from shortlist.kernels.clustering import QuantisedCentroids, quantise_points, sum_clusters
from shortlist.kernels.grouping import compile_grouping_kernels
from shortlist.kernels.jit.cache import export_kernels, find_writable_directory
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.signs import compute_cosine_signs
from shortlist.kernels.topk.sets import KeyIndex
from shortlist.kernels.xxhash import hash_strings


def precompile_kernels(directory: Path | None = None) -> Path:
    """Compile every kernel for this CPU into `directory`, by default the cache directory, and return it.

    A process looks for a kernel in the installation's `PRECOMPILED_DIRECTORY`, and then in the cache. Either
    may be read-only. One directory can hold the kernels of several CPU types.
    """
    if (directory := directory or find_writable_directory()) is None:
        raise InputError("No directory for compiled kernels is writable. Set NUMBA_CACHE_DIR to one that is.")
    _run_search_kernels()
    compile_grouping_kernels()
    compile_allocation_kernels()
    sparse_keys = np.array([0, 1 << 40])
    for keys in (sparse_keys, np.arange(2)):
        KeyIndex(keys).find(keys)
    hash_strings(as_readonly_array(np.zeros(0, np.uint8)), np.zeros(0, np.int64), np.zeros(0, np.uint64))
    try:
        export_kernels(directory)
    except OSError as error:
        raise InputError(f"Cannot write compiled kernels to {directory}: {error.strerror}.") from error
    return directory


def _run_search_kernels() -> None:
    """A kernel has one signature for every input type and metric, so one small job compiles them all."""
    count = 512
    rows = np.arange(count)
    vectors = np.random.default_rng(0).standard_normal((count, 16), np.float32)
    sum_clusters(vectors, QuantisedCentroids(vectors[:2], 4).assign_points(quantise_points(vectors, 4)), 2)
    compute_cosine_signs(vectors, vectors[0])

    index = PackedIndex.pack(VectorSpace.fit(vectors, "dot", vectors), vectors, rows // 64)
    searcher = Searcher(index)
    identity_lists = RaggedArray(np.arange(count + 1), rows)
    graph = GraphBuilder(index, degree=16, threads=1).build_graph(probes=1)
    GraphSearcher(index, graph, slack=1.0).search(QueryBatch(vectors, identity_lists), Plan(1, probes=1))
    plan = plan_search(searcher, QueryBatch(vectors, identity_lists), k=1, recall=0.5, search="buckets").plan
    searcher.build_spilled_copy()
    searcher.search(QueryBatch(vectors), Plan(1, probes=1, screen=1.0))
    list(searcher.get_router(plan).find_reachable_buckets(vectors, np.zeros(count), Plan(1, probes=1)))
    searcher.search(QueryBatch(vectors, candidates=identity_lists), plan)
    Searcher(index, matches=[Match(identity_lists)]).search(
        QueryBatch(vectors, values=(identity_lists,)), plan
    )
