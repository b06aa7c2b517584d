"""Write the tables of a small synthetic shop, which docs/cookbook.md works with."""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

USER_COUNT = 600
ITEM_COUNT = 1_000
DIMENSION = 16
PURCHASES_PER_USER = 8
CATEGORIES = np.array(["boots", "coat", "kettle", "lamp", "novel", "puzzle", "scarf", "tent"])
MARKETS = np.array(["de", "fr", "uk"])
BRANDS = np.array(["Alder", "Birch", "Cedar", "Elm", "Fir", "Hazel", "Larch", "Maple", "Oak", "Pine"])
DAYS = np.array(["2031-05-03", "2031-05-04"], "datetime64[D]")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path, help="a new directory for the tables")
output_directory = parser.parse_args().output_directory
if output_directory.exists():
    parser.error(f"{output_directory} exists: remove it, or choose another directory")
output_directory.mkdir(parents=True)

rng = np.random.default_rng(0)
centres = rng.normal(size=(len(CATEGORIES), DIMENSION))


def draw_vectors(count: int) -> np.ndarray:
    """Draw (count, DIMENSION) vectors. Row n is near the centre of category n modulo their count."""
    return centres[np.arange(count) % len(CATEGORIES)] + rng.normal(scale=0.6, size=(count, DIMENSION))


def to_vector_column(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), DIMENSION)


user_vectors = draw_vectors(USER_COUNT)
item_vectors = draw_vectors(ITEM_COUNT)
brands = rng.choice(BRANDS, ITEM_COUNT)
item_vectors /= np.linalg.norm(item_vectors, axis=1, keepdims=True)
users = {
    "user_id": np.arange(USER_COUNT),
    "embedding": to_vector_column(user_vectors),
    "market": rng.choice(MARKETS, USER_COUNT),
    "blocked_brands": [rng.choice(BRANDS, rng.integers(3), replace=False) for _ in range(USER_COUNT)],
    "subscribed": rng.random(USER_COUNT) < 0.7,
}
items = {
    "item_id": np.arange(ITEM_COUNT),
    "embedding": to_vector_column(item_vectors),
    "title": [f"{brand} {CATEGORIES[n % len(CATEGORIES)]} no. {n}" for n, brand in enumerate(brands)],
    "brand": brands,
    "markets": [rng.choice(MARKETS, rng.integers(1, 4), replace=False) for _ in range(ITEM_COUNT)],
    "in_stock": rng.random(ITEM_COUNT) < 0.9,
}
items["stock"] = np.where(items["in_stock"], 1 + np.arange(ITEM_COUNT) % 8, 0)
pq.write_table(pa.table(users), output_directory / "users.parquet")
pq.write_table(pa.table(items), output_directory / "items.parquet")
np.save(output_directory / "descriptions.npy", draw_vectors(ITEM_COUNT).astype(np.float16))

bought = np.argsort(-(user_vectors @ item_vectors.T + rng.gumbel(scale=0.3, size=(USER_COUNT, ITEM_COUNT))))[
    :, :PURCHASES_PER_USER
].ravel()
purchases = {"user_id": np.repeat(np.arange(USER_COUNT), PURCHASES_PER_USER), "item_id": bought}
csv.write_csv(
    pa.table(purchases | {"day": rng.choice(DAYS, len(bought))}), output_directory / "purchases.csv"
)

for day in DAYS:
    for role, vectors in (("user", user_vectors), ("item", item_vectors)):
        (partition := output_directory / f"daily-{role}s" / f"dt={day}").mkdir(parents=True)
        perturbed = to_vector_column(vectors * rng.normal(1, 0.05, vectors.shape))
        pq.write_table(
            pa.table({f"{role}_id": np.arange(len(perturbed)), "embedding": perturbed}),
            partition / "0.parquet",
        )
print(f"Wrote {', '.join(sorted(path.name for path in output_directory.iterdir()))} to {output_directory}")
