"""Helpers for writing Numba intrinsics in LLVM vector IR."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from llvmlite import ir

from shortlist.kernels.jit.compiler import define_intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
F64 = ir.DoubleType()
Vector = ir.VectorType
Value = Any


class VectorBuilder:
    """Extends an `IRBuilder` with vector operations, element addressing and loops."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def get_length(self, array: Value, axis: int = 0) -> Value:
        return self.extract_value(array.shape, axis)

    def ceil_divide(self, count: Value, divisor: int) -> Value:
        return self.udiv(self.add(count, I64(divisor - 1)), I64(divisor))

    def advance(self, pointer: Value, *terms: Value | int | tuple[Value, Value | int]) -> Value:
        """Advance `pointer` by a sum of terms, each an offset in elements or an (index, stride) pair."""
        for term in terms:
            offset = self.mul(*map(_to_value, term)) if isinstance(term, tuple) else _to_value(term)
            pointer = self.gep(pointer, [offset])
        return pointer

    def load(self, value_type: ir.Type, pointer: Value, *terms: Any) -> Value:
        """Load an unaligned `value_type` from `pointer` advanced by `terms`."""
        address = self.bitcast(self.advance(pointer, *terms), value_type.as_pointer())
        return self._builder.load(address, align=1)

    def store(self, value: Value, pointer: Value, *terms: Any) -> None:
        """Store `value`, unaligned, at `pointer` advanced by `terms`."""
        address = self.bitcast(self.advance(pointer, *terms), value.type.as_pointer())
        self._builder.store(value, address, align=1)

    def splat(self, value: Value, lane_count: int) -> Value:
        vector = self.insert_element(Vector(value.type, lane_count)(ir.Undefined), value, I32(0))
        return self.shuffle(vector, [0] * lane_count)

    def shuffle(self, vector: Value, lanes: Sequence[int]) -> Value:
        return self.shuffle_vector(vector, vector, Vector(I32, len(lanes))(list(lanes)))

    def reduce(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce the lanes by combining halves repeatedly, so that the order is the same on every CPU."""
        while half := vector.type.count // 2:
            vector = combine(self.shuffle(vector, range(half)), self.shuffle(vector, range(half, 2 * half)))
        return self.extract_element(vector, I32(0))

    def call_intrinsic(self, name: str, return_type: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, arguments)

    def apply_unary(self, name: str, value: Value) -> Value:
        """Apply one of LLVM's unary float32 functions, such as fabs, to a scalar or to each lane."""
        lanes = f"v{value.type.count}" if isinstance(value.type, Vector) else ""
        return self.call_intrinsic(f"llvm.{name}.{lanes}f32", value.type, value)

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        return self.call_intrinsic(f"llvm.fmuladd.v{total.type.count}f32", total.type, left, right, total)

    def maximum(self, left: Value, right: Value) -> Value:
        return self.select(self._is_less(right, left), left, right)

    def minimum(self, left: Value, right: Value) -> Value:
        return self.select(self._is_less(left, right), left, right)

    def _is_less(self, left: Value, right: Value) -> Value:
        is_integer = isinstance(getattr(left.type, "element", left.type), ir.IntType)
        compare = self.icmp_signed if is_integer else self.fcmp_ordered
        return compare("<", left, right)

    def emit_loop(self, count: Value, body: Callable[..., Any], *initial: Value) -> list[Value]:
        """Emit ``state = body(index, *state)`` for each index below `count`, and return the final state.

        The state starts as `initial`. `body` returns a sequence of the same length, or None if that is 0.
        """
        entry_block = self.block
        body_block = self.append_basic_block()
        exit_block = self.append_basic_block()
        self.cbranch(self.icmp_signed(">", count, I64(0)), body_block, exit_block)

        self.position_at_end(body_block)
        index, *state = (self.phi(value.type) for value in (count, *initial))
        next_state = body(index, *state) or []
        next_index = self.add(index, I64(1))
        latch_block = self.block
        branch = self.cbranch(self.icmp_signed("<", next_index, count), body_block, exit_block)
        branch.set_metadata("llvm.loop", _create_no_unroll_metadata(self.module))

        self.position_at_end(exit_block)
        final_state = [self.phi(value.type) for value in initial]
        for phi, entry_value, latch_value in zip(
            [index, *state, *final_state],
            [I64(0), *initial, *initial],
            [next_index, *next_state, *next_state],
            strict=True,
        ):
            phi.add_incoming(entry_value, entry_block)
            phi.add_incoming(latch_value, latch_block)
        return final_state


def _create_no_unroll_metadata(module: ir.Module) -> Value:
    """These loops are short or already use every register. LLVM requires a self-referential node."""
    option = module.add_metadata(["llvm.loop.unroll.disable"])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, option)
    return node


def _to_value(value: Value | int) -> Value:
    return I64(value) if isinstance(value, int) else value


def vector_intrinsic(return_type: str) -> Callable[[Callable[..., Value]], Any]:
    """Decorate ``emit(builder, *arguments)``, so that kernels can call it without `builder`.

    Arrays must be C-contiguous, and are passed with ``data`` and ``shape`` members. Integers are cast to
    int64, and floats to float32. `return_type` names a Numba type.
    """

    def decorate(emit: Callable[..., Value]) -> Any:
        @wraps(emit)
        def emit_with_vectors(builder: ir.IRBuilder, *arguments: Value) -> Value:
            return emit(VectorBuilder(builder), *arguments)

        return define_intrinsic(emit_with_vectors, return_type)

    return decorate
