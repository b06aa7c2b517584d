"""The greedy allocation of one set of users, with refills of their candidates."""

from typing import NamedTuple

import numpy as np

from shortlist.ivf.search.request import RaggedArray
from shortlist.joins.allocation.refill import Refiller
from shortlist.joins.shard import Ranking
from shortlist.kernels.allocation import ItemState, UserLists, UserQueue, accept_pairs, flag_refills

# A user with fewer spare candidates than this share of a refill's is refilled early, which saves rounds.
MIN_SPARE_SHARE = 0.25


class GreedyResult(NamedTuple):
    lists: UserLists
    round_count: int
    search_count: int  # Users that were refilled, summed over the rounds.


def allocate_greedily(
    items: ItemState, user_rows: np.ndarray, initial: Ranking, refiller: Refiller, k: int, is_serial: bool
) -> GreedyResult:
    """Fill the lists of the (users,) `user_rows`, which are in id order, and reduce `items.remaining`.

    `initial` has their first candidates, with higher scores better. Its `is_full` marks the users who may
    have more. With `is_serial`, each user is served completely before the next.
    """
    user_count = len(user_rows)
    lists = UserLists.allocate(user_count, k)
    candidates = UserLists.allocate(user_count, refiller.depth)
    queue = UserQueue(
        np.arange(user_count),
        np.full(user_count, np.inf),  # A valid heap. The kernel lowers each to the user's best score.
        np.zeros(user_count, np.int64),
        np.zeros(user_count),
        is_serial,
    )
    _store_candidates(np.arange(user_count), initial, candidates, queue)
    min_spares = int(MIN_SPARE_SHARE * (refiller.depth - k))
    length = user_count
    round_count = search_count = 0
    while length := accept_pairs(items, candidates, lists, queue, length):
        users = _select_next_users(queue, refiller.max_users)
        needs_refill = np.zeros(len(users), bool)
        flag_refills(items, candidates, lists, queue.cursors, users, min_spares, needs_refill)
        users = np.union1d(users[needs_refill], queue.users[:1])
        sizes = lists.sizes[users]
        accepted = RaggedArray.from_sizes(sizes, lists.items[users][np.arange(k) < sizes[:, None]])
        _store_candidates(users, refiller.search(user_rows[users], accepted), candidates, queue)
        round_count += 1
        search_count += len(users)
    return GreedyResult(lists, round_count, search_count)


def _select_next_users(queue: UserQueue, max_users: int) -> np.ndarray:
    """The users with unfetched items who will be the first to reach the end of their candidates."""
    users = np.flatnonzero(queue.bounds > -np.inf)
    if queue.is_serial or len(users) <= max_users:
        return users[:max_users]
    return users[np.argpartition(queue.bounds[users], -max_users)[-max_users:]]


def _store_candidates(users: np.ndarray, ranking: Ranking, candidates: UserLists, queue: UserQueue) -> None:
    """Replace the candidates of (n,) `users`."""
    is_filled = np.arange(ranking.sizes.max(initial=0)) < ranking.sizes[:, None]
    for matrix, values in ((candidates.items, ranking.rows), (candidates.scores, ranking.scores)):
        padded = np.zeros(is_filled.shape, matrix.dtype)
        padded[is_filled] = values
        matrix[users, : padded.shape[1]] = padded
    candidates.sizes[users] = ranking.sizes
    queue.cursors[users] = 0
    queue.bounds[users] = ranking.raise_thresholds(np.full(len(users), -np.inf))
