"""SIMD intrinsics in LLVM IR, which kernels call as functions.

`scoring` is the int8 loop over tiles, around one CPU-specific instruction from `primitives`. `operations` has
the float operations, and `builder` the helpers that emit the IR.
"""
