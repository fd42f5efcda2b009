"""Keeps each copy that we make from being open to more users than its source."""

import os
import stat
from collections.abc import Iterable
from functools import cache
from pathlib import Path

OWNER = 0o700
_GROUP = 0o070
_OTHERS = 0o007


def narrow(copy: Path, sources: Iterable[Path] | None) -> None:
    """Take from `copy` the rights of those who cannot read every one of `sources`.

    With None the source is not known, as for data in memory, and only the owner keeps any.
    """
    found = copy.stat()
    mask = OWNER if sources is None else _readers(sources, found.st_gid)
    mode = stat.S_IMODE(found.st_mode)
    if found.st_uid == os.geteuid() and mode & 0o777 & ~mask:
        copy.chmod(mode & (mask | ~0o777))


def own_folder(path: Path) -> Path:
    """Make a folder beside `path` that is this user's alone, as in a cache that a team shares."""
    own = path.with_name(f"{path.name}-{os.geteuid()}")
    own.mkdir(OWNER, parents=True, exist_ok=True)
    return own


def _readers(sources: Iterable[Path], group: int) -> int:
    """A mask for a copy that belongs to `group`."""

    def granted(path: Path, right: int) -> int:
        found = path.stat()
        to_others = bool(found.st_mode & right)
        to_group = bool(found.st_mode & right << 3) if found.st_gid == group else to_others
        return OWNER | _GROUP * to_group | _OTHERS * to_others

    @cache
    def reach(folder: Path) -> int:
        above = 0o777 if folder == folder.parent else reach(folder.parent)
        return above & granted(folder, stat.S_IXOTH)

    real_folder = cache(Path.resolve)
    mask = 0o777
    for source in sources:
        try:
            real = source.resolve() if source.is_symlink() else source
            mask &= reach(real_folder(real.parent))
            mask &= granted(real, stat.S_IXOTH if real.is_dir() else stat.S_IROTH)
        except OSError:  # reading it gives the error, with the remedy
            return OWNER
        if mask == OWNER:
            break
    return mask
