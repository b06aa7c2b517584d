"""The eligibility filter that the kernels share: exclusions and match rules.

The values of each match are numbered from 0. A *signature* is a 64-bit Bloom filter with bit ``number % 64``
set for each value of a user or an item, so one AND rejects most pairs with no common value.
"""

from typing import NamedTuple

import numpy as np

from shortlist.kernels.jit.compiler import inner, outlined
from shortlist.kernels.projection import as_readonly_array
from shortlist.kernels.topk.sets import KeySets, contains

SIGNATURE_BITS = 64
MATCH = np.dtype(
    [
        ("negated", np.bool_),
        ("exact", np.bool_),  # Signatures have no collisions.
        ("first_item", np.int64),  # Where its lists start in `RuleArrays.item_offsets`.
    ],
    align=True,
)


class SlotMasks(NamedTuple):
    """Exclusions as slots, for an index of few items in which no two entries share a slot.

    A user's excluded items tend to score highest. Masking their scores keeps them out of the selection, which
    otherwise tests each candidate against the user's list, and repeats until k of them pass.
    """

    offsets: np.ndarray  # (users + 1,) into `columns`
    columns: np.ndarray  # Of `slots`: one for each excluded item. Empty if there are no masks.
    slots: np.ndarray  # (buckets, columns) int32: each item's slot, or the bucket's slot count if it has none


def make_slot_masks(offsets: np.ndarray, columns: np.ndarray, slots: np.ndarray) -> SlotMasks:
    return SlotMasks(
        as_readonly_array(offsets, np.int64),
        as_readonly_array(columns, np.int64),
        as_readonly_array(slots, np.int32),
    )


NO_MASKS = make_slot_masks(np.zeros(0), np.zeros(0), np.zeros((0, 0)))


class RuleArrays(NamedTuple):
    excluded: KeySets  # Each user's excluded item keys. Empty if there are none, or if `masks` has them.
    masks: SlotMasks
    matches: np.ndarray  # (matches,) MATCH
    item_signatures: np.ndarray  # (positions, matches) uint64
    user_signatures: np.ndarray  # (users, matches) uint64
    item_offsets: np.ndarray  # Into `item_values`: one list for each row, match-major.
    item_values: np.ndarray  # int32
    user_values: KeySets  # One set for each user, match-major.


@inner
def mask_excluded_slots(masks: SlotMasks, user: int, bucket_index: int, scores: np.ndarray) -> None:
    """Set the `scores` of the bucket's slots that `user` excludes to -inf."""
    slots = masks.slots[bucket_index]
    for index in range(masks.offsets[user], masks.offsets[user + 1]):
        scores[slots[masks.columns[index]]] = -np.inf


@outlined
def _has_common_value(offsets: np.ndarray, values: np.ndarray, item: int, sets: KeySets, user: int) -> bool:
    overlaps = False
    for index in range(offsets[item], offsets[item + 1]):
        overlaps = overlaps or contains(sets, user, values[index])
    return overlaps


@inner
def passes_user_rules(
    rules: RuleArrays, user: int, position: int, rows: np.ndarray, keys: np.ndarray
) -> bool:
    """Whether `user` may receive the item at `position`. `rows` and `keys` are (positions,)."""
    for index in range(len(rules.matches)):
        match = rules.matches[index]
        overlaps = rules.item_signatures[position, index] & rules.user_signatures[user, index] != 0
        if overlaps and not match.exact:
            item = match.first_item + rows[position]
            set_index = index * len(rules.user_signatures) + user
            overlaps = _has_common_value(
                rules.item_offsets, rules.item_values, item, rules.user_values, set_index
            )
        if overlaps == match.negated:
            return False
    return not (len(rules.excluded.keys) and contains(rules.excluded, user, keys[position]))
