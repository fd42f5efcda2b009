"""A quicker start for the processes that are ours: commands and the ranks of jobs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Hide from the garbage collector all that exists by the end of the block.

    Importing torch makes many objects that stay. Searching them, during the import and again at
    exit, takes seconds. Never use it in a user's process, whose own garbage would stay too.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
