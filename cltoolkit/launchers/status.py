"""How runs are doing, from their folders and SLURM's queue, and cancelling their jobs."""

import fcntl
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cltoolkit.base import files, run_files
from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError
from cltoolkit.launchers import slurm, sweeps
from cltoolkit.launchers.records import PACKED, RECORD, RETURNED, Ending, Job, Record
from cltoolkit.launchers.slurm import QueueEntry

_CANCEL_PATIENCE = 300  # seconds
_OUTAGE_PATIENCE = 600
_LONGEST_PAUSE = 30  # between looks at the queue, which a whole cluster shares
_LOG_TAIL = 16384  # bytes
_COMPLAINT = re.compile(r"(srun|slurmstepd\S*|\[.*\]):? error:|error:")


@dataclass(frozen=True)
class RunStatus:
    """`state` is queued, running, finished, failed, cancelled, stopped or unknown."""

    folder: Path
    state: str
    reason: str | None
    job: str | None
    log: Path | None
    restarts: int
    experience: int | None  # counted from 1
    experiences: int | None
    step: int | None
    images_per_second: float | None
    accuracy: float | None  # at the latest evaluation

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")


def runs_in(folder: str | os.PathLike[str]) -> list[Path]:
    path = files.expand(folder)
    if not any(os.path.exists(path / name) for name in (sweeps.SWEEP, RECORD, run_files.RUN)):
        raise InputError(f"{path} holds no run and no sweep. Give the output folder of one.")
    return sweeps.run_folders(path)


def statuses(runs: Sequence[Path]) -> list[RunStatus]:
    # The queue comes first: a job that has left it has written all that it will.
    records = [Record.read(run) for run in runs]
    queue = _queue(records) if slurm.is_installed() else None
    return [_status(run, record, queue) for run, record in zip(runs, records, strict=True)]


def wait_for(runs: Sequence[Path]) -> list[RunStatus]:
    """Return once no run is queued or running. It outlasts a short outage of SLURM."""
    began = answered = time.monotonic()
    states: dict[Path, str] = {}
    while True:
        try:
            found = statuses(runs)
        except InputError as error:
            if not states or time.monotonic() - answered > _OUTAGE_PATIENCE:
                raise
            log.warning(f"{error} Still waiting.")
        else:
            answered = time.monotonic()
            if not any(run.is_active for run in found):
                return found
            for run in found:
                if states.setdefault(run.folder, run.state) != run.state:
                    states[run.folder] = run.state
                    log.info(f"{run.folder.name}: {run.state}")
        _pause(began)


def _pause(began: float) -> None:
    time.sleep(min(0.5 + (time.monotonic() - began) / 30, _LONGEST_PAUSE))


def cancel_jobs(runs: Sequence[Path]) -> list[str]:
    """Cancel the runs' jobs, wait while they save, and return their ids."""
    records = {run: record for run in runs if (record := Record.read(run)) and record.name}

    def active() -> list[Job]:
        queue = _queue(list(records.values()))
        ids = [(run, r, job) for run, r in records.items() for job in (r.job, r.pack_job)]
        jobs = [Job(r.folder(run), i) for run, r, i in ids if i in queue and not queue[i].has_ended]
        return list(dict.fromkeys(jobs))

    jobs, began = active(), time.monotonic()
    for job in jobs:
        job.cancel_marker.touch()
    slurm.cancel([job.id for job in jobs])
    while jobs and active() and time.monotonic() - began < _CANCEL_PATIENCE:
        _pause(began)
    return [job.id for job in jobs]


def _queue(records: Sequence[Record | None]) -> dict[str, QueueEntry]:
    names = {record.name for record in records if record and record.name}
    return slurm.queue([*names, *(f"{name}-pack" for name in names)])


def _status(run: Path, record: Record | None, queue: dict[str, QueueEntry] | None) -> RunStatus:
    job = record and Job(record.folder(run), record.job)
    state, reason, log_file = _state(run, record, queue)
    latest: dict[str, Any] = {}
    for row in run_files.read_metrics(run):
        latest |= row
    return RunStatus(
        run,
        state,
        reason,
        job=record.job if record and record.name else None,
        log=log_file or (job.log() if job and job.log().exists() else None),
        restarts=job.restarts() if job else 0,
        experience=latest["experience"] + 1 if latest else None,
        experiences=latest.get("experiences"),
        step=latest.get("step"),
        images_per_second=latest.get("throughput/images_per_second"),
        accuracy=latest.get("accuracy/mean"),
    )


def _state(
    run: Path, record: Record | None, queue: dict[str, QueueEntry] | None
) -> tuple[str, str | None, Path | None]:
    """A run's state, the reason for it, and the log that says more."""
    entry = (queue or {}).get(record.job) if record else None
    if record and entry and not entry.has_ended:
        if entry.state in ("RUNNING", "COMPLETING"):
            return "running", None, None
        is_packing = entry.reason == "Dependency" and record.pack_job
        why = f"job {record.pack_job}, which packs the data" if is_packing else entry.reason
        return "queued", None if why == "None" else f"It waits for: {why}", None
    is_function = record is not None and record.settings is None
    if (run / (RETURNED if is_function else run_files.RESULTS)).exists():
        return "finished", None, None
    if _is_locked(run / ".lock"):
        return "running", None, None
    if record is None:
        if (run / run_files.FAILURE).exists():
            failure = (run / run_files.FAILURE).read_text(encoding="utf-8", errors="replace")
            return "failed", failure.strip().partition("\n\n")[0], run / run_files.FAILURE
        return "stopped", None, None
    job = Job(record.folder(run), record.job)
    if record.name is None and not job.ending(0) and _is_locked(job.folder / ".lock"):
        return "running" if job.log().exists() else "queued", None, None
    if record.pack_job and not job.log().exists():
        packer = Job(job.folder, record.pack_job)
        ending = _ending(packer, (queue or {}).get(packer.id))
        if ending.state == "failed" and not (job.folder / PACKED).exists():
            return "failed", f"Packing the data failed. {ending.reason}", packer.log()
    ending = _ending(job, entry)
    if record.name and queue is None and not job.ending(job.restarts()):
        return "unknown", "There is no squeue on this machine to ask.", None
    has_log = job.log(ending.rank).exists()
    return ending.state, ending.reason or None, job.log(ending.rank) if has_log else None


def _ending(job: Job, entry: QueueEntry | None) -> Ending:
    """Why a job that has left the queue did not finish."""
    noted = job.ending(job.restarts())
    if noted is not None and noted.state == "failed":
        return noted
    if job.cancel_marker.exists() or (entry is not None and entry.state == "CANCELLED"):
        return Ending("cancelled", "")
    if noted is not None:
        return noted
    if not job.log().exists() and entry is None:
        return Ending("stopped", "It did not start. Submit it again.")
    verdict = [f"SLURM says {entry.state}."] if entry else []
    return Ending("failed", "\n".join([*verdict, *_last_words(job.log())]))


def _last_words(path: Path) -> list[str]:
    """What a log says of a death that the ranks could not record, such as for lack of memory."""
    if not path.exists():
        return ["It wrote no log. Check that the compute nodes see the output folder."]
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_TAIL))
        lines = file.read().decode(errors="replace").splitlines()
    return [line for line in lines if _COMPLAINT.match(line)][-4:] or lines[-4:]


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False
