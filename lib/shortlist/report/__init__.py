"""Self-contained HTML pages. The entry points are in `page`, for a run, and `hashes`, for a hash comparison.

layout        Sections, tables and charts, and their rendering through `layout.html`.
gates, lists  The run page's sections about the quality gate and about the lists.
"""
