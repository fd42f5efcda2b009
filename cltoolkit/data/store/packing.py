"""Builds a source's store on first use, and keeps it current.

A store's folder holds segments, and one manifest for each state of a source. A manifest is named by
the source's fingerprint, so a stale one is never found. New and changed samples go into new
segments; the rest are found where they already are. Nothing that a manifest names is ever deleted
or replaced, since no lock can tell whether a job on another machine reads it.
"""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cltoolkit.base import files, privacy, stopping
from cltoolkit.base.console import log, progress_bar
from cltoolkit.base.errors import InputError, explained
from cltoolkit.base.keys import key_of, keys_of
from cltoolkit.base.threads import in_order
from cltoolkit.data.dataset import checked_digests
from cltoolkit.data.images.decoding import Encoding, checked
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.labels import Labels, labels_of
from cltoolkit.data.source import UNREAD, Packable
from cltoolkit.data.store import checksummed
from cltoolkit.data.store.checksummed import DamagedFileError
from cltoolkit.data.store.inventory import Inventory
from cltoolkit.data.store.manifests import Manifest
from cltoolkit.data.store.reader import SEGMENT, Store
from cltoolkit.data.store.segments import PACK, Container, Contents, add_segment, set_aside
from cltoolkit.data.store.staging import staged

SEGMENT_BYTES = 2**30  # a killed job loses at most this much of its packing

_ESTIMATE_SAMPLES = 16


@dataclass(frozen=True)
class Packer:
    """Opens the stores below `root`."""

    root: Path
    encoding: Encoding = Encoding()  # noqa: RUF009
    container: Container = PACK
    threads: int = 1
    stage_dir: Path | None = None

    def folder(self, source: Packable) -> Path:
        """A folder of format 1 goes on being used, and gets the new kinds of file added."""
        key = key_of(str((source._provenance.origin, *self.encoding)), self.container.name)
        released = self.root / f"v1-{key:016x}"
        return (
            released if os.path.isdir(released) else self.root / f"v{checksummed.FORMAT}-{key:016x}"
        )

    def open(self, source: Packable) -> Store:
        """Return the current store of `source`. One process builds it, while the others wait."""
        source._refresh()
        store = self._open(source)
        if self.stage_dir is None:
            return store
        rebuilt = set()
        while True:
            try:
                return staged(store, self.stage_dir / self.folder(source).name)
            except DamagedFileError as damage:
                if damage.path in rebuilt:
                    raise InputError(
                        f"{damage}, even after it was packed again. Its disk may be failing: set "
                        "loader.cache_dir to a folder on another."
                    ) from None
                rebuilt.add(damage.path)
                set_aside(damage)
                store = self._open(source)

    def _open(self, source: Packable) -> Store:
        folder = self.folder(source)
        labels = None if source.labels is None else labels_of(source)
        listed: list[Any] = [labels.values, str(labels.classes)] if labels else []
        path = folder / f"view_{key_of(source._content_key, *listed):016x}.json"
        remedy = "Set loader.cache_dir to a writable folder with enough space."
        with explained(f"The store cannot be written in {folder}", remedy):
            with suppress(FileNotFoundError, DamagedFileError):
                return _opened(Manifest.read(path))
            if folder.is_dir() and not os.access(folder, os.W_OK):  # it may still have every row
                build = _Build(self, source, labels, folder)
                if build.is_complete:
                    return _opened(Manifest(path, *build.manifest()))
            with files.locked(folder / "lock"):
                try:
                    return _opened(Manifest.read(path))
                except DamagedFileError as error:
                    log.warning(f"{error}. The store is mended from {source._title}.")
                except FileNotFoundError:
                    pass
                files_read = source._provenance.files
                privacy.narrow(folder, None if files_read is None else files_read())
                files.remove_partial_files(folder)
                _Build(self, source, labels, folder).write(path)
                return _opened(Manifest.read(path))


class _Build:
    """Brings one store's folder up to date with its source."""

    def __init__(
        self, packer: Packer, source: Packable, labels: Labels | None, folder: Path
    ) -> None:
        self._packer = packer
        self._source = source
        self._labels = labels
        self._folder = folder
        self._provenance = provenance = source._provenance
        rows = np.arange(len(source))
        self._label_column = np.full(len(rows), UNREAD) if labels is None else labels.values
        self._digests = checked_digests(source, rows)
        names = rows if provenance.names is None else provenance.names.keys()
        self._keys = np.stack([names, keys_of(names, self._digests)], axis=1)
        legacy = provenance.legacy_stamps() if provenance.legacy_stamps else self._digests
        self._inventory = Inventory(folder, packer.container, self._keys, legacy)

    @property
    def is_complete(self) -> bool:
        if self._packer.container.is_one_file:
            return self._inventory.is_one_file(self._label_column)
        return not len(self._inventory.missing())

    def write(self, path: Path) -> None:
        if not self.is_complete:
            self._write_segments()
        checksummed.write(path, *self.manifest())
        used = self._inventory.used_segments()
        for unfinished in set(self._folder.glob(f"{checksummed.UNFINISHED}*")) - used:
            unfinished.unlink()
        replaced = [segment for segment in self._inventory.replaced_segments() if segment.exists()]
        if replaced:
            log.info(
                f"Every image in these segments of {self._folder} has been replaced. Delete them "
                f"once no job reads the old ones: {' '.join(segment.name for segment in replaced)}"
            )

    def manifest(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        source = self._source
        names = self._provenance.names
        table = self._inventory.table.astype("<i8")
        used, table[:, SEGMENT] = np.unique(table[:, SEGMENT], return_inverse=True)
        segments = [self._inventory.segments[number] for number in used]
        metadata: dict[str, Any] = {
            "source": source._title,
            "encoding": self._packer.encoding,
            "segments": {segment.name: segment.stat().st_size for segment in segments},
            "vanished": {} if names is None else self._inventory.vanished(names.root),
        }
        arrays = {"table": table, "keys": self._keys, "digests": self._digests}
        if self._labels is not None:
            metadata["identity"] = source._id_key
            metadata["fingerprint"] = source._legacy_fingerprint()
            metadata["classes"] = self._labels.classes
            metadata["channels"] = source.channels
            arrays["labels"] = self._labels.values
        arrays = {name: array.astype("<i8") for name, array in arrays.items()}
        if names is not None:
            arrays |= {"names": names.text, "name_ends": names.ends}
        return metadata, arrays

    def _write_segments(self) -> None:
        container = self._packer.container
        rows = np.arange(len(self._keys)) if container.is_one_file else self._inventory.missing()
        sample_bytes = self._check_space(rows)
        if len(rows) >= 1000:
            log.info(f"Packing {len(rows):,} images from {self._source._title} into {self._folder}")
        count = len(rows) if container.is_one_file else max(1, int(SEGMENT_BYTES / sample_bytes))
        stop: BaseException | None = None
        with progress_bar() as show, closing(self._records(rows)) as records:  # type: ignore[type-var]

            def until_stopped(start: int) -> Iterator[ImageRecord]:
                """A signal ends the segment early, so that what has been packed is kept."""
                nonlocal stop
                done = start
                try:
                    for record in islice(records, count):
                        yield record
                        done += 1
                        show("Packing", done, len(rows), "")
                        stopping.check()
                except stopping.StopRequested as request:
                    if done == start:
                        raise
                    stop = request

            def is_unfinished() -> bool:
                return stop is not None and container.is_one_file

            for start in range(0, len(rows), count):
                part = rows[start : start + count]
                contents = Contents(
                    until_stopped(start), self._keys[part], self._label_column[part]
                )
                segment = add_segment(self._folder, container, contents, is_unfinished)
                if stop is not None:
                    raise stop
                self._inventory.add_segment(segment)

    def _check_space(self, rows: np.ndarray) -> float:
        """Returns the estimated size of an image."""
        tried = self._records(rows[:: -(-len(rows) // _ESTIMATE_SAMPLES)])
        sample_bytes = max(1.0, np.mean([record.data.size for record in tried]).item())
        checksummed.check_space(
            self._folder,
            sample_bytes * len(rows),
            "Point loader.cache_dir at a larger disk, or shrink the images with loader.max_side.",
        )
        return sample_bytes

    def _records(self, rows: np.ndarray) -> Iterator[ImageRecord]:
        """A one-file store is written whole. What an earlier file holds is copied from there."""
        packer = self._packer
        is_missing = np.isin(rows, self._inventory.missing())
        table = self._inventory.table[rows]
        earlier = Store([] if is_missing.all() else self._inventory.segments, table)
        images = self._source._images(rows[is_missing].tolist(), packer.threads)
        read = in_order(lambda image: checked(image, packer.encoding), images, packer.threads)
        for place, row in enumerate(rows.tolist()):
            yield (
                packer.container.as_stored(next(read), row)
                if is_missing[place]
                else earlier[place].x
            )


def _opened(manifest: Manifest) -> Store:
    """What is left of a source is refused, until the fuller manifest is deleted."""
    lost = {
        manifest.path.parent / name: found
        for name, found in manifest.metadata["vanished"].items()
        if (manifest.path.parent / name).exists()
    }
    if lost:
        fullest = max(lost, key=lambda path: lost[path]["count"])
        raise InputError(
            f"The data has changed: {lost[fullest]['count']:,} files have vanished from "
            f"{manifest.metadata['source']} since it was packed, such as "
            f"{lost[fullest]['example']}. To train on all, or to resume a run, use "
            f"cltoolkit.data.from_store({str(fullest)!r}). To begin a run on the "
            f"{len(manifest):,} that are left, delete {' and '.join(map(str, lost))}."
        )
    store = manifest.store()
    store.can_be_packed_again = True
    return store


def check(store: Store) -> list[Path]:
    """Read all of `store`, and return its damaged files.

    Those that a Packer wrote are set aside, so that its next `open` packs them again.
    """
    damaged = store.damaged_files()
    for path in damaged if store.can_be_packed_again else ():
        set_aside(DamagedFileError(path))
    return damaged
