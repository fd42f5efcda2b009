"""The cache of downloads. It is bounded, and all ranks and jobs of one user on a node share it.

A file has a folder, named by its URL and version. A dataset that is open *pins* its folders, by a
list beside a lock that its process holds. Room is made by deleting what nobody has pinned.
"""

import gc
import json
import os
import shutil
import threading
import uuid
import weakref
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from cltoolkit.base import files, privacy, stopping
from cltoolkit.base.console import progress_bar
from cltoolkit.base.errors import InputError, explained
from cltoolkit.base.keys import key_of
from cltoolkit.data.digests import stamp_of
from cltoolkit.data.remote.objects import ObjectStore, RemoteFile, shown, without_query

_THREADS = 8
_WRITABLE = "Set download_dir (loader.stage_dir in a config) to a writable folder."

_held_until_exit = ExitStack()
_own_locks: dict[tuple[Path, int], Path] = {}  # by folder and process


class Pin:
    """While this lives, its downloads are not deleted."""

    def __init__(self, path: Path) -> None:
        weakref.finalize(self, _unpin, path, os.getpid())


def _unpin(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker inherits finalizers too
        with suppress(OSError):
            path.unlink()


def _own_lock(folder: Path) -> Path:
    """Return the one lock of all this process's pins, so that thousands hold one file open."""
    path = _own_locks.get((folder, os.getpid()))
    if path is None or not path.exists():  # the cache may have been deleted
        path = _own_locks[folder, os.getpid()] = folder / f"{uuid.uuid4().hex}.lock"
        _held_until_exit.enter_context(files.locked(path))
    return path


@dataclass(frozen=True)
class DownloadCache:
    parent: Path
    gigabytes: float | None  # None: half of the space that it could take

    @property
    def _folder(self) -> Path:
        """Who may read an object is not known, so only this user can read its copy."""
        return privacy.own_folder(self.parent / "downloads")

    def path_of(self, file: RemoteFile) -> Path:
        return self._folder / _key(file) / f"0-{file.name}"[-200:]

    def pin(self, wanted: Sequence[RemoteFile]) -> Pin:
        """Make room for `wanted`, or raise with the size that is needed. Nothing is fetched."""
        with explained(f"Downloads cannot be kept in {self.parent}", _WRITABLE):
            folder = self._folder
            with files.locked(folder / "lock"):
                own = {_key(file): file.size for file in wanted}
                self._make_room(folder, own, wanted[0].url)
                lock = _own_lock(folder / "pins")
                path = lock.with_suffix(f".{uuid.uuid4().hex}.json")
                files.write_text(path, json.dumps(own))
                for key in own:
                    (folder / key).mkdir(exist_ok=True)
                    os.utime(folder / key)
        return Pin(path)

    def _make_room(self, folder: Path, own: dict[str, int], url: str) -> None:
        entries = sorted(folder.glob("[0-9a-f]" * 16), key=os.path.getmtime)
        sizes = {entry.name: _size_of(entry) for entry in entries}
        available = shutil.disk_usage(folder).free + sum(sizes.values())
        pinned = _pinned(folder / "pins") | own
        if self.gigabytes is None:  # a disk that fills up does not refuse what it holds already
            limit = max(available / 2, sum(sizes.get(key, 0) for key in pinned))
        else:
            limit = min(self.gigabytes * 1e9, available)
        if sum(pinned.values()) > limit:
            gc.collect()  # a dataset in a reference cycle keeps its pin until then
            pinned = _pinned(folder / "pins") | own
        needed = sum(pinned.values())
        if needed > limit:
            in_use = needed - sum(own.values())
            others = f", with {_size(in_use)} that is in use already" if in_use else ""
            remedy = (
                "Set download_gigabytes (loader.download_gigabytes in a config) to "
                f"{needed / 1e9 * 1.01:.3g} or more"
                if needed <= available
                else "Set download_dir (loader.stage_dir in a config) to a larger disk"
            )
            raise InputError(
                f"The data at {shown(url).rpartition('/')[0]} needs {_size(needed)} in "
                f"{folder}{others}, and that cache is limited to {_size(limit)}. {remedy}."
            )
        unpinned = [entry for entry in entries if entry.name not in pinned]
        total = needed + sum(sizes[entry.name] for entry in unpinned)
        for entry in unpinned:  # the least recently opened first
            if total > limit:
                shutil.rmtree(entry, ignore_errors=True)
                total -= sizes[entry.name]

    def fetch(self, wanted: Sequence[tuple[ObjectStore, RemoteFile]]) -> None:
        """Download those of the pinned files that are not here yet, several at a time."""
        is_cancelled = threading.Event()
        with ThreadPoolExecutor(_THREADS) as pool, progress_bar() as show:
            left = {pool.submit(self._fetch, *one, is_cancelled) for one in wanted}
            try:
                while left:
                    show("Downloading", len(wanted) - len(left), len(wanted), "")
                    finished, left = wait(left, 0.1, FIRST_EXCEPTION)
                    for future in finished:
                        future.result()
                    stopping.check()
            finally:
                is_cancelled.set()
                pool.shutdown(cancel_futures=True)

    def _fetch(self, store: ObjectStore, file: RemoteFile, is_cancelled: threading.Event) -> None:
        path = self.path_of(file)
        with explained(f"Downloads cannot be kept in {self.parent}", _WRITABLE):
            # Another process may hold the lock for as long as its download takes.
            while not is_cancelled.is_set():
                with suppress(TimeoutError), files.locked(path.with_name("lock"), timeout=0.2):
                    if not _is_intact(path):
                        files.remove_partial_files(path.parent)
                        path.unlink(missing_ok=True)
                        with files.replacing(path) as unfinished:
                            store.download(file, unfinished, is_cancelled)
                        _record(path, files.checksum_of(path))
                    return


def _record(path: Path, checksum: str) -> None:
    files.write_text(path.with_name("checksum"), f"{checksum} {stamp_of(path.name, path.stat())}")


def _is_intact(path: Path) -> bool:
    """Return whether a copy is as it was downloaded. It is read only if its stamp has changed."""
    try:
        checksum, stamp = path.with_name("checksum").read_text().split()
        if int(stamp) == stamp_of(path.name, path.stat()):
            return True
    except (FileNotFoundError, ValueError):
        return False
    if is_same := files.checksum_of(path) == checksum:
        _record(path, checksum)
    return is_same


def _key(file: RemoteFile) -> str:
    return f"{key_of(without_query(file.url), file.size, file.version):016x}"


def _pinned(folder: Path) -> dict[str, int]:
    """Return the size of each file that a living process has pinned. The others' pins go."""
    pinned: dict[str, int] = {}
    for lock in folder.glob("*.lock"):
        pins = list(folder.glob(f"{lock.stem}.*.json"))
        try:
            with files.locked(lock, timeout=0):
                for path in (*pins, lock):
                    path.unlink(missing_ok=True)
        except TimeoutError:
            for path in pins:
                with suppress(FileNotFoundError):
                    pinned |= json.loads(path.read_bytes())
    return pinned


def _size_of(entry: Path) -> int:
    size = 0
    for path in entry.iterdir():
        with suppress(FileNotFoundError):  # another process is downloading it
            size += path.stat().st_size
    return size


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.4g} MB"
