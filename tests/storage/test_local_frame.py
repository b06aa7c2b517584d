"""The local engine's batches and samples."""

import numpy as np
import pyarrow as pa
import pytest

from shortlist.columnar.ids import compute_hashes
from shortlist.engines.local.engine import LocalEngine
from shortlist.inputs.embeddings import take_lowest_hashes


def test_small_table_has_a_batch_for_each_thread():
    rows = pa.record_batch({"id": np.arange(12_000)})
    table, _ = LocalEngine(8).create_frame([rows], rows.schema).collect_in_order()
    assert list(map(len, table.to_batches())) == [1500] * 8
    assert table["id"].to_pylist() == list(range(12_000))


@pytest.mark.parametrize("null_count", [0, 4_900])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_sample_has_the_lowest_hashes(null_count, is_ragged):
    ids = [None] * null_count + list(range(5_000 - null_count))
    vectors = [[float(key or 0)] * (2 + is_ragged * (index % 2)) for index, key in enumerate(ids)]
    rows = pa.record_batch({"id": ids, "vector": vectors})
    profile = LocalEngine(2).create_frame([rows], rows.schema).compute_profile(50, "id")
    keyed_rows = rows[null_count:]
    expected = keyed_rows.take(np.argsort(compute_hashes(keyed_rows["id"]))[:50])
    assert profile.row_count == 5_000
    assert take_lowest_hashes(profile.sample, 50) == expected
