"""`similar-items` from an item table, with no stored index."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from pipeline.oracle import get_lists_by_user, make_vector_table


def test_lists_from_an_item_table_equal_brute_force(shortlist, engine, parquet, rng, tmp_path):
    vectors = rng.normal(size=(200, 6))
    vectors[-1] = np.nan
    items = parquet("items", make_vector_table(range(200), vectors, shelf=np.arange(200) % 2))
    output = tmp_path / "similar"
    flags = ["--metric", "euclidean", "--k", 3, "--item-filter", "shelf = 0", "--max-invalid", 0.01]
    flags += ["--join", "sharded" if engine == "spark" else "broadcast"]

    assert not shortlist("similar-items", "--items", items, "--output", output, *flags).status

    distances = np.linalg.norm(vectors[:-1, None] - vectors[:-1], axis=2)
    distances[:, 1::2] = np.inf
    np.fill_diagonal(distances, np.inf)
    lists = get_lists_by_user(pq.read_table(output))
    assert {item: list(dict(entries)) for item, entries in lists.items()} == dict(
        enumerate(np.argsort(distances)[:, :3].tolist())
    )
    assert len(pq.read_table(output / "_shortlist/rejects")) == 1
    assert {path.name for path in tmp_path.iterdir()} == {items.name, output.name}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--items or --index is required"),
        (["--index", "index", "--seed", 1], "--seed has no effect with --index"),
        (["--items", "items", "--index-version", 1], "--index-version has no effect without --index"),
    ],
)
def test_conflicting_flags_are_rejected(command, tmp_path, flags, message):
    result = command("similar-items", "--output", tmp_path / "similar", *flags)
    assert result.status == 2
    assert message in result.err
