"""The files of a run folder, and reading them without torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cltoolkit.base.errors import InputError

FORMAT = 1  # of run.json, results.json and the rows of metrics.jsonl

RUN = "run.json"  # the settings that decide the result, the wandb id, and the count of attempts
CONFIG = "config.toml"
METRICS = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
MODEL = "model.pt"
RESULTS = "results.json"  # written last, so it marks a finished run
FAILURE = "failure.txt"  # why the last attempt failed
SWEEP = "sweep.json"  # beside the run folders of a sweep; it lists them


def read_json(path: Path) -> dict[str, Any] | None:
    """The contents of run.json or results.json, or None if it is not there."""
    try:
        contents = json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or remove it.") from None
    if contents.get("format", FORMAT) > FORMAT:
        raise InputError(f"{path} has format {contents['format']}. Upgrade cltoolkit to read it.")
    return contents


def read_metrics(folder: Path) -> Iterator[dict[str, Any]]:
    """The rows of all attempts, in order, without a last line that is still being written."""
    if (folder / METRICS).exists():
        with (folder / METRICS).open(encoding="utf-8") as lines:
            yield from (json.loads(line) for line in lines if line.endswith("\n"))
