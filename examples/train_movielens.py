"""Train Spark ALS on MovieLens ratings, and write the tables that docs/movielens.md works with."""

import argparse
from pathlib import Path

from pyspark.ml.recommendation import ALS
from pyspark.sql import SparkSession, Window
from pyspark.sql import functions as F

HELD_OUT_FRACTION = 0.2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", type=Path, help="the directory that holds ratings.csv and movies.csv")
parser.add_argument("output", type=Path, help="a new directory for the tables")
options = parser.parse_args()
source = options.source.resolve()
output = options.output.resolve()
if not (source / "ratings.csv").exists():
    parser.error(f"there is no ratings.csv in {source}: unzip the download, and give the directory inside it")
if output.exists():
    parser.error(f"{output} exists: remove it, or choose another directory")

spark = SparkSession.builder.config("spark.log.level", "ERROR").getOrCreate()
read = spark.read.options(header=True, escape='"')
ratings = read.csv(str(source / "ratings.csv"), "user_id INT, item_id INT, rating FLOAT, time LONG")
films = read.csv(str(source / "movies.csv"), "item_id INT, title STRING, genres STRING")

# Each user's latest ratings are hidden from the model, to evaluate it with.
history = Window.partitionBy("user_id").orderBy("time", "item_id")
ratings = ratings.withColumn("held_out", F.percent_rank().over(history) > 1 - HELD_OUT_FRACTION)
seen = ratings.where(~F.col("held_out"))
held_out = ratings.where("held_out")

als = ALS(userCol="user_id", itemCol="item_id", rank=16, maxIter=8, implicitPrefs=True, regParam=1.0, seed=0)
model = als.setNumBlocks(2).fit(seen)

tables = {
    "users": model.userFactors.select(F.col("id").alias("user_id"), "features"),
    "films": model.itemFactors.withColumnRenamed("id", "item_id")
    .join(films, "item_id", "inner")
    .select(
        "item_id",
        "features",
        "title",
        F.split("genres", r"\|").alias("genres"),
        F.substring_index("genres", "|", 1).alias("first_genre"),
    ),
    "seen": seen.select("user_id", "item_id"),
    "held-out": held_out.select("user_id", "item_id"),
}
for name, table in tables.items():
    table.write.parquet(str(output / name))
print(f"Wrote {', '.join(tables)} to {output}")
