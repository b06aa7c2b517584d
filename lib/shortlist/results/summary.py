"""The parts of a run's summary. Every value is plain JSON; docs/summary.md lists the fields."""

from typing import Any

from shortlist.dataflow.progress import Progress
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import TaskCounters
from shortlist.indexing.histograms import compute_histogram, compute_norm_histogram
from shortlist.indexing.item_index import ItemIndex
from shortlist.inputs.embeddings import EmbeddingTable
from shortlist.ivf.tuning.planner import TuningResult
from shortlist.joins.interface import JoinInput, JoinResult
from shortlist.results.recall import compute_recall_by_group

Summary = dict[str, Any]

# Approximate rates of one core, for `explain`: the search, and an engine's handling of each value in and out.
MULTIPLY_ADDS_PER_SECOND = 1e11
VALUES_PER_SECOND = {"spark": 1.5e7, "local": 6e7}

_FIELDS = """
    command engine engine_reason users users_read items eligible_items cold_users cold_users_by_cause
    zero_items short_lists short_lists_by_cause empty_lists recommendations excluded_pairs candidate_pairs
    fallback_items k metric dimension model_version index_version search search_reason routing buckets
    buckets_reason join join_reason shards shards_per_user recall_target recall_measured recall_by_group
    precision_at_k rmse_at_k scanned_fraction work exact_work core_hours seconds stages warnings inputs
    columns output rejected curve histograms top_items coverage change agreement self_agreement gates update
    changes_output incremental
    truncated_lists allocation
"""
ACCURACY_METRICS = ("precision", "recall", "ndcg", "map", "hit_rate")
TRUTH_FIELDS = (*ACCURACY_METRICS, "truth_users", "truth_users_without_list")


def make_empty_summary() -> Summary:
    return dict.fromkeys([*_FIELDS.split(), *TRUTH_FIELDS]) | {
        "warnings": [],
        "inputs": {},
        "rejected": {},
        "columns": {},
    }


def describe_input(table: Table) -> dict[str, Any]:
    """A table's entry in `inputs`."""
    entry: dict[str, Any] = {"table": table.address, "version": table.version}
    if table.files and table.files.empty_file_count:
        entry["empty_files"] = table.files.empty_file_count
    return entry


def summarize_timing(progress: Progress) -> Summary:
    stages = {name: round(seconds, 3) for name, seconds in progress.seconds.items()}
    return {"seconds": round(progress.elapsed_seconds, 3), "stages": stages}


def summarize_index(index: ItemIndex, users: EmbeddingTable | None = None) -> Summary:
    metadata = index.metadata
    columns = {"items": metadata.columns, "users": users and users.columns}
    rejected = {"items": metadata.rejected_counts, "users": users and users.rejected_counts}
    return make_empty_summary() | {
        "engine": index.engine.name,
        "items": metadata.item_count,
        "zero_items": metadata.zero_item_count,
        "metric": index.partitioner.space.metric,
        "dimension": index.format.dimension,
        "model_version": metadata.model_version,
        "buckets": index.partitioner.buckets,
        "buckets_reason": index.partitioner.reason,
        "histograms": {"item_norms": metadata.item_norms},
        "columns": {role: chosen for role, chosen in columns.items() if chosen},
        "rejected": {role: reasons for role, reasons in rejected.items() if reasons},
    }


def summarize_plan(join_input: JoinInput, joined: JoinResult, planned: TuningResult) -> Summary:
    requests = join_input.requests
    summary = summarize_index(join_input.index, join_input.requests.users)
    summary["histograms"] |= {
        "bucket_sizes": compute_histogram(joined.bucket_sizes),
        "user_norms": compute_norm_histogram(requests.decoder.decode(requests.sample).vectors),
    }
    if len(planned.recalls):
        summary["histograms"]["recall_by_user"] = compute_histogram(planned.recalls, top=1, bins=20)
    if join_input.attributes:
        summary["columns"]["items"] = join_input.index.metadata.columns | {
            "id": join_input.attributes.id_name
        }
    rejected_count = (
        requests.users.row_count - requests.users.valid_row_count
        if requests.users and not requests.has_audience
        else 0
    )
    summary |= {
        "users": requests.user_count - rejected_count,
        "users_read": requests.users and requests.users.row_count,
        "columns": summary["columns"] | requests.columns,
        "eligible_items": int(joined.bucket_sizes.sum()),
        "k": join_input.options.k,
        "search": planned.plan.search,
        "search_reason": "Given candidates are ranked exactly."
        if "candidates" in requests.pair_counts
        else planned.reason,
        "routing": join_input.options.routing,
        "shards": joined.shard_count,
        "recall_target": join_input.options.recall,
        "recall_measured": _to_float(planned.recall),
        "recall_by_group": compute_recall_by_group(join_input, planned),
        "precision_at_k": _to_float(planned.precision),
        "rmse_at_k": _to_float(planned.rmse),
        "scanned_fraction": _to_float(planned.scanned_fraction),
        "work": _to_float(planned.work),
        "exact_work": _to_float(planned.exact_work),
        "curve": [
            {"recall": float(recall), "scanned_fraction": float(scanned), "work": float(work)}
            for recall, scanned, work in planned.curve
        ],
    }
    return summary | {"core_hours": estimate_core_hours(summary, summary["work"])}


def estimate_core_hours(summary: Summary, work: float) -> float:
    """The cost of serving the summary's users, at `work` multiply-adds for each."""
    handling = (summary["dimension"] + 4 * summary["k"]) / VALUES_PER_SECOND[summary["engine"]]
    return float(summary["users"] * (work / MULTIPLY_ADDS_PER_SECOND + handling) / 3600)


def summarize_counters(join_input: JoinInput, counters: TaskCounters, eligible_items: int) -> Summary:
    """The fields that the tasks counted over the whole output."""
    counts = counters.counts
    cold = counters.get_counts_by_name("cold")
    short = counters.get_counts_by_name("short")
    warm_count = max(counts["users"] - sum(cold.values()), 1)
    summary = {
        "cold_users": sum(cold.values()),
        "cold_users_by_cause": cold,
        "short_lists": sum(short.values()),
        "short_lists_by_cause": short,
        "empty_lists": counts["empty_lists"],
        "truncated_lists": counts.get("truncated_lists"),
        "recommendations": counts["recommendations"],
        "shards_per_user": counts["visits"] / warm_count,
        "scanned_fraction": counts["scanned"] / warm_count / eligible_items,
        "work": counts["work"] / warm_count,
    }
    for column, read in join_input.requests.pair_counts.items():
        name = "excluded_pairs" if column == "excluded" else "candidate_pairs"
        summary[name] = {"read": read, "matched": counts[column], "dropped": read - counts[column]}
    return summary


def _to_float(value: float | None) -> float | None:
    return None if value is None else float(value)
