"""Keys: all of our randomness is a hash of a position, so that it needs no state."""

import xxhash
from numpy import ascontiguousarray, ndarray


def key_of(*parts: int | str | bytes | ndarray) -> int:
    """Hash `parts` together into a key of 63 bits. (Adding them would collide across seeds.)"""
    digest = xxhash.xxh3_64()
    for part in parts:
        if isinstance(part, ndarray):
            digest.update(ascontiguousarray(part).data)
        elif isinstance(part, bytes):
            digest.update(part)
        else:
            digest.update(str(part).encode(errors="surrogateescape"))
        digest.update(b"\0")
    return digest.intdigest() >> 1
