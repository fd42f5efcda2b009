"""Copies a store's files to a node's own disk, and checks them on the way."""

from pathlib import Path

from cltoolkit.base import files, privacy
from cltoolkit.base.errors import explained
from cltoolkit.base.keys import key_of
from cltoolkit.data.store.checksummed import DamagedFileError, check_space
from cltoolkit.data.store.reader import Store


def staged(store: Store, folder: Path) -> Store:
    """The same store, read from copies in `folder`. The first rank here to come makes them.

    Raises Damaged for a file that does not match its checksum.
    """
    checksums = store.checksums
    with explained(f"The store cannot be staged to {folder}", "Change loader.stage_dir."):
        folder = privacy.own_folder(folder)
        copies = [folder / _name(*pair) for pair in zip(store.paths, checksums, strict=True)]
        with files.locked(folder / "lock"):
            files.remove_partial_files(folder)
            absent = {
                copy: (path, checksum)
                for copy, path, checksum in zip(copies, store.paths, checksums, strict=True)
                if not copy.exists() or copy.stat().st_size != path.stat().st_size
            }
            needed = sum(path.stat().st_size for path, _ in absent.values())
            check_space(folder, needed, "Point loader.stage_dir at a larger disk, or unset it.")
            for copy, (path, checksum) in absent.items():
                with files.replacing(copy) as unfinished, unfinished.open("wb") as file:
                    found = files.checksum_of(path, copy_to=file)
                    if checksum is not None and found != checksum:
                        raise DamagedFileError(path)
    return Store(copies, store.table, checksums)


def _name(path: Path, checksum: str | None) -> str:
    """A name that changes with the contents, so that a stale copy is never found."""
    if checksum is None:
        found = path.stat()
        state = key_of(str(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        return f"{state:016x}{path.suffix}"
    return path.name if checksum in path.name else f"{checksum}{path.suffix}"
