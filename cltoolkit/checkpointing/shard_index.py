"""Reads the index of a sharded checkpoint. It is a pickle, so it could name any function."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader

from cltoolkit.base.errors import InputError

# All that an index of tensors holds. An entry of bytes would be unpickled in its turn.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata"),
        *("TensorProperties", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, v in vars(torch).items() if isinstance(v, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class Reader(FileSystemReader):
    """The index is read at once, since torch would wrap an error in one of its own."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        path = folder / ".metadata"
        try:
            with path.open("rb") as file:
                self._index = _Unpickler(file).load()
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path} is not an index that cltoolkit wrote: {error}. Restore it, or remove its "
                "checkpoint."
            ) from None

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self._index
