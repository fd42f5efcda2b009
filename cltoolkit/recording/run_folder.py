"""A run folder, as rank 0 holds it: locked, checked against the settings, and written to."""

import errno
import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import tomli_w
import torch

from cltoolkit.base import files, releases, run_files
from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError
from cltoolkit.base.run_files import CHECKPOINTS, CONFIG, FAILURE, METRICS, MODEL, RESULTS, RUN
from cltoolkit.checkpointing import single
from cltoolkit.recording.metrics_file import MetricsFile, as_strict_json, unwritable
from cltoolkit.recording.settings import Settings

LOCK_PATIENCE = 5  # seconds, for an earlier attempt that is just ending


class RunFolder:
    def __init__(self, path: Path, settings: Settings, stack: ExitStack) -> None:
        self.path = path
        self.checkpoints = path / CHECKPOINTS
        self._settings = settings
        self._stack = stack
        with writing(path):
            self.results = _results(path, quiet=True)
            if self.results is None:  # a finished run is only read, and may be read-only
                stack.enter_context(files.locked(path / ".lock", LOCK_PATIENCE))
                self.results = _results(path, quiet=False)
            earlier = check(path, settings)
        self.record: dict[str, Any] = {
            "format": run_files.FORMAT,
            "id": earlier.get("id") or uuid.uuid4().hex[:12],
            "attempts": earlier.get("attempts", 0) + 1,
            "releases": releases.with_this_one(earlier),
            "settings": settings.decisive,
        }

    def begin(self) -> MetricsFile:
        """Start an attempt. A finished run is then unfinished again."""
        with writing(self.path):
            if self.results is not None:
                self._stack.enter_context(files.locked(self.path / ".lock", LOCK_PATIENCE))
                if _results(self.path, quiet=True) != self.results:
                    raise TimeoutError  # another job has extended it meanwhile
            files.write_text(self.path / RUN, json.dumps(self.record, indent=1))
            files.write_text(self.path / CONFIG, tomli_w.dumps(self._settings.config))
            self.checkpoints.mkdir(exist_ok=True)
            for folder in (self.path, self.checkpoints):
                files.remove_partial_files(folder)
            for name in (RESULTS, FAILURE):
                (self.path / name).unlink(missing_ok=True)
            self.results = None
            return MetricsFile(self.path, self._stack)

    def write_weights(self, weights: dict[str, Any]) -> None:
        on_cpu = {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in weights.items()}
        single.write(self.path / MODEL, on_cpu)

    def finish(self, model: Any, weights: dict[str, Any], results: dict[str, Any]) -> None:
        self.write_weights(weights)
        if hasattr(model, "save_pretrained"):  # Hugging Face's, or peft's
            with writing(self.path / run_files.PRETRAINED):
                model.save_pretrained(self.path / run_files.PRETRAINED, state_dict=dict(weights))
        try:
            text = json.dumps(as_strict_json({"format": run_files.FORMAT, **results}), indent=1)
            files.write_text(self.path / RESULTS, text + "\n")
        except OSError as error:
            raise unwritable(self.path / RESULTS, error) from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise InputError(
            f"Another job is writing to {path}. Wait for it, or choose another output."
        ) from None
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space, and run it again" if is_full else "Choose another output"
        raise InputError(f"{path} cannot be written: {error.strerror}. {remedy}.") from None


def _results(path: Path, quiet: bool) -> dict[str, Any] | None:
    """With damaged results a run counts as unfinished. Its last checkpoint gives them again."""
    try:
        return run_files.read_json(path / RESULTS)
    except run_files.DamagedError as error:
        if not single.listed(path / CHECKPOINTS):
            raise InputError(
                f"{error.what}, and there is no checkpoint to make it from. Restore it, or choose "
                "another output."
            ) from None
        if not quiet:
            log.warning(f"{error.what}. It is made again from the last checkpoint.")
        return None


def check(path: Path, settings: Settings) -> dict[str, Any]:
    """Refuse a folder that holds another experiment. Returns run.json, if it is this one's."""
    earlier = _record(path)
    differences = settings.differences(earlier["settings"]) if earlier.get("settings") else []
    if not differences:
        return earlier
    copy = single.newest_facts(path / CHECKPOINTS).get("run")
    if copy is not None and not settings.differences(copy["settings"]):  # damage that is still JSON
        return _from_checkpoint(path, copy, f"{path / RUN} is not as the checkpoints have it")
    has_rows = (path / METRICS).exists() and (path / METRICS).stat().st_size
    if not (has_rows or (path / RESULTS).exists() or single.listed(path / CHECKPOINTS)):
        return {}  # it failed before it had anything to lose
    could_extend = not settings.extending().differences(earlier["settings"])
    raise InputError(
        f"{path} holds a different experiment: {'; '.join(differences[:8])}. Choose another folder "
        "with output=FOLDER, or delete this one."
        + " To train its run on a longer stream, use `cltoolkit train --extend`, or extend=True."
        * could_extend
    )


def _from_checkpoint(path: Path, copy: dict[str, Any], why: str) -> dict[str, Any]:
    log.warning(f"{why}. A checkpoint's copy of it is used.")
    attempts = [row.get("attempt", 0) for row in run_files.read_metrics(path)]
    return copy | {"attempts": max([copy["attempts"], *attempts])}


def _record(path: Path) -> dict[str, Any]:
    """run.json, or else the copy of it that checkpoints hold."""
    damage = None
    try:
        if (record := run_files.read_json(path / RUN)) is not None:
            return record
    except run_files.DamagedError as error:
        damage = error.what
    saved = single.newest_facts(path / CHECKPOINTS)
    if "run" in saved:
        return _from_checkpoint(path, saved["run"], damage or f"{path / RUN} is gone")
    if damage is not None:
        other = "remove it, and the run goes on unchecked" if saved else "choose another output"
        raise InputError(f"{damage}. Restore it, or {other}.")
    if "wandb_id" in saved:  # format 1
        log.warning(
            f"{path / RUN} is gone, so the settings are not compared with the earlier ones."
        )
        return {"id": saved["wandb_id"], "attempts": 1}
    for name in (CONFIG, METRICS, MODEL, RESULTS, CHECKPOINTS):
        if (path / name).exists():
            raise InputError(
                f"{path} has a {name} that is not from cltoolkit, as there is no {RUN} beside it. "
                "Choose another output."
            )
    return {}
