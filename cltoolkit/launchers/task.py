"""One rank of a job: joins the others, does the work, and says how the attempt ended.

While a trainer runs it has the stop signals, saves, and raises `Interrupted`. At any other time
there is nothing to save, so a signal ends the rank at once, unless the user's function listens for
it. A script is a child process, to which the rank passes the signals on.
"""

import faulthandler
import os
import pickle
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cltoolkit.base import files
from cltoolkit.base.console import log
from cltoolkit.base.errors import Interrupted, is_echo
from cltoolkit.base.parent import end_with
from cltoolkit.base.startup import heavy_imports
from cltoolkit.launchers import child, meeting, records
from cltoolkit.launchers.attempt import Attempt, exit_now, handle_signals
from cltoolkit.launchers.profile import Profile
from cltoolkit.launchers.records import Job
from cltoolkit.launchers.scripts import Script
from cltoolkit.launchers.snapshot import Snapshot


@dataclass(frozen=True)
class Task:
    """What each rank of a job is given."""

    work: bytes  # a pickled function. It may need the snapshot, so it is loaded after that.
    result: Path | None  # where to keep what it returns
    device: str
    folder: Path  # of the submission
    snapshot: Snapshot
    profile: Profile | None  # None on the submitting machine
    script: Script | None = None  # in place of `work`

    def __call__(self) -> None:
        """Run as a task of a SLURM job."""
        import submitit

        place = submitit.JobEnvironment()
        os.environ.update(
            RANK=str(place.global_rank),
            WORLD_SIZE=str(place.num_tasks),
            LOCAL_RANK=str(place.local_rank),
            LOCAL_WORLD_SIZE=str(place.num_tasks // place.num_nodes),
        )
        restart = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        _run(self, Job(self.folder, place.job_id), restart, place.hostnames[place.node])


def run_locally(path: str, submitter: str) -> None:
    """Run the task that is pickled at `path`, in a group of one. It stops with its submitter."""
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    task = pickle.loads(Path(path).read_bytes())
    job = Job(task.folder, Path(path).stem)
    with files.locked(job.lock):
        end_with(int(submitter), signal.SIGTERM)
        _run(task, job, 0, None)


def _run(task: Task, job: Job, restart: int, host: str | None) -> None:
    """`host` is this rank's node in a SLURM job."""
    if task.result is not None and task.result.exists():  # SLURM requeued it as it finished
        exit_now(0)
    faulthandler.enable()
    attempt = Attempt(job, restart, task.profile)
    try:
        attempt.begin()
        if host is not None:
            os.environ.update(meeting.agree(job, restart, host))
        if task.profile is not None and task.profile.cache_dir is not None:
            os.environ["CLTOOLKIT_CACHE"] = task.profile.cache_dir
        if task.result is not None and attempt.rank == 0:
            _warn_of_edits(task.snapshot)
        if task.script is None:
            returned = _call(task, attempt)
        else:
            returned = None
            attempt.leave_together(child.run(task.script, task.snapshot, attempt))
        if task.result is not None and attempt.rank == 0:
            records.write_returned(task.result, returned)
    except Interrupted as stop:
        attempt.leave_stopped(stop.signal)
    except (Exception, SystemExit) as error:
        handle_signals(signal.SIG_IGN)
        number = attempt.signals.first()
        is_leaving = isinstance(error, SystemExit) or is_echo(error)
        if number and is_leaving and task.result is not None:
            attempt.leave_together(number)
        attempt.fail(error)


def _warn_of_edits(snapshot: Snapshot) -> None:
    if edited := ", ".join(map(str, snapshot.edited_configs())):
        log.warning(
            f"Edited since this job was submitted: {edited}. Arguments and paths from __file__ "
            "lead to the copies, but a path from the working folder leads to the edited file."
        )


def _call(task: Task, attempt: Attempt) -> Any:
    """What the work returns, once it has finished on every rank."""
    task.snapshot.activate()
    with heavy_imports():
        from cltoolkit import distributed
        from cltoolkit.recording import preemption, watchdog

    work: Callable[[], Any] = pickle.loads(task.work)
    watchdog.on_stall.append(attempt.stall)
    distributed.start(task.device)
    returned = work()
    # A function that has had a stop signal may have saved and returned early.
    number = preemption.announced() or attempt.signals.first()
    if number and task.result is not None and not preemption.is_unheard():
        attempt.leave_together(number)
    distributed.gather(None)  # the run has finished only if every rank has
    handle_signals(signal.SIG_IGN)
    return returned
