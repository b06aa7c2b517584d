"""Small tables in the forms that users save, each with a clean reference table.

The `variant` and `clean` directories of a case hold the same data, with one table per input option.
"""

import json
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

rng = np.random.default_rng(0)
# Multiples of 1/8, which float16, int8 (times 8) and text all hold exactly.
USER_VECTORS, ITEM_VECTORS = (rng.integers(-40, 41, (n, 8)).astype("float32") / 8 for n in (30, 60))
USERS = pd.DataFrame({"user_id": np.arange(1, 31), "vector": list(USER_VECTORS)})
ITEMS = pd.DataFrame({"item_id": np.arange(1, 61), "vector": list(ITEM_VECTORS)})
TITLED = ITEMS.assign(title=[f"film {i}" for i in ITEMS.item_id])
BEST = np.argsort(-(USER_VECTORS @ ITEM_VECTORS.T), kind="stable")[:, :2].ravel() + 1
SEEN = pd.DataFrame({"user_id": USERS.user_id.values.repeat(2), "item_id": BEST})
RATED = SEEN.assign(rating=rng.integers(1, 6, len(SEEN)))
LISTS = SEEN.assign(rank=[1, 2] * len(USERS))
CASES = []


def register_case(function):
    """A case returns {role: (variant, clean)}, or {role: table} if both are the same."""
    CASES.append(function)
    return function


def make_vector_case(values, clean=ITEMS):
    return {"items": (pa.table({"item_id": ITEMS.item_id, "vector": values}), clean)}


def make_parquet_writer(frame, **options):
    return lambda path: frame.to_parquet(path, **options)


@register_case
def make_float_item_id_in_log():
    """One missing id makes pandas store the column as float."""
    gap = pd.DataFrame({"user_id": [1], "item_id": [np.nan], "rating": [3]})
    return {"exclude": (pd.concat([RATED, gap], ignore_index=True), RATED)}


@register_case
def make_float_item_id_in_items():
    return {"items": (TITLED.astype({"item_id": float}), TITLED)}


@register_case
def make_range_index_as_id():
    """What pandas 3 writes after set_index on consecutive ids: they are only in the metadata."""
    index = pd.RangeIndex(1, 61, name="item_id")
    return {"items": (TITLED.drop(columns="item_id").set_axis(index), TITLED)}


@register_case
def make_uuid_ids():
    ids = [uuid.UUID(int=i) for i in range(60)]
    variant = pa.Table.from_pandas(TITLED).set_column(
        0, "item_id", pa.array([i.bytes for i in ids], pa.uuid())
    )
    return {"items": (variant, TITLED.assign(item_id=[str(i) for i in ids]))}


@register_case
def make_log_with_raw_ids_and_indices():
    """The embeddings are keyed by user_idx and item_idx, and the log has both kinds of id."""
    names = {"user_id": "user_idx", "item_id": "item_idx"}
    log = SEEN.rename(columns=names).assign(user_id=31 - SEEN.user_id, item_id=61 - SEEN.item_id)
    return {
        "users": (USERS.rename(columns=names), USERS),
        "items": (ITEMS.rename(columns=names), ITEMS),
        "exclude": (log, SEEN),
    }


@register_case
def make_log_in_subdirectories():
    return {"exclude": ({"2024/01/a.parquet": SEEN[:30], "2024/02/a.parquet": SEEN[30:]}, SEEN)}


@register_case
def make_items_partly_in_subdirectory():
    return {"items": ({"a.parquet": ITEMS[:30], "more/a.parquet": ITEMS[30:]}, ITEMS)}


@register_case
def make_column_renamed_between_parts():
    """Ambiguous, so an error that names the file is also right."""
    later = SEEN[30:].rename(columns={"item_id": "product_id"})
    return {"exclude": ({"a.parquet": SEEN[:30], "b.parquet": later}, SEEN)}


@register_case
def make_zero_padded_partition():
    """With `--match store=store`."""
    stores = ["01", "02", "10"]
    items = ITEMS.assign(store=stores * 20)
    parts = {f"store={s}/a.parquet": ITEMS[items.store == s] for s in stores}
    return {"users": USERS.assign(store=stores * 10), "items": (parts, items)}


@register_case
def make_match_float_with_int():
    """With `--match store=store`."""
    users = USERS.assign(store=USERS.user_id % 3)
    return {"users": (users.astype({"store": float}), users), "items": ITEMS.assign(store=ITEMS.item_id % 3)}


@register_case
def make_zero_padded_truth():
    """For `evaluate --k 2`. Ambiguous, so a message that no item matches is also right."""
    padded, text = SEEN.assign(item_id=SEEN.item_id.map("{:010d}".format)), {"item_id": str}
    return {"recommendations": LISTS.astype(text), "truth": (padded, SEEN.astype(text))}


@register_case
def make_float16_beside_another_vector():
    """Ambiguous, so an error that lists both columns is also right."""
    return {
        "items": (
            ITEMS.assign(vector=list(ITEM_VECTORS.astype("float16")), image=list(ITEM_VECTORS[::-1])),
            ITEMS,
        )
    }


@register_case
def make_byte_stream_split():
    """As DuckDB writes floats under PARQUET_VERSION V2."""
    encoding = {"vector.list.element": "BYTE_STREAM_SPLIT"}
    return {"items": (make_parquet_writer(ITEMS, use_dictionary=False, column_encoding=encoding), ITEMS)}


@register_case
def make_column_per_dimension():
    return {"items": (pd.DataFrame(ITEM_VECTORS).add_prefix("emb_").assign(item_id=ITEMS.item_id), ITEMS)}


@register_case
def make_log_named_like_the_tables():
    names = {"user_id": "customer_id", "item_id": "article_id"}
    tables = {"users": USERS, "items": ITEMS, "exclude": SEEN}
    return {role: (table.rename(columns=names), table) for role, table in tables.items()}


@register_case
def make_string_indexer_ids():
    return {"exclude": (SEEN.astype(float), SEEN)}


@register_case
def make_zero_padded_log():
    return {"exclude": (SEEN.assign(item_id=SEEN.item_id.map("{:010d}".format)), SEEN)}


@register_case
def make_log_as_lists():
    return {"exclude": (SEEN.groupby("user_id").item_id.agg(list).reset_index(), SEEN)}


@register_case
def make_float16():
    return make_vector_case(list(ITEM_VECTORS.astype("float16")))


@register_case
def make_int8():
    return make_vector_case(
        list((ITEM_VECTORS * 8).astype("int8")), ITEMS.assign(vector=list(ITEM_VECTORS * 8))
    )


@register_case
def make_json_text():
    return make_vector_case([json.dumps(row) for row in ITEM_VECTORS.tolist()])


@register_case
def make_bigquery_list_element():
    return make_vector_case([{"list": [{"element": x} for x in row]} for row in ITEM_VECTORS.tolist()])


@register_case
def make_one_vector_in_a_list():
    return make_vector_case([[row] for row in ITEM_VECTORS.tolist()])


@register_case
def make_float32_then_float64_parts():
    wider = ITEMS.assign(vector=list(ITEM_VECTORS.astype("float64")))
    return {"items": ({"a.parquet": ITEMS[:30], "b.parquet": wider[30:]}, ITEMS)}


@register_case
def make_readme_in_directory():
    return {"items": ({"README.md": "About these vectors.\n", "part-0.parquet": ITEMS}, ITEMS)}


@register_case
def make_csv():
    return {"items": ({"items.csv": ITEMS.assign(vector=ITEM_VECTORS.tolist()).to_csv(index=False)}, ITEMS)}


@register_case
def make_json_lines():
    return {
        "items": (
            {"items.jsonl": ITEMS.assign(vector=ITEM_VECTORS.tolist()).to_json(orient="records", lines=True)},
            ITEMS,
        )
    }


@register_case
def make_numpy_printed_text():
    return make_vector_case([str(row) for row in ITEM_VECTORS])


@register_case
def make_npy():
    """Its ids are its row numbers."""
    return {
        "items": (
            {"items.npy": lambda path: np.save(path, ITEM_VECTORS)},
            ITEMS.assign(item_id=np.arange(60)),
        )
    }


@register_case
def make_arrow_file():
    return {"users": ({"users.feather": lambda path: USERS.to_feather(path)}, USERS)}


@register_case
def make_spark_nlp_annotation():
    return make_vector_case(
        [[{"result": "text", "begin": 0, "end": 3, "embeddings": row}] for row in ITEM_VECTORS.tolist()]
    )


@register_case
def make_parts_with_no_rows():
    nothing = pa.table({"item_id": pa.nulls(0), "vector": pa.nulls(0)})
    return {"items": ({"a.parquet": nothing, "b.parquet": ITEMS, "c.parquet": "", "_SUCCESS": ""}, ITEMS)}


@register_case
def make_ids_padded_in_the_items_only():
    padded = {"item_id": "{:04d}".format}
    items = ITEMS.assign(item_id=ITEMS.item_id.map(padded["item_id"]))
    return {"items": items, "exclude": (SEEN, SEEN.assign(item_id=SEEN.item_id.map(padded["item_id"])))}


@register_case
def make_saved_als_model():
    def write_model(path):
        names = json.dumps({"paramMap": {"userCol": "reader", "itemCol": "book"}})
        factors = {
            side: table.set_axis(["id", "features"], axis=1)
            for side, table in (("user", USERS), ("item", ITEMS))
        }
        write_content(
            {
                "metadata/part-00000": names,
                **{f"{side}Factors/a.parquet": each for side, each in factors.items()},
            },
            path,
        )

    log = SEEN.set_axis(["reader", "book"], axis=1).assign(user_id=1, item_id=1)
    return {"users": (write_model, USERS), "items": (write_model, ITEMS), "exclude": (log, SEEN)}


@register_case
def make_zero_row_count_in_footer():
    def write_part(path):
        SEEN[30:].to_parquet(path, index=False)
        # In Thrift's compact encoding: the int64 field `num_rows` (30), then a list of one row group.
        path.write_bytes(path.read_bytes().replace(b"\x16\x3c\x19\x1c", b"\x16\x00\x19\x1c"))
        assert pq.read_metadata(path).num_rows == 0

    return {"exclude": ({"a.parquet": SEEN[:30], "b.parquet": write_part}, SEEN)}


@register_case
def make_zero_byte_exclusion_file():
    return {"exclude": ({"a.parquet": SEEN[:30], "b.parquet": ""}, SEEN)}


@register_case
def make_hugging_face_directory():
    metadata = dict.fromkeys(("state.json", "dataset_info.json"), json.dumps({"_split": None}, indent=2))
    return {"items": ({"data-00000-of-00001.arrow": ITEMS.to_feather, **metadata}, ITEMS)}


@register_case
def make_binary_vector_beside_coordinates():
    blobs = [row.tobytes() for row in ITEM_VECTORS]
    return {
        "items": (ITEMS.assign(vector=blobs, tsne_1=ITEM_VECTORS[:, 0], tsne_2=ITEM_VECTORS[:, 1]), ITEMS)
    }


def write_content(content, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        for name, part in content.items():
            write_content(part, path / name)
    elif isinstance(content, pd.DataFrame):
        content.to_parquet(path, index=None if content.index.name else False)
    elif isinstance(content, pa.Table):
        pq.write_table(content, path)
    elif isinstance(content, str):
        path.write_text(content)
    else:
        content(path)


def write_case(make, directory):
    for role, table in ({"users": USERS, "items": ITEMS} | make()).items():
        variant, clean = table if isinstance(table, tuple) else (table, table)
        write_content(variant, directory / "variant" / role)
        write_content(clean, directory / "clean" / role)
