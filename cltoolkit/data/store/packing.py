"""Builds a source's store on first use, and keeps it current.

A store's folder holds segments, and one view for each state of a source. A view is named by a
digest of that state, so a stale one is never found. New and changed samples go into new segments;
the rest are found where they already are. Nothing good is ever deleted or replaced, since no lock
can tell whether a job on another machine reads it.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cltoolkit.base import files, privacy
from cltoolkit.base.console import log, progress_bar
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.base.threads import in_order
from cltoolkit.data.images.decoding import Encoding
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.source import UNREAD, Source, Survey
from cltoolkit.data.store import checksummed
from cltoolkit.data.store.checksummed import DamagedFileError
from cltoolkit.data.store.inventory import Inventory
from cltoolkit.data.store.manifests import Manifest, released_store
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

    def folder(self, source: Source) -> Path:
        """A folder of format 1 goes on being used, and gets the new kinds of file added."""
        key = key_of(str((source.origin, *self.encoding)), self.container.name)
        released = self.root / f"v1-{key:016x}"
        return (
            released if os.path.isdir(released) else self.root / f"v{checksummed.FORMAT}-{key:016x}"
        )

    def open(self, source: Source) -> Store:
        """The current store of `source`. One rank checks freshness; one process builds."""
        survey = source.survey()
        store = self._open(source, survey)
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
                store = self._open(source, survey)

    def _open(self, source: Source, survey: Survey) -> Store:
        folder = self.folder(source)
        labels = source.labelling or ()
        path = folder / f"view_{key_of(survey.digest, *labels):016x}.json"
        try:
            with suppress(FileNotFoundError, DamagedFileError):
                return _opened(Manifest.read(path))
            if not labels or not os.access(folder, os.W_OK):  # a new view would add nothing
                store = released_store(folder / f"{survey.digest:016x}.json", self.container)
                if store is not None:
                    return store
            with files.locked(folder / "lock"):
                try:
                    view = Manifest.read(path)
                except (FileNotFoundError, DamagedFileError) as error:
                    if isinstance(error, DamagedFileError):
                        log.warning(f"{error}. The store is mended from {source.title}.")
                    self._build(source, survey.stamps(), path)
                    view = Manifest.read(path)
            return _opened(view)
        except OSError as error:
            raise InputError(
                f"The store cannot be written in {folder}: {error.strerror}. Set loader.cache_dir "
                "to a writable folder with enough space."
            ) from None

    def _build(self, source: Source, keys: np.ndarray, path: Path) -> None:
        folder = path.parent
        privacy.narrow(folder, source.files())
        files.remove_partial_files(folder)
        inventory = Inventory(folder, self.container, keys)
        if source.lies_in_files:
            self._keep_unchanged(source, inventory)
        labels = np.full(len(keys), UNREAD) if source.labelling is None else source.labelling.labels
        missing = inventory.missing()
        if self.container.is_one_file and not inventory.is_one_file(labels):
            missing = np.arange(len(keys))
        if len(missing):
            for segment in self._write(source, missing, keys, labels, folder):
                inventory.add_segment(segment)
        table = inventory.table.astype("<i8")
        used, table[:, SEGMENT] = np.unique(table[:, SEGMENT], return_inverse=True)
        segments = [inventory.segments[number] for number in used]
        metadata: dict[str, Any] = {
            "source": source.title,
            "encoding": self.encoding,
            "segments": {segment.name: segment.stat().st_size for segment in segments},
            "vanished": inventory.vanished(source),
        }
        arrays = {"table": table, "keys": keys.astype("<i8")}
        if source.labelling is not None:
            metadata["identity"] = source.identity
            metadata["fingerprint"] = source.fingerprint
            metadata["classes"] = source.labelling.classes
            arrays["labels"] = source.labelling.labels.astype("<i8")
        checksummed.write(path, metadata, arrays | source.file_names())
        if replaced := inventory.replaced_segments():
            log.info(
                f"Every image in these segments of {folder} has been replaced. Delete them once no "
                f"job reads the old ones: {' '.join(segment.name for segment in replaced)}"
            )

    def _keep_unchanged(self, source: Source, inventory: Inventory) -> None:
        """chmod, chown and links change a file's times as a rewrite does. Only its bytes tell."""
        rows, earlier = inventory.earlier_versions()
        if not len(rows):
            return

        def is_unchanged(place: int) -> bool:
            return source.is_stored_as(rows[place], earlier.sample(place), self.encoding)

        with progress_bar() as show:
            verdicts = in_order(is_unchanged, range(len(rows)), self.threads)
            for place, unchanged in enumerate(verdicts):
                show("Comparing files whose times have changed", place + 1, len(rows), "")
                if unchanged:
                    inventory.table[rows[place]] = earlier.table[place]

    def _write(
        self, source: Source, rows: np.ndarray, keys: np.ndarray, labels: np.ndarray, folder: Path
    ) -> Iterator[Path]:
        def read(row: int) -> ImageRecord:
            return self.container.as_stored(source.stored(row, self.encoding), row)

        tried = rows[:: -(-len(rows) // _ESTIMATE_SAMPLES)].tolist()
        sample_bytes = max(1.0, np.mean([read(row).data.size for row in tried]).item())
        checksummed.check_space(
            folder,
            sample_bytes * len(rows),
            "Point loader.cache_dir at a larger disk, or shrink the images with loader.max_side.",
        )
        if len(rows) >= 1000:
            log.info(f"Packing {len(rows):,} images from {source.title} into {folder}")
        per_segment = max(1, int(SEGMENT_BYTES / sample_bytes))
        if self.container.is_one_file:
            per_segment = len(rows)
        threads = self.threads if source.lies_in_files else 1
        with progress_bar() as show:

            def samples(part: np.ndarray, done_before: int) -> Iterator[ImageRecord]:
                for done, sample in enumerate(in_order(read, part.tolist(), threads), 1):
                    show("Packing", done_before + done, len(rows), "")
                    yield sample

            for start in range(0, len(rows), per_segment):
                part = rows[start : start + per_segment]
                contents = Contents(samples(part, start), keys[part], labels[part])
                yield add_segment(folder, self.container, contents)


def _opened(view: Manifest) -> Store:
    """What is left of a source is refused, until the fuller view is deleted."""
    lost = {
        view.path.parent / name: found
        for name, found in view.metadata["vanished"].items()
        if (view.path.parent / name).exists()
    }
    if lost:
        fullest = max(lost, key=lambda path: lost[path]["count"])
        raise InputError(
            f"{lost[fullest]['count']:,} files have vanished from {view.metadata['source']} since it "
            f"was packed, such as {lost[fullest]['example']}. To train on all, use "
            f"cltoolkit.data.from_store({str(fullest)!r}). To train on the {len(view):,} that are "
            f"left, delete {' and '.join(map(str, lost))}."
        )
    store = view.store()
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
