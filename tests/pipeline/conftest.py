from contextlib import contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def parquet(tmp_path):
    """Write an Arrow table under a name, and return its path."""

    def write_table(name, table):
        pq.write_table(table, tmp_path / f"{name}.parquet")
        return tmp_path / f"{name}.parquet"

    return write_table


@pytest.fixture
def batch_size(session, monkeypatch):
    @contextmanager
    def limit_batch_size(row_count):
        if session is None:
            with monkeypatch.context() as patch:
                patch.setattr(
                    "shortlist.storage.formats.readers._compute_batch_size", lambda values: row_count
                )
                yield
            return
        session.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", row_count)
        try:
            yield
        finally:
            session.conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch")

    return limit_batch_size


@pytest.fixture
def limits(monkeypatch):
    """Override fields of the engines' `Resources`, as in `limits(collect_bytes=1000)`."""
    from shortlist.dataflow.engine import Resources

    def override_resources(**sizes):
        original_new = Resources.__new__
        monkeypatch.setattr(
            Resources, "__new__", lambda cls, *values: original_new(cls, *values)._replace(**sizes)
        )

    return override_resources
