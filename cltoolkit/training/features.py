"""A frozen module's outputs, kept on disk, so that it sees each image once in all runs.

A folder holds those of one source, transform and set of weights. Each of its files has some rows.
"""

import shutil
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from cltoolkit import distributed
from cltoolkit.base import files, privacy
from cltoolkit.base.console import log, say
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.checkpointing.values import digest
from cltoolkit.data.dataset import Dataset, join
from cltoolkit.data.formats.features import TableSource
from cltoolkit.training import identity
from cltoolkit.training.trained import evaluating

FORMAT = 1
_FILE_ROWS = 8192  # so a kill loses little
_TOLERANCE = 0.03  # relative; bf16 rounds a deep model's features by about a third of this


def cached(
    images: Dataset,
    module: nn.Module,
    made_with: Any,
    compute: Callable[[Dataset], torch.Tensor],
    cache_dir: str | None,
    pause: Callable[[], None],
) -> Dataset:
    """`made_with` is all else that the outputs depend on. All ranks call this together."""
    _require_frozen(module)
    if not len(images):
        return images
    facts = identity.in_full(made_with), identity.of_layers(module), dict(module.state_dict())
    home = _folder(cache_dir) / f"v{FORMAT}-{digest(facts)[:16]}"

    def outputs_of(some: Dataset) -> np.ndarray:
        with evaluating(module):
            return compute(some).cpu().numpy()

    parts = []
    places = []
    for source, where in images.by_source():
        own = images.take(where)
        table = _table(own, home / f"{source.fingerprint:016x}", outputs_of, pause)
        labels = own.targets, own.tasks
        parts.append(Dataset.of(TableSource(table, own.ids), *labels, names=images.names))
        places.append(np.arange(len(images))[where])
    return join(parts).take(np.argsort(np.concatenate(places)))


def _folder(cache_dir: str | None) -> Path:
    """Features tell much of the images and of the weights, so only this user can read them."""
    folder = files.cache_folder(cache_dir) / "features"
    try:
        return privacy.own_folder(folder)
    except OSError as error:
        raise InputError(
            f"Features cannot be cached in {folder.parent}: {error.strerror}. Set loader.cache_dir "
            "to a writable folder."
        ) from None


def _require_frozen(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            raise InputError(
                f"context.cached takes a frozen module, and {name} trains. Call "
                ".requires_grad_(False) and .eval() on the module first."
            )


def _table(
    own: Dataset,
    folder: Path,
    outputs_of: Callable[[Dataset], np.ndarray],
    pause: Callable[[], None],
) -> np.ndarray:
    """Rank 0 reads and writes, so the other ranks need not see the cache."""
    found = distributed.on_first(lambda: _read(folder, own.rows))
    rows, first_places = np.unique(own.rows, return_index=True)
    is_stored = np.array([row in found for row in rows.tolist()])
    if is_stored.any():  # one is computed again, since no key tells a change to the model's code
        probe = own.take(first_places[is_stored][:1])
        if not _is_near(outputs_of(probe)[0], found[int(probe.rows[0])]):
            say(f"The model no longer gives the features in {folder}, so they are computed again.")
            distributed.on_first(lambda: shutil.rmtree(folder, ignore_errors=True))
            is_stored[:] = False
    missing = first_places[~is_stored]
    for start in range(0, len(missing), _FILE_ROWS):
        some = own.take(missing[start : start + _FILE_ROWS])
        outputs = outputs_of(some)
        distributed.on_first(partial(_write, folder, some.rows, outputs))
        found |= dict(zip(some.rows.tolist(), outputs, strict=True))
        pause()
    return np.stack([found[row] for row in own.rows.tolist()])


def _is_near(fresh: np.ndarray, stored: np.ndarray) -> bool:
    if fresh.shape != stored.shape:
        return False
    return bool(np.linalg.norm(fresh - stored) <= _TOLERANCE * np.linalg.norm(fresh))


def _read(folder: Path, wanted: np.ndarray) -> dict[int, np.ndarray]:
    found: dict[int, np.ndarray] = {}
    for path in sorted(folder.glob("*.npz")):
        try:
            with np.load(path) as stored:
                rows = stored["rows"]
                if (is_wanted := np.isin(rows, wanted)).any():
                    outputs = stored["outputs"][is_wanted]
                    found |= dict(zip(rows[is_wanted].tolist(), outputs, strict=True))
        except FileNotFoundError:  # another run has removed it
            continue
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):  # the archive has checksums
            log.warning(f"{path} is damaged, so its features are computed again.")
            path.unlink(missing_ok=True)
    return found


def _write(folder: Path, rows: np.ndarray, outputs: np.ndarray) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{key_of(rows):016x}.npz"
        with files.replacing(path) as unfinished, unfinished.open("wb") as file:
            np.savez(file, rows=rows, outputs=outputs)
    except OSError as error:
        raise InputError(
            f"Features cannot be written in {folder}: {error.strerror}. Set loader.cache_dir to a "
            "writable folder with enough space."
        ) from None
