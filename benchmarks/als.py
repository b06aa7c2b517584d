"""The ALS drop-in against Spark's own `recommendForAllUsers`, on models of several sizes in one session."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.recommendation import ALS, ALSModel
from pyspark.sql import SparkSession

from benchmarks import results
from benchmarks.running import measure_best_seconds
from benchmarks.spark_baselines import K
from shortlist.als import ALSRecommender
from shortlist.columnar.arrays import as_lists
from shortlist.engines.spark.launch.session import local_session

SIZES = ("671x9066", "20000x20000", "200000x500", "500x200000")
BLOCK_COUNT = 10  # The default of ALS.


def create_model(spark: SparkSession, directory: Path, users: np.ndarray, items: np.ndarray) -> ALSModel:
    """Return a model with these factors, by replacing those of a saved one."""
    ratings = spark.range(2, numPartitions=1).selectExpr("id AS user", "id AS item", "1.0 AS rating")
    ALS(rank=users.shape[1], maxIter=0).setNumBlocks(1).fit(ratings).save(str(directory))
    for name, vectors in (("userFactors", users), ("itemFactors", items)):
        for path in (directory / name).iterdir():
            path.unlink()
        table = pa.table({"id": np.arange(len(vectors), dtype=np.int32), "features": as_lists(vectors)})
        for block in range(BLOCK_COUNT):
            rows = table.take(np.arange(block, len(table), BLOCK_COUNT))
            pq.write_table(rows, directory / name / f"part-{block}.parquet", use_dictionary=False)
    model = ALSModel.load(str(directory))
    for factors in (model.userFactors, model.itemFactors):  # As after training, they are in memory.
        factors.cache().count()
    return model


def measure_model(model: ALSModel, output: Path, rounds: int) -> dict[str, float]:
    """The drop-in builds its index in every round."""
    recommenders = {"spark": lambda: model, "shortlist": lambda: ALSRecommender(model)}
    jobs = {
        name: lambda create=create: create().recommendForAllUsers(K).write.parquet(str(output), "overwrite")
        for name, create in recommenders.items()
    }
    seconds = measure_best_seconds(jobs, rounds)
    speed_over_spark = seconds["spark"] / seconds["shortlist"]
    return {f"{name}_seconds": seconds[name] for name in jobs} | {"speed_over_spark": speed_over_spark}


def main() -> None:
    parser = results.create_parser(__doc__)
    parser.add_argument("--set", default="goodreads-als")
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="USERSxITEMS")
    parser.add_argument("--rounds", type=int, default=3, help="the first warms Spark up")
    options = parser.parse_args()
    users, items = (np.load(options.data / options.set / f"{role}.npy") for role in ("users", "items"))
    rows = []
    with local_session({}) as spark:
        for size in options.sizes:
            user_count, item_count = map(int, size.split("x"))
            with tempfile.TemporaryDirectory() as directory:
                model = create_model(spark, Path(directory, "model"), users[:user_count], items[:item_count])
                rows.append({"size": size} | measure_model(model, Path(directory, "top"), options.rounds))
    results.write_report(options.out, "als", rows, set=options.set)


if __name__ == "__main__":
    main()
