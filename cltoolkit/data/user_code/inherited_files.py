"""Gives a forked process its own position in each file that its parent has open to read.

A fork shares each file's position, so one process's seek would decide what another reads.
"""

import fcntl
import os
import stat
from contextlib import suppress
from typing import NamedTuple

_OWN_FILES = "/proc/self/fd"


class OpenFile(NamedTuple):
    descriptor: int
    inode: int
    position: int


def open_files() -> list[OpenFile]:
    """Call this just before the fork: by the time the child starts, the parent may have read on."""
    found = []
    for descriptor in map(int, os.listdir(_OWN_FILES)):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            # A file that is open for writing may be a log, whose position must be shared.
            is_read = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            status = os.fstat(descriptor)
            if is_read and stat.S_ISREG(status.st_mode):
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                found.append(OpenFile(descriptor, status.st_ino, position))
    return found


def reopen(files: list[OpenFile]) -> None:
    for file in files:
        with suppress(OSError):  # another thread closed it before the fork
            if os.fstat(file.descriptor).st_ino == file.inode:
                own = os.open(f"{_OWN_FILES}/{file.descriptor}", os.O_RDONLY)
                os.lseek(own, file.position, os.SEEK_SET)
                os.dup2(own, file.descriptor, os.get_inheritable(file.descriptor))
                os.close(own)
