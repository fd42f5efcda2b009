"""What the test cluster lacks: several clusters, a small MaxArraySize, and newer releases.

Stand-in commands note their calls, and print what SLURM's manual and source say that it prints.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

import cltoolkit as cl
from cltoolkit.launchers import status
from cltoolkit.launchers.cluster_check import check_cluster
from cltoolkit.launchers.records import RETURNED, Job, write_returned
from tests.launchers.experiment import ONE_NODE, ROOT, TWO_NODES, mark

STAND_IN = """#!/bin/sh
name=$(basename "$0")
echo "${SLURM_CLUSTERS:-local} $*" >>"$MARKS/$name.calls"
[ "$name" != sbatch ] || {
    id=$(wc -l <"$MARKS/sbatch.calls")
    cp "$1" "$MARKS/job-$id.sh"
    [ ! -e "$MARKS/refuse-$id" ] || exit 1
    echo "Submitted batch job $id"
}
[ "$name" != scancel ] || rm -f "$MARKS/squeue"
[ "$name" != scontrol ] || name=$2
[ ! -e "$MARKS/$name" ] || cat "$MARKS/$name"
"""


@pytest.fixture(autouse=True)
def stand_ins(project, tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in "sbatch", "squeue", "scancel", "scontrol", "srun":
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    Path("train.py").write_text("import os, signal; os.kill(os.getppid(), 15); signal.pause()")


def calls(command):
    path = mark(f"{command}.calls")
    return path.read_text().splitlines() if path.exists() else []


def asked(job, option):
    found = re.search(rf"#SBATCH --{option}=(.*)", mark(f"job-{job}.sh").read_text())
    return found and found[1]


def submit_sweep(count, **settings):
    sweep = {"n": range(count)}
    return cl.submit("train.py", "{output}{n}", output="run", sweep=sweep, **settings)


def test_a_job_is_followed_to_the_cluster_that_it_was_sent_to(monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "far")
    submission = submit_sweep(1, cluster=ONE_NODE)
    monkeypatch.setenv("SLURM_CLUSTERS", "other")
    mark("squeue").write_text("CLUSTER: far\n1|RUNNING|None\n")
    assert submission.status()[0].state == "running"
    submission.cancel()

    assert calls("scancel") == ["far 1"]
    assert {call.split()[0] for call in calls("sbatch") + calls("squeue")} == {"far"}
    monkeypatch.setenv("SLURM_CLUSTERS", "far,other")
    with pytest.raises(cl.InputError, match="Set it to one name"):
        submit_sweep(1, cluster=ONE_NODE)


@pytest.mark.parametrize(
    "limit", ["MaxArraySize            = 2", "MaxArraySize = 9\nParameters = a,max_array_tasks=2"]
)
def test_a_sweep_longer_than_an_array_is_split_and_keeps_its_cap(limit):
    mark("config").write_text(limit)
    submission = submit_sweep(5, cluster=ONE_NODE, max_parallel=1)
    assert submission.jobs == ["1_0", "1_1", "2_0", "2_1", "3"]
    assert [asked(job, "array") for job in (1, 2, 3)] == ["0-1%1", "0-1%1", None]
    assert [asked(job, "dependency") for job in (1, 2, 3)] == [None, "afterany:1", "afterany:2"]


def test_waiting_tells_once_of_a_run_that_finishes_and_then_leaves_the_queue(monkeypatch, caplog):
    submission = submit_sweep(2, cluster=ONE_NODE)
    write_returned(submission.runs[0] / RETURNED, None)
    mark("squeue").write_text("1_0|COMPLETING|None\n1_1|RUNNING|None\n")
    later_queues = iter(["1_1|RUNNING|None\n", ""])
    monkeypatch.setattr(status, "_pause", lambda _: mark("squeue").write_text(next(later_queues)))
    submission.wait()
    assert caplog.messages.count("n=0: finished.") == 1


def test_a_refused_array_takes_the_earlier_ones_out_of_the_queue():
    mark("config").write_text("MaxArraySize = 2")
    mark("refuse-2").touch()
    with pytest.raises(cl.InputError, match="SLURM refused"):
        submit_sweep(4, cluster=ONE_NODE)
    assert calls("scancel") == ["local 1_0 1_1"]


def test_doctor_asks_for_no_time_min_above_its_short_limit():
    mark("refuse-1").touch()
    with pytest.raises(cl.InputError, match="SLURM refused"):
        check_cluster(ROOT / "slurm/preemptible.toml")
    assert (asked(1, "time"), asked(1, "time-min")) == ("10", None)


@pytest.mark.parametrize(
    "entry",
    ["PENDING|JobHoldMaxRequeue", "REQUEUE_HOLD|launch failure limit exceeded requeued held"],
)
def test_a_job_that_slurm_holds_for_good_has_failed_and_is_replaced_by_the_next_submission(entry):
    submission = submit_sweep(2, cluster=ONE_NODE)
    write_returned(submission.runs[1] / RETURNED, None)
    mark("squeue").write_text(f"1_0|{entry}\n")
    held, _ = submission.wait()
    assert held.state == "failed" and "MaxBatchRequeue" in held.reason

    assert submit_sweep(2, cluster=ONE_NODE).jobs == ["2"]
    assert calls("scancel") == ["local 1_0"]


def start_rank(**place):
    """Start the last line of job 1's script, without its srun."""
    command = mark("job-1.sh").read_text().strip().rpartition("--export=ALL ")[2]
    alone = {"JOB_ID": 1, "NTASKS": 1, "JOB_NUM_NODES": 1, "NODEID": 0, "PROCID": 0, "LOCALID": 0}
    variables = {f"SLURM_{name}": str(value) for name, value in (alone | place).items()}
    variables["SUBMITIT_EXECUTOR"] = "slurm"
    return subprocess.Popen(command, shell=True, env=os.environ | variables)


def test_a_script_meets_on_rank_0s_node_at_a_port_that_linux_does_not_hand_out():
    Path("train.py").write_text(
        "import os, pathlib\n"
        "address = '{MASTER_ADDR} {MASTER_PORT}'.format_map(os.environ)\n"
        "pathlib.Path(os.environ['RANK']).write_text(address)"
    )
    submit_sweep(1, cluster=TWO_NODES)
    job = {"NTASKS": 2, "JOB_NUM_NODES": 2, "JOB_NODELIST": "127.0.0.1,127.0.0.2"}
    tasks = [start_rank(**job, NODEID=node, PROCID=1 - node) for node in (0, 1)]
    assert [task.wait() for task in tasks] == [0, 0]
    host, port = Path("0").read_text().split()
    assert host == "127.0.0.2" and 20000 <= int(port) < 32768
    assert Path("1").read_text() == Path("0").read_text()


def test_a_preempted_job_requeues_itself_also_where_slurm_would_and_would_count_it():
    mark("config").write_text("PreemptMode = REQUEUE\nSLURM_VERSION = 25.05.8\n")
    mark("job").write_text("JobId=1\n   JobState=RUNNING\n   PreemptTime=2025-01-01T00:00:00\n")
    submit_sweep(1, cluster=ONE_NODE)
    assert start_rank().wait() == 0
    assert calls("scontrol").count("local requeue 1") == 1
    assert Job(Path("run/jobs/001"), "1").result(0).state == "stopped"


def test_a_finished_run_is_finished_and_runs_no_more_though_slurm_has_queued_it_again():
    submission = submit_sweep(1, cluster=ONE_NODE)
    write_returned(submission.runs[0] / "returned.pkl", None)
    mark("squeue").write_text("1|PENDING|BeginTime\n")
    assert start_rank().wait() == 0
    assert [(run.state, run.restarts) for run in submission.wait()] == [("finished", 0)]
    assert not list(Path("run/jobs/001").glob("*.started"))
