"""Run folders that earlier releases wrote. They must go on opening, and are never rewritten."""

import json
import os
import pickle
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cltoolkit as cl
from cltoolkit.experiment.build import train
from cltoolkit.experiment.config import load_config
from tests import stored, toys
from tests.commands import in_process, run

FIXTURES = sorted(Path(__file__).parent.glob("fixtures/runs-v*"))
each_format = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
each_run = pytest.mark.parametrize(
    ("fixture", "name"),
    [
        pytest.param(fixture, name, id=f"{fixture.name}-{name}")
        for number, fixture in enumerate(FIXTURES, 1)
        for name in stored.RUNS
        if number >= stored.FIRST_FORMAT.get(name, 1)
    ],
)


def resume(fixture, name, folder):
    shutil.copytree(fixture / name, folder / name)
    return train(load_config(folder / name / "config.toml", [f"output={folder / name}"]))


def test_the_current_formats_have_a_fixture():
    from cltoolkit.base import run_files
    from cltoolkit.checkpointing import single

    (newest,) = (FIXTURES[-1] / "stopped/checkpoints").iterdir()
    assert torch.load(newest)["format"] == single.FORMAT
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


def unpacked(fixture, name, folder):
    with tarfile.open(fixture / "each.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith(f"{name}/")]
        archive.extractall(folder, members, filter="data")
    return folder / name / "stopped", folder / name / "finished"


@each_run
def test_each_stored_strategy_goes_on_to_its_releases_weights(fixture, name, tmp_path):
    stopped, finished = unpacked(fixture, name, tmp_path)
    saved = json.loads((finished / "results.json").read_text())
    (checkpoint,) = (stopped / "checkpoints").glob("step-*.pt")

    results = stored.RUNS[name](stopped)

    assert results.resumed_from_step == int(checkpoint.stem.removeprefix("step-"))
    assert toys.distance(*(torch.load(f / "model.pt") for f in (stopped, finished))) < 1e-5
    assert results.accuracy_matrix == saved["accuracy_matrix"]
    assert results.anytime_accuracy == saved["anytime_accuracy"]


def test_a_run_of_the_first_release_keeps_its_draws_through_further_stops(tmp_path):
    stopped, finished = unpacked(FIXTURES[0], "colour", tmp_path)
    assert stored.RUNS["colour"](stopped, stop=True) is None
    assert stored.RUNS["colour"](stopped).backend == "torch"
    assert toys.distance(*(torch.load(f / "model.pt") for f in (stopped, finished))) < 1e-5
    assert stored.RUNS["colour"](tmp_path / "new").backend == "packed"


@each_run
def test_each_finished_strategy_loads_and_trains_no_more(fixture, name, tmp_path):
    _, finished = unpacked(fixture, name, tmp_path)
    before = {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}
    saved = json.loads((finished / "results.json").read_text())

    assert stored.RUNS[name](finished).accuracy_matrix == saved["accuracy_matrix"]
    assert {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()} == before


@each_format
def test_a_job_that_was_queued_before_an_upgrade_runs_after_it(fixture, tmp_path):
    shutil.copytree(fixture / "stopped", tmp_path / "stopped")
    (tmp_path / "job").mkdir()
    program = "import sys, cltoolkit.launchers.task as task; task.run_locally(*sys.argv[1:])"
    run(sys.executable, "-c", program, fixture / "queued-local.pkl", os.getpid(), cwd=tmp_path)
    found, expected = tmp_path / "stopped/model.pt", fixture / "finished/model.pt"
    assert toys.distance(torch.load(found), torch.load(expected)) < 1e-4


@each_format
def test_a_queued_job_gets_the_defaults_of_newer_settings(fixture):
    task = pickle.loads((fixture / "queued-slurm.pkl").read_bytes())
    config = pickle.loads(task.work).args[0]
    assert config.model_dump() == load_config(fixture / "stopped/config.toml").model_dump() | {
        "output": "stopped"
    }
    assert task.profile.model_dump().keys() == type(task.profile).model_fields.keys()


@each_format
def test_pickled_images_open(fixture, tmp_path, monkeypatch):
    """A submitted function may hold them."""
    monkeypatch.chdir(tmp_path)
    pixels = np.arange(48, dtype=np.uint8).reshape(3, 4, 4)
    Path("photos").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"photos/{number}.png")
    for images in pickle.loads((fixture / "images.pkl").read_bytes()).values():
        (batch,) = cl.make_loader(images, 3, shuffle=False, workers=0)
        assert np.array_equal((batch.x[:, 0] * 255).round(), pixels)
        assert batch.y.tolist() == [0, 1, 2]


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    shutil.copytree(FIXTURES[-1] / "stopped", tmp_path / "newer/stopped")
    (path,) = (tmp_path / "newer/stopped/checkpoints").iterdir()
    torch.save(torch.load(path) | {"format": 99}, path)
    with pytest.raises(cl.InputError, match=r"format 99\. Upgrade"):
        resume(tmp_path / "newer", "stopped", tmp_path)
