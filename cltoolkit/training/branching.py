"""Begin a new run from another run's checkpoint, which is only read."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from cltoolkit import distributed
from cltoolkit.base import migrations, run_files
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.base.run_files import CHECKPOINTS, EXTENSION, RUN
from cltoolkit.checkpointing import folder, reading
from cltoolkit.checkpointing.state import State
from cltoolkit.parallel.base import Parallelism
from cltoolkit.recording import run_record
from cltoolkit.recording.differences import DETAIL, Difference, worded
from cltoolkit.training.storage import Storage


class Parent(NamedTuple):
    checkpoint: State
    settings: dict[str, Any]  # of its run
    origin: dict[str, Any]  # for the new run's record


def load(source: Path, parallelism: Parallelism, model: nn.Module) -> Parent:
    """Load a checkpoint file, or the newest checkpoint of a run folder."""
    state, found = reading.load_first(lambda: _candidates(source), parallelism, model)
    run = found.path.parents[1]
    record = state["run"]
    if not record["settings"]:
        record = distributed.run_on_rank0(lambda: run_record.read(run))
    origin = {
        "run": str(run),
        "id": record["id"],
        "checkpoint": found.path.name,
        "was_newest": found.path != source,
        "signature": _signature(record),
    }
    return Parent(state, record["settings"], origin)


def _signature(record: State) -> str:
    """Return a digest that the seeds of one experiment share, by which reports group branches."""
    settings = record["settings"].items()
    shared = {k: v for k, v in settings if "seed" not in k and not k.startswith(DETAIL)}
    earlier = (record.get("origin") or {}).get("signature")
    return f"#{key_of(json.dumps([shared, earlier], sort_keys=True)) % 16**6:06x}"


def _candidates(source: Path) -> list[Path]:
    if source.is_file() and source.parent.name == CHECKPOINTS:
        return [source]
    has_extension = (source / EXTENSION).exists()
    if paths := folder.to_continue(source / CHECKPOINTS, _results(source), has_extension):
        return paths
    raise InputError(
        f"There is no checkpoint in {source} to start from. Give a run's output folder, or a file "
        f"in its {CHECKPOINTS}/."
    )


def _results(run: Path) -> State | None:
    try:
        return migrations.read_results(run)
    except run_files.DamagedError:
        return None


def checkpoint_after(run: Path, experience: int) -> Path:
    """Return the checkpoint that ended an experience of `run`, to start from."""
    kept = run / CHECKPOINTS / run_files.kept_checkpoint_name(experience)
    if kept.exists() or not kept.parent.exists():  # a run that has begun may outlive it
        return kept
    return folder.of_experience(kept.parent, _results(run), experience)


def require_same_parts(source: Path, differences: Sequence[Difference]) -> None:
    if part := next(filter(None, (each.fixed_part for each in differences)), None):
        named = worded([each for each in differences if each.fixed_part == part])
        raise InputError(
            f"{source} is a run with another {part}: {named}. A run can start from it only with "
            f"the same {part}. For its weights alone, load its model.pt into your model."
        )


def require_usable(source: Path, output: Path) -> None:
    """Refuse a source before `output` is made. A run that has begun no longer needs it."""
    if not (output / RUN).exists():
        _candidates(source)
    elif source.resolve().is_relative_to(output.resolve()):
        raise InputError(
            f"A run that starts from {source} is a new run, and needs an output of its own. To go "
            "on with that run itself, leave out start_from (--from on the command line)."
        )


def require_same_origin(storage: Storage, source: Path) -> None:
    """Refuse `source` for a stored run that began elsewhere. It may have been moved or deleted."""
    if record := storage.contents.record:
        distributed.run_on_rank0(lambda: _compare_origin(storage.path, record["origin"], source))


def _compare_origin(output: Path | None, origin: dict[str, Any] | None, source: Path) -> None:
    is_file = source.parent.name == CHECKPOINTS and source.suffix == ".pt"
    run = source.parents[1] if is_file else source
    record = run_files.read_json(run / RUN)
    if origin is None:
        began = f"from the beginning, and not from {source}"
    elif record and record["id"] != origin["id"] and str(run) == origin["run"]:
        began = f"from an earlier run in {run}, which has been trained anew since"
    elif record and (record["id"] != origin["id"] or not _is_same_place(origin, source, is_file)):
        began = f"from {origin['checkpoint']} of {origin['run']}, and not from {source}"
    else:
        return
    raise InputError(f"{output} holds a run that started {began}. Choose another output.")


def _is_same_place(origin: dict[str, Any], source: Path, is_file: bool) -> bool:
    return bool(source.name == origin["checkpoint"] if is_file else origin["was_newest"])
