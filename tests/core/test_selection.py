"""Top-k selection agrees with sorting, with ties and with counts near the SIMD block sizes."""

import numpy as np
import pytest

from core.checks import pack_index
from shortlist.ivf.search.queries import EncodedQueries
from shortlist.ivf.search.request import Plan
from shortlist.ivf.search.router import Router
from shortlist.kernels.jit.compiler import kernel
from shortlist.kernels.selection import estimate_top_k_threshold
from shortlist.kernels.topk.routing import PROBE_PASSES

estimate_threshold = kernel(
    lambda values, count, k, scratch: estimate_top_k_threshold(values, count, k, scratch)
)


@pytest.mark.parametrize("distinct_count", [2, 20, 10**6])
def test_estimated_threshold_selects_top_k_and_few_others(distinct_count):
    rng = np.random.default_rng(0)
    ratios = []
    for count in (1, 31, 32, 33, 64, 65, 97, 500, 3000):
        for k in (k for k in (1, 10, 13, 40, 300) if k <= count):
            values = np.append(rng.integers(distinct_count, size=count), np.full(64, 1e9)).astype(np.float32)
            threshold = estimate_threshold(values, count, k, np.empty_like(values))
            selected_count = np.sum(values[:count] >= threshold)
            assert selected_count >= k
            ratios.append(selected_count / k)
    assert distinct_count < 10**6 or np.mean(ratios) < 1.3


@pytest.mark.parametrize("distinct_count", [3, 400], ids=["tied", "distinct"])
@pytest.mark.parametrize("probe_count", [1, 7, 60, 150, 400, 500])
def test_probes_are_top_ranked_buckets_with_best_first(distinct_count, probe_count):
    rng = np.random.default_rng(0)
    items = rng.normal(size=(distinct_count, 8))[np.arange(400) % distinct_count].repeat(32, axis=0)
    index = pack_index(items, buckets=np.arange(len(items)) // 32)
    router = Router(index.space, index.bucket_stats)
    plan = Plan(10, probe_count)
    queries = EncodedQueries(index.space, rng.normal(size=(20, 8)))
    spans = router.make_full_span(20)
    probed_buckets = router.select_probes(queries, plan, spans) // PROBE_PASSES
    bucket_ranks = router.rank_buckets(queries, plan, spans, np.tile(router.labels, (20, 1)))
    for ranks, buckets in zip(bucket_ranks, probed_buckets, strict=True):
        assert len(set(buckets)) == min(probe_count, 400)
        assert sorted(ranks[buckets]) == sorted(ranks)[:probe_count]
        assert ranks[buckets[0]] == ranks.min()
