"""Cross-compiling a primitive's loops, and running its scoring loop on an emulated Arm CPU."""

import numpy as np
import unicorn
from llvmlite import binding, ir
from unicorn import arm64_const as arm

from shortlist.kernels.simd.builder import F32, I8, I16, I32, I64, VectorBuilder
from shortlist.kernels.simd.scoring import emit_scores
from shortlist.kernels.simd.screening import emit_sign_sums

REGION_BYTES = 1 << 20  # Emulator memory for the code, for the stack, and for each array.
SCORES_PER_ROW = 128


def build_scoring_module(primitive):
    """Return a module with `score(tiles, item_count, tile_rows, *users, out)`.

    `out` has one row of scores per user, followed by each user's maximum score.
    """
    builder, arguments = create_function(
        I8.as_pointer(), I64, I64, *[I32.as_pointer()] * primitive.user_count
    )
    tiles, item_count, tile_rows, *users, out = arguments
    *outputs, max_scores = (builder.advance(out, row * SCORES_PER_ROW) for row in range(len(users) + 1))
    for slot, maximum in enumerate(
        emit_scores(builder, primitive, tiles, item_count, tile_rows, users, outputs)
    ):
        builder.store(maximum, max_scores, slot)
    builder.ret_void()
    return builder.module


def build_screening_module(primitive):
    builder, arguments = create_function(I64, *[I8.as_pointer()] * (1 + primitive.user_count))
    word_count, block, *tables, out = arguments
    emit_sign_sums(builder, primitive, block, word_count, tables, builder.bitcast(out, I16.as_pointer()))
    builder.ret_void()
    return builder.module


def create_function(*argument_types):
    """Return a builder and the arguments of a new function, which also takes an output pointer."""
    function_type = ir.FunctionType(ir.VoidType(), [*argument_types, F32.as_pointer()])
    function = ir.Function(ir.Module(), function_type, "score")
    return VectorBuilder(ir.IRBuilder(function.append_basic_block())), function.args


def cross_compile(module, triple, cpu):
    """Return the target machine, and the optimised module."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3, codemodel="default")
    module.triple = triple
    module.data_layout = str(machine.target_data)
    parsed_module = binding.parse_assembly(str(module))
    pass_builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    pass_builder.getModulePassManager().run(parsed_module, pass_builder)
    return machine, parsed_module


def create_emulated_arm_scorer(primitive):
    """Like `create_group_scorer`, but runs Arm machine code in Unicorn. `first_tile` must be 0."""
    machine, module = cross_compile(build_scoring_module(primitive), "aarch64-linux", "neoverse-n1")
    object_file = binding.ObjectFileRef.from_data(machine.emit_object(module))
    machine_code = next(section.data() for section in object_file.sections() if section.is_text())

    def score_users(tiles, first_tile, item_count, codes, user_indices, scores, max_scores):
        cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)
        addresses = range(0, 6 * REGION_BYTES, REGION_BYTES)
        return_address, entry_address, tiles_address, codes_address, out_address, stack_address = addresses
        cpu.mem_map(0, addresses.stop)
        cpu.mem_write(entry_address, machine_code)
        cpu.mem_write(tiles_address, tiles.tobytes())
        cpu.mem_write(codes_address, codes.tobytes())
        user_addresses = (codes_address + user_indices * codes.strides[0]).tolist()
        for index, value in enumerate(
            [tiles_address, item_count, tiles.shape[1], *user_addresses, out_address]
        ):
            cpu.reg_write(arm.UC_ARM64_REG_X0 + index, value)
        cpu.reg_write(arm.UC_ARM64_REG_SP, stack_address)
        cpu.reg_write(arm.UC_ARM64_REG_LR, return_address)
        cpu.emu_start(entry_address, return_address)
        output = np.frombuffer(cpu.mem_read(out_address, scores.nbytes + max_scores.nbytes), np.float32)
        scores.flat = output[: scores.size]
        max_scores[:] = output[scores.size :]

    return score_users
