"""`--report`: its counts against the published lists, its warnings, and its page."""

import base64
import json
import re
from collections import Counter
from decimal import Decimal
from html.parser import HTMLParser
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.oracle import make_pair_table, make_vector_table, search_brute_force
from pipeline.test_quality_gate import remove_gate_state
from shortlist.results import tasks
from shortlist.results.warnings import list_warnings

MARKUP = '<b id="x">Tom & $\\Jerry$</b> {{ 7 * 7 }}'
K = 4


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += filter(None, [data.strip()])


class ReportResult(NamedTuple):
    summary: dict
    page: Page


def create_unit_vectors(rows, seed):
    vectors = np.random.default_rng(seed).normal(size=(rows, 5))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


ITEMS = make_vector_table(
    range(200), create_unit_vectors(200, 0), "item_id", title=[f"Film {n}" for n in range(200)]
)
USERS = make_vector_table([f"u{n}" for n in range(60)], create_unit_vectors(60, 1), "user_id")


@pytest.fixture
def run_with_report(shortlist, tmp_path):
    def run_command(*options, command="run", **tables):
        for role, rows in tables.items():
            pq.write_table(rows, tmp_path / role)
        paths = {name: tmp_path / name for name in (*tables, "output", "summary", "report")}
        result = shortlist(command, "--k", K, *options, *(f"--{name}={path}" for name, path in paths.items()))
        assert result.status == 0, result.err
        return ReportResult(json.loads(paths["summary"].read_text()), Page(paths["report"].read_text()))

    return run_command


def get_item_ids(lists):
    return {user: [item for item, _ in top] for user, top in lists.items()}


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--layout=long", "--format=jsonl"],
        ["--format=jsonl", "--run-date=2031-05-04"],
        ["--format=delta"],
    ],
    ids=["nested", "long jsonl", "dated jsonl", "delta"],
)
def test_counts_and_change_match_the_published_lists(run_with_report, options, monkeypatch):
    if options:  # As if there were too many counts for Spark to collect on the driver.
        monkeypatch.setattr("shortlist.results.list_profile.BYTES_PER_COUNT", 2**40)
    first = run_with_report(*options, items=ITEMS, users=USERS[:50])
    assert (first.summary["change"], first.summary["warnings"]) == (None, [])
    assert "No warnings" in first.page.texts

    old = get_item_ids(search_brute_force(USERS[:50], ITEMS, K))
    seen = {user: old[user][:1] for user in list(old)[10:30]}
    new = get_item_ids(search_brute_force(USERS[10:], ITEMS, K, seen=seen))
    later = [option.replace("05-04", "05-05") for option in options]
    summary, page = run_with_report(*later, items=ITEMS, users=USERS[10:], exclude=make_pair_table(seen))

    counts = Counter(item for top in new.values() for item in top)
    top_counts = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    assert summary["top_items"] == [{"item_id": item, "count": count} for item, count in top_counts[:20]]
    assert summary["coverage"] == {
        "items": len(counts),
        "share": len(counts) / 200,
        "items_for_half": next(n for n in range(200) if sum(count for _, count in top_counts[:n]) >= 100),
        "top_percent_share": pytest.approx((top_counts[0][1] + top_counts[1][1]) / 200),
    }
    expected = {"compared_lists": 40, "overlap": 1 - 0.5 / K, "identical_lists": 0.5, "lost_lists": 0.2}
    assert {name: summary["change"][name] for name in expected} == pytest.approx(expected)
    assert summary["change"]["before"]["listed_items"] == len({item for top in old.values() for item in top})

    shown = [text.removeprefix("User ") for text in page.texts if text.startswith("User u")]
    cards = page.texts[page.texts.index("Sample lists") : page.texts.index("The inputs")]
    assert len(shown) == 6
    assert [text for text in cards if text.startswith("Film")] == [
        f"Film {item} [{item}]" for user in shown for item in new[user] + seen.get(user, [])
    ]
    assert cards.count("new") == len(seen.keys() & shown) > 0


@pytest.mark.only("local")
def test_a_sample_compares_the_same_users_across_layouts_and_id_types(run_with_report, monkeypatch):
    monkeypatch.setattr("shortlist.results.list_profile.MAX_SAMPLED_LISTS", 20)
    run_with_report(items=ITEMS, users=USERS)
    decimals = pa.array(map(Decimal, range(200)), pa.decimal128(20, 0))
    summary, _ = run_with_report("--layout=long", items=ITEMS.set_column(0, "item_id", decimals), users=USERS)
    assert 8 < summary["change"]["compared_lists"] < 35
    assert (summary["change"]["identical_lists"], summary["change"]["new_lists"]) == (1, 0)
    assert summary["warnings"][0].startswith("No compared list has changed")


@pytest.mark.only("local")
def test_damaged_previous_output_is_replaced(run_with_report, tmp_path):
    run_with_report(items=ITEMS, users=USERS)
    remove_gate_state(tmp_path / "output")
    next((tmp_path / "output").glob("*.parquet")).write_bytes(b"PAR1 and no more")
    summary, _ = run_with_report(items=ITEMS, users=USERS)
    assert summary["warnings"][0].startswith("The previous lists could not be compared")
    assert len(pq.read_table(tmp_path / "output")) == 60


@pytest.mark.only("local")
def test_report_shows_gates_metrics_and_failure(run_with_report, shortlist, tmp_path):
    items = ITEMS.set_column(0, "item_id", [[f"i{n}" for n in range(200)]])
    expected = get_item_ids(search_brute_force(USERS, items, K))
    tables = {"items": items, "users": USERS, "exclude": make_pair_table({user: ["i7"] for user in expected})}
    tables["truth"] = make_pair_table({user: top[:1] for user, top in expected.items() if top[0] != "i7"})
    run_with_report(**tables)
    summary, page = run_with_report("--require", "ndcg > 0.5", **tables)
    rows = " | ".join(page.texts)
    assert "| users | 60 | 30 | passed |" in rows
    assert f"| agreement | {summary['agreement']:.3g} |" in rows
    assert "| ndcg > 0.5 | true | – | passed |" in rows
    assert "| Precision@4 | 0.2500 |" in rows
    assert rows.count("| History: 1 of 1 excluded items | Film 7 [i7] |") == 6

    paths = (f"--{name}={tmp_path / name}" for name in ("items", "users", "output", "report"))
    assert shortlist("run", *paths).status == 2
    rows = " | ".join(Page((tmp_path / "report").read_text()).texts)
    assert "| Not published |" in rows
    assert "| Result | matched exclusion pairs per user | 0 | 0.5 | FAILED |" in rows


@pytest.mark.only("local")
def test_similar_items_are_shown_with_copied_text(run_with_report, shortlist, tmp_path):
    items = ITEMS.append_column("tags", [[["old", None, "new\x1b" + "x" * 200]] * 200])
    pq.write_table(items, tmp_path / "items")
    assert not shortlist("build-index", "--items", tmp_path / "items", "--index", tmp_path / "index").status
    options = "--index", tmp_path / "index", "--layout=long", "--item-columns=tags"
    summary, page = run_with_report(*options, command="similar-items", items=items)
    counts = Counter(pq.read_table(tmp_path / "output")["similar_item_id"].to_pylist())
    assert summary["coverage"]["items"] == len(counts)
    assert sum(bool(re.match(r"Similar to Film \d+ · old, new x+… \[", text)) for text in page.texts) == 6


@pytest.mark.only("local")
def test_text_is_escaped_and_charts_are_embedded(run_with_report):
    vectors = np.abs(create_unit_vectors(200, 0))
    vectors[7] *= 100
    items = make_vector_table(range(200), vectors, "item_id", product_name=[MARKUP] * 200)
    users = make_vector_table(
        [f"{MARKUP}{n}" for n in range(60)], np.abs(create_unit_vectors(60, 1)), "user_id"
    )
    _, page = run_with_report("--model-version", MARKUP, "--search=buckets", items=items, users=users)
    assert "b" not in page.tags
    assert page.texts[page.texts.index("Warnings") + 1] == f"{MARKUP} (item 7) is in 100% of the lists."
    assert sum(text.startswith(f"User {MARKUP}") for text in page.texts) == 6
    assert len(page.sources) >= 5
    for source in page.sources:
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert ElementTree.fromstring(svg).tag.endswith("svg")


@pytest.mark.only("local")
@pytest.mark.parametrize("options", [["--layout=long"], ["--format=jsonl"]], ids=" ".join)
def test_report_is_written_for_empty_lists(run_with_report, options):
    run_with_report(*options, items=ITEMS, users=USERS)
    summary, page = run_with_report(*options, "--min-score=2", "--max-shrink=1", items=ITEMS, users=USERS)
    assert (summary["top_items"], summary["change"]["lost_lists"]) == ([], 1)
    assert "too few items pass the rules" in page.texts


def test_count_aggregation_uses_bounded_memory(monkeypatch):
    monkeypatch.setattr(tasks, "MAX_PENDING_COUNTS", 10)
    profiler = tasks.ListProfiler(
        pa.field("user_id", pa.int64()), pa.field("item_id", pa.int64()), True, None
    )
    allocated_bytes = []

    def generate_counts():
        for _ in range(100):
            allocated_bytes.append(pa.total_allocated_bytes())
            yield pa.record_batch({"item": range(5000), "count": [2] * 5000})

    (totals,) = filter(len, profiler.sum_counts(generate_counts()))
    assert totals["count"].to_pylist() == [200] * 5000
    assert max(allocated_bytes) - allocated_bytes[0] < 20 * 5000 * 16


CHANGE = {
    "compared_lists": 900,
    "overlap": 0.8,
    "identical_lists": 0.1,
    "new_lists": 0.1,
    "lost_lists": 0.1,
    "before": {"items": 2000, "listed_items": 900},
}
HEALTHY = {
    "users": 1000,
    "k": 10,
    "items": 2000,
    "eligible_items": 2000,
    "recommendations": 10_000,
    "top_items": [{"item_id": 7, "count": 200}],
    "coverage": {"items": 800},
    "change": None,
    "agreement": 0.9,
    "self_agreement": 0.95,
    "short_lists": 10,
    "cold_users": 10,
    "recall_target": 0.95,
    "recall_by_group": [{"group": "market = de", "recall": 0.93}],
    "excluded_pairs": {"read": 100, "dropped": 20},
    "candidate_pairs": None,
    "columns": {},
    "rejected": {},
}


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ({"top_items": [{"item_id": 7, "count": 680}]}, "Item 7 is in 68%"),
        ({"top_items": [{"item_id": 7, "count": 680}], "eligible_items": 16}, None),
        ({"coverage": {"items": 40}}, "Only 40 of the 2,000"),
        ({"eligible_items": 10**6}, None),
        ({"change": CHANGE}, None),
        ({"change": CHANGE, "agreement": None}, "Agreement was not checked"),
        ({"change": CHANGE | {"overlap": 0.2}}, "kept only 20%"),
        ({"change": CHANGE | {"lost_lists": 0.3}}, "30% of the previous run's lists are gone"),
        ({"change": CHANGE | {"new_lists": 0.3}}, "30% of the lists were not"),
        ({"change": CHANGE, "items": 1200}, "from 2,000 to 1,200"),
        ({"short_lists": 300, "short_lists_by_cause": {"cold user": 1, "rules": 299}}, "cause: rules"),
        ({"cold_users": 300, "cold_users_by_cause": {"no vector": 300}}, "30% of the lists are for cold"),
        ({"recall_by_group": [{"group": "market = de", "recall": 0.8}]}, "market = de"),
        ({"excluded_pairs": {"read": 100, "dropped": 90}}, "90% of the exclusions"),
        ({"excluded_pairs": {"read": 100, "dropped": 90}, "columns": {"audience": {}}}, None),
        ({"rejected": {"users": {"NaN value": 3}}}, "users were rejected: 3"),
    ],
)
def test_each_anomaly_gives_one_warning(overrides, warning):
    assert [warning in text for text in list_warnings(HEALTHY | overrides, {})] == ([True] if warning else [])
