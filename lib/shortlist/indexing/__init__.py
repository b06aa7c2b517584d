"""Building, updating and storing the index of an item table.

Entry points: `item_table.read_item_table`, `build.build_index`, `update.update_index`, and `read_index` and
`stage_index_version` in `store`. The index itself is an `item_index.ItemIndex`.

Other modules: `versions` (the directory of versions), `placement` (broadcast or sharded), `vector_format`
(stored rows), `item_diff` (what an update can reuse), `histograms`, and the executor code in `item_decoder`,
`item_encoding` and `tasks`.
"""
