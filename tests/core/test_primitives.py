"""Every CPU primitive computes exact integer dot products, with the intended instruction."""

import math
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from core.cross_compilation import (
    build_scoring_module,
    build_screening_module,
    create_emulated_arm_scorer,
    cross_compile,
)
from core.emulation import emulate_primitive
from shortlist.kernels.jit.compiler import kernel
from shortlist.kernels.quantisation import allocate_tiles, compute_min_steps, fill_tiles, quantise_users
from shortlist.kernels.simd.operations import LANE_COUNT, round_up
from shortlist.kernels.simd.primitives import PRIMITIVE, PRIMITIVES, list_supported_primitives
from shortlist.kernels.simd.scoring import TILE_SIZE, WINOGRAD_FLAG, create_group_scorer
from shortlist.kernels.simd.screening import SIGN_BLOCK_SIZE, TABLE_SIZE, create_group_screener, write_tables

SUPPORTED_PRIMITIVES = list_supported_primitives()


def generate_points(rng, count, dimension):
    """Five rows that maximise byte pairs and 16-bit sums, then random rows, then eight sparse rows.

    The sparse rows take the sums of Winograd's identity to both limits of a byte.
    """
    dense = rng.normal(size=(count - 8, dimension))
    axes = np.arange(dimension)
    dense[:5] = [np.ones(dimension), -np.ones(dimension), axes < 2, axes % 4 < 2, axes == 0]
    sparse = rng.choice([-1, 0, 1], (8, dimension), p=[0.02, 0.96, 0.02])
    sparse[:, :8:4] = np.resize([1, -1], (8, 1))
    padding = ((0, 0), (0, round_up(dimension, LANE_COUNT) - dimension))
    return np.pad(np.concatenate([dense, sparse]), padding).astype(np.float32)


def create_scorer(name):
    primitive = PRIMITIVES[name]
    if name == "arm-dot" and name not in SUPPORTED_PRIMITIVES:
        return create_emulated_arm_scorer(primitive)
    scorer = create_group_scorer(primitive if name in SUPPORTED_PRIMITIVES else emulate_primitive(primitive))
    return kernel(lambda *arguments: scorer(*arguments))


@pytest.mark.parametrize("name", PRIMITIVES)
def test_scores_equal_integer_dot_products(name):
    score_users = create_scorer(name)
    group_size = PRIMITIVES[name].user_count
    rng = np.random.default_rng(0)
    item_count = 37
    for dimension in (1, 3, 4, 64, 124, 127, 128, 129, 133, 700):
        items = generate_points(rng, item_count, dimension)
        users = generate_points(rng, 16, dimension)
        word_count = math.ceil(dimension / 4)
        tiles = allocate_tiles(math.ceil(item_count / TILE_SIZE), word_count)
        item_steps = compute_min_steps(items, word_count)
        fill_tiles(tiles, np.arange(item_count), items, item_steps)
        codes, user_steps, _ = quantise_users(users, word_count)
        expected = np.rint(users * (1 / user_steps[:, None])) @ np.rint(items * (1 / item_steps[:, None])).T
        # Above 124 dimensions, Winograd's identity applies to the sparse users, but not to the one-hot user.
        assert list(codes[[4, *range(8, 16)], word_count + WINOGRAD_FLAG]) == [0] + [dimension > 124] * 8
        for start in range(0, 16, group_size):
            user_indices = (start + np.arange(group_size)) % 16
            scores = np.empty((group_size, 128), np.float32)
            max_scores = np.empty(group_size, np.float32)
            score_users(tiles, 0, item_count, codes, user_indices, scores, max_scores)
            np.testing.assert_array_equal(scores[:, :item_count], expected[user_indices])
            assert (max_scores >= expected[user_indices].max(axis=1)).all()


@pytest.mark.parametrize("name", [name for name in PRIMITIVES if name not in ("avx512-zen", "avx512")])
def test_sign_sums_equal_sums_of_table_entries(name):
    primitive = PRIMITIVES[name]
    screener = create_group_screener(
        primitive if name in SUPPORTED_PRIMITIVES else emulate_primitive(primitive)
    )
    sum_signs = kernel(lambda *arguments: screener(*arguments))
    fill_tables = kernel(lambda point, tables: write_tables(point, tables))
    rng = np.random.default_rng(0)
    for dimension in (3, 128, 133, 700):
        users = generate_points(rng, 16, dimension)[:8]
        word_count = math.ceil(dimension / 4)
        tables = np.empty((8, word_count * TABLE_SIZE), np.int8)
        scales = np.array([fill_tables(user, row) for user, row in zip(users, tables, strict=True)])
        # An item with a user's own signs has the largest possible sums.
        bits = np.vstack([users > 0, users < 0, rng.random((48, users.shape[1])) < 0.5])[:, : 4 * word_count]
        patterns = bits.reshape(SIGN_BLOCK_SIZE, word_count, 4) @ [1, 2, 4, 8]
        sums = np.empty((primitive.user_count, SIGN_BLOCK_SIZE), np.int16)
        sum_signs(np.ascontiguousarray(patterns.T[None], np.uint8), 0, tables, np.arange(8), sums)
        expected = tables[:, TABLE_SIZE * np.arange(word_count) + patterns].sum(axis=2)
        np.testing.assert_array_equal(sums, expected[: primitive.user_count])
        products = users[:, : 4 * word_count] @ (2 * bits.T - 1) * scales[:, None]
        assert np.abs(expected - products).max() <= word_count / 2 + 0.01


@pytest.mark.parametrize(
    ("name", "triple", "cpu", "scoring_instruction", "screening_instruction"),
    [
        ("avx512-zen", "x86_64-linux", "znver4", r"vpdpbusd.*zmm", r"vpshufb.*zmm"),
        ("avx512-vnni", "x86_64-linux", "znver4", r"vpdpbusd.*zmm", r"vpshufb.*zmm"),
        ("avx512-vnni", "x86_64-linux", "cascadelake", r"vpdpbusd.*zmm", r"vpshufb.*zmm"),
        ("avx-vnni", "x86_64-linux", "alderlake", r"\{vex\}\s+vpdpbusd.*ymm", r"vpshufb.*ymm"),
        ("avx512", "x86_64-linux", "skylake-avx512", r"vpmaddubsw.*zmm", r"vpshufb.*zmm"),
        ("avx2", "x86_64-linux", "haswell", r"vpmaddubsw.*ymm", r"vpshufb.*ymm"),
        ("arm-dot", "aarch64-linux", "neoverse-n1", r"sdot\s", r"tbl\s"),
    ],
)
def test_inner_loops_use_instructions_without_register_spills(
    name, triple, cpu, scoring_instruction, screening_instruction
):
    primitive = PRIMITIVES[name]
    for build_module, instruction, block_bytes in (
        (build_scoring_module, scoring_instruction, primitive.tile_count * 64),
        (build_screening_module, screening_instruction, SIGN_BLOCK_SIZE),
    ):
        machine, module = cross_compile(build_module(primitive), triple, cpu)
        loop_pattern = r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+)\t\1\n"
        loops = re.findall(loop_pattern, machine.emit_assembly(module), re.MULTILINE)
        inner_loops = [body for _, body in loops if re.search(instruction, body)]
        assert inner_loops
        accumulator_count = primitive.user_count * block_bytes // primitive.register_bytes
        for body in inner_loops:
            assert len(re.findall(instruction, body)) >= accumulator_count
            assert not re.search(r"%[xyz]mm\d+, -?\d*\(%r[sb]p\)|\bst[rp]\s+q", body)


@pytest.mark.integration
def test_exact_search_on_other_primitives(tmp_path):
    """Covers the supported primitives, and by emulation the one with the largest block."""

    def run_exact_tests(variables):
        command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider"]
        command.append(Path(__file__).with_name("test_exact.py"))
        environment = os.environ | variables
        if "EMULATE" in variables:
            command += ["-p", "core.emulation"]
            environment["NUMBA_CACHE_DIR"] = str(tmp_path)
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, f"{variables}: {result.stdout[-3000:]}{result.stderr[-3000:]}"

    cases = [{"SHORTLIST_PRIMITIVE": name} for name in SUPPORTED_PRIMITIVES if name != PRIMITIVE.name]
    if "avx512-zen" not in SUPPORTED_PRIMITIVES:
        cases.append({"EMULATE": "avx512-zen"})
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # Each case recompiles the kernels.
        list(pool.map(run_exact_tests, cases))
