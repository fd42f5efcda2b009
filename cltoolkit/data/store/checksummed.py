"""Files that carry their own checksums, so that damage is found and two writers cannot clash."""

import json
import shutil
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from cltoolkit.base import files, stopping
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data.store.mapping import map_file

FORMAT = 2
UNFINISHED = "unfinished_"


class DamagedFileError(ValueError):
    """A file is not as it was written. The text says how."""

    def __init__(self, path: Path, how: str = "its checksum does not match") -> None:
        super().__init__(f"{path} is damaged: {how}")
        self.path = path


class Checksummed(NamedTuple):
    """A `.json` file of metadata, and the arrays in the `.table` file that it names."""

    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]


def add_file(folder: Path, suffix: str, write: Callable[[Path], str | None]) -> Path:
    """Write a file whose name is the text that `write` returns, then its checksum.

    If a good one of that name is there, it stays: on NFS, replacing it would take it from the
    jobs that have it mapped. If `write` returns None, a signal has cut the file short, and there
    is no time for a checksum.
    """
    unnamed = folder / f"{uuid.uuid4().hex}.new"
    try:
        with files.replacing(unnamed) as unfinished:
            prefix = write(unfinished)
            with stopping.allowed(lambda: 0):  # a stop now would lose what has been written
                checksum = None if prefix is None else files.checksum_of(unfinished)
        if prefix is None:
            return unnamed.replace(folder / f"{UNFINISHED}{unnamed.stem}{suffix}")
        path = folder / f"{prefix}-{checksum}{suffix}"
        if not path.exists() or files.checksum_of(path) != checksum:
            unnamed.replace(path)
    finally:
        unnamed.unlink(missing_ok=True)
    return path


def checksum_in_name(path: Path) -> str | None:
    """The checksum that `add_file` gave. Files of format 1 have none."""
    return path.stem.partition("-")[2] or None


def write(path: Path, metadata: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    def write_table(unfinished: Path) -> str:
        with unfinished.open("wb") as file:
            for array in arrays.values():
                file.write(np.ascontiguousarray(array).data)
                file.write(bytes(-array.nbytes % 8))
        return path.stem

    body = {
        "format": FORMAT,
        "table": add_file(path.parent, ".table", write_table).name,
        "arrays": [[name, array.dtype.str, array.shape] for name, array in arrays.items()],
        "facts": metadata,
    }
    files.write_text(path, json.dumps(body | {"checksum": key_of(json.dumps(body))}))


def read(path: Path) -> Checksummed:
    """Raises FileNotFoundError if `path` is not there, and Damaged if it or its table is."""
    try:
        body = json.loads(path.read_bytes())
        version = int(body["format"])
    except (KeyError, TypeError, ValueError):
        raise DamagedFileError(path, "it is not the JSON that was written") from None
    if version > FORMAT:
        raise InputError(f"{path} is of format {version}, which is newer. Upgrade cltoolkit.")
    if body.pop("checksum", None) != key_of(json.dumps(body)):
        raise DamagedFileError(path)
    table = path.parent / body["table"]
    try:
        data = map_file(table)
    except FileNotFoundError:
        raise DamagedFileError(table, "it is missing") from None
    if xxhash.xxh3_64_hexdigest(data.data) != checksum_in_name(table):
        raise DamagedFileError(table)
    arrays = {}
    start = 0
    for name, dtype, shape in body["arrays"]:
        arrays[name] = np.ndarray(shape, dtype, data, start)
        start += arrays[name].nbytes + -arrays[name].nbytes % 8
    return Checksummed(body["facts"], arrays)


def check_space(folder: Path, needed: float, remedy: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The store needs about {needed / 1e6:,.0f} MB in {folder}, which has "
            f"{free / 1e6:,.0f} MB free. {remedy}"
        )
