"""XXH64 with seed 42, which is Spark's `xxhash64`, over an array of byte strings."""

import numpy as np

from shortlist.kernels.jit.compiler import inner, kernel

_PRIME1 = np.uint64(0x9E3779B185EBCA87)
_PRIME2 = np.uint64(0xC2B2AE3D27D4EB4F)
_PRIME3 = np.uint64(0x165667B19E3779F9)
_PRIME4 = np.uint64(0x85EBCA77C2B2AE63)
_PRIME5 = np.uint64(0x27D4EB2F165667C5)
_SEED = np.uint64(42)


@inner
def _rotate_left(value: np.uint64, bit_count: int) -> np.uint64:
    return value << np.uint64(bit_count) | value >> np.uint64(64 - bit_count)


@inner
def _read_little_endian(data: np.ndarray, start: int, byte_count: int) -> np.uint64:
    value = np.uint64(0)
    for index in range(byte_count):
        value |= np.uint64(data[start + index]) << np.uint64(8 * index)
    return value


@inner
def _mix_word(state: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate_left(state + word * _PRIME2, 31) * _PRIME1


@kernel
def hash_strings(data: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """Write the hash of ``data[offsets[i]:offsets[i + 1]]`` to ``out[i]``.

    `data` is (bytes,) uint8, `offsets` is (n + 1,) int64, and `out` is (n,) uint64.
    """
    zero = np.uint64(0)
    for row in range(len(out)):
        cursor = offsets[row]
        stop = offsets[row + 1]
        state = _SEED + _PRIME5
        if stop - cursor >= 32:
            a = _SEED + _PRIME1 + _PRIME2
            b = _SEED + _PRIME2
            c = _SEED
            d = _SEED - _PRIME1
            while stop - cursor >= 32:
                a = _mix_word(a, _read_little_endian(data, cursor, 8))
                b = _mix_word(b, _read_little_endian(data, cursor + 8, 8))
                c = _mix_word(c, _read_little_endian(data, cursor + 16, 8))
                d = _mix_word(d, _read_little_endian(data, cursor + 24, 8))
                cursor += 32
            state = _rotate_left(a, 1) + _rotate_left(b, 7) + _rotate_left(c, 12) + _rotate_left(d, 18)
            for lane in (a, b, c, d):
                state = (state ^ _mix_word(zero, lane)) * _PRIME1 + _PRIME4
        state += np.uint64(stop - offsets[row])
        while stop - cursor >= 8:
            state ^= _mix_word(zero, _read_little_endian(data, cursor, 8))
            state = _rotate_left(state, 27) * _PRIME1 + _PRIME4
            cursor += 8
        if stop - cursor >= 4:
            state = (
                _rotate_left(state ^ _read_little_endian(data, cursor, 4) * _PRIME1, 23) * _PRIME2 + _PRIME3
            )
            cursor += 4
        for index in range(cursor, stop):
            state = _rotate_left(state ^ np.uint64(data[index]) * _PRIME5, 11) * _PRIME1
        state = (state ^ state >> np.uint64(33)) * _PRIME2
        state = (state ^ state >> np.uint64(29)) * _PRIME3
        out[row] = state ^ state >> np.uint64(32)
