"""Print one list of a recommendations table, with the films' titles. Needs no Spark."""

import argparse

import pyarrow.parquet as pq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recommendations", help="the output of run, recommend or similar-items")
parser.add_argument("films", help="the films table that train_movielens.py wrote")
parser.add_argument("id", type=int, help="a user's id; for similar items, a film's")
options = parser.parse_args()

table = pq.read_table(options.films, columns=["item_id", "title", "genres"])
films = {film["item_id"]: film for film in table.to_pylist()}
query_ids, lists = pq.read_table(options.recommendations).columns[:2]
lists_by_id = dict(zip(query_ids.to_pylist(), lists.to_pylist(), strict=True))
if options.id not in lists_by_id:
    parser.error(f"there is no list for {options.id}: try {min(lists_by_id)}")

for entry in lists_by_id[options.id]:
    film = films[entry["item_id"]]
    print(f"{entry['score']:6.3f}  {film['title']}  [{', '.join(film['genres'])}]")
