"""A copy of the user's code, so that a job that starts days later runs what was submitted."""

import filecmp
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cltoolkit.base import files, frozen, run_files, secrets
from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError
from cltoolkit.launchers import code_copy
from cltoolkit.launchers.code_copy import TOOLKIT, CodeCopier

_CODE = "code"  # in a submission's folder
_PACKAGES = f"{_CODE}/editable"  # cltoolkit, and editable packages that are not on sys.path
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_SCRIPTS = Path(sysconfig.get_path("scripts")).resolve()


def python_command(submission: Path, program: str) -> list[str]:
    """The command that runs `program` with the submission's own cltoolkit, if it has one."""
    path = f"import sys; sys.path.insert(0, {str(submission / _PACKAGES)!r})"
    return [sys.executable, "-u", "-P", "-c", f"{path}; {program}"]


@dataclass(frozen=True)
class Snapshot:
    """The copy of each folder, by whether it came before or after Python's own on `sys.path`."""

    before: dict[Path, Path]
    after: dict[Path, Path]
    trees: tuple[tuple[Path, Path], ...] = ()  # the outermost folders, each with its copy

    def activate(self) -> None:
        """Import from the copies, in the order of the submitting program's `sys.path`."""
        copies = self.before | self.after
        others = [entry for entry in sys.path if Path(entry).resolve() not in copies]
        sys.path[:] = map(str, [*self.before.values(), *others, *self.after.values(), *copies])
        frozen.import_from(dict(self.trees))

    def copy_of(self, path: Path) -> Path:
        return frozen.copy_of(path, dict(self.trees))

    def edited_configs(self) -> Iterator[Path]:
        """The config files that are no longer as they were submitted."""
        for folder, top in self.trees:
            for parent, _, names in os.walk(top):
                for copy in (Path(parent, name) for name in names):
                    original = folder / copy.relative_to(top)
                    is_config = copy.suffix in code_copy.CONFIG_SUFFIXES and original.is_file()
                    if is_config and not filecmp.cmp(copy, original):
                        yield original


def take_snapshot(folder: Path, home: Path | None) -> Snapshot:
    """Copy the code into `folder`, and record its commit and the packages' versions there.

    `home` is the folder of the config or the script.
    """
    imported = _folders_of_imported_modules()
    own = [Path.cwd().resolve(), *([home] if home else [])]
    on_path = list(dict.fromkeys(Path(entry).resolve() for entry in [*sys.path, ""]))
    importable = [path for path in on_path if _is_users(path, {*imported, *own})]
    roots = list(dict.fromkeys([*importable, *own, *filter(None, map(_project_of, own))]))
    roots = [root for root in roots if not _is_installed(root)]
    outermost = [root for root in roots if set(roots).isdisjoint(root.parents)]
    trees = {root: folder / _CODE / f"{n}-{root.name}" for n, root in enumerate(outermost)}
    packages = {path: folder / _PACKAGES / name for name, path in _editable_packages().items()}
    needed = imported | {above for root in [*roots, *packages] for above in (root, *root.parents)}
    _copy(trees | packages, CodeCopier(folder.resolve(), needed))
    provenance = _provenance(trees | packages)
    files.write_text(folder / "provenance.json", json.dumps(provenance, indent=1) + "\n")
    copies = {root: frozen.copy_of(root, trees) for root in importable}
    first = on_path[: on_path.index(_STANDARD_LIBRARY)]
    return Snapshot(
        before={root: copy for root, copy in copies.items() if root in first},
        after={root: copy for root, copy in copies.items() if root not in first},
        trees=tuple(trees.items()),
    )


def _copy(copies: dict[Path, Path], copier: CodeCopier) -> None:
    try:
        for source in copies:
            if source.is_dir():
                copier.copy(source, copies[source])
            else:
                copies[source].parent.mkdir(parents=True, exist_ok=True)
                code_copy.copy_file(source, copies[source])
    except OSError as error:
        raise InputError(f"The code cannot be copied for the job: {error}.") from None
    if copier.left_out:
        named = ", ".join(map(str, copier.left_out[:5])) + ", ..." * (len(copier.left_out) > 5)
        log.warning(
            f"Some code is not copied, so the jobs will see later edits to it: {named}. The limits "
            f"are {code_copy.LARGEST_FOLDER:,} entries in a folder, and {code_copy.MOST_ENTRIES:,} "
            f"entries or {code_copy.MOST_BYTES >> 20} MB in all. Submit from the project's own "
            "folder."
        )


def _is_users(entry: Path, in_use: set[Path]) -> bool:
    """Whether an entry of `sys.path` is a folder of code that the user may edit."""
    if _is_installed(entry) or not os.access(entry, os.R_OK) or not entry.is_dir():
        return False
    return entry in in_use or (os.access(entry, os.W_OK) and entry != TOOLKIT.parent)


def _project_of(folder: Path) -> Path | None:
    """The top of the project around `folder`, where a script may look for its modules."""
    for top in (folder, *folder.parents):
        if Path.home().resolve().is_relative_to(top):
            break
        if any(os.path.exists(top / mark) for mark in (".git", "pyproject.toml")):
            return top
    return None


def _editable_packages() -> dict[str, Path]:
    """What no copy of an entry of `sys.path` serves: cltoolkit, and what an import hook finds."""
    found = {} if _is_in_site_packages(TOOLKIT) else {TOOLKIT.name: TOOLKIT}
    # A job has neither the folder of this program nor the working folder on its path at first.
    on_path = {Path(entry).resolve() for entry in sys.path[1:]} - {Path.cwd().resolve()}
    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if not origin.get("dir_info", {}).get("editable"):
            continue
        for name in (distribution.read_text("top_level.txt") or "").split():
            spec = importlib.util.find_spec(name) if name.isidentifier() else None
            if spec is None or not (spec.origin or "").endswith(".py"):
                continue
            module = Path(str(spec.origin)).resolve()
            is_package = spec.submodule_search_locations is not None
            path = module.parent if is_package else module
            is_on_path = path.parent in on_path
            if not _is_installed(path) and not is_on_path:
                found[name if is_package else f"{name}.py"] = path
    return found


def _is_in_site_packages(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _is_installed(path: Path) -> bool:
    is_pythons = any(map(path.is_relative_to, (_STANDARD_LIBRARY, _SCRIPTS, TOOLKIT)))
    return is_pythons or _is_in_site_packages(path)


def _folders_of_imported_modules() -> set[Path]:
    """The folders that hold a module of the user's, with every folder above them."""
    names = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
    homes = {os.path.dirname(name) for name in names if isinstance(name, str)}
    own = [home for name in homes if not _is_installed(home := Path(name).resolve())]
    return {folder for home in own for folder in (home, *home.parents)}


def _provenance(copies: dict[Path, Path]) -> dict[str, Any]:
    versions = {found.name: found.version for found in importlib.metadata.distributions()}
    return {
        "format": run_files.FORMAT,
        "submitted": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": secrets.masked(sys.argv),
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
