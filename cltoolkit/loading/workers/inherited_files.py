"""Keeps a forked worker from sharing its parent's files and connections.

A fork shares each file's position, so one worker's seek would decide what another reads. On a
shared connection, one worker would get the answer to another's request.
"""

import fcntl
import os
import stat
from contextlib import suppress
from typing import NamedTuple

from cltoolkit.data.user_code.isolation import OWN_FILES, is_left_open

CONNECTION_NOTE = (
    "The dataset opened a connection or pipe when it was read in the main process, and workers "
    "cannot share it. If that is the cause, keep it in an attribute of the dataset object, not in "
    "a global variable, a class attribute or a cached function, or set workers to 0."
)


class OpenFile(NamedTuple):
    descriptor: int
    inode: int
    position: int | None  # None for a connection
    mode: int


def open_files() -> list[OpenFile]:
    """Call this just before the fork: by the time a worker starts, the parent may have read on."""
    found = []
    for descriptor in map(int, os.listdir(OWN_FILES)):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            facts = os.fstat(descriptor)
            is_datasets = is_left_open(descriptor, facts.st_ino)
            # Any other file that is open for writing may be a log, whose position must be shared.
            is_read = mode == os.O_RDONLY or (is_datasets and mode & os.O_ACCMODE == os.O_RDWR)
            if is_read and stat.S_ISREG(facts.st_mode):
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                found.append(OpenFile(descriptor, facts.st_ino, position, mode))
            elif is_datasets and stat.S_IFMT(facts.st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                found.append(OpenFile(descriptor, facts.st_ino, None, mode))
    return found


def reopen(files: list[OpenFile]) -> None:
    """Each file gets a position of its own. A connection is cut, so that any use of it fails."""
    for file in files:
        with suppress(OSError):  # another thread closed it before the fork
            if os.fstat(file.descriptor).st_ino != file.inode:
                continue
            if file.position is None:
                own = os.open(os.devnull, os.O_PATH)
            else:
                own = os.open(f"{OWN_FILES}/{file.descriptor}", file.mode)
                os.lseek(own, file.position, os.SEEK_SET)
            os.dup2(own, file.descriptor, os.get_inheritable(file.descriptor))
            os.close(own)
