"""Asking SLURM about jobs, requeueing and cancelling them. None of it needs accounting."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection
from typing import NamedTuple

from cltoolkit.base.errors import InputError

_PATIENCE = 120  # seconds
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
)


class QueueEntry(NamedTuple):
    state: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def is_installed() -> bool:
    return shutil.which("squeue") is not None


def _run(*command: str) -> str:
    # A user's own defaults for these commands could hide our jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE,
        )
    except FileNotFoundError:
        raise InputError(f"There is no {command[0]} here. Run this on the cluster.") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{command[0]} gave no answer in {_PATIENCE} s. Try again.") from None
    if done.returncode:
        raise InputError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def queue(names: Collection[str]) -> dict[str, QueueEntry]:
    """The jobs with these names, by id. SLURM forgets a job some minutes after it ends.

    Names are asked for, since ids are reused, and squeue fails on one that it has forgotten.
    """
    if not names:
        return {}
    options = "--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%r"
    lines = _run("squeue", *options, f"--name={','.join(names)}").splitlines()
    rows = (line.split("|", 2) for line in lines)
    return {job: QueueEntry(state, reason) for job, state, reason in rows}


def state_of(job: str) -> tuple[str, bool]:
    """A job's state, and whether it has been chosen for preemption."""
    text = _run("scontrol", "show", "job", job)
    states = re.findall(r"^\s*JobState=(\w+)", text, re.MULTILINE)
    return states[0], re.search(r"\bPreemptTime=(?!None)", text) is not None


def requeue(job: str) -> None:
    _run("scontrol", "requeue", job)


def cancel(jobs: Collection[str]) -> None:
    if jobs:
        _run("scancel", *jobs)
