"""The in-memory index. `PackedIndex.pack` builds one from vectors and their bucket labels.

* `space`: `VectorSpace`, which reduces every metric to an inner product, with optional PCA and balancing.
* `packed_index`: `PackedIndex`, and the `BucketStats` that routing needs.
* `packing`: computes bucket statistics, and quantises residuals into tiles (see docs/architecture.md).
* `kmeans`: the k-means that partitioning and tuning share.
"""
