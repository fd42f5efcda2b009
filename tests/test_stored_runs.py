"""Run folders that earlier releases wrote. They must go on opening, and are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import cltoolkit as cl
from cltoolkit.experiment.build import train
from cltoolkit.experiment.config import load_config
from tests import toys
from tests.commands import in_process

FIXTURES = sorted(Path(__file__).parent.glob("fixtures/runs-v*"))
each_format = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)


def resume(fixture, name, folder):
    shutil.copytree(fixture / name, folder / name)
    return train(load_config(folder / name / "config.toml", [f"output={folder / name}"]))


def test_the_current_formats_have_a_fixture():
    from cltoolkit.base import run_files
    from cltoolkit.training import checkpoints

    (newest,) = (FIXTURES[-1] / "stopped/checkpoints").iterdir()
    assert torch.load(newest)["format"] == checkpoints.FORMAT
    assert run_files.read_json(FIXTURES[-1] / "stopped/run.json")["format"] == run_files.FORMAT


@each_format
def test_a_stopped_run_goes_on_to_the_weights_that_its_release_reached(fixture, tmp_path):
    assert resume(fixture, "stopped", tmp_path).resumed_from_step == 13
    found, expected = tmp_path / "stopped/model.pt", fixture / "finished/model.pt"
    assert toys.distance(torch.load(found), torch.load(expected)) < 1e-4


@each_format
def test_a_finished_run_loads_and_is_reported(fixture, tmp_path):
    saved = json.loads((fixture / "finished/results.json").read_text())
    assert resume(fixture, "finished", tmp_path).accuracy_matrix == saved["accuracy_matrix"]
    assert f"{100 * saved['final_accuracy']:.2f}" in in_process("report", tmp_path / "finished")


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    shutil.copytree(FIXTURES[-1] / "stopped", tmp_path / "newer/stopped")
    (path,) = (tmp_path / "newer/stopped/checkpoints").iterdir()
    torch.save(torch.load(path) | {"format": 99}, path)
    with pytest.raises(cl.InputError, match=r"format 99\. Upgrade"):
        resume(tmp_path / "newer", "stopped", tmp_path)
