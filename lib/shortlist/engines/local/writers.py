"""Writing batches as part files, one for each thread."""

import re
import threading
import uuid
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shortlist.columnar.arrays import get_string_buffers
from shortlist.engines.parquet import is_dictionary_encoded, list_parquet_leaves
from shortlist.storage import sql
from shortlist.storage.locations import Location

_FILE_BYTES = 512 << 20
_ENCODER_BATCH_VALUES = 1 << 16  # With the default of 1,024, writing vectors is 50% slower.
_JSON_STRING_OR_NON_FINITE = re.compile(rb'("(?:[^"\\]|\\.)*+")|(NaN|-?Infinity)')


class PartWriter(ExitStack):
    """Thread-safe. Each thread writes its own file, and starts another after `_FILE_BYTES`."""

    def __init__(self, directory: Location, schema: pa.Schema, format: str) -> None:
        super().__init__()
        self._directory = directory
        self._schema = schema
        self._is_parquet = format == "parquet"
        self._thread_state = threading.local()
        self._lock = threading.Lock()
        self._file_count = 0
        self._suffix = uuid.uuid4().hex + (".parquet" if self._is_parquet else ".json")

    def write_batch(self, batch: pa.RecordBatch) -> None:
        state = self._thread_state
        if not hasattr(state, "stream") or state.stream.tell() > _FILE_BYTES:
            self._open_next_file()
        if self._is_parquet:
            state.writer.write_batch(batch)
        else:
            state.stream.write(_encode_json_lines(state.writer, batch))

    def ensure_file(self) -> None:
        """Create an empty file if no batch was written."""
        if not self._file_count:
            self._open_next_file()
            if self._is_parquet:  # PyArrow 18 cannot read a file that has no row group.
                self._thread_state.writer.write_table(self._schema.empty_table())

    def _open_next_file(self) -> None:
        state = self._thread_state
        if hasattr(state, "stack"):
            state.stack.close()
        with self._lock:
            file = self._directory / f"part-{self._file_count:05}-{self._suffix}"
            self._file_count += 1
            state.stack = self.enter_context(ExitStack())
        state.stream = state.stack.enter_context(file.filesystem.open_output_stream(file.path, None))
        writer = _create_parquet_writer(state.stream, self._schema) if self._is_parquet else sql.connect()
        state.writer = state.stack.enter_context(writer)


def _create_parquet_writer(stream: pa.NativeFile, schema: pa.Schema) -> Any:
    encoded = [path for path, data_type in list_parquet_leaves(schema) if is_dictionary_encoded(data_type)]
    compression = {path: "snappy" if path in encoded else "none" for path, _ in list_parquet_leaves(schema)}
    flat = [
        field.name for field in schema if not pa.types.is_nested(field.type) and field.type != pa.binary()
    ]
    return pq.ParquetWriter(
        stream,
        schema,
        use_dictionary=encoded,
        compression=compression,
        write_statistics=flat,
        store_schema=False,
        write_batch_size=_ENCODER_BATCH_VALUES,
    )


def _encode_json_lines(database: Any, batch: pa.RecordBatch) -> bytes:
    """NaN and the infinities, which JSON lacks, become the strings that Spark writes for them."""
    rows = pa.table({"record": batch.to_struct_array()})  # So that no column name is parsed as SQL.
    lines = database.from_arrow(rows).project("to_json(record) || chr(10)").to_arrow_table()
    text = b"".join(get_string_buffers(chunk.cast(pa.string()))[0].data for chunk in lines.column(0).chunks)
    if b"NaN" in text or b"Infinity" in text:
        return _JSON_STRING_OR_NON_FINITE.sub(lambda match: match[1] or b'"%s"' % match[2], text)
    return text
