"""`KeyIndex` against a dictionary, for dense and sparse keys."""

import numpy as np
import pytest

from shortlist.kernels.jit.compiler import kernel
from shortlist.kernels.topk.sets import KeyIndex, build_key_sets, contains

is_member = kernel(lambda sets, set_index, key: contains(sets, set_index, key))

INT64 = np.iinfo(np.int64)


@pytest.mark.parametrize("step", [1, 3, 100_000])
@pytest.mark.parametrize("first_key", [INT64.min, -50, 7, INT64.max - 9_900_000])
def test_find_returns_each_index_or_minus_one(first_key, step):
    keys = np.random.default_rng(0).permutation(first_key + step * np.arange(100))
    queries = np.concatenate([keys, keys + 1, keys - 1, [INT64.min, -1, 0, INT64.max]])
    expected = {key: index for index, key in enumerate(keys.tolist())}
    assert KeyIndex(keys).find(queries).tolist() == [expected.get(key, -1) for key in queries.tolist()]


@pytest.mark.parametrize("size", [0, 1, 96, 97, 500])
def test_short_and_long_sets_contain_exactly_their_keys(size):
    keys = np.random.default_rng(0).permutation(600)
    sets = build_key_sets(np.array([0, 5, 5 + size]), keys[: 5 + size])
    assert {key for key in range(600) if is_member(sets, 1, key)} == set(keys[5 : 5 + size].tolist())
