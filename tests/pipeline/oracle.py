"""Brute force in float64, which shares no code with the package, and tables made from arrays."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def make_vector_table(ids, vectors, id_name="id", **columns):
    vectors = np.asarray(vectors, np.float32 if getattr(vectors, "dtype", None) == np.float32 else np.float64)
    lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    return pa.table({id_name: ids, "vector": lists.cast(pa.list_(lists.type.value_type)), **columns})


def make_pair_table(seen):
    """A table of exclusions from {user: items}."""
    users = [user for user, items in seen.items() for _ in items]
    return pa.table({"user_id": users, "item_id": [item for items in seen.values() for item in items]})


def generate_vectors(rng, count, dimension):
    """Clustered vectors of varying norm, like a trained model's. Every call has the same clusters."""
    centres = np.random.default_rng(0).normal(size=(24, dimension))
    vectors = centres[rng.integers(len(centres), size=count)] + rng.normal(scale=0.6, size=(count, dimension))
    return (vectors * rng.lognormal(sigma=0.2, size=(count, 1))).astype(np.float32)


def compute_exact_scores(user, items, metric="dot"):
    user, items = np.asarray(user, np.float64), np.asarray(items, np.float64)
    if metric == "euclidean":
        return np.sqrt(((items - user) ** 2).sum(axis=1))
    products = (items * user).sum(axis=1)
    if metric == "dot":
        return products
    with np.errstate(invalid="ignore"):  # A zero item has no cosine, and `select_top_k` skips NaN.
        return products / np.linalg.norm(items, axis=1) / np.linalg.norm(user)


def select_top_k(ids, scores, k, *, metric="dot", allowed=None, seen=(), groups=None, cap=None):
    """[(id, score)] by score and then id, taken greedily under the rules."""
    ids, seen, group_counts, result = list(ids), set(seen), Counter(), []
    order = np.array([id_.encode() for id_ in ids] if isinstance(ids[0], str) else ids)
    for row in np.lexsort((order, scores if metric == "euclidean" else -scores)):
        if np.isnan(scores[row]) or ids[row] in seen or (allowed is not None and not allowed[row]):
            continue
        if cap and groups[row] is not None:
            group_counts[groups[row]] += 1
            if group_counts[groups[row]] > cap:
                continue
        result.append((ids[row], float(scores[row])))
        if len(result) == k:
            break
    return result


def search_brute_force(users, items, k, metric="dot", seen=None):
    """{user: list} for two tables made by `make_vector_table`."""
    ids, vectors = items.column(0).to_pylist(), np.array(items["vector"].to_pylist())
    return {
        user: select_top_k(
            ids,
            compute_exact_scores(vector, vectors, metric),
            k,
            metric=metric,
            seen=(seen or {}).get(user, ()),
        )
        if metric == "euclidean" or any(vector)
        else []
        for user, vector in zip(users.column(0).to_pylist(), users["vector"].to_pylist(), strict=True)
    }


def to_arrow_table(result):
    """Convert a Spark DataFrame to an Arrow table. An Arrow table is returned unchanged."""
    if isinstance(result, pa.Table):
        return result
    rows = [row.asDict(recursive=True) for row in result.collect()]
    return pa.table({name: [row[name] for row in rows] for name in result.columns})


def get_lists_by_user(result):
    """{user id: [(id, score)]} from a nested DataFrame or Arrow table, in which no user id may repeat."""
    rows = to_arrow_table(result)
    user_ids, lists = rows.column(0).to_pylist(), rows["recommendations"].to_pylist()
    assert len(set(user_ids)) == len(user_ids)
    return {
        user_id: [(entry["item_id"], entry["score"]) for entry in entries]
        for user_id, entries in zip(user_ids, lists, strict=True)
    }


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for user_id, entries in expected.items():
        assert [id_ for id_, _ in found[user_id]] == [id_ for id_, _ in entries], user_id
        scores = [score for _, score in entries]
        assert [score for _, score in found[user_id]] == pytest.approx(scores, rel=1e-9, abs=0), user_id


def compute_mean_recall(found, expected):
    """A tie with the last true score counts as a hit. For metrics where higher is better."""
    return np.mean(
        [
            sum(score >= entries[-1][1] - 1e-9 for _, score in found[user_id]) / len(entries)
            for user_id, entries in expected.items()
        ]
    )


def read_published_lists(directory):
    """{user id: [(id, score)]} from a nested Parquet output."""
    return get_lists_by_user(pq.read_table(directory))


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_input_error(result, *phrases):
    """Exit status 2, and a short message that contains `phrases`."""
    message = result.err[result.err.find("Error: ") :]
    assert result.status == 2, result.out
    assert len(message.splitlines()) <= 3
    for phrase in phrases:
        assert phrase in message
