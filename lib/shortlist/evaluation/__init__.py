"""Offline evaluation.

- `evaluate`: `compute_metrics` scores recommendations against held-out interactions or a baseline.
- `rankings`, `tasks`: read a table of recommendations, and sum the per-user metrics in tasks.
- `hash_comparison`: `compare_hash_families` implements the `compare-hashes` command.
"""
