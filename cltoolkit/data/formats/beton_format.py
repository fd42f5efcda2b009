"""FFCV itself, and its files as the segments of a store."""

import os
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numba
import numpy as np
import torch
from numba.core.compiler_lock import global_compiler_lock

from cltoolkit.base.errors import InputError
from cltoolkit.data.formats.beton_writer import for_ffcv, write_images
from cltoolkit.data.store.segments import INDEX_COLUMNS, Container, Contents


@cache
def load_ffcv() -> Any:
    """Import FFCV, and undo its change to torch's thread count."""
    threads = torch.get_num_threads()
    # TBB, numba's first choice, does not survive the fork that starts DataLoader workers.
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "workqueue", "tbb"]  # type: ignore
    try:
        # FFCV's import fills a typed dict, for which numba compiles for seconds. Only plain Python
        # reads it. The lock keeps other threads from compiling while the name is replaced.
        with global_compiler_lock, patch("numba.typed.Dict", dict):
            import ffcv
    except (ImportError, OSError) as error:
        raise InputError(
            f"FFCV cannot be imported ({error}). Install a C++ compiler and its libraries (Debian: "
            "apt-get install g++ pkg-config libopencv-dev libturbojpeg0-dev libgl1), then "
            "pip install ffcv==1.0.2. docs/ffcv.md has a way without root."
        ) from None
    finally:
        torch.set_num_threads(threads)
    return ffcv


def open_file(path: Path) -> Any:
    """FFCV's reader of the file. Raises ValueError if that is damaged."""
    reader_type = load_ffcv().reader.Reader
    try:
        reader = reader_type(os.fspath(path))
    except (AssertionError, IndexError, KeyError, MemoryError, OverflowError) as error:
        raise ValueError(f"FFCV's reader failed with {error!r}") from None
    if not 0 < reader.header["alloc_table_ptr"] <= path.stat().st_size:
        raise ValueError("it is cut off")
    return reader


def _write_standard(path: Path, contents: Contents) -> None:
    load_ffcv()
    write_images(path, contents.samples, contents.labels, contents.keys)


def _read_standard_index(path: Path) -> np.ndarray:
    reader = open_file(path)
    count = len(reader.metadata)
    start = int(reader.header["alloc_table_ptr"]) - count * INDEX_COLUMNS * 8
    if start < 0 or len(reader.alloc_table) != count:
        raise ValueError("it is cut off")
    return np.fromfile(path, "<i8", count * INDEX_COLUMNS, offset=start).reshape(count, -1)


def _read_labels(path: Path) -> np.ndarray:
    return open_file(path).metadata["f1"]


def _refuse_to_write(path: Path, contents: Contents) -> None:
    raise InputError(
        f"{path.parent} is a store in an older format, and lacks some images. Delete it, and "
        "a standard file is written."
    )


def _read_released_index(path: Path) -> np.ndarray:
    metadata = open_file(path).metadata
    image, *metadata = (metadata[name] for name in metadata.dtype.names)
    return np.stack([c.astype(np.int64) for c in (image["ptr"], image["size"], *metadata)], axis=1)


# One file, which any FFCV program opens.
STANDARD = Container(
    name="standard.beton",
    suffix=".beton",
    write=_write_standard,
    read_index=_read_standard_index,
    as_stored=for_ffcv,
    read_labels=_read_labels,
)
# Of format 1. It is only read.
RELEASED = Container(".beton", ".beton", _refuse_to_write, _read_released_index)
