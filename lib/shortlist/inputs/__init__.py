"""Opens input tables, selects their columns, and validates their ids and vectors.

- `tables`: `open_table` pins a table's files or version, and `apply_row_conditions` filters its rows.
- `embeddings`: `open_embeddings` returns the `EmbeddingTable` of the users or the items.
- `interactions`: `open_interaction_table` returns a table of (user, item) pairs, such as exclusions.
- `columns`, `vector_columns`: select the id columns and the vector columns.
- `id_columns`, `id_conversion`, `id_spelling`: convert one table's ids to those of another.
- `vectors`, `validation`: decode a batch of vectors, and count its invalid rows. They run in tasks.
"""
