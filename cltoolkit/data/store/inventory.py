"""What a store's folder already holds of a source that is about to be packed."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cltoolkit.base import heartbeat
from cltoolkit.data.images.records import COLUMNS
from cltoolkit.data.store.checksummed import DamagedFileError
from cltoolkit.data.store.manifests import Manifest, manifest_paths
from cltoolkit.data.store.reader import SEGMENT
from cltoolkit.data.store.segments import NAME, Container, index_of, set_aside

_ABSENT = -1


class Inventory:
    """Fills `table` with the rows that it finds.

    `keys` is each row's name and version, [N, 2]. The segments of 0.1 have other versions, which
    are `legacy_versions`.
    """

    def __init__(
        self, folder: Path, container: Container, keys: np.ndarray, legacy_versions: np.ndarray
    ) -> None:
        self._container = container
        self._names = keys[:, 0]
        self._versions = [(own, np.argsort(own)) for own in (legacy_versions, keys[:, 1])]
        self.segments: list[Path] = []
        self.table = np.full((len(keys), COLUMNS + 1), _ABSENT)
        self._only_ours: list[bool] = []  # whether a segment has no name but this source's
        self._has_any_name = False
        for path in sorted(folder.glob(f"*{container.suffix}"), key=os.path.getmtime):
            try:
                self.add_segment(path)
            except DamagedFileError as damage:
                set_aside(damage)
        # Sources with one root share a folder. The manifests of other files do not matter.
        self._manifests: list[Manifest] = []
        for path in manifest_paths(folder) if self._has_any_name else ():
            with suppress(FileNotFoundError, DamagedFileError):
                self._add_manifest(Manifest.read(path))

    def add_segment(self, path: Path) -> None:
        index = index_of(path, self._container)
        table = index[:, : COLUMNS + 1].copy()
        table[:, SEGMENT] = len(self.segments)
        self.segments.append(path)
        is_ours = self._add(table, index[:, NAME:])
        self._only_ours.append(bool(is_ours.all()))
        self._has_any_name |= bool(is_ours.any())

    def _add_manifest(self, manifest: Manifest) -> None:
        """A manifest knows the present versions of rows that 0.1 has packed."""
        places = {path: place for place, path in enumerate(self.segments)}
        if not all(path in places for path in manifest.segments):
            return
        table = manifest.arrays["table"].copy()
        numbers = np.array([places[path] for path in manifest.segments])
        table[:, SEGMENT] = numbers[table[:, SEGMENT]]
        if self._add(table, manifest.arrays["keys"]).any():
            self._manifests.append(manifest)

    def _add(self, table: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Returns which of its rows have one of our names."""
        for versions, order in self._versions:
            ours, theirs = _matches(versions, order, keys[:, 1])
            self.table[ours] = table[theirs]
        heartbeat.beat()
        return np.isin(keys[:, 0], self._names)

    def missing(self) -> np.ndarray:
        return np.flatnonzero(self.table[:, SEGMENT] == _ABSENT)

    def is_one_file(self, labels: np.ndarray) -> bool:
        """Whether one segment is just these rows, in their order and with these labels."""
        numbers = np.unique(self.table[:, SEGMENT])
        if len(numbers) != 1 or numbers[0] == _ABSENT or self._container.read_labels is None:
            return False
        path = self.segments[numbers[0]]
        records = index_of(path, self._container)[:, :COLUMNS]
        has_rows = np.array_equal(records, self.table[:, :COLUMNS])
        return has_rows and np.array_equal(self._container.read_labels(path), labels)

    def used_segments(self) -> set[Path]:
        return {self.segments[number] for number in np.unique(self.table[:, SEGMENT])}

    def replaced_segments(self) -> list[Path]:
        """Return those that hold nothing but old versions of this source's rows."""
        unused = np.setdiff1d(np.flatnonzero(self._only_ours), self.table[:, SEGMENT])
        return [self.segments[number] for number in unused]

    def vanished(self, root: Path) -> dict[str, dict[str, Any]]:
        """For each earlier manifest with files gone from `root`: their count, and an example."""
        found = {}
        is_lost: dict[str, bool] = {}
        for manifest in self._manifests:
            dropped = np.flatnonzero(~np.isin(manifest.arrays["keys"][:, 0], self._names))
            names = [manifest.name(row) for row in dropped.tolist()]
            for name in set(names) - is_lost.keys():
                is_lost[name] = not os.path.exists(root / name)
                heartbeat.beat()
            if lost := [name for name in names if is_lost[name]]:
                found[manifest.path.name] = {"count": len(lost), "example": lost[0]}
        return found


def _matches(
    ours: np.ndarray, order: np.ndarray, theirs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each place in `ours` whose value is in `theirs`, and a place there. `order` sorts `ours`."""
    values, places = np.unique(theirs, return_index=True)
    starts = np.searchsorted(ours, values, "left", order)
    counts = np.searchsorted(ours, values, "right", order) - starts  # a list may name a file twice
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return order[np.repeat(starts, counts) + within], np.repeat(places, counts)
