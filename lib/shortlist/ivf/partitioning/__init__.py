"""Assigns items to buckets. The entry points are `Partitioner`, and `build.fit_and_assign` for arrays.

Items are split by norm into `bands`, then within each band into k-means `cells` (or `pca_tree` leaves), then
by hash code prefix until no bucket exceeds its size limit. `prefixes` packs all three into one sortable key.

To fit, `sample` projects the sampled items, `budget` sets the cell counts, and `cell_selection` compares
layouts by the search cost that `trial` measures.
"""
