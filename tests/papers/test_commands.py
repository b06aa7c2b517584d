import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shortlist.hashing import FAMILIES

ITEMS, USERS = np.split(np.random.default_rng(0).normal(size=(3_000, 6)), [2_000])
SCORES = USERS @ ITEMS.T


@pytest.fixture
def table_flags(tmp_path):
    for name, vectors in ("items", ITEMS), ("users", USERS):
        pq.write_table(pa.table({"id": np.arange(len(vectors)), "vector": list(vectors)}), tmp_path / name)
    return ["--items", tmp_path / "items", "--users", tmp_path / "users"]


def test_compare_hashes_prints_tables_and_writes_a_page(shortlist, table_flags, tmp_path):
    page = tmp_path / "hashes.html"
    summary = tmp_path / "hashes.json"

    result = shortlist(
        "compare-hashes", *table_flags, "--k", 4, "--recall", 0.9, "--report", page, "--summary", summary
    )

    assert result.status == 0, result.err
    summary_values = json.loads(summary.read_text())
    lifted_cosines = SCORES / np.linalg.norm(USERS, axis=1)[:, None] / np.linalg.norm(ITEMS, axis=1).max()
    assert summary_values["neighbour_cosine"] == pytest.approx(
        np.sort(lifted_cosines)[:, -4:].mean(), abs=0.005
    )
    assert {row["buckets"] for row in summary_values["bucketings"]} == {*FAMILIES, "cells", "pca-tree"}
    assert all(row["recall_measured"] >= 0.9 for row in summary_values["bucketings"])
    for text in (" ".join(result.out.split()), page.read_text()):
        assert f"Use {summary_values['recommended_options']}." in text
        assert all(f"{row['recalls'][-1]:.3f}" in text for row in summary_values["families"])
    assert page.read_text().count('src="data:image/svg+xml') == 3


@pytest.mark.parametrize(("buckets", "routing"), [("klsh", "summaries"), ("pca-tree", "boosting")])
def test_a_run_uses_the_chosen_buckets_and_routing(shortlist, table_flags, tmp_path, buckets, routing, join):
    output = tmp_path / "top"
    summary = tmp_path / "summary.json"
    choices = ["--buckets", buckets, "--routing", routing, "--join", join, "--shard-mb", 0.1]
    search = ["--search", "buckets", "--recall", 0.9, "--layout", "long"]

    result = shortlist("run", *table_flags, *choices, *search, "--output", output, "--summary", summary)

    assert result.status == 0, result.err
    top = pq.read_table(output).sort_by([("user_id", "ascending"), ("rank", "ascending")])
    found = top["score"].to_numpy().reshape(-1, 10)
    truth = -np.sort(-SCORES)[:, :10]
    precision = np.mean(found > truth[:, -1:] - 1e-12)
    summary_values = json.loads(summary.read_text())
    assert (summary_values["buckets"], summary_values["routing"]) == (buckets, routing)
    assert 0.9 <= precision < 1
    assert summary_values["precision_at_k"] == pytest.approx(precision, abs=0.02)
    assert summary_values["rmse_at_k"] == pytest.approx(np.sqrt(np.mean((truth - found) ** 2)), rel=0.3)
