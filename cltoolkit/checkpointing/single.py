"""The checkpoint files of a run. Each is whole or absent, and the last few are kept.

Tensors that training does not change, such as a frozen backbone's, lie in `frozen-*.pt` files.
A checkpoint names them by their digests, so each is written once per run.
"""

import contextlib
import io
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from cltoolkit.base import files, heartbeat
from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing import devices, shards
from cltoolkit.checkpointing.values import digest, is_constant

FORMAT = 2
SHARED_FROM_BYTES = 2**16  # fewer frozen bytes than this are not worth a file

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError)
Spares = Callable[[], Iterable[torch.Tensor]]


class Stored(NamedTuple):
    """The bytes of a checkpoint, and of the files that it refers to."""

    checkpoint: bytes
    frozen: list[bytes]


class _Needs(NamedTuple):
    """What lies outside a checkpoint's own file."""

    frozen: dict[str, str]  # the file of each tensor, by its digest
    shards: list[str]  # folders


def listed(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("step-*.pt"))


def of_step(folder: Path, step: int) -> Path:
    return folder / f"step-{step:010d}.pt"


def of_experience(folder: Path, experience: int) -> Path:
    return folder / f"experience-{experience:04d}.pt"


def write(path: Path, value: Any) -> None:
    """`torch.save`, atomically and durably."""
    try:
        with files.replacing(path) as partial, partial.open("wb") as file:
            torch.save(value, file)
    except (OSError, RuntimeError) as error:  # torch wraps the error of a failed write
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise InputError(
            f"{path} cannot be written: {cause.strerror}. Earlier checkpoints are intact. Free "
            "some space, and run the same command again."
        ) from None
    heartbeat.beat()


class Writer:
    """Saves into `folder`, which the caller has locked."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder = folder
        self._keep = keep
        self._needs: dict[Path, _Needs] = {}

    def save(self, paths: list[Path], state: dict[str, Any]) -> None:
        leaves = pytree.tree_leaves(state, is_leaf=is_constant)
        constants = [leaf.tensor for leaf in leaves if is_constant(leaf)]
        is_worth_it = sum(tensor.nbytes for tensor in constants) >= SHARED_FROM_BYTES
        digests = {id(tensor): digest(tensor) for tensor in constants if is_worth_it}
        homes = self._store({digests[id(t)]: t for t in constants if id(t) in digests})
        if constants:
            state = _map_constants(lambda tensor: digests.get(id(tensor), tensor), state)
        for path in paths:
            write(path, {"format": FORMAT, **state, "frozen": homes})
            self._needs[path] = _Needs(homes, list(state.get("shards", {})))
        self._tidy()

    def _store(self, tensors: dict[str, torch.Tensor]) -> dict[str, str]:
        """Write those that no file has yet, and return the file of each."""
        if not tensors:
            return {}
        # Only the newest checkpoint's files are known to be whole: it was read or written.
        newest = listed(self._folder)[-1:]
        needs = self._needs_of(newest[0]) if newest else None
        known = {} if needs is None else needs.frozen
        new = {key: tensor for key, tensor in tensors.items() if key not in known}
        name = f"frozen-{digest(sorted(new))[:16]}.pt"
        if new:
            write(self._folder / name, new)
        return {key: known.get(key, name) for key in tensors}

    def _needs_of(self, path: Path) -> _Needs | None:
        """None if the checkpoint cannot be read just now."""
        if path not in self._needs and (facts := _facts(path)):
            self._needs[path] = _Needs(facts.get("frozen", {}), list(facts.get("shards", {})))
        return self._needs.get(path)

    def _tidy(self) -> None:
        for old in listed(self._folder)[: -self._keep]:
            old.unlink()
            self._needs.pop(old, None)
        frozen_files = list(self._folder.glob("frozen-*.pt"))
        if not frozen_files and not any(self._folder.glob("shards-*")):
            return
        needed: set[str] = set()
        for path in (*listed(self._folder), *self._folder.glob("experience-*.pt")):
            if (needs := self._needs_of(path)) is not None:
                needed.update(needs.frozen.values(), needs.shards)
            elif not _is_damaged(path):  # it may need any of them
                return
        for path in frozen_files:
            if path.name not in needed:
                path.unlink()
        shards.delete_all_but(self._folder, needed)


def _is_damaged(path: Path) -> bool:
    try:
        read_whole(path)
    except DamagedError:
        return True
    except OSError:  # of the filesystem, and it may pass
        return False
    return False


def _map_constants(function: Callable[[torch.Tensor], Any], state: Any) -> Any:
    return pytree.tree_map(
        lambda leaf: function(leaf.tensor) if is_constant(leaf) else leaf,
        state,
        is_leaf=is_constant,
    )


def newest_facts(folder: Path) -> dict[str, Any]:
    """The plain values of the newest checkpoint that is whole, or none."""
    for path in reversed(listed(folder)):
        with contextlib.suppress(DamagedError):
            read_whole(path)
            return _facts(path)
    return {}


def _facts(path: Path) -> dict[str, Any]:
    """It reads no tensor."""
    with contextlib.suppress(pickle.UnpicklingError, OSError, KeyError, *_DAMAGE):
        return torch.load(path, "cpu", mmap=True, weights_only=True)
    return {}


class DamagedError(InputError):
    """A file of a run is cut off, changed or gone."""


def read_whole(path: Path) -> bytes:
    try:  # torch writes checksums, but does not check them
        data = path.read_bytes()
        is_whole = zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    except (FileNotFoundError, *_DAMAGE):
        is_whole = False
    if not is_whole:
        raise DamagedError(f"{path} is {'damaged' if path.exists() else 'gone'}.")
    heartbeat.beat()
    return data


def read(path: Path, spares: Spares = tuple) -> Stored:
    """`spares` are tensors, such as a new model's, that may mend a damaged file of frozen ones."""
    checkpoint = read_whole(path)
    facts = _facts(path)
    if damaged := shards.first_damaged(path.parent, facts.get("shards", {})):
        raise DamagedError(f"{damaged} is {'damaged' if damaged.exists() else 'gone'}.")
    homes = facts.get("frozen", {})
    frozen = []
    for name in sorted(set(homes.values())):
        try:
            frozen.append(read_whole(path.with_name(name)))
        except DamagedError as error:
            found = {digest(tensor): tensor for tensor in spares()}
            wanted = [key for key, home in homes.items() if home == name]
            if not found.keys() >= set(wanted):
                raise
            log.warning(f"{error} It is written again, from the model's own frozen weights.")
            write(path.with_name(name), {key: found[key] for key in wanted})
            frozen.append(read_whole(path.with_name(name)))
    return Stored(checkpoint, frozen)


def newest(folder: Path, spares: Spares = tuple) -> Stored | None:
    """The newest checkpoint that is whole. Damaged ones after it are renamed, with a warning."""
    damaged: dict[Path, DamagedError] = {}
    for path in reversed(listed(folder)):
        try:
            stored = read(path, spares)
        except DamagedError as error:
            damaged[path] = error
            continue
        for later, why in damaged.items():
            log.warning(f"{why} Falling back to {path.name}.")
            later.replace(later.with_suffix(".damaged"))
        return stored
    if damaged:
        raise InputError(
            f"Every checkpoint in {folder} is damaged: {next(iter(damaged.values()))} Restore it, "
            "or delete that folder to start again."
        )
    return None


def load(stored: Stored) -> dict[str, Any]:
    """Read a checkpoint into host memory."""
    state = from_bytes(stored.checkpoint)
    if state["format"] > FORMAT:
        raise InputError(
            f"The checkpoint has format {state['format']}. Upgrade cltoolkit to read it."
        )
    if not state.pop("frozen", None):
        return state
    frozen = {k: v for data in stored.frozen for k, v in from_bytes(data).items()}
    return pytree.tree_map_only(str, lambda text: frozen.get(text, text), state)


def to_bytes(state: Any) -> bytes:
    data = io.BytesIO()
    torch.save(_map_constants(lambda tensor: tensor, state), data)
    return data.getvalue()


def from_bytes(data: bytes) -> Any:
    """All tensors come into host memory. Those that were on a GPU are marked."""
    from_gpu: set[int] = set()

    def on_host(storage: Any, location: str) -> Any:
        if location != "cpu":
            from_gpu.add(storage._cdata)
        return storage

    def was_on_gpu(tensor: torch.Tensor) -> bool:
        values = tensor if tensor.layout is torch.strided else _sparse_values(tensor)
        return values.untyped_storage()._cdata in from_gpu

    try:
        state = torch.load(io.BytesIO(data), on_host, weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            "The checkpoint holds more than tensors and plain values, so it is not loaded. Check "
            "what the state_dict of your model, optimizer or strategy returns."
        ) from None
    if from_gpu:
        devices.mark_where(state, was_on_gpu)
    return state


def _sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.is_sparse else tensor.values()
