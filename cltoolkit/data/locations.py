"""From the paths, globs, ranges and URLs that name a dataset's files, to files on this node."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from cltoolkit.base import files
from cltoolkit.base.errors import InputError, number_within
from cltoolkit.base.keys import key_of
from cltoolkit.base.threads import in_order
from cltoolkit.data.remote.downloads import DownloadCache, Pin
from cltoolkit.data.remote.objects import (
    ObjectStore,
    RemoteFile,
    is_url,
    open_store,
    server_of,
    shown,
    without_query,
)

Location = str | os.PathLike[str]
Paths = Location | Iterable[Location]
File = Path | RemoteFile

MAX_FILES = 1_000_000

_LISTING_THREADS = 16


def title_of(file: File | Location) -> str:
    """Return a path or a URL as messages show it."""
    if isinstance(file, RemoteFile):
        return shown(file.url)
    return shown(str(file)) if is_url(file) else str(files.expand(file))


def has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().endswith(suffixes) and not name.startswith(".")


@dataclass(frozen=True)
class Storage:
    """How files are reached. The fields are the readers' arguments of the same names."""

    cache_dir: Location | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    download_dir: Location | None = None
    download_gigabytes: float | None = None
    _stores: dict[str, ObjectStore] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.download_gigabytes is not None:
            number_within("download_gigabytes", self.download_gigabytes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}}

    @property
    def cache(self) -> Path:
        return files.cache_folder(self.cache_dir)

    @property
    def _downloads(self) -> DownloadCache:
        parent = files.cache_folder(self.download_dir or self.cache_dir)
        return DownloadCache(parent, self.download_gigabytes)

    def _store(self, url: str) -> ObjectStore:
        server = server_of(url)
        if server not in self._stores:
            self._stores[server] = open_store(url, self.storage_options)
        return self._stores[server]

    def find(self, paths: Paths | Iterable[File], suffixes: tuple[str, ...]) -> list[File]:
        """Return the files that a path, folder, glob, range such as {000..127} or list names."""
        places: list[Any] = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if not places:
            raise InputError("The list of shards is empty. Give their paths, or a glob.")
        names = [name for place in places for name in _without_braces(place)]
        # The first goes alone. It opens the connection, or raises before thousands are retried.
        found = list(self._find(names[0], suffixes))
        threads = _LISTING_THREADS if is_url(names[0]) else 1
        for more in in_order(lambda name: self._find(name, suffixes), names[1:], threads):
            found += more
        return found

    def _find(self, place: Any, suffixes: tuple[str, ...]) -> Sequence[File]:
        if isinstance(place, RemoteFile):
            return [place]
        if str(place).startswith("pipe:"):
            raise InputError(
                f"{place} is a command. Give a path, or a URL such as s3://bucket/a.tar."
            )
        found: Sequence[File]
        if not is_url(place):
            path = files.expand(place)
            if path.is_dir():
                found = sorted(one for one in path.iterdir() if has_suffix(one.name, suffixes))
            elif path.exists() or (
                has_suffix(path.name, suffixes) and not glob.has_magic(str(place))
            ):
                return [path]  # reading it gives the error, if it is missing
            else:  # only what the user wrote is a pattern, and not the working folder
                matches = glob.glob(os.path.expanduser(place), recursive=True)
                found = sorted(map(files.expand, matches))
        elif magic := re.search(r"[^/]*[*?[]", without_query(place)):
            found = self._store(place).matches(place[: magic.start()], place[magic.start() :])
        elif (file := self._store(place).describe(place)) is not None:
            return [file]
        else:
            inside = self._store(place).matches(place, "*")
            found = [file for file in inside if has_suffix(file.name, suffixes)]
        if not found:
            raise InputError(
                f"There is no {suffixes[0]} file at {title_of(place)}. Check the path."
            )
        self.refuse_if_vanished(title_of(place), found)
        return found

    def find_below(self, root: Location, suffixes: tuple[str, ...]) -> list[File]:
        """Return the files at any depth below `root`, sorted, and none in a hidden folder."""
        if isinstance(root, str) and is_url(root):
            root = root.rstrip("/")
            found = self._store(root).matches(root, "**")
            visible = (file for file in found if "/." not in file.url.removeprefix(root))
            return [file for file in visible if has_suffix(file.name, suffixes)]
        paths = []
        visited = set()
        for parent, folders, names in os.walk(files.expand(root), followlinks=True):
            real = os.path.realpath(parent)
            is_new = real not in visited  # not a link back to a parent
            visited.add(real)
            folders[:] = [name for name in folders if is_new and not name.startswith(".")]
            paths += [Path(parent, name) for name in names if is_new and has_suffix(name, suffixes)]
        return [*sorted(paths)]

    def refuse_if_vanished(self, pattern: str, found: Sequence[File]) -> None:
        """A pattern finds what a purge has left, so all that it has ever found is remembered."""
        memory = self.cache / "indexes" / "v2" / f"shards_{key_of(pattern):016x}.json"
        earlier: Any = []
        with suppress(OSError, ValueError):
            earlier = json.loads(memory.read_bytes())
        present = set(map(title_of, found))
        lost = [name for name in earlier if name not in present and not os.path.exists(name)]
        if lost:
            raise InputError(
                f"{len(lost):,} shards have vanished from {pattern} since it was indexed, such as "
                f"{lost[0]}. Restore them. To train on the {len(found):,} that are left, delete "
                f"{memory}."
            )
        if not present.issubset(earlier):
            with suppress(OSError):  # indexing says that the cache cannot be written
                memory.parent.mkdir(parents=True, exist_ok=True)
                files.write_text(memory, json.dumps(sorted(present.union(earlier))))

    def reserve(self, wanted: Iterable[File]) -> Pin | None:
        """Make room for the downloads, or raise with the size that they need."""
        remote = [file for file in wanted if isinstance(file, RemoteFile)]
        return self._downloads.pin(remote) if remote else None

    def fetch(self, wanted: Sequence[File]) -> tuple[list[Path], Pin | None]:
        """Return a path on this node for each file. Downloads stay while the pin lives."""
        pin = self.reserve(wanted)
        downloads = self._downloads
        remote = dict.fromkeys(file for file in wanted if isinstance(file, RemoteFile))
        if remote:
            downloads.fetch([(self._store(file.url), file) for file in remote])
        return [file if isinstance(file, Path) else downloads.path_of(file) for file in wanted], pin


@contextmanager
def named_as(file: File, path: Path) -> Iterator[None]:
    """Let errors name a download by its URL, and not by the path of its copy."""
    try:
        yield
    except InputError as error:
        error.args = (str(error).replace(str(path), title_of(file)),)
        raise


def _without_braces(place: Any) -> list[Any]:
    if isinstance(place, RemoteFile) or not re.search("[{}]", str(place)) or os.path.exists(place):
        return [place]
    spans = re.findall(r"\{(\d+)\.\.(\d+)", str(place))
    try:
        is_sound = all(0 <= int(last) - int(first) < MAX_FILES for first, last in spans)
        names = (
            list(islice(braceexpand(str(place), escape=False), MAX_FILES + 1)) if is_sound else []
        )
    except ValueError:  # they do not pair up
        names = []
    if not 0 < len(names) <= MAX_FILES:
        raise InputError(
            f"{title_of(place)} must name from 1 to {MAX_FILES:,} shards. Mend its braces, as in "
            "{000..127} or {a,b}."
        )
    return names
