"""Kernels that fill users' lists greedily, under a limit on the lists that each item is in."""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import inner, kernel
from shortlist.kernels.simd.operations import prefetch_row


class ItemState(NamedTuple):
    remaining: np.ndarray  # (items,) int64: the number of further lists that each item may enter
    group_offsets: np.ndarray  # (items + 1,) int64 into `groups`, if there is a cap
    groups: np.ndarray  # int64
    cap: int  # The maximum number of a list's items in one group, or 0.


class UserLists(NamedTuple):
    """Each user's items, best first. The first `sizes[user]` of a row are set."""

    items: np.ndarray  # (users, width) int32
    scores: np.ndarray  # (users, width) float64, negated if they are distances
    sizes: np.ndarray  # (users,) int64

    @classmethod
    def allocate(cls, user_count: int, width: int) -> "UserLists":
        shape = user_count, width
        return cls(np.zeros(shape, np.int32), np.zeros(shape), np.zeros(user_count, np.int64))


class UserQueue(NamedTuple):
    """A binary max-heap of the unfinished users. Among equal priorities, the lower user index is first."""

    users: np.ndarray  # (users,) int64
    priorities: np.ndarray  # (users,) float64, aligned with `users`: an upper bound on the next pair's score
    cursors: np.ndarray  # (users,) int64, by user index: its next candidate
    bounds: np.ndarray  # (users,) float64, by user index: the most that an unfetched item scores, or -inf
    is_serial: bool  # Whether all priorities stay equal, so that users are served in index order.


@inner
def _is_acceptable(items: ItemState, lists: UserLists, user: int, size: int, item: int) -> bool:
    """Whether `item` is under its limit, and under the cap after the first `size` items of `user`."""
    is_acceptable = items.remaining[item] > 0
    if is_acceptable and items.cap:
        for index in range(items.group_offsets[item], items.group_offsets[item + 1]):
            count = 0
            for rank in range(size):
                other = lists.items[user, rank]
                for other_index in range(items.group_offsets[other], items.group_offsets[other + 1]):
                    count += items.groups[other_index] == items.groups[index]
            is_acceptable &= count < items.cap
    return is_acceptable


@inner
def _is_before(priority: float, user: int, other_priority: float, other_user: int) -> bool:
    return (priority > other_priority) | ((priority == other_priority) & (user < other_user))


@inner
def _replace_root(queue: UserQueue, length: int, priority: float, user: int) -> None:
    users = queue.users
    priorities = queue.priorities
    parent = 0
    while 2 * parent + 1 < length:
        for offset in (15, 23):  # The descendants four levels below.
            prefetch_row(priorities, min(16 * parent + offset, length - 1), 1)
            prefetch_row(users, min(16 * parent + offset, length - 1), 1)
        child = 2 * parent + 1
        sibling = min(child + 1, length - 1)
        is_sibling_first = _is_before(priorities[sibling], users[sibling], priorities[child], users[child])
        child += is_sibling_first
        if _is_before(priority, user, priorities[child], users[child]):
            break
        users[parent] = users[child]
        priorities[parent] = priorities[child]
        parent = child
    users[parent] = user
    priorities[parent] = priority


@inner
def _prefetch_user(candidates: UserLists, lists: UserLists, queue: UserQueue, user: int) -> None:
    prefetch_row(queue.cursors, user, 1)
    prefetch_row(queue.bounds, user, 1)
    for rows in (candidates, lists):
        prefetch_row(rows.sizes, user, 1)
        prefetch_row(rows.items, user, 2)
        prefetch_row(rows.scores, user, 3)


@kernel
def accept_pairs(
    items: ItemState, candidates: UserLists, lists: UserLists, queue: UserQueue, length: int
) -> int:
    """Move pairs from `candidates` to `lists` in greedy order, and return the new `length` of the queue.

    Unless that is 0, the root of the queue is a user who needs more candidates. Rejections are final: neither
    an item nor a group ever regains capacity.
    """
    while length:
        for child in range(1, min(3, length)):  # One of them is the next root.
            _prefetch_user(candidates, lists, queue, queue.users[child])
        user = queue.users[0]
        size = lists.sizes[user]
        cursor = queue.cursors[user]
        priority = queue.bounds[user]
        while cursor < candidates.sizes[user] and size < lists.items.shape[1]:
            item = candidates.items[user, cursor]
            if _is_acceptable(items, lists, user, size, item):
                score = candidates.scores[user, cursor]
                if score < queue.priorities[0] and not queue.is_serial:
                    priority = score
                    break
                items.remaining[item] -= 1
                lists.items[user, size] = item
                lists.scores[user, size] = score
                size += 1
            cursor += 1
        lists.sizes[user] = size
        queue.cursors[user] = cursor
        if size == lists.items.shape[1] or priority == -np.inf:
            queue.bounds[user] = -np.inf
            length -= 1
            _replace_root(queue, length, queue.priorities[length], queue.users[length])
        elif priority < queue.priorities[0] and not queue.is_serial:
            _replace_root(queue, length, priority, user)
        else:
            break
    return length


@kernel
def flag_refills(
    items: ItemState,
    candidates: UserLists,
    lists: UserLists,
    cursors: np.ndarray,
    users: np.ndarray,
    min_spares: int,
    out: np.ndarray,
) -> None:
    """Set (n,) `out` for each of the (n,) `users` whose candidates are unlikely to fill its list.

    They are if too few are acceptable, or if some reached their limit and under `min_spares` are spare.
    """
    k = lists.items.shape[1]
    for index in range(len(users)):
        user = users[index]
        count = lists.sizes[user]
        has_full_item = False
        for cursor in range(candidates.sizes[user]):
            item = candidates.items[user, cursor]
            has_full_item |= items.remaining[item] == 0
            if cursor >= cursors[user] and _is_acceptable(items, lists, user, min(count, k), item):
                if count < k:
                    lists.items[user, count] = item  # Scratch space for the cap, past the list's size.
                count += 1
        out[index] = count < k + min_spares * has_full_item


def compile_allocation_kernels() -> None:
    """Call each kernel on no rows, with the argument types that the pipeline uses."""
    longs = np.zeros(0, np.int64)
    items = ItemState(longs, longs, longs, 0)
    lists = UserLists.allocate(0, 1)
    accept_pairs(items, lists, lists, UserQueue(longs, np.zeros(0), longs, np.zeros(0), False), 0)
    flag_refills(items, lists, lists, longs, longs, 0, np.zeros(0, bool))
