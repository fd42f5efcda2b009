"""What our own reads of a user's dataset have left open, and forked workers must not share.

A handle that the dataset holds is dropped after such a read. One in a global variable, a class
attribute or a cached function is out of reach, and is known only by its descriptor.
"""

import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from weakref import WeakSet

OWN_FILES = "/proc/self/fd"

_left_open: dict[int, int] = {}  # the inode of each descriptor
thread_pools: WeakSet[ThreadPoolExecutor] = WeakSet()  # of the datasets that we have read


@contextmanager
def noted() -> Iterator[None]:
    before = _inodes()
    try:
        yield
    finally:
        _left_open.update(_inodes().items() - before.items())


def is_left_open(descriptor: int, inode: int) -> bool:
    return _left_open.get(descriptor) == inode


def restart_thread_pools() -> None:
    """In a forked worker. A pool that has been used would wait for threads that the fork lost."""
    for pool in thread_pools:
        vars(pool).update(
            _threads=set(),
            _work_queue=queue.SimpleQueue(),
            _idle_semaphore=threading.Semaphore(0),
        )


def _inodes() -> dict[int, int]:
    inodes = {}
    with suppress(OSError):  # a system without /proc does not fork its workers
        for descriptor in map(int, os.listdir(OWN_FILES)):
            with suppress(OSError):  # the listing's own descriptor is closed by now
                inodes[descriptor] = os.fstat(descriptor).st_ino
    return inodes
