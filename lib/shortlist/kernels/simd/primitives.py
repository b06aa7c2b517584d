"""The two CPU-specific operations: a dot product of four pairs of bytes, and a lookup in a 16-byte table.

Every primitive reads the same bytes and gives the same sums. `scoring` and `screening` emit the loops.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

from shortlist.errors import InputError
from shortlist.kernels.jit.cpu import get_cpu_features
from shortlist.kernels.simd.builder import I32, Value, VectorBuilder


def _emit_pshufb(builder: VectorBuilder, table: Value, indices: Value) -> Value:
    name = {32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}[table.type.count]
    return builder.call_intrinsic(name, table.type, table, indices)


def _emit_tbl(builder: VectorBuilder, table: Value, indices: Value) -> Value:
    return builder.call_intrinsic("llvm.aarch64.neon.tbl1.v16i8", table.type, table, indices)


def emit_portable_lookup(builder: VectorBuilder, table: Value, indices: Value) -> Value:
    entries = table
    for lane in map(I32, range(table.type.count)):
        entry = builder.extract_element(table, builder.extract_element(indices, lane))
        entries = builder.insert_element(entries, entry, lane)
    return entries


@dataclass(frozen=True)
class Primitive:
    """A multiply-accumulate instruction, and the block of users and tiles whose sums fit in registers."""

    name: str
    features: set[str]  # The CPU features that it requires.
    accumulate: Callable[[VectorBuilder, Value, Value, Value], Value]  # (builder, sums, items, user)
    register_bytes: int
    user_count: int
    tile_count: int = 1
    int16_sums: bool = False  # Each item has two 16-bit sums instead of one 32-bit sum.
    removes_bias: bool = False  # `accumulate` subtracts the bias of 128 from the item bytes.
    winograd: bool = False  # The CPU adds and multiplies in parallel: see Winograd's identity in `scoring`.
    look_up: Callable[[VectorBuilder, Value, Value], Value] = _emit_pshufb  # (builder, table, indices)


def remove_bias(builder: VectorBuilder, items: Value) -> Value:
    """Convert item bytes, which are stored with a bias of 128, to signed bytes."""
    return builder.xor(items, items.type([-128] * items.type.count))


def _emit_vnni(builder: VectorBuilder, sums: Value, items: Value, user: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{8 * items.type.count}"
    return builder.call_intrinsic(name, sums.type, sums, items, user)


def _emit_pmaddubsw(builder: VectorBuilder, sums: Value, items: Value, user: Value) -> Value:
    name = {32: "llvm.x86.avx2.pmadd.ub.sw", 64: "llvm.x86.avx512.pmaddubs.w.512"}[items.type.count]
    return builder.add(sums, builder.call_intrinsic(name, sums.type, items, user))


def _emit_sdot(builder: VectorBuilder, sums: Value, items: Value, user: Value) -> Value:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return builder.call_intrinsic(name, sums.type, sums, remove_bias(builder, items), user)


def _emit_portable(builder: VectorBuilder, sums: Value, items: Value, user: Value) -> Value:
    items = builder.bitcast(items, sums.type)
    user = builder.bitcast(user, sums.type)
    shift = sums.type([8] * sums.type.count)
    low_items = builder.lshr(builder.shl(items, shift), shift)
    low_products = builder.mul(low_items, builder.ashr(builder.shl(user, shift), shift))
    high_products = builder.mul(builder.lshr(items, shift), builder.ashr(user, shift))
    return builder.add(sums, builder.add(low_products, high_products))


_AVX512_VNNI = {"avx512vnni", "avx512bw"}
PRIMITIVES = {
    primitive.name: primitive
    for primitive in (  # Fastest first. Only AMD CPUs have sse4a.
        Primitive("avx512-zen", {*_AVX512_VNNI, "sse4a"}, _emit_vnni, 64, 8, tile_count=2, winograd=True),
        Primitive("avx512-vnni", _AVX512_VNNI, _emit_vnni, 64, user_count=8, tile_count=2),
        Primitive("avx-vnni", {"avxvnni"}, _emit_vnni, 32, user_count=6),
        Primitive("avx512", {"avx512bw"}, _emit_pmaddubsw, 64, user_count=8, tile_count=2, int16_sums=True),
        Primitive("avx2", {"avx2"}, _emit_pmaddubsw, 32, user_count=5, int16_sums=True),
        Primitive("arm-dot", {"dotprod"}, _emit_sdot, 16, user_count=4, removes_bias=True, look_up=_emit_tbl),
        Primitive(
            "portable", set(), _emit_portable, 16, user_count=2, int16_sums=True, look_up=emit_portable_lookup
        ),
    )
}


def list_supported_primitives() -> list[str]:
    """Return the names of the primitives that this CPU supports, fastest first."""
    features = get_cpu_features()
    return [name for name, primitive in PRIMITIVES.items() if primitive.features <= features]


def _select_primitive() -> Primitive:
    supported = list_supported_primitives()
    name = os.environ.get("SHORTLIST_PRIMITIVE") or supported[0]
    if name not in supported:
        choices = ", ".join(supported)
        raise InputError(f"SHORTLIST_PRIMITIVE is {name!r}. Set it to one that this CPU supports: {choices}.")
    return PRIMITIVES[name]


PRIMITIVE = _select_primitive()
