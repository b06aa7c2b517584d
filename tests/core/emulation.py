"""Emulation of the x86 instructions that this CPU lacks, in generic IR that follows their specifications.

As a pytest plugin (``-p core.emulation``), it makes the kernels use the primitive named by $EMULATE.
"""

import os
from dataclasses import replace

from shortlist.kernels.simd import scoring
from shortlist.kernels.simd.builder import I32, Vector
from shortlist.kernels.simd.primitives import PRIMITIVES, emit_portable_lookup


def _add_adjacent_lanes(builder, values):
    return builder.add(*(builder.shuffle(values, range(parity, values.type.count, 2)) for parity in (0, 1)))


def emulate_primitive(primitive):
    def accumulate(builder, sums, items, user):
        product_type = Vector(I32, items.type.count)
        products = builder.mul(builder.zext(items, product_type), builder.sext(user, product_type))
        pairs = _add_adjacent_lanes(builder, products)
        if not primitive.int16_sums:
            return builder.add(sums, _add_adjacent_lanes(builder, pairs))
        for limit, operation in ((32767, "smin"), (-32768, "smax")):
            name = f"llvm.{operation}.v{pairs.type.count}i32"
            pairs = builder.call_intrinsic(name, pairs.type, pairs, pairs.type([limit] * pairs.type.count))
        return builder.add(sums, builder.trunc(pairs, sums.type))

    return replace(primitive, accumulate=accumulate, look_up=emit_portable_lookup)


def pytest_configure():
    primitive = emulate_primitive(PRIMITIVES[os.environ["EMULATE"]])
    scoring.USER_GROUP_SIZE = primitive.user_count
    scoring.score_user_group = scoring.create_group_scorer(primitive)
    scoring.score_user_group_tile = scoring.create_group_scorer(replace(primitive, tile_count=1))
