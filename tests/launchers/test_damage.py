"""Output folders that were damaged or moved."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import cltoolkit as cl
from cltoolkit.experiment.config import load_config
from cltoolkit.launchers import records, status, sweeps
from cltoolkit.launchers.records import AttemptResult, Job, JobRecord
from cltoolkit.launchers.submission import Submission
from tests.commands import in_process
from tests.launchers.experiment import ROOT

pytestmark = pytest.mark.usefixtures("project")
FIXTURE = ROOT / "tests/fixtures/runs-v1"
STATES = {"done": "finished", "failed": "failed", "function": "finished"}
DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "torn": lambda data: data[:20] + b"\xff\0\0\0" + data[24:],
    "other JSON": lambda data: b"[1]\n",
}
each_damage = pytest.mark.parametrize("damage", DAMAGES)


@pytest.fixture
def sweep(project):
    folder = project / "sweep"
    home = folder / "jobs/001"
    home.mkdir(parents=True)
    shutil.copytree(FIXTURE / "finished", folder / "done")
    shutil.copytree(FIXTURE / "stopped", folder / "failed")
    (folder / "function").mkdir()
    sweeps.add_runs(folder, {name: [] for name in STATES})
    written = {
        folder / name: JobRecord(
            name, None, "../jobs/001", None, None if name == "function" else {}
        )
        for name in STATES
    }
    records.write_records(home, written)
    records.write_returned(folder / "function/returned.pkl", b"x" * 99)
    Job(home, "failed").write_result(0, AttemptResult("failed", "KeyError"))
    Job(home, "failed").log().write_text("KeyError")
    return folder


def spoil(path, damage):
    path.write_bytes(DAMAGES[damage](path.read_bytes()))


def states(folder):
    return {run.folder.name: run.state for run in status.statuses(status.runs_in(folder))}


@each_damage
@pytest.mark.parametrize(
    "name",
    [
        *("sweep.json", "failed/job.json", "function/job.json", "jobs/001/records.json"),
        *("jobs/001/failed_attempt_0.ended", "done/run.json", "done/metrics.jsonl"),
    ],
)
def test_what_a_damaged_file_held_is_told_from_the_others(sweep, name, damage):
    spoil(sweep / name, damage)
    assert states(sweep) == STATES
    assert "KeyError" in in_process("status", sweep)
    assert in_process("cancel", sweep) == "No job is queued or running.\n"


@each_damage
def test_a_record_that_is_damaged_in_both_places_is_named_and_not_submitted_over(sweep, damage):
    spoil(sweep / "failed/job.json", damage)
    spoil(sweep / "jobs/001/records.json", damage)
    assert states(sweep) == STATES | {"failed": "unknown"}
    assert "failed/job.json is damaged" in in_process("status", sweep)
    with pytest.raises(cl.InputError, match=r"job\.json is damaged.*remove it"):
        cl.submit(lambda output: 0, output=sweep / "failed")


@each_damage
def test_damaged_results_are_named(sweep, damage):
    spoil(sweep / "done/results.json", damage)
    spoil(sweep / "function/returned.pkl", damage)
    assert states(sweep) == STATES | {"done": "failed"}
    assert "results.json is damaged" in in_process("status", sweep)
    with pytest.raises(cl.InputError, match=r"returned\.pkl is damaged"):
        Submission(sweep, [sweep / "function"]).results()


def test_files_of_the_release_are_read_and_those_of_a_later_one_are_not_replaced(sweep):
    (sweep / "function/returned.pkl").write_bytes(pickle.dumps(7))
    old = {"job": "1", "name": None, "submission": "../jobs/001", "pack_job": None}
    (sweep / "function/job.json").write_text(json.dumps({"format": 1, **old, "settings": None}))
    assert Submission(sweep, [sweep / "function"]).results() == [7]
    (sweep / "sweep.json").write_text('{"format": 99}')
    with pytest.raises(cl.InputError, match="Upgrade"):
        sweeps.add_runs(sweep, {})


def test_status_follows_a_moved_sweep_and_a_run_that_was_moved_out_of_it(sweep):
    moved = sweep.rename(sweep.with_name("moved"))
    assert states(moved) == STATES
    assert status.statuses([moved / "failed"])[0].log == moved / "jobs/001/failed_0_log.out"
    (moved / "failed").rename("alone")
    [alone] = status.statuses(status.runs_in("alone"))
    assert (alone.state, alone.reason, alone.step) == ("stopped", None, 13)


def test_a_moved_run_goes_on_where_it_lies_from_its_own_config(project):
    shutil.copytree(FIXTURE / "stopped", "moved")
    assert cl.submit("moved/config.toml", dry_run=True).folder == project / "moved"
    in_process("train", "moved/config.toml")
    assert json.loads(Path("moved/results.json").read_text())["resumed_from_step"] == 13
    assert load_config("moved/config.toml", ["output=other"]).output == "other"
    assert load_config("config.toml").output == "run"


@pytest.mark.parametrize("value", ["[" * 3000 + "]" * 3000, "{a=" * 40 + "1" + "}" * 40])
def test_a_deeply_nested_value_is_refused(value):
    Path("deep.toml").write_text(f"[model.args]\nx = {value}")
    long_key = "a." * 3000 + "a=1"
    for words in ("deep.toml", []), (None, [f"model.args.x={value}"]), (None, [long_key]):
        with pytest.raises(cl.InputError, match="more than 32 deep"):
            load_config(*words)
