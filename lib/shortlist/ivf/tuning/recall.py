"""Accuracy measures, and the recall criterion. Scores are (users, k), best first, padded with NaN."""

import numpy as np

_TAIL_LOSS_FACTOR = 1.5  # At a target of 0.99, at most 1.5 users in 10,000 may miss everything.
_VALIDATION_TOLERANCE = 1.3  # The tail is noisy, and the plan has already passed on the tuning set.


def get_kth_scores(scores: np.ndarray) -> np.ndarray:
    """The last score of each list, or NaN for an empty one."""
    return scores[np.arange(len(scores)), np.count_nonzero(~np.isnan(scores), axis=1) - 1]


def compute_user_recalls(found: np.ndarray, truth: np.ndarray, metric: str) -> np.ndarray:
    """The share of each true list that was found, counting a tie with its last score. NaN if empty."""
    last = get_kth_scores(truth)[:, None]
    hits = np.count_nonzero(found <= last if metric == "euclidean" else found >= last, axis=1)
    with np.errstate(invalid="ignore"):
        return hits / np.count_nonzero(~np.isnan(truth), axis=1)


def compute_loss(recalls: np.ndarray, truth: np.ndarray, is_validation: bool = False) -> np.ndarray:
    """The criterion for (..., users) `recalls`: the mean or the tail loss, to compare with 1 − target."""
    losses = 1 - recalls
    # Two standard errors, and one more user who is assumed to miss everything.
    margin = 2 * losses.std(axis=-1) / np.sqrt(len(truth)) + recalls.mean(axis=-1) / (len(truth) + 1)
    # One miss is ignored, since in a short list that alone is a large loss.
    excess = np.maximum(losses - 1 / np.count_nonzero(~np.isnan(truth), axis=1), 0)
    tail_loss = np.sqrt(np.mean(excess * excess * excess, axis=-1) / _TAIL_LOSS_FACTOR)
    if is_validation:
        return np.maximum(losses.mean(axis=-1) + margin / 2, tail_loss / _VALIDATION_TOLERANCE)
    return np.maximum(losses.mean(axis=-1) + margin, tail_loss)


def compute_precision_at_k(found_rows: np.ndarray, true_rows: np.ndarray) -> float:
    """The share of true items that were found, with no allowance for ties. Rows are padded with -1."""
    width = int(max(found_rows.max(), true_rows.max())) + 1
    found, true = (
        (rows + width * np.arange(len(rows))[:, None])[rows >= 0] for rows in (found_rows, true_rows)
    )
    return float(np.isin(true, found).mean())


def compute_rmse_at_k(found: np.ndarray, truth: np.ndarray) -> float:
    """The root mean square gap between the two lists' scores, rank by rank."""
    gaps = (found - truth)[~np.isnan(found - truth)]
    return float(np.hypot.reduce(gaps) / np.sqrt(len(gaps)))
