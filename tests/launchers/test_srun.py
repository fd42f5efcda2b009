"""srun with nothing between it and the program, and slurm/train.sbatch, on a real cluster."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import parts
from tests.launchers.experiment import ROOT, assert_same_weights, mark, results, run, until

pytestmark = [
    pytest.mark.xdist_group("slurm"),
    pytest.mark.usefixtures("cluster"),
    pytest.mark.timeout(900),
]
# It loads no torch, so that many tasks are cheap.
PLACE = """import json, os
from cltoolkit.base import ranks
place = ranks.place()
told = ranks.torchrun_variables(place) if place.is_rank else {}
os.write(1, json.dumps(told).encode() + b"\\n")
"""


def require_signals_to_tasks_only():
    is_usual = "proctrack/cgroup" in run("scontrol", "show", "config")
    parts.require(is_usual, "be root, so that slurm/sandbox can mount a freezer cgroup")


def places(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def test_the_test_cluster_signals_a_task_and_not_its_child():
    require_signals_to_tasks_only()
    Path("task.sh").write_text(
        "sleep 600 &\n"
        "trap 'signalled=yes' USR2\n"
        "scancel --signal=USR2 $SLURM_JOB_ID\n"
        'until [ -n "$signalled" ]; do sleep 0.1 & wait $!; done\n'
        "kill -KILL %1; wait %1; echo $?\n"
    )
    assert run("srun", "bash", "task.sh").strip() == "137"  # and not 140, of USR2


def test_each_step_of_a_job_has_its_own_layout_and_port_and_the_script_itself_is_alone():
    Path("place.py").write_text(PLACE)
    script = "python place.py; srun python place.py; srun -N1 -n2 python place.py"
    run("sbatch", "--wait", "--nodes=2", "--ntasks=3", "--output=out", "--wrap", script)
    alone, *tasks = places(Path("out").read_text())

    def layout(step):
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        return sorted("".join(task[name] for name in names) for task in step)

    assert alone == {}
    assert layout(tasks[:3]) == ["0302", "1312", "2301"] and layout(tasks[3:]) == ["0202", "1212"]
    meetings = [(task["MASTER_ADDR"], task["MASTER_PORT"]) for task in tasks]
    assert len(set(meetings[:3])) == len(set(meetings[3:])) == 1
    assert meetings[0][1] != meetings[3][1]


def test_python_in_an_interactive_shell_is_alone_and_srun_from_there_is_not():
    Path("place.py").write_text(PLACE)
    typed = "python place.py; srun --overlap python place.py; :"
    Path("shell.sh").write_text(f"if [ -t 0 ]; then {typed}; fi")
    terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
    output = run(sys.executable, "-c", terminal, "srun", "-n2", "--pty", "bash", "shell.sh")
    assert [task.get("WORLD_SIZE") for task in places(output)] == [None, "2", "2"], output


@pytest.mark.long
def test_srun_trains_as_one_group_for_which_one_task_speaks(unbroken):
    output = run("srun", "--nodes=2", "cltoolkit", "train", "config.toml")
    assert output.count("Run folder:") == 1 and "on 2 ranks" in output
    assert_same_weights("run", unbroken)


@pytest.mark.long
def test_a_job_fails_on_gpus_that_it_cannot_use():
    unusable = "env", "-u", "CLTOOLKIT_PRETEND_GPUS", "CUDA_VISIBLE_DEVICES=99"
    command = ["srun", "--gpus=1", *unusable, "cltoolkit", "train", "config.toml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "SLURM granted 1 GPU" in done.stderr
    assert not Path("run").exists()


@pytest.mark.long
def test_the_sbatch_script_saves_and_requeues_when_only_its_tasks_are_signalled(trouble, unbroken):
    require_signals_to_tasks_only()
    trouble((11, 0, "wait"))
    sizes = "--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1", "--cpus-per-task=1"
    job = run("sbatch", "--parsable", *sizes, ROOT / "slurm/train.sbatch", "config.toml").strip()
    until(mark("wait-11").exists)
    run("scancel", "--signal=USR2", job)
    until(lambda: any(Path("run/checkpoints").glob("*.pt")), patience=120)
    until(lambda: not run("squeue", "--noheader"))

    assert "Restarts=1" in run("scontrol", "show", "job", job)
    assert results()["world_size"] == 2 and results()["resumed_from_step"] >= 11
    assert_same_weights("run", unbroken)
