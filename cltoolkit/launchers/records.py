"""What is written down about jobs, so that their fate is known after SLURM has forgotten them.

A run folder's `job.json` names its latest job. The job's logs are in its submission's folder, with
a `.started` and an `.ended` file for each attempt.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cltoolkit.base import files, run_files

JOBS = "jobs"  # in the output folder: a numbered folder for each submission
RECORD = "job.json"
RETURNED = "returned.pkl"  # what a user's function returned. It marks that run as finished.
PACKED = "packed.pkl"  # the same for a pack job, in its submission's folder


class Ending(NamedTuple):
    state: str  # "failed", "cancelled" or "stopped"
    reason: str
    rank: int = 0  # whose log says more


@dataclass(frozen=True)
class Job:
    folder: Path  # of its submission
    id: str

    def log(self, rank: int = 0) -> Path:
        return self.folder / f"{self.id}_{rank}_log.out"  # as submitit names it

    def marker(self, restart: int, event: str) -> Path:
        return self.folder / f"{self.id}_attempt_{restart}.{event}"

    @property
    def cancel_marker(self) -> Path:
        return self.folder / f"{self.id}.cancelled"

    def restarts(self) -> int:
        started = self.folder.glob(f"{self.id}_attempt_*.started")
        return max((int(path.stem.rpartition("_")[2]) for path in started), default=0)

    def claim_ending(self, restart: int) -> bool:
        """Whether this rank is the first to end the attempt. The first one knows the cause."""
        try:
            self.marker(restart, "ended").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def write_ending(self, restart: int, ending: Ending) -> None:
        contents = {"format": run_files.FORMAT, **ending._asdict()}
        files.write_text(self.marker(restart, "ended"), json.dumps(contents))

    def ending(self, restart: int) -> Ending | None:
        path = self.marker(restart, "ended")
        contents = run_files.read_json(path) if path.exists() and path.stat().st_size else None
        return contents and Ending(*map(contents.get, Ending._fields))  # type: ignore


@dataclass(frozen=True)
class Record:
    """A run's latest job."""

    job: str
    name: str | None  # in SLURM's queue. None for a run on the submitting machine.
    submission: str  # its folder, from the run's
    pack_job: str | None
    settings: dict[str, Any] | None  # those that decide the result. None for a function.

    def write(self, run: Path) -> None:
        contents = {"format": run_files.FORMAT, **asdict(self)}
        files.write_text(run / RECORD, json.dumps(contents, indent=1) + "\n")

    @classmethod
    def read(cls, run: Path) -> "Record | None":
        contents = run_files.read_json(run / RECORD)
        if contents is None:
            return None
        return cls(**{name: contents[name] for name in cls.__dataclass_fields__})

    def folder(self, run: Path) -> Path:
        return Path(os.path.normpath(run / self.submission))
