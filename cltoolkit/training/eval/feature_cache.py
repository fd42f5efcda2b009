"""Keep a frozen module's outputs on disk, so that it sees each image once in all runs.

A folder holds those of one transform and set of weights. Each of its files has some samples, which
are known by the digests of their contents.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from cltoolkit import distributed
from cltoolkit.base import files, privacy
from cltoolkit.base.console import log, say, warn_once
from cltoolkit.base.errors import InputError, Interrupted, explained
from cltoolkit.base.keys import key_of
from cltoolkit.checkpointing.values import digest
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.digests import is_whole
from cltoolkit.data.formats.features import Features
from cltoolkit.training.identity.code import in_full
from cltoolkit.training.identity.objects import of_layers
from cltoolkit.training.optim.trained import evaluating

FORMAT = 2
PART_SECONDS = 1.0  # a signal is looked for between parts, which grow until they take this long

_FILE_ROWS = 8192  # so a kill loses little
_TOLERANCE = 0.03  # relative; bf16 rounds a deep model's features by about a third of this
_REMEDY = "Set loader.cache_dir to a writable folder with enough space."

Outputs = dict[int, np.ndarray]  # by digest


def cached(
    images: Dataset,
    module: nn.Module,
    made_with: Any,
    compute: Callable[[Dataset], torch.Tensor],
    cache_dir: str | None,
    pause: Callable[[], None],
    batch_size: int,
) -> Dataset:
    """`made_with` is all else that the outputs depend on. All ranks call this together.

    `pause` may raise Interrupted. `batch_size` is that of all ranks together.
    """
    _require_frozen(module)
    if not len(images):
        return images
    settings = in_full(made_with), of_layers(module), dict(module.state_dict())
    folder = _folder(cache_dir) / f"v{FORMAT}-{digest(settings)[:16]}"

    def outputs_of(places: np.ndarray) -> np.ndarray:
        with evaluating(module):
            return compute(images.take(places)).cpu().numpy()

    def with_features(table: np.ndarray) -> Dataset:
        return Dataset.of(Features(table, images.ids), images.targets, images.tasks, images.names)

    if not _is_known_by_contents(images):
        warn_once("Features are not stored, since the samples hold text or objects, as paths are.")
        parts = []
        for part in _parts(np.arange(len(images)), batch_size):
            parts.append(outputs_of(part))
            pause()
        return with_features(np.concatenate(parts))

    digests = _exact_digests(images)
    distinct, places = np.unique(digests, return_index=True)
    # Rank 0 reads and writes, so the other ranks need not see the cache.
    found = distributed.run_on_rank0(lambda: _read(folder, distinct))
    is_stored = np.array([key in found for key in distinct.tolist()])
    if is_stored.any():  # one is computed again, since no key tells a change to the model's code
        probe = places[is_stored][:1]
        if not _is_near(outputs_of(probe)[0], found[int(digests[probe[0]])]):
            say(f"The model no longer gives the features in {folder}, so they are computed again.")
            distributed.run_on_rank0(lambda: shutil.rmtree(folder, ignore_errors=True))
            is_stored[:] = False
    unwritten: Outputs = {}
    try:
        for part in _parts(np.sort(places[~is_stored]), batch_size):
            new = dict(zip(digests[part].tolist(), outputs_of(part), strict=True))
            found |= new
            unwritten |= new
            if len(unwritten) >= _FILE_ROWS:
                _flush(folder, unwritten)
            pause()
    except Interrupted:
        _flush(folder, unwritten)
        raise
    _flush(folder, unwritten)
    return with_features(np.stack([found[key] for key in digests.tolist()]))


def _is_known_by_contents(images: Dataset) -> bool:
    return all(is_whole(source.example(rows[0]).x) for source, _, rows in images.by_user_source())


def _exact_digests(images: Dataset) -> np.ndarray:
    """A user's dataset is known to a resume by some of its samples. Here each one counts."""
    digests = images.digests()
    for source, where, rows in images.by_user_source():
        if source.has_code:
            digests[where] = source.exact_digests(rows)
    return digests


def _parts(places: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    """Each is a whole number of batches, so a sample is in the same batch however they fall."""
    size = batch_size
    while len(places):
        began = time.monotonic()
        yield places[:size]
        places = places[size:]
        (is_slow,) = distributed.all_reduce_max([int(time.monotonic() - began > PART_SECONDS / 2)])
        size = size if is_slow or size >= _FILE_ROWS else 2 * size


def _folder(cache_dir: str | None) -> Path:
    """Features tell much of the images and of the weights, so only this user can read them."""
    folder = files.cache_folder(cache_dir) / "features"
    with explained(f"Features cannot be cached in {folder.parent}", _REMEDY):
        return privacy.own_folder(folder)


def _require_frozen(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            raise InputError(
                f"context.cached takes a frozen module, and {name} trains. Call "
                ".requires_grad_(False) and .eval() on the module first."
            )


def _is_near(fresh: np.ndarray, stored: np.ndarray) -> bool:
    if fresh.shape != stored.shape:
        return False
    return bool(np.linalg.norm(fresh - stored) <= _TOLERANCE * np.linalg.norm(fresh))


def _read(folder: Path, wanted: np.ndarray) -> Outputs:
    found: Outputs = {}
    for path in sorted(folder.glob("*.npz")):
        try:
            with np.load(path) as stored:
                digests = stored["digests"]
                if (is_wanted := np.isin(digests, wanted)).any():
                    outputs = stored["outputs"][is_wanted]
                    found |= dict(zip(digests[is_wanted].tolist(), outputs, strict=True))
        except FileNotFoundError:  # another run has removed it
            continue
        except Exception:  # the archive has checksums, and a damaged header raises anything
            log.warning(f"{path} is damaged, so its features are computed again.")
            path.unlink(missing_ok=True)
    return found


def _flush(folder: Path, unwritten: Outputs) -> None:
    if unwritten:
        distributed.run_on_rank0(partial(_write, folder, unwritten))
        unwritten.clear()


def _write(folder: Path, outputs: Outputs) -> None:
    digests = np.array(list(outputs))
    with explained(f"Features cannot be written in {folder}", _REMEDY):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{key_of(digests):016x}.npz"
        with files.replacing(path) as unfinished, unfinished.open("wb") as file:
            np.savez(file, digests=digests, outputs=np.stack(list(outputs.values())))
