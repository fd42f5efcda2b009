"""Write and read the files that `torch.load` opens. Each is whole or absent, and has a checksum.

The checksum is the zip archive's comment, at the end of the file, and covers every byte before it.
"""

import io
import os
import pickle
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash

from cltoolkit.base import files, heartbeat, migrations
from cltoolkit.base.errors import InputError
from cltoolkit.base.run_files import DamagedError
from cltoolkit.checkpointing import devices
from cltoolkit.checkpointing.values import map_constants

FORMAT = 3
FREE_SOME_SPACE = "Earlier checkpoints are intact. Free some space, and run the same command again."

_LABEL = b"cltoolkit xxh3-128 "
_DIGITS = 32
_NO_COMMENT = bytes(2)  # the comment's length, with which torch ends an archive
_COMMENT_START = (len(_LABEL) + _DIGITS).to_bytes(2, "little") + _LABEL


class _Hashing:
    """Hash what is written to a file."""

    def __init__(self, file: BinaryIO) -> None:
        self.checksum = xxhash.xxh3_128()
        self.flush = file.flush
        self._file = file

    def write(self, data: Any) -> int:
        self.checksum.update(data)
        return self._file.write(data)


def write(path: Path, value: Any) -> None:
    """Do as `torch.save`, atomically and durably."""
    try:
        with files.replacing(path) as partial, partial.open("wb") as file:
            hashing: Any = _Hashing(file)
            torch.save(value, hashing)
            file.seek(-len(_NO_COMMENT), os.SEEK_END)
            file.write(_COMMENT_START + hashing.checksum.hexdigest().encode())
    except (OSError, RuntimeError) as error:  # torch wraps the error of a failed write
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise InputError(f"{path} cannot be written: {cause.strerror}. {FREE_SOME_SPACE}") from None
    heartbeat.beat()


def has_checksum(data: bytes) -> bool:
    return data.endswith(_COMMENT_START, 0, -_DIGITS)


def read_whole(path: Path) -> bytes:
    """Return a file's bytes, or raise DamagedError."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise damaged(path) from None
    if has_checksum(data):
        checksum = xxhash.xxh3_128(memoryview(data)[: -len(_COMMENT_START) - _DIGITS])
        checksum.update(_NO_COMMENT)
        is_whole = checksum.hexdigest().encode() == data[-_DIGITS:]
    else:
        is_whole = migrations.is_whole_without_checksum(data)
    if not is_whole:
        raise damaged(path)
    heartbeat.beat()
    return data


def damaged(path: Path) -> DamagedError:
    return DamagedError(f"{path} is {'damaged' if path.exists() else 'gone'}", "Restore it.")


def read_metadata(path: Path) -> dict[str, Any]:
    """Return a checkpoint with no tensor read and nothing checked, or {} if it cannot be opened."""
    try:
        return torch.load(path, "cpu", mmap=True, weights_only=True)
    except Exception:  # damage can raise anything
        return {}


def to_bytes(state: Any) -> bytes:
    data = io.BytesIO()
    torch.save(map_constants(lambda tensor: tensor, state), data)
    return data.getvalue()


def from_bytes(data: bytes) -> Any:
    """Load all tensors into host memory, and mark those that were on a GPU."""
    from_gpu: set[int] = set()

    def on_host(storage: Any, location: str) -> Any:
        if location != "cpu":
            from_gpu.add(storage._cdata)
        return storage

    def was_on_gpu(tensor: torch.Tensor) -> bool:
        values = tensor if tensor.layout is torch.strided else _sparse_values(tensor)
        return values.untyped_storage()._cdata in from_gpu

    try:
        state = torch.load(io.BytesIO(data), on_host, weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            "The checkpoint holds more than tensors and plain values, so it is not loaded. Check "
            "what the state_dict of your model, optimizer or strategy returns."
        ) from None
    if from_gpu:
        devices.mark_where(state, was_on_gpu)
    return state


def _sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.is_sparse else tensor.values()
