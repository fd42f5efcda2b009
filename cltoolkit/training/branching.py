"""Begin a new run from another run's checkpoint, which is only read."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from cltoolkit import distributed
from cltoolkit.base import migrations, run_files
from cltoolkit.base.errors import InputError
from cltoolkit.base.run_files import CHECKPOINTS, EXTENSION, RUN
from cltoolkit.checkpointing import folder, reading
from cltoolkit.checkpointing.state import State
from cltoolkit.parallel.base import Parallelism
from cltoolkit.recording import run_record
from cltoolkit.recording.settings import Difference, worded
from cltoolkit.training.storage import Storage

# What a checkpoint's state belongs to, and what its evaluations so far depend on.
_MUST_STAY = {
    "strategy": r"built\.strategy(\.method|\.penalty)*",
    "model": r"built\.(layers|model(\..*)?)",
    "optimizer": r"built\.optimizer",
    "objective": r"built\.(objective|detail\.score)",
    "evaluation": r"eval\.(on|every|every_steps)",
}


class Source(NamedTuple):
    checkpoint: State
    settings: dict[str, Any]  # of its run
    origin: dict[str, Any]  # for the new run's record


def load(source: Path, parallelism: Parallelism, model: nn.Module) -> Source:
    """Load a checkpoint file, or the newest checkpoint of a run folder."""
    state, found = reading.load_first(lambda: _candidates(source), parallelism, model)
    run = found.path.parents[1]
    record = state["run"]
    if not record["settings"]:
        record = distributed.run_on_rank0(lambda: run_record.read(run))
    origin = {"run": str(run), "id": record["id"], "checkpoint": found.path.name}
    return Source(state, record["settings"], origin)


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
    _candidates(run)
    kept = run / CHECKPOINTS / run_files.kept_checkpoint_name(experience)
    return kept if kept.exists() else folder.of_experience(kept.parent, _results(run), experience)


def require_same_parts(source: Path, differences: Sequence[Difference]) -> None:
    for part, pattern in _MUST_STAY.items():
        found = [each for each in differences if re.fullmatch(pattern, each.key)]
        if found := [each for each in found if not _is_only_dropout(each)]:
            raise InputError(
                f"{source} is a run with another {part}: {worded(found)}. A run can start from it "
                f"only with the same {part}. For its weights alone, load its model.pt into your "
                "model."
            )


def _is_only_dropout(difference: Difference) -> bool:
    """A layer is recorded as its class, then its weights' shapes, or a dropout's probability."""
    now, earlier = difference.now, difference.earlier
    return isinstance(now, list) and now[:-1] == earlier[:-1] and isinstance(now[-1], float | int)


def require_apart(source: Path, output: Path) -> None:
    if source.resolve().is_relative_to(output.resolve()) and (output / RUN).exists():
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
    record = run_files.read_json((source.parents[1] if is_file else source) / RUN)
    is_other_run = origin and record and record["id"] != origin["id"]
    if origin is None:
        began = "from the beginning"
    elif is_other_run or (is_file and source.name != origin["checkpoint"]):
        began = f"from {origin['checkpoint']} of {origin['run']}"
    else:
        return
    raise InputError(
        f"{output} holds a run that started {began}, and not from {source}. Choose another output."
    )
