"""`shortlist demo`: the whole pipeline on generated listeners and albums, in a temporary directory."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from rich import box
from rich.table import Table

from shortlist.cli.printing import print_search_result, print_text
from shortlist.columnar.arrays import as_lists
from shortlist.workflows import commands
from shortlist.workflows.job import Job
from shortlist.workflows.recommendations import build_and_recommend

GENRES = (
    "ambient",
    "blues",
    "country",
    "disco",
    "folk",
    "funk",
    "jazz",
    "metal",
    "opera",
    "punk",
    "salsa",
    "soul",
)
LISTENERS = 10_000
ALBUMS = 30_000
DIMENSION = 32
EXCLUSIONS_PER_LISTENER = 20


def run_demo(job: Job, options: commands.Demo) -> None:
    with tempfile.TemporaryDirectory(prefix="shortlist-demo-") as name:
        paths = {role: str(Path(name, role)) for role in ("users", "items", "exclude", "index", "output")}
        tables = _generate_tables(np.random.default_rng(0))
        for role, table in tables.items():
            pq.write_table(table, paths[role])
        print_text(
            f"Finding 5 albums that they have not heard, among {ALBUMS:,}, for {LISTENERS:,} listeners.\n"
        )
        run_options = commands.Run.parse(
            **paths, k=5, recall=0.95, **options.model_dump(exclude_unset=True, exclude={"config"})
        )
        run_job = Job(job.engine, job.summary_fields["engine_reason"], run_options)
        print_search_result(build_and_recommend(run_job, run_options))
        sample_ids = tables["users"]["user_id"][:5]
        lists = pa.concat_tables(
            pq.ParquetFile(file).read() for file in Path(paths["output"]).glob("*.parquet")
        )
        lists = lists.filter(pc.is_in(lists["user_id"], sample_ids.combine_chunks()))

    table = Table("Listener", "Best albums, with scores", box=box.SIMPLE_HEAD)
    for row in lists.sort_by("user_id").to_pylist():
        albums = (f"{album['item_id']} ({album['score']:.1f})" for album in row["recommendations"])
        table.add_row(row["user_id"], ", ".join(albums))
    print_text(table)
    print_text("Next, your own tables: shortlist run --items PATH --users PATH --output PATH")


def _generate_tables(rng: np.random.Generator) -> dict[str, pa.Table]:
    """Vectors scatter around one centre for each genre, and popular albums have longer ones."""
    centres = rng.normal(size=(len(GENRES), DIMENSION)) / np.sqrt(DIMENSION)

    def draw_vectors(count: int, noun: str) -> tuple[np.ndarray, np.ndarray]:
        genres = np.arange(count) % len(GENRES)
        ids = np.array([f"{GENRES[genre]}-{noun}{number}" for number, genre in enumerate(genres)])
        return ids, centres[genres] + rng.normal(scale=0.12, size=(count, DIMENSION))

    listeners, user_vectors = draw_vectors(LISTENERS, "fan-")
    albums, item_vectors = draw_vectors(ALBUMS, "")
    item_vectors *= rng.lognormal(sigma=0.1, size=(ALBUMS, 1))
    excluded_rows = rng.integers(ALBUMS, size=LISTENERS * EXCLUSIONS_PER_LISTENER)
    return {
        "users": pa.table({"user_id": listeners, "vector": as_lists(user_vectors.astype(np.float32))}),
        "items": pa.table({"item_id": albums, "vector": as_lists(item_vectors.astype(np.float32))}),
        "exclude": pa.table(
            {"user_id": np.repeat(listeners, EXCLUSIONS_PER_LISTENER), "item_id": albums[excluded_rows]}
        ),
    }
