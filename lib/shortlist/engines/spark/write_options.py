"""Options for Spark's file writers."""

import pyarrow as pa

from shortlist.engines.parquet import is_dictionary_encoded, list_parquet_leaves

JSON_OPTIONS = {
    "ignoreNullFields": "false",
    "timeZone": "UTC",
    # The default formats truncate to milliseconds.
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}


def get_parquet_options(schema: pa.Schema) -> dict[str, str]:
    """Disable dictionaries for values that seldom repeat, and statistics that no filter would use."""
    keys = []
    for field in schema:
        for path, data_type in list_parquet_leaves([field]):
            if not is_dictionary_encoded(data_type):
                keys.append(f"parquet.enable.dictionary#{path}")
            if pa.types.is_list(field.type) or pa.types.is_binary(data_type):
                keys.append(f"parquet.column.statistics.enabled#{path}")
                keys.append(f"parquet.size.statistics.enabled#{path}")
    return dict.fromkeys(keys, "false")
