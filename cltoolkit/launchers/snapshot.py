"""A copy of the user's code, so that a job that starts days later runs what was submitted."""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cltoolkit.base import files, run_files

_TOOLKIT = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_SCRIPTS = Path(sysconfig.get_path("scripts")).resolve()


@dataclass(frozen=True)
class Snapshot:
    """The copy of each folder, by whether it came before or after Python's own on `sys.path`."""

    before: dict[Path, Path]
    after: dict[Path, Path]

    def activate(self) -> None:
        """Import from the copies. The originals serve only what was not copied."""
        copies = self.before | self.after
        others = [entry for entry in sys.path if Path(entry).resolve() not in copies]
        sys.path[:] = map(str, [*self.before.values(), *others, *self.after.values(), *copies])


def take_snapshot(folder: Path, config_folder: Path | None) -> Snapshot:
    """Copy the code into `folder`, and record its commit and the packages' versions there."""
    imported = _folders_of_imported_modules()
    wanted = imported | {Path.cwd().resolve()} | ({config_folder} if config_folder else set())
    on_path = list(dict.fromkeys(Path(entry).resolve() for entry in [*sys.path, ""]))
    roots = [path for path in on_path if path in wanted and not _is_installed(path)]
    copies = {root: folder / "code" / f"{n}-{root.name}" for n, root in enumerate(roots)}
    for root, copy in copies.items():
        _mirror(root, copy, imported, folder.resolve())
    files.write_text(folder / "provenance.json", json.dumps(_provenance(copies), indent=1) + "\n")
    first = on_path[: on_path.index(_STANDARD_LIBRARY)]
    return Snapshot(
        {root: copy for root, copy in copies.items() if root in first},
        {root: copy for root, copy in copies.items() if root not in first},
    )


def _is_installed(path: Path) -> bool:
    is_pythons = any(map(path.is_relative_to, (_STANDARD_LIBRARY, _SCRIPTS, _TOOLKIT)))
    return is_pythons or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _folders_of_imported_modules() -> set[Path]:
    """The folders that hold a module of the user's, with every folder above them."""
    names = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
    homes = {os.path.dirname(name) for name in names if isinstance(name, str)}
    own = [home for name in homes if not _is_installed(home := Path(name).resolve())]
    return {folder for home in own for folder in (home, *home.parents)}


def _mirror(source: Path, copy: Path, imported: set[Path], own_folder: Path) -> None:
    """Copy modules and packages. Link to the rest, for code that finds its data by `__file__`."""
    copy.mkdir(parents=True)
    for path in source.iterdir():
        real = path.resolve()
        if path.name.startswith((".", "__pycache__")) or real == _TOOLKIT:
            continue
        is_code = real in imported or os.path.isfile(path / "__init__.py")
        if path.suffix == ".py" and os.path.isfile(path) and os.access(path, os.R_OK):
            shutil.copyfile(path, copy / path.name)
        elif is_code and not source.resolve().is_relative_to(real) and real != own_folder:
            _mirror(path, copy / path.name, imported, own_folder)
        elif not own_folder.is_relative_to(real):  # a link to a folder above would be a loop
            (copy / path.name).symlink_to(path)


def _provenance(copies: dict[Path, Path]) -> dict[str, Any]:
    versions = {found.name: found.version for found in importlib.metadata.distributions()}
    return {
        "format": run_files.FORMAT,
        "submitted": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": sys.argv,
        "working_folder": os.getcwd(),
        "code": [{"folder": str(a), "copy": b.name, **_commit(a)} for a, b in copies.items()],
        "python": platform.python_version(),
        "packages": dict(sorted(versions.items(), key=lambda item: str(item[0]).lower())),
    }


def _commit(folder: Path) -> dict[str, Any]:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        changes = git("status", "--porcelain", "--untracked-files=no")
        return {"commit": git("rev-parse", "HEAD"), "uncommitted_changes": bool(changes)}
    except (FileNotFoundError, subprocess.CalledProcessError):  # no git, or no repository
        return {"commit": None}
