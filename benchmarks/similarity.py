"""The similarity join of a set's items with themselves, by cosine, against Faiss and Spark's LSH.

Times are CPU seconds on one thread, from vectors in memory to pairs in memory, building included. Spark's are
wall-clock seconds in a running session. Recall is measured by brute force on sampled items.
"""

import argparse
import resource
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import shortlist
from shortlist.api.calls import CALLS
from shortlist.workflows.similarity import join_similar_rows

SAMPLE_ITEMS = 10_000
FAISS_TRAINING_ITEMS_PER_LIST = 20
FAISS_RUN_QUERIES = 200  # Consecutive queries in one timed run.
FAISS_TIMED_RUNS = 20
LSH_SETTINGS = ((2.0, 2), (2.0, 4), (1.0, 4), (1.0, 8))  # `bucketLength`, `numHashTables`.


def load_vectors(directory, item_count):
    vectors = np.load(directory / "items.npy", mmap_mode="r")
    rows = np.sort(np.random.default_rng(0).permutation(len(vectors))[:item_count])
    vectors = np.asarray(vectors[rows], np.float32)
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / np.maximum(norms, 1e-30))[norms[:, 0] > 0]


def add_near_duplicates(vectors):
    """Append a noisy copy of each unit vector, at a cosine of 0.9 to 0.995."""
    rng = np.random.default_rng(2)
    noise_scales = rng.uniform(0.1, 0.5, (len(vectors), 1)) / vectors.shape[1] ** 0.5
    copies = vectors + noise_scales * rng.normal(size=vectors.shape)
    return np.vstack([vectors, copies / np.linalg.norm(copies, axis=1, keepdims=True)], dtype=np.float32)


def make_table(vectors):
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    return pa.table({"id": np.arange(len(vectors)), "vector": column})


def encode_pairs(left, right):
    return np.minimum(left, right).astype(np.int64) << 32 | np.maximum(left, right)


class GroundTruth:
    """The pairs of sampled items. A margin omits pairs on which float32 and float64 could disagree."""

    def __init__(self, vectors, thresholds, sample_size):
        self.sample = np.random.default_rng(1).permutation(len(vectors))[:sample_size]
        parts = []
        for rows in np.array_split(self.sample, len(self.sample) // 250 + 1):
            scores = vectors[rows] @ vectors.T
            scores[np.arange(len(rows)), rows] = -1
            left, right = np.divmod(np.flatnonzero(scores >= min(thresholds)), len(vectors))
            parts.append((rows[left], right, scores[left, right]))
        self.left, self.right, self.scores = map(np.concatenate, zip(*parts, strict=True))

    def measure_recalls(self, threshold, found_keys):
        """The recall of all pairs, and that of the pairs of items with a single match."""
        is_pair = self.scores >= threshold + 1e-5
        left = self.left[is_pair]
        is_found = np.isin(encode_pairs(left, self.right[is_pair]), found_keys)
        return is_found.mean(), is_found[np.bincount(left)[left] == 1].mean()


def run_shortlist(vectors, threshold, **options):
    """The CPU seconds, the pairs' keys and the summary."""
    keywords = {"items": make_table(vectors), "metric": "cosine", "min_score": threshold, "threads": 1}
    start = time.process_time()
    result = CALLS["similarity_join"].run_workflow(join_similar_rows, keywords | options)
    pairs = result.rows.collect_in_order()[0]
    seconds = time.process_time() - start
    keys = encode_pairs(pairs["left_id"].to_numpy(), pairs["right_id"].to_numpy())
    return seconds, keys, result.get_summary()


def run_faiss(vectors, threshold, truth, factory, recall_targets):
    """Yield the seconds and the lowest `nprobe` for each pair of targets for `measure_recalls`.

    A pair is kept if either side finds it, and queries are sorted by list, so that they share the cache.
    Tuning is not timed, and quantised scores count as exact. The search time is extrapolated.
    """
    import faiss

    faiss.omp_set_num_threads(1)
    start = time.process_time()
    index = faiss.index_factory(vectors.shape[1], factory, faiss.METRIC_INNER_PRODUCT)
    index.cp.max_points_per_centroid = FAISS_TRAINING_ITEMS_PER_LIST
    index.cp.min_points_per_centroid = 1
    index.train(vectors)
    index.add(vectors)
    build_seconds = time.process_time() - start

    lists = [
        faiss.rev_swig_ptr(index.invlists.get_ids(n), index.invlists.list_size(n)) for n in range(index.nlist)
    ]
    runs = np.array_split(np.concatenate(lists), len(vectors) // FAISS_RUN_QUERIES + 1)
    queries = vectors[np.concatenate(runs[:: len(runs) // FAISS_TIMED_RUNS + 1])]
    is_pair = truth.scores >= threshold + 1e-5
    pairs = np.stack([truth.left[is_pair], truth.right[is_pair]])
    centroids = index.quantizer.reconstruct_n(0, index.nlist)
    ranks = []
    for block in np.array_split(pairs, pairs.shape[1] // 5_000 + 1, axis=1):
        scores = vectors[block] @ centroids.T  # (2, pairs, lists)
        other_lists = scores.argmax(axis=2)[::-1, :, None]
        ranks.append((scores > np.take_along_axis(scores, other_lists, axis=2)).sum(axis=2).min(axis=0))
    ranks = np.concatenate(ranks)
    groups = ranks, ranks[np.bincount(pairs[0])[pairs[0]] == 1]
    for targets in recall_targets:
        index.nprobe = 1 + int(max(map(partial(np.quantile, method="inverted_cdf"), groups, targets)))
        start = time.process_time()
        index.range_search(queries, threshold)
        yield build_seconds + (time.process_time() - start) * len(vectors) / len(queries), index.nprobe


def compare_on_spark(vectors, threshold, truth):
    from pyspark.ml.feature import BucketedRandomProjectionLSH
    from pyspark.ml.functions import array_to_vector
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.master("local[2]").config("spark.sql.shuffle.partitions", 4).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    items = spark.createDataFrame(
        make_table(vectors).cast(pa.schema({"id": pa.int64(), "vector": pa.list_(pa.float32())}))
    )
    items = items.repartition(2).cache()

    def join_by_shortlist(rows):
        return shortlist.similarity_join(rows, metric="cosine", min_score=threshold).select(
            "left_id", "right_id"
        )

    def join_by_lsh(rows, bucket_length, table_count):
        rows = rows.select("id", array_to_vector("vector").alias("vector"))
        lsh = BucketedRandomProjectionLSH(
            inputCol="vector",
            outputCol="hashes",
            bucketLength=bucket_length,
            numHashTables=table_count,
            seed=0,
        )
        pairs = lsh.fit(rows).approxSimilarityJoin(rows, rows, (2 - 2 * threshold) ** 0.5)
        return pairs.where("datasetA.id < datasetB.id").select("datasetA.id", "datasetB.id")

    def measure_join(name, join, *settings):
        join(items.where("id < 200"), *settings).collect()  # Starts the workers, and warms the JVM.
        start = time.perf_counter()
        keys = encode_pairs(*np.array(join(items, *settings).collect()).T)
        recall = truth.measure_recalls(threshold, keys)[0]
        print(f"{name} {settings}: {time.perf_counter() - start:.1f} s, recall {recall:.4f}", flush=True)
        return recall

    measure_join("Shortlist", join_by_shortlist)
    for settings in LSH_SETTINGS:
        if measure_join("LSH", join_by_lsh, *settings) >= 0.99:
            break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the data sets")
    parser.add_argument("--set", default="wordnet-minilm")
    parser.add_argument("--items", type=int, help="join a random subset of this size")
    parser.add_argument("--duplicates", action="store_true", help="add a near duplicate of each item")
    parser.add_argument("--thresholds", type=float, nargs="+", default=[0.7, 0.8, 0.9])
    parser.add_argument("--buckets", nargs="+", default=["auto"])
    parser.add_argument("--faiss", nargs="*", default=[], help="index factory strings, such as IVF1024,Flat")
    parser.add_argument("--sample", type=int, default=SAMPLE_ITEMS, help="items on which recall is measured")
    parser.add_argument(
        "--spark", action="store_true", help="compare with Spark's LSH; use 5,000 items or so"
    )
    arguments = parser.parse_args()
    vectors = load_vectors(arguments.data / arguments.set, arguments.items)
    if arguments.duplicates:
        vectors = add_near_duplicates(vectors)
    truth = GroundTruth(vectors, arguments.thresholds, arguments.sample)
    if arguments.spark:
        compare_on_spark(vectors, arguments.thresholds[0], truth)
        return
    run_shortlist(vectors[:5_000], 0.9)  # Loads the kernels.
    for threshold in arguments.thresholds:
        for buckets in arguments.buckets:
            seconds, keys, summary = run_shortlist(vectors, threshold, buckets=buckets)
            recall, single_recall = truth.measure_recalls(threshold, keys)
            peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            print(
                f"{arguments.set} × {len(vectors):,} at {threshold}, {buckets} ({summary['buckets']}): "
                f"{seconds:.1f} s, peak {peak_megabytes:,} MB, {len(keys):,} pairs (estimate "
                f"{summary['pairs_estimated']:,}), recall {recall:.4f}, single match {single_recall:.4f}, "
                f"work {summary['work']:,.0f}. {summary['search_reason']} {summary['stages']}",
                flush=True,
            )
        targets = {"equal recall": (recall, single_recall), "recall 0.99": (0.99, 0.99)}
        for factory in arguments.faiss:
            timings = run_faiss(vectors, threshold, truth, factory, targets.values())
            for name, (faiss_seconds, probes) in zip(targets, timings, strict=True):
                print(
                    f"  Faiss {factory} at {name}, nprobe {probes}: {faiss_seconds:.1f} s, "
                    f"{faiss_seconds / seconds:.1f}×",
                    flush=True,
                )


if __name__ == "__main__":
    main()
