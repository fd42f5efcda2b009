"""Writing that survives a kill, and locks that do not outlive their holder."""

import errno
import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from cltoolkit.base import heartbeat
from cltoolkit.base.errors import InputError

_PARTIAL = ".partial"


def cache_folder(setting: str | os.PathLike[str] | None = None) -> Path:
    """The folder for downloads and packed stores: the setting, $CLTOOLKIT_CACHE, or the user's."""
    chosen = setting or os.environ.get("CLTOOLKIT_CACHE")
    return expand(chosen) if chosen else platformdirs.user_cache_path("cltoolkit")


def expand(path: str | os.PathLike[str]) -> Path:
    """Make a user's path absolute, with `~` as the shell has it."""
    return Path(path).expanduser().absolute()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It becomes `path` whole and durably, or not at all."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL}")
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


def remove_partial_files(folder: Path) -> None:
    """Remove what killed writers left in `folder`. The caller holds the folder's lock."""
    for partial in folder.glob(f".*{_PARTIAL}"):
        partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, patience: float = float("inf")) -> Iterator[None]:
    """Hold the lock file `path`. Raise TimeoutError if another process keeps it past `patience`.

    These are POSIX record locks. NFS and Lustre pass them to the server, the kernel frees them
    when the holder dies, and, unlike `flock`, a forked loader worker does not inherit them.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience
    with path.open("a") as file:
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise InputError(
                        f"{path.parent} is on a filesystem without locks ({error.strerror}). Use "
                        "another folder, or have it mounted with locks (Lustre: flock; NFS: lock)."
                    ) from None
            if time.monotonic() >= deadline:
                raise TimeoutError(path)
            heartbeat.beat()
            time.sleep(0.05)
        yield
