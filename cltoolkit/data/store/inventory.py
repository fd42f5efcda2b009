"""What a store's folder already holds of a source that is about to be packed."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cltoolkit.base import heartbeat
from cltoolkit.data.images.records import COLUMNS
from cltoolkit.data.source import Source
from cltoolkit.data.store.checksummed import DamagedFileError
from cltoolkit.data.store.manifests import Manifest, manifest_paths
from cltoolkit.data.store.reader import SEGMENT, Store
from cltoolkit.data.store.segments import NAME, Container, index_of, set_aside

_ABSENT = -1


class Inventory:
    """Fills `table` with the rows that it finds. `keys` is each row's name and stamp, [N, 2]."""

    def __init__(self, folder: Path, container: Container, keys: np.ndarray) -> None:
        self._container = container
        self._names, self._stamps = keys.T
        self.segments: list[Path] = []
        self.table = np.full((len(keys), COLUMNS + 1), _ABSENT)
        self._by_name = self.table.copy()  # the latest of each row, whatever its stamp
        self._name_order = np.argsort(self._names)
        self._stamp_order = np.argsort(self._stamps)
        self._only_ours: list[bool] = []  # whether a segment has no name but this source's
        for path in sorted(folder.glob(f"*{container.suffix}"), key=os.path.getmtime):
            try:
                self.add_segment(path)
            except DamagedFileError as damage:
                set_aside(damage)
        # Sources with one root share a folder. The views of those with other files do not matter.
        self._views: list[Manifest] = []
        for path in manifest_paths(folder) if (self._by_name[:, SEGMENT] != _ABSENT).any() else ():
            with suppress(FileNotFoundError, DamagedFileError):
                self._add_view(Manifest.read(path))

    def add_segment(self, path: Path) -> None:
        index = index_of(path, self._container)
        table = index[:, : COLUMNS + 1].copy()
        table[:, SEGMENT] = len(self.segments)
        self.segments.append(path)
        self._only_ours.append(self._add(table, index[:, NAME:]) >= len(index))

    def _add_view(self, view: Manifest) -> None:
        """A view knows later stamps than the segments do, of files that were only touched."""
        places = {path: place for place, path in enumerate(self.segments)}
        if not all(path in places for path in view.segments):
            return
        table = view.arrays["table"].copy()
        table[:, SEGMENT] = np.array([places[path] for path in view.segments])[table[:, SEGMENT]]
        if self._add(table, view.arrays["keys"]):
            self._views.append(view)

    def _add(self, table: np.ndarray, keys: np.ndarray) -> int:
        """Returns how many of our rows have their name in it."""
        ours, theirs = _matches(self._stamps, self._stamp_order, keys[:, 1])
        self.table[ours] = table[theirs]
        ours, theirs = _matches(self._names, self._name_order, keys[:, 0])
        self._by_name[ours] = table[theirs]
        heartbeat.beat()
        return len(ours)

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

    def earlier_versions(self) -> tuple[np.ndarray, Store]:
        """The missing rows that were packed under another stamp, and a store of just those."""
        rows = self.missing()
        rows = rows[self._by_name[rows, SEGMENT] != _ABSENT]
        return rows, Store(self.segments if len(rows) else [], self._by_name[rows])

    def replaced_segments(self) -> list[Path]:
        """Those that hold nothing but old versions of this source's rows."""
        unused = np.setdiff1d(np.flatnonzero(self._only_ours), self.table[:, SEGMENT])
        return [self.segments[number] for number in unused]

    def vanished(self, source: Source) -> dict[str, dict[str, Any]]:
        """For each earlier view with files that no longer exist: their count, and an example."""
        found = {}
        is_lost: dict[str, bool] = {}
        for view in self._views:
            dropped = np.flatnonzero(~np.isin(view.arrays["keys"][:, 0], self._names))
            names = [view.name(row) for row in dropped.tolist()]
            for name in set(names) - is_lost.keys():
                is_lost[name] = source.has_lost(name)
                heartbeat.beat()
            if lost := [name for name in names if is_lost[name]]:
                found[view.path.name] = {"count": len(lost), "example": lost[0]}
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
