"""The workflow that tries every hash family and bucketing on a sample of the tables."""

from dataclasses import asdict
from typing import Any

import numpy as np

from shortlist.columnar.arrays import as_single_batch
from shortlist.evaluation.hash_comparison import (
    CODE_LENGTHS,
    HashComparison,
    compare_hash_families,
    get_item_sample_size,
)
from shortlist.inputs.embeddings import open_embeddings
from shortlist.ivf.tuning.planner import SAMPLE_USERS
from shortlist.report import hashes
from shortlist.workflows import commands
from shortlist.workflows.job import Job


def compare_hashes(job: Job, options: commands.CompareHashes) -> tuple[HashComparison, dict[str, Any]]:
    """Return the comparison, and the columns that were selected in each table."""
    with job.progress.track_stage("Sampling"):
        items, users = (open_embeddings(job.tables[f"{role}s"], role, options) for role in ("item", "user"))
        items.infer_dimension([as_single_batch(items.frame.head(1000))])
        items.compute_profile(get_item_sample_size(items.frame.count(), items.dimension))
        users.compute_profile(SAMPLE_USERS)
        users.require_dimension(items.dimension)
        for table in (items, users):
            table.validate_rows()
    with job.progress.track_stage("Comparing"):
        result = compare_hash_families(
            items.get_sample_vectors().astype(np.result_type(items.decoder.dtype, np.float32), copy=False),
            users.get_sample_vectors(),
            metric=options.metric,
            k=options.k,
            recall=options.recall,
            seed=options.seed,
        )

    columns = {"items": items.columns, "users": users.columns}
    if options.report:
        job.resolve_auxiliary_file(options.report).write_bytes(hashes.render_hash_report(result).encode())
    job.write_summary(_summarize_comparison(result) | {"columns": columns})
    return result, columns


def _summarize_comparison(result: HashComparison) -> dict[str, Any]:
    return {
        "sampled_items": result.item_count,
        "sampled_users": result.user_count,
        "metric": result.metric,
        "k": result.k,
        "recall_target": result.recall,
        "neighbour_cosine": result.rho,
        "code_lengths": CODE_LENGTHS,
        "families": [asdict(row) for row in result.families],
        "bucketings": [
            {
                "buckets": row.buckets,
                "routing": row.routing,
                "recall_measured": row.planned.recall,
                "scanned_fraction": row.planned.scanned_fraction,
                "work": row.planned.work,
            }
            for row in result.bucketings
        ],
        "exact_work": result.exact_work,
        "recommended_options": result.options,
    }
