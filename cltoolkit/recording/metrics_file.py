"""Append rows to metrics.jsonl. A row is there whole, or not at all."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cltoolkit.base.errors import InputError
from cltoolkit.base.run_files import METRICS


class MetricsFile:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._path = folder / METRICS
        self._file = stack.enter_context(self._path.open("a+b", buffering=0))
        self._file.seek(0)
        self._file.truncate(self._file.readall().rfind(b"\n") + 1)  # a kill can tear a line

    def __call__(self, row: dict[str, Any]) -> None:
        line = strict_json(row).encode() + b"\n"
        size = os.fstat(self._file.fileno()).st_size
        try:
            while line:  # a disk that fills takes only a part
                line = line[os.write(self._file.fileno(), line) :]
        except OSError as error:
            self._file.truncate(size)
            raise InputError(
                f"{self._path} cannot be written: {error.strerror}. The checkpoints are intact. "
                "Free some space, and run the same command again."
            ) from None


def strict_json(value: Any, indent: int | None = None) -> str:
    """Return `value` as JSON, which has no NaN or infinity: they become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)
