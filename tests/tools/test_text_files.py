"""CSV, JSON Lines and config files as text editors, Windows and spreadsheets write them."""

import gzip
import json
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

RANKED = [(2, 4.0), (3, 2.5), (1, 0.5)]


@pytest.fixture
def run_items(command, tmp_path):
    """Return one user's list, or the error message. An item's score is the sum of its coordinates."""

    def run_items(name, text, *options, dimension=2):
        if text is not None:
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        pq.write_table(pa.table({"user_id": [1], "vector": [[1.0] * dimension]}), tmp_path / "users")
        paths = "--items", tmp_path / name, "--users", tmp_path / "users", "--output", tmp_path / "top"
        if (result := command("run", *paths, *options)).status:
            assert result.status == 2
            return " ".join(result.err.split())
        entries = pq.read_table(tmp_path / "top")["recommendations"][0].as_py()
        return [(entry["item_id"], entry["score"]) for entry in entries]

    return run_items


ACCEPTED = {
    "windows": '\ufeffitem_id,vector\r\n1,"[1.5, -1]"\r\n2,"[3, 1]"\r\n,\r\n3,"[0.5, 2]"\r\n,\r\n',
    "decimal commas": "item_id;price;dim_0;dim_1\n1;9,5;1,5;-1\n2;1,25;3;1\n3;7,5;0,5;2,0\n",
    "apostrophes": "item_id,title,d0,d1\n1,'Til Death,1.5,-1\n2,Rockin',3,1\n3,Up,0.5,2\n",
    "mixed line endings": "item_id,d0,d1\r\n1,1.5,-1\r\n2,3,1\n3,0.5,2\n",
    "whitespace lines": "\nitem_id,d0,d1\n1,1.5,-1\n \t\n2,3,1\n3,0.5,2\n   \n",
    "spaces after delimiters": 'item_id, vector\n1, "[1.5, -1]"\n2, "[3, 1]" \n 3 , "[0.5, 2]"\n',
    "delimiter declaration": "sep=;\nitem_id;d0;d1\n1;1.5;-1\n2;3;1\n3;0.5;2\n",
    "backslash escapes": 'item_id,title,d0,d1\n1,"a \\"b\\", c",1.5,-1\n2,,3,1\n3,,0.5,2\n',
    "multiline field": 'item_id,vector\n1,"[1.5\n -1]"\n2,[3 1]\n3,[0.5 2]\n',
    "whole floats as ids": "item_id,d0,d1\n1.0,1.5,-1\n2e+00,3,1\n3,0.5,2\n",
    "pandas default header": ",0,1\n1,1.5,-1\n2,3,1\n3,0.5,2\n",
    "word2vec": "3 2\n1 1.5 -1 \n2 3 1 \n3 0.5 2 \n",
    "recbole header": "item_id:token\tyear:float\titem_emb:float_seq\n1\t7\t1.5 -1\n2\t8\t3 1\n3\t9\t0.5 2\n",
    "decimal commas in a vector": "item_id;vector\n1;1,5 -1\n2;3 1\n3;0,5 2,0\n",
    "python reprs beside coordinates": (
        'id,embedding,pc1,pc2\n1,"[np.float64(1.5), np.float32(-1)]",0.5,9\n'
        '2,"array([3., 1.], dtype=float32)",0.5,0\n3,"tensor([0.5, 2.0])",0.5,0\n'
    ),
    "unused dates": "item_id,added,sold,d0,d1\n1,01/02/2031,1 May 2031,1.5,-1\n2,,2 May 2031,3,1\n3,,,0.5,2",
}
REJECTED = {
    "a hash that is no comment": ("item_id,d0,d1\n1,1.5,-1\n#2,3,1,1\n3,0.5,2\n", "as many fields"),
    "extra fields": ("item_id,d0,d1\n1,1.5,-1\nitem_id,d0,d1,d2\n2,3,1,0\n3,0.5,2,0\n", "as many fields"),
    "truncated last row": ("item_id,d0,d1\n1,1.5,-1\n2,3,1\n3,0.", "as many fields"),
    "unpaired quote": ('item_id,d0,d1,title\n1,1.5,-1,"Up\n2,3,1,Heat\n', "paired quotes"),
    "truncated vector": ('item_id,vector\n1,"[1.5, -1]"\n3,"[0.5, 2]"\n2,"[3, 1', "not a number"),
    "no header": ('1,"[1.5, -1]"\n2,"[3, 1]"\n', "holds data instead of column names"),
    "no header, text ids": ("a1,[x1]\na2,[x2]\n", "holds data instead of column names"),
    "header only": ("item_id,d0,d1\n", "no rows"),
    "no header, word ids": ('red,"[np.float64(1.5), np.float64(1)]"\n', "holds data"),
    "title row": ("Item factors\nitem_id,d0,d1\n1,1.5,-1\n", "title row"),
    "padded title row": ("Item factors;;\n;;\nitem_id;d0;d1\n1;1.5;-1\n", "title row"),
    "transposed matrix": (",501,502,503\nd0,1.5,3,0.5\nd1,-1,1,2\n", "transposed"),
    "transposed matrix with a header": ("id,501,502,503\nd0,1.5,3,0.5\nd1,-1,1,2\n", "transposed"),
    "matrix without ids": ("0,1\n1.5,-1\n3,1\n", "all 2 columns are dimensions"),
    "unreadable vector": ("id,embedding,pc1,pc2\n1,AAB4Qg==,1.5,-1\n", "'embedding' of the items table"),
    "Windows-1252": ("item_id,title,d0,d1\n1,Café,1.5,-1\n".encode("cp1252"), "UTF-8"),
    "UTF-16": ("item_id,d0,d1\n1,1.5,-1\n".encode("utf-16"), "UTF-8"),
}


@pytest.mark.parametrize("form", ACCEPTED)
def test_csv_variants_are_read_without_loss(run_items, form):
    assert run_items("items.csv", ACCEPTED[form]) == RANKED


@pytest.mark.parametrize("form", REJECTED)
def test_csv_that_would_lose_rows_is_rejected(run_items, form):
    text, cause = REJECTED[form]
    assert cause in run_items("items.csv", text)


def test_ambiguous_date_in_a_condition_is_rejected(run_items):
    message = run_items("items.csv", ACCEPTED["unused dates"], "--item-filter", "added > '2031-01-15'")
    assert "01/02/2031" in message
    assert "YYYY-MM-DD" in message


@pytest.mark.parametrize(
    ("value", "condition"),
    [
        ("25/03/28", "value > '2025-01-01'"),
        ("25/03/28", "value = '2025-03-28'"),
        ("25/03/28", "value > '25/03/01'"),
        ("12-01-05", "value < current_date"),
        ("1-Feb-31", "value < '2031-03-01'"),
        ("30 Feb 2031", "value < '2031-03-01'"),
        ("2031-02-30", "value < '2031-03-01'"),
        ("1,234", "value < 100"),
        ("n/a", "value < 100"),
        ("maybe", "value"),
    ],
)
@pytest.mark.parametrize("name", ["items.csv", "items.jsonl"])
def test_ambiguous_operand_is_an_error(run_items, name, value, condition):
    record = json.dumps({"id": 1, "vector": [1.5, 1], "value": value})
    text = f'id,d0,d1,value\n1,1.5,1,"{value}"\n' if name == "items.csv" else record
    assert f"has the value '{value}'" in run_items(name, text, "--item-filter", condition)


@pytest.mark.parametrize(
    "item_id", ["12-01-05", "25/03/28", "2031-05-04", "2101.00510", "true", "+49", "007"]
)
@pytest.mark.parametrize("name", ["items.csv", "items.jsonl"])
def test_text_ids_are_preserved_verbatim(run_items, name, item_id):
    text = (
        f"id,d0,d1\n{item_id},1.5,1\n" if name == "items.csv" else json.dumps({"id": item_id, "v": [1.5, 1]})
    )
    assert run_items(name, text) == [(item_id, 2.5)]


@pytest.mark.parametrize("condition", ["added = '2031-02-01'", "added > '2031-01-31'"])
def test_month_name_dates_are_accepted_in_conditions(run_items, condition):
    dates = ["3 Jan 2031", "1 Feb 2031", "01-FEB-2031", "1 February 2031", "Feb 1, 2031", "2031-02-01"]
    text = "id,added,d0,d1\n" + "".join(f'{item},"{added}",1,1.5\n' for item, added in enumerate(dates))
    assert run_items("items.csv", text, "--item-filter", condition) == [(item, 2.5) for item in range(1, 6)]


def test_an_id_option_keeps_decimal_ids_as_text(run_items):
    assert run_items("items.csv", "paper,d0,d1\n2101.10,1.5,1\n", "--item-id-column", "paper") == [
        ("2101.10", 2.5)
    ]


def test_column_types_do_not_depend_on_the_file(run_items, tmp_path):
    directory = tmp_path / "items"
    directory.mkdir()
    header = "id,country,code,price,in_stock,added,d0,d1\n"
    (directory / "no.csv").write_text(f"{header}1,NO,1.10,9,True,2031-05-04,1.5,1\n")
    other_rows = f"{header}2,SE,A1,9.50,false,,1,0.5\n"
    (directory / "se.csv.gz").write_bytes(gzip.compress(other_rows.encode()))
    copied = {"country": "NO", "code": "1.10", "price": 9.0, "in_stock": True, "added": date(2031, 5, 4)}
    options = [part for name in copied for part in ("--item-columns", name)]
    condition = "country IN ('NO') AND price < 100 AND in_stock AND code = '1.10'"
    assert run_items("items/", None, "--item-filter", condition, *options) == [(1, 2.5)]
    entries = pq.read_table(tmp_path / "top")["recommendations"][0].as_py()
    assert entries == [{"item_id": 1, "score": 2.5, **copied}]


def test_padded_log_excludes_text_ids(run_items, tmp_path):
    (tmp_path / "seen.csv").write_text("user_id, item_id\n1, b\n")
    items = "id,d0,d1\na,1.5,1\nb,3,1\n"
    assert run_items("items.csv", items, "--exclude", tmp_path / "seen.csv") == [("a", 2.5)]


def test_json_vectors_may_hold_numeric_strings(run_items):
    records = (json.dumps({"id": item, "vector": [str(score), "0"], "tags": ["7"]}) for item, score in RANKED)
    assert run_items("items.jsonl", "\ufeff" + "\r\n".join(records)) == RANKED


def test_wide_transposed_npy_names_the_cause(run_items, tmp_path):
    np.save(tmp_path / "items.npy", np.ones((2, 5000), np.float32))
    message = run_items("items.npy", None)
    assert "transposed" in message
    assert "PCA" not in message


def test_ids_beyond_64_bits_keep_every_digit(run_items):
    ids = [str(2**64 - n) for n in (1, 2)]
    assert run_items("items.csv", f"item_id,d0,d1\n{ids[0]},1,1.5\n{ids[1]},1,0.5\n") == [
        (ids[0], 2.5),
        (ids[1], 1.5),
    ]


@pytest.mark.parametrize("code", ["0x1A", "0b11", "12e3"])
def test_ids_that_resemble_numbers_are_preserved_verbatim(run_items, code):
    plain = "".join(f"{n},0,0\n" for n in range(500))
    assert run_items("items.csv", f"item_id,d0,d1\n{plain}{code},1,1.5\n")[0] == (code, 2.5)


def test_exponents_in_a_float_column_are_parsed_as_numbers(run_items):
    cheap = "".join(f"{n},5,0,0\n" for n in range(2, 500))
    text = f"item_id,price,d0,d1\n{cheap}0,1e3,1,1.5\n1,9.5,1,2\n"
    assert run_items("items.csv", text, "--item-filter", "price > 20") == [(0, 2.5)]


def test_json_lines_with_a_key_for_each_of_many_dimensions(run_items):
    rows = ({"id": item} | {f"d{n}": score / 256 for n in range(256)} for item, score in RANKED)
    assert run_items("items.jsonl", "\n".join(map(json.dumps, rows)), dimension=256) == RANKED


def test_config_keeps_lists_and_numbers_as_written(run_items, tmp_path):
    for item in (1, 2):
        (tmp_path / f"seen{item}.csv").write_text(f"user_id,item_id\n1,{item}\n")
    config, summary = tmp_path / "job.toml", tmp_path / "summary.json"
    logs = f"exclude = ['{tmp_path}/seen1.csv', '{tmp_path}/seen2.csv']"
    config.write_bytes(f"{logs}\r\nmodel-version = 1.10\r\nrecall = 0.95\r\n".encode("utf-8-sig"))
    assert run_items("items.csv", ACCEPTED["windows"], "--config", config, "--summary", summary) == [(3, 2.5)]
    assert {"model_version": "1.10", "recall_target": 0.95}.items() <= json.loads(summary.read_text()).items()
