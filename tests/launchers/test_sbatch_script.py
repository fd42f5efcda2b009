"""slurm/train.sbatch where SLURM signals only the task, with stand-ins for its commands."""

import os
import signal
import subprocess

import pytest

from tests.launchers.experiment import ROOT, until

STAND_INS = {
    "srun": 'while [[ $1 == -* ]]; do shift; done; echo $$ >task; exec "$@"',
    "python": """trap 'sleep 0.2; touch saved; exit 143' TERM
trap 'touch saved; exit 138' USR1
trap 'touch saved; exit 140' USR2
touch training; while sleep 0.05; do :; done""",
    "scontrol": """case "$1 $2" in
    "show job") echo JobState=RUNNING PreemptTime=2026-01-01T00:00:00 ;;
    requeue*) [ -e saved ] && touch requeued ;;
esac""",
}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_in_its_grace_time_or_at_either_warning_a_job_saves_and_then_requeues(number, tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    # As on 23.02.3, there is no SLURM_NTASKS.
    job = {"JOB_ID": "7", "PROCID": "0", "CPUS_PER_TASK": "1"}
    environment = {f"SLURM_{name}": value for name, value in job.items()}
    environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    command = ["bash", ROOT / "slurm/train.sbatch"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as script:
        until(lambda: (tmp_path / "training").exists() or script.poll() is not None)
        os.kill(int((tmp_path / "task").read_text()), number)

    assert script.returncode == 0 and (tmp_path / "saved").exists()
    assert (tmp_path / "requeued").exists()
