"""Writing that survives a kill, and locks that do not outlive their holder."""

import errno
import fcntl
import os
import re
import socket
import struct
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs
import xxhash

from cltoolkit.base import leases, mounts, stopping
from cltoolkit.base.errors import InputError

_BLOCK_BYTES = 2**22
_PARTIAL = ".partial"
_ABANDONED_SECONDS = 3600  # without a write, after which another node's partial file is dead

_lock_files: dict[BinaryIO, tuple[Path, int]] = {}  # that are open, with their paths and threads
_not_forking = threading.RLock()


def cache_folder(setting: str | os.PathLike[str] | None = None) -> Path:
    """The folder for downloads and packed stores: the setting, $CLTOOLKIT_CACHE, or the user's."""
    chosen = setting or os.environ.get("CLTOOLKIT_CACHE")
    return expand(chosen) if chosen else platformdirs.user_cache_path("cltoolkit")


def expand(path: str | os.PathLike[str]) -> Path:
    """Make a user's path absolute, with `~` as the shell has it."""
    if url := re.match(r"(s3a?|gs|az|https?):/", os.fspath(path)):  # Path drops the second slash
        raise InputError(
            f"A path on disk is needed here, and not a URL ({url[1]}://...). Only tar shards, "
            "Parquet and tokens are read from URLs, which must be given as str."
        )
    return Path(path).expanduser().absolute()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It becomes `path` whole and durably, or not at all."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}@{_node()}{_PARTIAL}")
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` through `replacing`."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def checksum_of(path: Path, copy_to: BinaryIO | None = None) -> str:
    """Return the XXH3 checksum of a file, in hexadecimal."""
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            if copy_to is not None:
                copy_to.write(block)
            stopping.check()
    return digest.hexdigest()


def remove_partial_files(folder: Path) -> None:
    """Remove what killed writers left in `folder`. The caller holds the folder's lock.

    Some mounts grant that lock on each node apart, so another node's file stays while it is fresh.
    """
    for partial in folder.glob(f".*{_PARTIAL}"):
        writer = re.search(r"@(\w+)$", partial.stem)
        is_foreign = writer is not None and writer[1] != _node()
        with suppress(FileNotFoundError):
            if not is_foreign or time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


def _node() -> str:
    return xxhash.xxh32_hexdigest(socket.gethostname().encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, timeout: float = float("inf")) -> Iterator[None]:
    """Hold the lock file `path`. Raise TimeoutError if another keeps it past `timeout`.

    These are record locks, which NFS and Lustre pass to the server, and the kernel frees when the
    holder dies. They belong to the open file, not to the process. So they keep other threads out
    too, and are not dropped when the process opens and closes `path`, as a copy of the folder does.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + timeout
    holder = path.resolve(), threading.get_ident()
    with _not_forking:
        if holder in _lock_files.values():  # it would wait for itself
            raise TimeoutError(errno.EDEADLK, "this thread has its lock already", str(path))
        file = path.open("ab")
        _lock_files[file] = holder
    try:
        while not _take(file, path):
            if time.monotonic() >= deadline:
                raise TimeoutError(path)
            stopping.check()
            time.sleep(0.05)
        is_local = mounts.node_local_locks(path.parent) is not None
        with leases.leased(Path(f"{path}.lease"), deadline) if is_local else nullcontext():
            yield
    finally:
        with _not_forking:
            if _lock_files.pop(file, None) is not None:
                # A child that was forked just now may not have closed its copy yet.
                with file, suppress(OSError):
                    _set_lock(file, is_held=False)


def _take(file: BinaryIO, path: Path) -> bool:
    try:
        _set_lock(file, is_held=True)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise InputError(
            f"{path.parent} is on a filesystem without locks ({error.strerror}). Use "
            "another folder, or have it mounted with locks (Lustre: flock; NFS: lock)."
        ) from None
    return True


def _set_lock(file: BinaryIO, is_held: bool) -> None:
    if hasattr(fcntl, "F_OFD_SETLK"):
        kind = fcntl.F_WRLCK if is_held else fcntl.F_UNLCK
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))
    else:  # macOS, whose flock is such a lock
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_held else fcntl.LOCK_UN)


def _close_inherited_locks() -> None:
    """A forked loader worker would keep its parent's locks after the parent was killed."""
    while _lock_files:
        _lock_files.popitem()[0].close()
    _not_forking.release()


os.register_at_fork(
    before=_not_forking.acquire,
    after_in_parent=_not_forking.release,
    after_in_child=_close_inherited_locks,
)
