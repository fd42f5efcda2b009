"""Flat files of token ids, read in place as windows."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cltoolkit.base import files
from cltoolkit.base.errors import InputError, whole_number
from cltoolkit.base.jit import CACHE_LINE, inlined, kernel, prefetch
from cltoolkit.base.keys import key_of
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.index import Stretches
from cltoolkit.data.source import Sample, Source
from cltoolkit.data.store import mapping

_TYPES = ("uint16", "uint32")
_LLM_C_HEADERS = {20240520: "uint16", 20240801: "uint32"}  # by the first of its 256 int32
_LLM_C_HEADER_BYTES = 1024
_MOST_IDS = 2**19  # more than any vocabulary has
_SAMPLED_BLOCKS = 64
_BLOCK = 4096
_PREFETCH_BYTES = 2048  # of the next row. The CPU finds the rest by itself


def from_tokens(array_or_path: Any, length: int, *, dtype: str | None = None) -> Dataset:
    """A dataset of consecutive windows of tokens. Each one's target is the window moved on by one.

    Args:
        array_or_path: A flat array of token ids, or a `.npy` or `.bin` file of any size.
        length: The number of tokens in a window.
        dtype: "uint16" or "uint32", for a `.bin` file. By default it is told from the ids.
    """
    whole_number("length", length, 1)
    if dtype not in (None, *_TYPES):
        raise InputError(f'dtype is {dtype!r}. Use "uint16" or "uint32".')
    is_path = isinstance(array_or_path, str | os.PathLike)
    title = str(files.expand(array_or_path)) if is_path else "The array"
    tokens = _mapped(Path(title), dtype) if is_path else np.asarray(array_or_path)
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not tokens.dtype.isnative:
        raise InputError(
            f"{title} holds {tokens.dtype} of shape {tokens.shape}. Tokens are one flat array of "
            "integers: join the documents, with an end-of-text token after each."
        )
    if len(tokens) <= length:
        raise InputError(
            f"{title} has {len(tokens)} tokens, and one window with its target takes "
            f"{length + 1}. Lower the length."
        )
    path = Path(title).absolute() if is_path else None
    return Stretches.over(Tokens(np.ascontiguousarray(tokens), length, title, path))


class Tokens(Source):
    is_table = True
    has_targets = True

    def __init__(self, tokens: np.ndarray, length: int, title: str, path: Path | None) -> None:
        super().__init__((len(tokens) - 1) // length)
        self.tokens = tokens.view()
        self.tokens.flags.writeable = False  # one type for the kernel
        self.length = length
        self.title = title
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        """A file is mapped again, so that a submitted function does not carry a copy of it."""
        if self._path is None:
            return Tokens, (self.tokens, self.length, self.title, None)
        return _reopened, (self._path, self.tokens.dtype.name, self.length)

    @cached_property
    def identity(self) -> int:
        return key_of(self.length, len(self.tokens), _sampled(self.tokens).astype(np.int64))

    @cached_property
    def largest_sampled(self) -> int:
        return int(_sampled(self.tokens).max())

    def sample(self, row: int) -> Sample:
        x, y = self.empty_columns(1)
        self.gather(np.array([row], np.int64), np.zeros(1, np.int64), [x, y])
        return Sample(torch.from_numpy(x[0]), torch.from_numpy(y[0]))

    def empty_columns(self, count: int) -> list[np.ndarray]:
        x = np.empty((count, self.length), np.int64)
        return [x, np.empty_like(x)]

    def gather(self, rows: np.ndarray, places: np.ndarray, columns: list[np.ndarray]) -> None:
        _gather(self.tokens, rows, places, *columns)

    def read_ahead(self, rows: np.ndarray) -> None:
        step = self.length * self.tokens.itemsize
        sizes = np.full(len(rows), step + self.tokens.itemsize)
        mapping.read_ahead(self.tokens.ctypes.data + rows * step, sizes)

    def obstacle(self, may_run_code: bool) -> str | None:
        return "the samples are tokens, not images"


def _reopened(path: Path, dtype: str, length: int) -> Tokens:
    return Tokens(_mapped(path, dtype), length, str(path), path)


@kernel
def _gather(
    tokens: np.ndarray, rows: np.ndarray, places: np.ndarray, x: np.ndarray, y: np.ndarray
) -> None:
    length = x.shape[1]
    row_bytes = length * tokens.itemsize
    for number in range(len(rows)):
        if number + 1 < len(rows):
            following = np.int64(tokens.ctypes.data) + rows[number + 1] * row_bytes
            prefetch((following, min(row_bytes, _PREFETCH_BYTES)))
        start = rows[number] * length
        _widen(tokens[start : start + length], x[places[number]])
        _widen(tokens[start + 1 : start + length + 1], y[places[number]])


@inlined
def _widen(window: np.ndarray, row: np.ndarray) -> None:
    """In two parts, since vector stores that cross a cache line take a third longer."""
    unaligned = -np.int64(row.ctypes.data) % CACHE_LINE // row.itemsize
    _copy(window[:unaligned], row[:unaligned])
    _copy(window[unaligned:], row[unaligned:])


@inlined
def _copy(window: np.ndarray, row: np.ndarray) -> None:
    for column in range(len(row)):
        row[column] = window[column]


def _sampled(values: np.ndarray) -> np.ndarray:
    """All of a short array, and blocks from end to end of a long one."""
    if len(values) <= _SAMPLED_BLOCKS * _BLOCK:
        return values
    starts = np.linspace(0, len(values) - _BLOCK, _SAMPLED_BLOCKS).astype(np.int64)
    return np.concatenate([values[start : start + _BLOCK] for start in starts])


def _mapped(path: Path, dtype: str | None) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".bin"):
        raise InputError(
            f"{path} is no .npy or .bin file of tokens. To make one from text, run: cltoolkit "
            f"pack {path.name} --tokenizer NAME"
        )
    try:
        if suffix == ".npy":
            return np.asarray(np.load(path, mmap_mode="r"))
        return _of_bytes(mapping.map_file(path), dtype, path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except InputError:
        raise
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npy file ({error}). Write it again.") from None


def _of_bytes(data: np.ndarray, dtype: str | None, path: Path) -> np.ndarray:
    magic = int.from_bytes(data[:4].tobytes(), "little")
    if magic in _LLM_C_HEADERS:
        data = data[_LLM_C_HEADER_BYTES:]
        dtype = _LLM_C_HEADERS[magic]
    if dtype is None and _has_64_bit_ids(data):
        raise InputError(
            f"{path} seems to hold 64-bit integers, and a .bin file is read as uint16 or uint32. "
            "Write it again from tokens.astype(numpy.uint32), or give its dtype."
        )
    dtype = dtype or _type_of(data)
    if len(data) % np.dtype(dtype).itemsize:
        raise InputError(
            f"{path} has {len(data)} bytes, which is no whole number of {dtype} tokens. If it is "
            "cut off, write it again."
        )
    return data.view(dtype)


def _has_64_bit_ids(data: np.ndarray) -> bool:
    """numpy's default type. Read as uint32, it would have a token 0 after each id."""
    return len(data) % 8 == 0 and 0 < _sampled(data.view(np.uint64)).max(initial=0) < _MOST_IDS


def _type_of(data: np.ndarray) -> str:
    """Read as uint32, a file of uint16 has an id in both halves of each number."""
    if len(data) % 4 or not len(data):
        return "uint16"
    wide = _sampled(data.view(np.uint32))
    needs_no_high_half = wide.max() < 2**16
    is_large_vocabulary = wide.max() < _MOST_IDS and (wide % 2**16).max() >= 2**15
    return "uint32" if needs_no_high_half or is_large_vocabulary else "uint16"
