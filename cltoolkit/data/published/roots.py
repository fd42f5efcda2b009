"""Where a dataset lies: in the folder that the user gave, or downloaded into the cache."""

import re
import shutil
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

from cltoolkit.base import files, heartbeat
from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError
from cltoolkit.data.formats.folders import subfolders
from cltoolkit.data.locations import Location, title_of
from cltoolkit.data.remote.objects import is_url

STALL_SECONDS = 30


def given(root: Location, dataset: str) -> Path:
    """The user's `root`, which must be a folder."""
    if is_url(root):
        raise InputError(
            f"{title_of(root)} is a URL, and only tar shards, Parquet files and tokens are read "
            "from one. Download it first."
        )
    folder = files.expand(root)
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder. Set benchmark.root (root in Python) to the folder that "
            f"holds {dataset}."
        )
    return folder


def inner_or_own(folder: Path, name: str) -> Path:
    """The dataset's folder `name` in `folder`, however it is spelled, or else `folder` itself."""

    def letters(text: str) -> str:
        return re.sub(r"[-_ ]", "", text.lower())

    if (folder / name).is_dir():
        return folder / name
    matches = (inner for inner in subfolders(folder) if letters(inner) == letters(name))
    return folder / next(matches, "")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8 text")
        raise InputError(f"{path} cannot be read: {reason}. Copy it from the dataset.") from None


def downloaded(dataset: str, folder: str, cache_dir: Location | None) -> Path:
    """The cache's copy of the `folder` that torchvision's class `dataset` downloads.

    The folder gets its name only when it is whole. So if it is there, it needs no lock, no
    checksum and no network.
    """
    target = files.cache_folder(cache_dir) / "datasets" / folder
    if target.is_dir():
        return target
    try:
        with files.locked(target.with_name(f".{folder}.lock")):
            if not target.is_dir():
                _download(dataset, target)
    except (OSError, RuntimeError, HTTPException) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"{dataset} could not be downloaded into {target.parent} ({reason}). Copy it from a "
            "machine with internet access, and set benchmark.root (root in Python) to its folder."
        ) from None
    return target


def _download(dataset: str, target: Path) -> None:
    from torchvision import datasets  # takes seconds, so only a download pays for it

    staging = target.with_name(f".{target.name}.download")
    shutil.rmtree(staging, ignore_errors=True)  # what a killed download left
    log.info(f"Downloading {dataset} into {target}")
    try:
        with _waiting_on_network():
            getattr(datasets, dataset)(staging, download=True)
        (staging / target.name).rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _waiting_on_network() -> Iterator[None]:
    """Let a stalled connection fail, which torchvision does not, and count a slow one as alive."""
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(1):
            heartbeat.beat()

    beating = threading.Thread(target=beat, daemon=True)
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(STALL_SECONDS)
    beating.start()
    try:
        yield
    finally:
        socket.setdefaulttimeout(timeout)
        finished.set()
        beating.join()
