"""Recall by float64 brute force. Nothing here shares code with Shortlist or a peer."""

import numpy as np
from scipy import sparse

ITEM_BLOCK = 8192
USER_BLOCK = 256
# Two float64 sums of the same products differ by this much, so closer scores count as tied.
TIE_TOLERANCE = 1e-12


def to_linear_form(items: np.ndarray, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Weights and offsets such that ``user @ weights + offsets`` ranks `items` (..., d), best highest."""
    items = items.astype(np.float64)
    squared_norms = np.einsum("...d,...d->...", items, items)
    if metric == "cosine":
        norms = np.sqrt(np.where(squared_norms > 0, squared_norms, 1))
        return items / norms[..., None], np.where(squared_norms > 0, 0, -np.inf)
    return items, -squared_norms / 2 if metric == "euclidean" else np.zeros_like(squared_norms)


def compute_top_scores(
    users: np.ndarray, items: np.ndarray, k: int, metric: str = "dot", seen: sparse.csr_array | None = None
) -> np.ndarray:
    """Each user's k best scores, (users, k), best first, leaving out the pairs in `seen`."""
    users = users.astype(np.float64)
    best = np.full((len(users), k), -np.inf)
    for start in range(0, len(items), ITEM_BLOCK):
        weights, offsets = to_linear_form(items[start : start + ITEM_BLOCK], metric)
        for first in range(0, len(users), USER_BLOCK):
            block = slice(first, first + USER_BLOCK)
            scores = users[block] @ weights.T
            scores += offsets
            if seen is not None:
                scores[seen[block, start : start + ITEM_BLOCK].nonzero()] = -np.inf
            best[block] = np.partition(np.hstack([best[block], scores]), -k, axis=1)[:, -k:]
    return np.sort(best, axis=1)[:, ::-1]


def compute_recalls(
    users: np.ndarray, items: np.ndarray, rows: np.ndarray, truth: np.ndarray, metric: str = "dot"
) -> np.ndarray:
    """Each user's recall, from a search's `rows` (users, k) and the `truth` of `compute_top_scores`.

    A tie with the k-th score is a hit. Padding (-1) and repeats are misses.
    """
    k = rows.shape[1]
    rows = np.sort(rows.astype(np.int64), axis=1)
    hits = (rows < len(items)) & (rows >= 0) & (np.diff(rows, axis=1, prepend=-1) != 0)
    min_scores = truth[:, k - 1] - TIE_TOLERANCE * np.abs(truth[:, [0, k - 1]]).max(axis=1)
    for rank in range(k):
        weights, offsets = to_linear_form(items[np.where(hits[:, rank], rows[:, rank], 0)], metric)
        hits[:, rank] &= np.einsum("ud,ud->u", users, weights) + offsets >= min_scores
    return hits.mean(axis=1)
