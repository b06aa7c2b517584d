"""`update-index` encodes only what changed, and stores what encoding every item would."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from pipeline.oracle import generate_vectors, make_vector_table
from shortlist import Index
from shortlist.ivf.partitioning.partitioner import Partitioner
from shortlist.reductions import augment


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "dot", "buckets": "cells"},
        {"metric": "dot", "buckets": "signrff", "bits": 16, "bias_column": "bias"},
        {"metric": "cosine", "buckets": "pca-tree"},
        {"metric": "euclidean", "buckets": "signrp"},
    ],
    ids=lambda options: options["buckets"],
)
def test_update_equals_encoding_every_item(command, parquet, rng, tmp_path, monkeypatch, options):
    def make_items(start, stop):
        return make_vector_table(
            [f"item {n}" for n in range(start, stop)], vectors[start:stop], bias=bias[start:stop]
        )

    vectors = generate_vectors(rng, 3_020, 8)
    bias = rng.normal(size=len(vectors))
    built = Index.build(make_items(0, 3_000), **options)
    built.save(tmp_path / "index")
    encoded_counts = []
    compute_keys = Partitioner.compute_keys

    def count_encoded(self, rows, *arguments):
        encoded_counts.append(len(rows))
        return compute_keys(self, rows, *arguments)

    for version, scale in [(2, 0.999), (3, 30)]:  # The second is far longer than φ.
        vectors[500:510] *= scale
        items = make_items(10, 3_020)
        encoded_counts.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Partitioner, "compute_keys", count_encoded)
            assert (
                command(
                    "update-index", "--items", parquet("items", items), "--index", tmp_path / "index"
                ).status
                == 0
            )
        if version == 2 and options["metric"] == "cosine":
            assert sum(encoded_counts) == 30

        built = built.update(items)  # An index in memory has no stored codes.
        built.save(tmp_path / f"expected-{version}")
        actual, expected = (
            pq.read_table(tmp_path / name / "items").sort_by("id")
            for name in (f"index/v{version}", f"expected-{version}/v1")
        )
        assert actual.drop_columns("augmented").equals(expected.drop_columns("augmented"))
        rows = [int(name.split()[1]) for name in actual["id"].to_pylist()]
        folded = np.column_stack([vectors, bias]) if "bias_column" in options else vectors
        model = Partitioner.from_bytes((tmp_path / f"index/v{version}/model.npz").read_bytes())
        augmented = augment(
            model.space.reduce_items(folded[rows]), model.phi_squared[model.assign_bands(folded[rows])]
        )
        np.testing.assert_allclose(actual["augmented"].to_pylist(), augmented, rtol=1e-6, atol=1e-4)


def test_drift_is_measured_once_changes_add_up(command, parquet, rng, tmp_path):
    vectors = generate_vectors(rng, 1_000, 8)
    paths = [
        "--items",
        parquet("items", make_vector_table(range(1_000), vectors)),
        "--index",
        tmp_path / "index",
    ]
    assert command("build-index", *paths).status == 0
    is_measured = []
    for night in range(5):
        vectors[40 * night : 40 * (night + 1)] = generate_vectors(rng, 40, 8)
        parquet("items", make_vector_table(range(1_000), vectors))
        assert command("update-index", *paths, "--summary", tmp_path / "summary.json").status == 0
        update = json.loads((tmp_path / "summary.json").read_text())["update"]
        assert (update["added"], update["changed"], update["deleted"]) == (0, 40, 0)
        is_measured.append(update["drift"] is not None)
    assert is_measured == [False, False, True, False, False]
    assert sorted(path.name for path in (tmp_path / "index").glob("v*")) == ["v4", "v5", "v6"]
