"""Just-in-time compilation with Numba.

`compiler` defines the decorators `kernel`, `inner` and `outlined`. `backend` generates machine code for the
target that `cpu` detects, `cache` stores it on disk, and `loader` makes it callable.
"""
