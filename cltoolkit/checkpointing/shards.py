"""The sharded tensors of a checkpoint, in folders of torch.distributed.checkpoint.

The checkpoint's own file is their manifest, and is written last. It holds all else, a name in each
sharded tensor's place, and a hash of each of the folders' files. The tensors are numbered in their
order in the state, which must therefore be the same on all ranks.
"""

import shutil
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch.utils import _pytree as pytree

from cltoolkit import distributed
from cltoolkit.base import heartbeat
from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing import devices
from cltoolkit.checkpointing.values import digest, is_constant, tensor_of
from cltoolkit.parallel import sharded

State = dict[str, Any]
# By folder: its "files", its "tensors", and a "key" if they are frozen.
Manifest = dict[str, dict[str, Any]]

_READ_BYTES = 2**24


class Writer:
    """All ranks call it together. It has a group of its own, so may run beside training."""

    def __init__(self, folder: Path, last: Manifest) -> None:
        """`last` is that of the checkpoint which the run has resumed from."""
        self._folder = folder
        self._group: Any = dist.new_group(backend="gloo", timeout=distributed.TIMEOUT)
        self._last = last

    def write(self, state: State) -> State:
        """Write the sharded tensors of `state`, and return what is left for its file."""
        leaves, tree = pytree.tree_flatten(state, is_leaf=is_constant)
        places = [n for n, leaf in enumerate(leaves) if sharded.is_shard(tensor_of(leaf))]
        frozen = [place for place in places if is_constant(leaves[place])]
        changing = [place for place in places if not is_constant(leaves[place])]
        contents = digest([sharded.local(leaves[place].tensor) for place in frozen])
        key = digest(self._gathered(contents))
        manifest: Manifest = {}
        for some_places, frozen_key in (frozen, key), (changing, None):
            if not some_places:
                continue
            tensors = {str(n): tensor_of(leaves[place]) for n, place in enumerate(some_places)}
            name = self._name_of(frozen_key)
            if name is None:
                name = self._gathered(f"shards-{uuid.uuid4().hex[:16]}")[0]
                manifest[name] = self._write(name, tensors) | {"key": frozen_key}
            else:
                manifest[name] = self._last[name]
            for number, place in enumerate(some_places):
                leaves[place] = f"{name}/{number}"
        self._last = manifest
        return pytree.tree_unflatten(leaves, tree) | {"shards": manifest}

    def _name_of(self, key: str | None) -> str | None:
        """The folder that has these frozen weights already."""
        return next((name for name, part in self._last.items() if key and part["key"] == key), None)

    def _write(self, name: str, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        from torch.distributed import checkpoint

        folder = self._folder / name
        # To copy ahead, torch takes a stream of this thread's GPU, which in a new thread is GPU 0.
        on_host = all(tensor.is_cpu for tensor in tensors.values())
        settings: Any = {"per_thread_copy_ahead": 0} if on_host else {}
        try:
            writer = checkpoint.FileSystemWriter(folder, **settings)
            checkpoint.save(tensors, storage_writer=writer, process_group=self._group)
        except checkpoint.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise InputError(
                f"{folder} cannot be written: {cause}. Earlier checkpoints are intact. Free some "
                "space, and run the same command again."
            ) from None
        own = list(folder.glob(f"__{distributed.rank()}_*"))
        if distributed.rank() == 0:
            own.append(folder / ".metadata")
        hashes = self._gathered({path.name: _hash_of(path) for path in own})
        return {
            "files": {file: value for of_rank in hashes for file, value in of_rank.items()},
            "tensors": {key: (list(t.shape), t.dtype) for key, t in tensors.items()},
        }

    def _gathered(self, value: Any) -> list[Any]:
        values = [None] * distributed.world_size()
        dist.all_gather_object(values, value, group=self._group)
        return values


def _hash_of(path: Path) -> str | None:
    hashed = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while data := file.read(_READ_BYTES):
                hashed.update(data)
                heartbeat.beat()
    except FileNotFoundError:
        return None
    return hashed.hexdigest()


def first_damaged(folder: Path, manifest: Manifest) -> Path | None:
    """torch would load a flipped bit without a word."""
    expected = {
        folder / name / file: value
        for name, part in manifest.items()
        for file, value in part["files"].items()
    }
    with ThreadPoolExecutor(8) as pool:
        found = dict(zip(expected, pool.map(_hash_of, expected), strict=True))
    return next((path for path in expected if found[path] != expected[path]), None)


def filled(state: State, folder: Path, device: torch.device, as_shards: bool) -> State:
    """`state` with its sharded tensors, in host memory: this rank's parts, or else all."""
    if not state.get("shards"):
        return state
    from torch.distributed import checkpoint, tensor

    from cltoolkit.checkpointing.shard_index import Reader

    mesh = sharded.mesh_on(device) if as_shards else None

    def empty(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        if not as_shards:
            return devices.marked(torch.empty(shape, dtype=dtype))
        part = tensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=[tensor.Shard(0)])
        return devices.marked(part.cpu())

    found: dict[str, torch.Tensor] = {}
    for name, part in state["shards"].items():
        if not (folder / name).is_dir():
            raise not_shared(folder.parent)
        own = {key: empty(shape, dtype) for key, (shape, dtype) in part["tensors"].items()}
        with warnings.catch_warnings(action="ignore"):  # that it reads with no other rank
            checkpoint.load(own, storage_reader=Reader(folder / name), no_dist=True)
        found |= {f"{name}/{key}": value for key, value in own.items()}
        heartbeat.beat()
    return pytree.tree_map_only(str, lambda text: found.get(text, text), state)


def not_shared(run: Path) -> InputError:
    return InputError(
        f"Rank {distributed.rank()} does not see {run}, and each rank reads and writes its own "
        "part of a sharded checkpoint. Choose an output on a filesystem that all nodes share."
    )


def delete_all_but(folder: Path, needed: set[str]) -> None:
    for path in folder.glob("shards-*"):
        if path.name not in needed:
            shutil.rmtree(path, ignore_errors=True)
