"""Digests of contents: the one identity of data, for stores, features, resumes and extensions.

A file is hashed once. Its digest is cached under its *stamp*, a key of its name, size and times.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import platformdirs
import torch
from PIL import Image
from xxhash import xxh3_64_intdigest

from cltoolkit.base import files, privacy, stopping
from cltoolkit.base.console import progress_bar, warn_once
from cltoolkit.base.errors import explained
from cltoolkit.base.keys import key_of
from cltoolkit.data import fields

_STAMP, _DIGEST = range(2)
_INCOMPLETE = 0  # the state of a table that a signal has cut short


def of_value(value: Any) -> int:
    """Hash the tensors, arrays, images, numbers and text in a nest. Other objects give a name."""
    return key_of(*_parts_of(value))


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [f"{value.dtype}{list(value.shape)}", bytes_of(value)]
    if isinstance(value, Image.Image):
        return [f"{value.mode}{value.size}{value.getpalette()}", value.tobytes()]
    if isinstance(value, np.ndarray):
        is_plain = value.dtype.kind in "biufc"
        return [f"{value.dtype}{value.shape}", value if is_plain else of_value(value.tolist())]
    if isinstance(value, bytes):
        return [value]
    if isinstance(value, int | float | str | np.generic | Enum | PurePath):
        return [str(value)]
    if (struct := fields.struct_of(value)) is None:
        return [type(value).__name__]
    inner = (part for one in struct.parts.values() for part in _parts_of(one))
    return [len(struct.parts), *map(str, struct.parts), *inner]


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's values, of any type and layout, as flat uint8."""
    flat = tensor.detach().cpu().to_dense().reshape(-1)
    if flat.stride(0) != 1:  # with one element or none, it counts as contiguous all the same
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()


def is_whole(value: Any) -> bool:
    """Whether its digest covers all that it stands for. Text may be the name of a file."""
    kinds = torch.Tensor | Image.Image | bytes | int | float | np.number | np.bool_ | None
    return all(
        leaf.dtype.kind in "biufc" if isinstance(leaf, np.ndarray) else isinstance(leaf, kinds)
        for leaf in fields.leaves(value)
    )


def of_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Hash each of `rows` of a contiguous array, with its shape and type."""
    seed = key_of(f"{array.dtype}{array.shape[1:]}")
    size = array[:1].nbytes
    data = array.reshape(-1).view(np.uint8).data
    starts = (rows * size).tolist()
    found = (xxh3_64_intdigest(data[start : start + size], seed) >> 1 for start in starts)
    return np.fromiter(found, np.int64, len(rows))


def stamp_of(name: str, found: os.stat_result | None) -> int:
    """chmod and links change a file's ctime too. That only costs hashing it again."""
    state = (0, 0, 0) if found is None else (found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return key_of(f"{name}{state}")


def file_digest(
    path: str | os.PathLike[str], *, cache_dir: str | os.PathLike[str] | None = None
) -> str:
    """Return a checksum of a file's contents, as for `Source.fingerprint`.

    The file is read once, and again only when its size or times have changed.

    Args:
        path: The file.
        cache_dir: The folder that keeps the checksum. By default it is `CLTOOLKIT_CACHE`, or else
            the user's cache.
    """
    file = files.expand(path)

    def compute(_: np.ndarray) -> Iterable[int]:
        with explained(f"{file} cannot be read", "Check the path."):
            yield int.from_bytes(bytes.fromhex(files.checksum_of(file)), signed=True)

    with explained(f"{file} cannot be read", "Check the path."):
        stamps = np.array([stamp_of(str(file), file.stat())])
    (digest,) = cached(file, 0, key_of(stamps), lambda: stamps, compute, cache_dir).tolist()
    return digest.to_bytes(8, signed=True).hex()


def cached(
    place: Path,
    listing: int,
    state: int,
    stamps: Callable[[], np.ndarray],
    compute: Callable[[np.ndarray], Iterable[int]],
    cache_dir: str | os.PathLike[str] | None,
) -> np.ndarray:
    """Return each row's digest. `compute(rows)` is asked only for those whose stamps are new.

    `place` is the file or folder with the data, `listing` a key of the rows' names, and `state` a
    key of all stamps. Only a process that has something to hash calls `stamps`.
    """
    caches = dict.fromkeys(
        [files.cache_folder(cache_dir), platformdirs.user_cache_path("cltoolkit")]
    )
    paths = [
        cache / "digests" / f"{key_of(str(place)):016x}" / f"{listing:016x}" for cache in caches
    ]

    def known() -> np.ndarray | None:
        tables = (table for found, table in map(_read, paths) if found == state)
        return next((table[:, _DIGEST] for table in tables), None)

    if (digests := known()) is not None:
        return digests
    for path in paths:
        try:
            with files.locked(path.with_name("lock")):
                digests = known()  # another process may have held the lock for the same work
                return (
                    _updated(path, place, state, stamps(), compute) if digests is None else digests
                )
        except OSError as error:
            warn_once(
                f"{path.parents[1]} cannot be written ({error.strerror}), so it keeps no digests "
                "of the data. They go into your own cache, or are computed at each start."
            )
    count = len(stamps())
    return np.fromiter(compute(np.arange(count)), np.int64, count)


def _updated(
    path: Path,
    place: Path,
    state: int,
    stamps: np.ndarray,
    compute: Callable[[np.ndarray], Iterable[int]],
) -> np.ndarray:
    table = np.stack([stamps, np.zeros_like(stamps)], axis=1)
    is_known = np.zeros(len(stamps), bool)
    files.remove_partial_files(path.parent)
    for other in path.parent.glob("[0-9a-f]*"):  # other lists of the same files count too
        earlier = _read(other)[1]
        earlier = earlier[earlier[:, _STAMP].argsort()]
        found = np.isin(stamps, earlier[:, _STAMP])
        table[found] = earlier[earlier[:, _STAMP].searchsorted(stamps[found])]
        is_known |= found
    missing = np.flatnonzero(~is_known)
    try:
        with progress_bar() as show:
            for done, (row, digest) in enumerate(zip(missing, compute(missing), strict=True), 1):
                table[row, _DIGEST] = digest
                is_known[row] = True
                show(f"Hashing {place.name}", done, len(missing), "")
                stopping.check()
    except (stopping.StopRequested, KeyboardInterrupt):
        _write(path, place, _INCOMPLETE, table[is_known])
        raise
    _write(path, place, state, table)
    return table[:, _DIGEST]


def _write(path: Path, place: Path, state: int, table: np.ndarray) -> None:
    """The file is little-endian int64: a checksum, the state, and each row's stamp and digest."""
    body = np.append(state, table).astype("<i8")
    with files.replacing(path) as unfinished:
        np.append(key_of(body), body).astype("<i8").tofile(unfinished)
        privacy.narrow(unfinished, [place])


def _read(path: Path) -> tuple[int, np.ndarray]:
    """A file that is missing or damaged holds nothing."""
    with suppress(OSError):
        values = np.fromfile(path, "<i8")
        if len(values) > 1 and values[0] == key_of(values[1:]):
            return int(values[1]), values[2:].reshape(-1, 2)
    return _INCOMPLETE, np.empty((0, 2), np.int64)
