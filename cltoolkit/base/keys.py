"""Keys: all of our randomness is a hash of a position, so that it needs no state."""

import numpy as np
import xxhash


def key_of(*parts: int | str | bytes | np.ndarray) -> int:
    """Hash `parts` together into a key of 63 bits. (Adding them would collide across seeds.)"""
    digest = xxhash.xxh3_64()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(np.ascontiguousarray(part).data)
        elif isinstance(part, bytes):
            digest.update(part)
        else:
            digest.update(str(part).encode(errors="surrogateescape"))
        digest.update(b"\0")
    return digest.intdigest() >> 1


def keys_of(first: int | np.ndarray, second: np.ndarray) -> np.ndarray:
    """Hash two columns of integers into a key of 63 bits for each row.

    XOR would not do: two columns that both count the rows would cancel.
    """
    state = np.zeros(len(second), np.uint64)
    for column in first, second:  # a round of SplitMix64 each
        state = state + np.asarray(column).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(1)).astype(np.int64)
