"""Benchmarks, each run as ``python -m benchmarks.NAME`` from the checkout. See README.md here."""
