"""How runs are doing, from their folders and SLURM's queue, and cancelling their jobs."""

import fcntl
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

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
_COMPLAINT = re.compile(r"(\S+ )?error:")  # ours, srun's or slurmstepd's


class Fate(NamedTuple):
    state: str  # queued, running, finished, failed, cancelled, stopped or unknown
    reason: str | None = None
    log: Path | None = None  # the one that says more

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")


@dataclass(frozen=True)
class RunStatus:
    """A run's fate, and its latest figures. What is not known yet is None."""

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


def runs_in(folder: str | os.PathLike[str]) -> list[Path]:
    path = files.expand(folder)
    if not any(os.path.exists(path / name) for name in (sweeps.SWEEP, RECORD, run_files.RUN)):
        raise InputError(f"{path} holds no run and no sweep. Give the output folder of one.")
    return sweeps.run_folders(path)


def fates(runs: Sequence[Path]) -> list[Fate]:
    records = [Record.read(run) for run in runs]
    # The queue comes first: a job that has left it has written all that it will.
    queue = _queue(records) if slurm.is_installed() else None
    return [_fate(run, record, queue) for run, record in zip(runs, records, strict=True)]


def statuses(runs: Sequence[Path]) -> list[RunStatus]:
    return list(map(_with_progress, runs, fates(runs)))


def wait_for(runs: Sequence[Path]) -> list[RunStatus]:
    """Return once no run is queued or running. It outlasts a short outage of SLURM."""
    began = answered = time.monotonic()
    found = fates(runs)
    told: dict[Path, Fate] = {}
    while any(fate.is_active for fate in found):
        for run, fate in zip(runs, found, strict=True):
            if told.get(run) != fate:
                told[run] = fate
                log.info(f"{run.name}: {fate.state}. {fate.reason or ''}".rstrip())
        _pause(began)
        try:
            found, answered = fates(runs), time.monotonic()
        except InputError as error:
            if time.monotonic() - answered > _OUTAGE_PATIENCE:
                raise
            log.warning(f"{error} Still waiting.")
    return list(map(_with_progress, runs, found))


def _pause(began: float) -> None:
    time.sleep(min(0.5 + (time.monotonic() - began) / 30, _LONGEST_PAUSE))


def cancel_jobs(runs: Sequence[Path]) -> list[str]:
    """Cancel the runs' jobs, wait while they save, and return their ids."""
    records = {run: record for run in runs if (record := Record.read(run)) and record.name}

    def active() -> list[Job]:
        queue = _queue(list(records.values()))
        live = {job for job, entry in queue.items() if not entry.has_ended}
        spared = {job.partition("_")[0] for job in live - {r.job for r in records.values()}}
        jobs = []
        for run, record in records.items():
            is_shared = record.job.partition("_")[0] in spared  # its array needs the pack job still
            ids = [record.job] if is_shared else [record.job, record.pack_job]
            jobs += [Job(record.folder(run), job) for job in ids if job in live]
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


def _with_progress(run: Path, fate: Fate) -> RunStatus:
    record = Record.read(run)
    job = record and Job(record.folder(run), record.job)
    latest: dict[str, Any] = {}
    for row in run_files.read_metrics(run):
        latest |= row
    return RunStatus(
        run,
        fate.state,
        fate.reason,
        job=record.job if record and record.name else None,
        log=fate.log or (job.log() if job and job.log().exists() else None),
        restarts=job.restarts() if job else 0,
        experience=latest["experience"] + 1 if latest else None,
        experiences=latest.get("experiences"),
        step=latest.get("step"),
        images_per_second=latest.get("throughput/images_per_second"),
        accuracy=latest.get("accuracy/mean"),
    )


def _fate(run: Path, record: Record | None, queue: dict[str, QueueEntry] | None) -> Fate:
    entry = (queue or {}).get(record.job) if record else None
    if record and entry and not entry.has_ended:
        if entry.state in ("RUNNING", "COMPLETING"):
            return Fate("running")
        is_packing = entry.reason == "Dependency" and record.pack_job
        why = f"job {record.pack_job}, which packs the data" if is_packing else entry.reason
        return Fate("queued", None if why == "None" else f"It waits for: {why}")
    is_function = record is not None and record.settings is None
    if (run / (RETURNED if is_function else run_files.RESULTS)).exists():
        return Fate("finished")
    if _is_locked(run / ".lock"):
        return Fate("running")
    if record is not None:
        return _fate_of_job(Job(record.folder(run), record.job), record, queue)
    if (run / run_files.FAILURE).exists():
        failure = (run / run_files.FAILURE).read_text(encoding="utf-8", errors="replace")
        return Fate("failed", failure.strip().partition("\n\n")[0], run / run_files.FAILURE)
    return Fate("stopped")


def _fate_of_job(job: Job, record: Record, queue: dict[str, QueueEntry] | None) -> Fate:
    """For a job that is not in SLURM's queue, and has not finished."""
    if job.ending(job.restarts()) is None:
        if record.name is None and _is_locked(job.folder / ".lock"):  # a local sweep is under way
            return Fate("running" if job.log().exists() else "queued")
        if record.name is not None and queue is None:
            return Fate("unknown", "There is no squeue on this machine to ask.")
    if record.pack_job and not (job.folder / PACKED).exists():
        packer = Job(job.folder, record.pack_job)
        ending = _ending(packer, (queue or {}).get(packer.id))
        if ending.state == "failed":
            return Fate("failed", f"Packing the data failed. {ending.reason}", packer.log())
    ending = _ending(job, (queue or {}).get(job.id))
    log_file = job.log(ending.rank)
    return Fate(ending.state, ending.reason or None, log_file if log_file.exists() else None)


def _ending(job: Job, entry: QueueEntry | None) -> Ending:
    """Why a job did not finish: as its ranks noted, as SLURM remembers, or as its log tells."""
    noted, lines = job.ending(job.restarts()), _tail(job.log())
    if noted is not None and noted.state == "failed":
        return noted
    # SLURM logs "JOB 1 ON a CANCELLED AT time", with "DUE TO" after it unless a person did it.
    stops = [line for line in lines if re.search(r"\*\*\* JOB .* CANCELLED AT", line)]
    by_hand = entry.state == "CANCELLED" if entry else stops and "DUE TO" not in stops[-1]
    if by_hand or job.cancel_marker.exists():
        return Ending("cancelled", "")
    verdict = [f"SLURM says {entry.state}."] if entry else []
    if noted is not None and (entry is None or entry.state != "FAILED"):
        return Ending(noted.state, " ".join([noted.reason, *verdict]), noted.rank)
    if not lines and entry is None:
        return Ending("stopped", "It did not start. Submit it again.")
    words = [line for line in lines if _COMPLAINT.match(line)] or lines
    words = words or ["It wrote no log. Check that the compute nodes see the output folder."]
    return Ending("failed", "\n".join([*verdict, *words[-4:]]))


def _tail(path: Path) -> list[str]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_TAIL))
        return file.read().decode(errors="replace").splitlines()


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
