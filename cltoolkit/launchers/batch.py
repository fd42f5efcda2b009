"""Turns a profile into a submitit job or job array. Importing this loads submitit."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from cltoolkit.base.errors import InputError
from cltoolkit.launchers.profile import Profile
from cltoolkit.launchers.task import Task

_HOW_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_STOP_ON_ERROR = """trap 'echo "error: a set-up line failed: $BASH_COMMAND" >&2; exit 1' ERR"""


class Batch(submitit.SlurmExecutor):
    """The jobs of one sbatch call. `after` is a job that must succeed before they start."""

    def __init__(self, profile: Profile, folder: Path, name: str, after: str | None = None) -> None:
        super().__init__(folder)
        self.update_parameters(**_parameters(profile, after), job_name=name)

    @classmethod
    def affinity(cls) -> int:
        return 2  # a script can be printed on a machine without SLURM

    def script(self, count: int) -> str:
        """What `queue` gives to sbatch for `count` tasks."""
        array = copy.deepcopy(self)
        array.parameters["map_count"] = count if count > 1 else None
        return array._make_submission_file_text(self._submitit_command_str, "")

    def queue(self, tasks: Sequence[Task]) -> list[str]:
        """Queue a job for each task, and return their ids."""
        try:
            with _outside_any_job():
                return [job.job_id for job in self.submit_array(tasks)]
        except (FailedJobError, FailedSubmissionError) as error:
            raise InputError(
                f"SLURM refused the job. Check the cluster profile.\n{error}"
            ) from None


def _parameters(profile: Profile, after: str | None) -> dict[str, Any]:
    options = {"requeue": True, **profile.sbatch}
    if after is not None:
        own = [options["dependency"]] if "dependency" in options else []
        options["dependency"] = ",".join([*own, f"afterok:{after}"])
        options["kill-on-invalid-dep"] = "yes"  # or they would wait for ever on a failed job
    gpus = ":".join(filter(None, [profile.gpu_type, str(profile.gpus_per_node)]))
    return {
        **profile.model_dump(include={"partition", "account", "qos", "constraint", "nodes"}),
        "ntasks_per_node": profile.local_ranks,
        "cpus_per_task": profile.cpus_per_task,
        "gpus_per_node": gpus if profile.gpus_per_node else None,
        "mem": profile.memory_gb and f"{max(1, round(profile.memory_gb * 1024))}M",
        "time": profile.time_minutes,
        "signal_delay_s": profile.warning_seconds,
        "array_parallelism": profile.max_parallel or 2**31,
        "wckey": None,  # a site that enforces keys refuses submitit's
        "stderr_to_stdout": True,
        "additional_parameters": options,
        "setup": [_STOP_ON_ERROR, *profile.setup, "trap - ERR"] if profile.setup else None,
        "srun_args": [
            f"--cpus-per-task={profile.cpus_per_task}",  # from 22.05, srun may not inherit it
            "--kill-on-bad-exit=1",
            "--wait=0",  # whatever the site's WaitTime, rank 0 may outlast the others
            "--open-mode=append",
            "--export=ALL",
        ],
    }


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide the variables of a job that we submit from, which would override the profile."""
    kept = {name: os.environ[name] for name in _HOW_TO_REACH_SLURM if name in os.environ}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield
