"""Copies a folder's code and configs, and links to the rest, for code that finds it by __file__."""

import os
import shutil
from collections import Counter, deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from cltoolkit.base import privacy
from cltoolkit.experiment.config import is_run_folder
from cltoolkit.launchers.records import JOBS

TOOLKIT = Path(__file__).resolve().parents[1]
CONFIG_SUFFIXES = (".cfg", ".conf", ".gin", ".ini", ".json", ".jsonnet", ".toml", ".yaml", ".yml")
LARGEST_CONFIG = 2**20  # bytes
LARGEST_FOLDER = 2000  # entries. One with more, and no code among them, is a dataset.
MOST_ENTRIES = 20_000  # in all copies together
MOST_BYTES = 200 * 2**20

_MOST_JSON = 100  # files in a folder with no code. More are annotations, and no configs.
_CODE_SUFFIXES = (".py", ".sh", ".c", ".cpp", ".cu", ".cuh", ".h")
# A folder with one of these is an environment, a cache, wandb's, or a submission's output.
_MARKS_OF_OTHERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "latest-run", f"{JOBS}/.lock")
_INSTALLED = ("site-packages", "dist-packages", "node_modules")


@dataclass
class CodeCopier:
    """The copies of one submission. They share its limits."""

    submission: Path  # its folder, with no links in the path
    needed: Collection[Path]  # folders that are copied whatever they hold, and past the limits
    left_out: list[Path] = field(default_factory=list)  # code that a limit kept from being copied
    entries: int = 0
    size: int = 0

    def copy(self, source: Path, copy: Path) -> None:
        """Outer folders come first, so that one deep folder cannot use up the limits."""
        waiting = deque([(source, copy, {source})])
        while waiting:
            folder, copy, above = waiting.popleft()
            if self._is_full() and not self._is_needed(folder):
                self.left_out.append(folder)
                copy.symlink_to(folder)
                continue
            copy.mkdir(parents=True)
            privacy.narrow(copy, [folder])
            for path in sorted(folder.iterdir()):
                real = Path(os.path.realpath(path))
                if self._is_hidden(path, real):
                    continue
                self.entries += 1
                if _is_source(path):
                    self.size += copy_file(path, copy / path.name)
                elif real not in above and self._holds_source(path, real):
                    waiting.append((real, copy / path.name, above | {real}))
                elif not self.submission.is_relative_to(real):  # that link would be a loop
                    (copy / path.name).symlink_to(path)
            if folder.is_relative_to(TOOLKIT):
                _share_compiled_code(folder, copy)

    def _is_needed(self, folder: Path) -> bool:
        return folder in self.needed or folder.is_relative_to(TOOLKIT)

    def _is_full(self) -> bool:
        return self.entries > MOST_ENTRIES or self.size > MOST_BYTES

    def _is_hidden(self, path: Path, real: Path) -> bool:
        return path.name in (".git", "__pycache__") or real in (TOOLKIT, self.submission.parent)

    def _holds_source(self, path: Path, real: Path) -> bool:
        if not os.path.isdir(path) or not os.access(path, os.R_OK | os.X_OK):
            return False
        if self._is_needed(real):
            return True
        if path.name.startswith(".") or _is_of_others(path):
            return False
        names = _names(path, LARGEST_FOLDER + 1)
        if len(names) > LARGEST_FOLDER:
            if any(name.endswith(".py") for name in names):
                self.left_out.append(path)
            return False
        return self.submission.is_relative_to(real) or _has_code_or_configs(path)


def copy_file(source: Path, copy: Path) -> int:
    """Returns its size."""
    shutil.copy2(source, copy)
    privacy.narrow(copy, [source])
    return copy.stat().st_size


def _is_source(path: Path) -> bool:
    is_code = path.suffix in _CODE_SUFFIXES
    if not is_code and path.suffix not in CONFIG_SUFFIXES:
        return False
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    return is_readable and (is_code or os.path.getsize(path) <= LARGEST_CONFIG)


def _is_of_others(folder: Path) -> bool:
    has_mark = any(os.path.lexists(folder / mark) for mark in _MARKS_OF_OTHERS)
    return has_mark or folder.name in _INSTALLED or is_run_folder(folder)


def _names(folder: Path, most: int) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [entry.name for entry in islice(entries, most)]
    return []


def _has_code_or_configs(top: Path) -> bool:
    """Whether a folder has code near its top, or is small and has a config.

    It looks at few entries, since walking a dataset takes minutes on a shared filesystem.
    """
    waiting = deque([top])
    allowance = LARGEST_FOLDER
    suffixes: Counter[str] = Counter()
    while waiting and allowance:
        folder = waiting.popleft()
        if _is_of_others(folder):
            continue
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, allowance):
                allowance -= 1
                if entry.name.startswith((".", "__pycache__")):
                    continue
                if entry.name.endswith(_CODE_SUFFIXES):
                    return True
                suffixes[os.path.splitext(entry.name)[1]] += 1
                if entry.is_dir():
                    waiting.append(Path(entry.path))
    has_config = any(suffixes[suffix] for suffix in CONFIG_SUFFIXES)
    return has_config and allowance > 0 and suffixes[".json"] <= _MOST_JSON


def _share_compiled_code(folder: Path, copy: Path) -> None:
    """Or each submission would compile cltoolkit anew. An entry is stamped with its source."""
    with suppress(OSError):
        (folder / "__pycache__").mkdir(exist_ok=True)
        (copy / "__pycache__").symlink_to(folder / "__pycache__")
