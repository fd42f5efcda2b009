"""Write the checkpoint files of a run, and keep the last few.

Frozen weights lie in `frozen-*.pt` files, which a checkpoint names by their digests.
"""

from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

from cltoolkit.base.errors import InputError
from cltoolkit.base.run_files import DamagedError, kept_checkpoint_name
from cltoolkit.checkpointing import serialization, shards
from cltoolkit.checkpointing.state import State
from cltoolkit.checkpointing.values import digest, is_constant, map_constants

SHARED_FROM_BYTES = 2**16  # fewer frozen bytes than this are not worth a file

FrozenFiles = dict[str, str]  # the file of each tensor, by its digest


class _Needs(NamedTuple):
    """What lies outside a checkpoint's own file."""

    frozen: set[str]
    shards: set[str]


def listed(folder: Path) -> list[Path]:
    """Return the checkpoints that later ones replace, oldest first."""
    return sorted(folder.glob("step-*.pt"), key=lambda path: path.stem)


def kept(folder: Path) -> list[Path]:
    """Return the checkpoints of experiences' ends."""
    return sorted(folder.glob("experience-*.pt"))


def to_continue(folder: Path, results: State | None, has_extension: bool) -> list[Path]:
    """Return the checkpoints from which a run can go on, the best first.

    A finished run has `results`. The kept checkpoint of its last experience lacks any evaluation
    that only the stream's end brought about, so it comes before the last checkpoint.
    """
    newest_first = listed(folder)[::-1]
    if results is None:
        return [*newest_first, *kept(folder)[::-1]]
    last = Path(results["checkpoint"]).stem
    later = [path for path in newest_first if has_extension and path.stem > last]
    ending = folder / kept_checkpoint_name(results["experiences"] - 1)
    own = [path for path in newest_first if path.stem <= last]
    return [*later, *([ending] if ending.exists() else []), *own]


def of_experience(folder: Path, results: State | None, experience: int) -> Path:
    """Return the checkpoint that ended an experience, or raise InputError."""
    if results is not None and experience >= (count := results["experiences"]):
        raise InputError(f"The run has the experiences 0 to {count - 1}, not {experience}.")
    if results is not None and experience == count - 1:
        return folder / results["checkpoint"]
    if not (path := folder / kept_checkpoint_name(experience)).exists():
        raise InputError(
            f"{folder.parent} has no checkpoint of experience {experience}. To keep one for each, "
            "set checkpoint.each_experience. A run that started from another has only its own."
        )
    return path


class Writer:
    """Save into `folder`, which the caller has locked."""

    def __init__(
        self,
        folder: Path,
        keep: int,
        shareable: Container[str],
        frozen: FrozenFiles,
        protected: str | None,
    ) -> None:
        """Set the writer up.

        Args:
            shareable: The digests of the tensors that checkpoints may share.
            frozen: Those that are known to lie in whole files already.
            protected: The name of a checkpoint that is neither replaced nor deleted.
        """
        self._folder = folder
        self._keep = keep
        self._shareable = shareable
        self._frozen = frozen
        self._protected = protected
        self._needs: dict[Path, _Needs] = {}

    def save(self, names: list[str], state: State) -> None:
        state = self._with_frozen_files(state)
        for path in (self._folder / name for name in names):
            if path.name != self._protected or not path.exists():
                serialization.write(path, {"format": serialization.FORMAT, **state})
                self._needs[path] = _needs_in(state)
        self._delete_old()

    def _with_frozen_files(self, state: State) -> State:
        """Write the shared tensors that no file has yet, and put their digests in their place."""
        leaves = pytree.tree_leaves(state, is_leaf=is_constant)
        constants = [leaf.tensor for leaf in leaves if is_constant(leaf)]
        if not constants:
            return state
        is_worth_it = sum(tensor.nbytes for tensor in constants) >= SHARED_FROM_BYTES
        digests = {id(tensor): digest(tensor) for tensor in constants if is_worth_it}
        digests = {place: key for place, key in digests.items() if key in self._shareable}
        self._store({digests[id(t)]: t for t in constants if id(t) in digests})
        state = map_constants(lambda tensor: digests.get(id(tensor), tensor), state)
        return state | {"frozen": self._frozen}

    def _store(self, tensors: dict[str, torch.Tensor]) -> None:
        new = {key: tensor for key, tensor in tensors.items() if key not in self._frozen}
        name = f"frozen-{digest(sorted(new))[:16]}.pt"
        if new:
            serialization.write(self._folder / name, new)
        self._frozen = {key: self._frozen.get(key, name) for key in tensors}

    def _delete_old(self) -> None:
        for old in listed(self._folder)[: -self._keep]:
            if old.name != self._protected:
                old.unlink()
                self._needs.pop(old, None)
        frozen_files = list(self._folder.glob("frozen-*.pt"))
        if not frozen_files and not any(self._folder.glob("shards-*")):
            return
        needed: set[str] = set()
        for path in (*listed(self._folder), *kept(self._folder)):
            if (needs := self._needs_of(path)) is not None:
                needed.update(*needs)
            elif not _is_damaged(path):  # it may need any of them
                return
        for path in frozen_files:
            if path.name not in needed:
                path.unlink()
        shards.delete_all_but(self._folder, needed)

    def _needs_of(self, path: Path) -> _Needs | None:
        """Return None if the checkpoint cannot be read just now."""
        if path not in self._needs and (metadata := serialization.read_metadata(path)):
            self._needs[path] = _needs_in(metadata)
        return self._needs.get(path)


def _needs_in(state: State) -> _Needs:
    return _Needs(set(state.get("frozen", {}).values()), set(state.get("shards", {})))


def _is_damaged(path: Path) -> bool:
    try:
        serialization.read_whole(path)
    except DamagedError:
        return True
    except OSError:  # of the filesystem, and it may pass
        return False
    return False


def newest_metadata(folder: Path) -> State:
    """Return the plain values of the newest checkpoint that is whole, or {}."""
    whole = (path for path in reversed(listed(folder)) if not _is_damaged(path))
    return next(map(serialization.read_metadata, whole), {})
