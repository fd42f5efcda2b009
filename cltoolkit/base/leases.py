"""Keeps other nodes out, where a filesystem grants its locks on each node apart.

The holder of such a lock also makes a file that only one node can make, and keeps changing it. One
that has stopped changing is that of a job that was killed.
"""

import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cltoolkit.base import heartbeat
from cltoolkit.base.console import log

RENEWAL_SECONDS = 5.0
DEAD_SECONDS = 60.0


@contextmanager
def leased(path: Path, deadline: float) -> Iterator[None]:
    """The caller has this node's lock. Raise TimeoutError if another node lives past `deadline`."""
    node = socket.gethostname()
    _take(path, node, deadline)
    has_ended = threading.Event()

    def renew() -> None:
        while not has_ended.wait(RENEWAL_SECONDS):
            with suppress(OSError), path.open("r+") as file:
                if (holder := file.read().partition(" ")[0]) != node:
                    _give_way(path, holder)
                file.seek(0)
                file.write(f"{node} {uuid.uuid4().hex}")

    renewer = threading.Thread(target=renew, name="lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        has_ended.set()
        renewer.join()
        with suppress(FileNotFoundError):
            if path.read_text().startswith(f"{node} "):
                path.unlink()


def _give_way(path: Path, holder: str) -> None:
    """End at once, and save nothing: the files are the other job's."""
    log.error(f"A job on {holder} took {path} while this one was suspended, so this one ends.")
    os.kill(os.getpid(), signal.SIGKILL)


def _take(path: Path, node: str, deadline: float) -> None:
    seen = None
    seen_at = time.monotonic()
    while True:
        with suppress(FileExistsError), path.open("x") as file:
            file.write(f"{node} {uuid.uuid4().hex}")
            file.flush()
            os.fsync(file.fileno())
            return
        with suppress(FileNotFoundError):
            text = path.read_text()
            if seen not in (None, text) and time.monotonic() >= deadline:
                raise TimeoutError(path)
            if text != seen:
                seen, seen_at = text, time.monotonic()
            if text.startswith(f"{node} ") or time.monotonic() - seen_at > DEAD_SECONDS:
                path.unlink()
                continue
        heartbeat.beat()
        time.sleep(RENEWAL_SECONDS / 10)
