"""Find a dataset in the user's folder, or download it into the cache."""

import shutil
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

from cltoolkit.base import files, heartbeat
from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError, explained
from cltoolkit.base.names import match_name
from cltoolkit.data.formats.folders import subfolders
from cltoolkit.data.locations import Location, title_of
from cltoolkit.data.remote.objects import is_url

STALL_SECONDS = 30


def given(root: Location, dataset: str) -> Path:
    """Return the user's `root`, which must be a folder."""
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
    """Return the subfolder `name`, however it is spelled, or else `folder` itself."""
    if (folder / name).is_dir():
        return folder / name
    return folder / (match_name(name, subfolders(folder)) or "")


def read_text(path: Path) -> str:
    remedy = "Copy it from the dataset."
    try:
        with explained(f"{path} cannot be read", remedy):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} cannot be read: it is not UTF-8 text. {remedy}") from None


def downloaded(dataset: str, folder: str, cache_dir: Location | None) -> Path:
    """Return the cache's copy of the `folder` that torchvision's class `dataset` downloads.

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
