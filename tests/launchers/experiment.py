"""The small experiment that the launchers' tests run, and ways to watch it."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import tomli_w
import torch

ROOT = Path(__file__).parents[2]
AWKWARD = 'it\'s a "$HOME" `id` #1'
CONFIG = {
    "output": "run",
    "benchmark": {"take": 2},
    "model": {"name": "cnn", "hidden": [4], "dropout": 0.25},
    "strategy": {"name": "troubled:Troubled", "buffer_size": 100},
    "train": {"batch_size": 128, "augment": ["crop", "flip"], "log_every": 2},
    "loader": {"backend": "torch", "torch_threads": 1},
}
STEPS = 16  # 8 in each experience
TWO_NODES = {"partition": "low", "nodes": 2, "cpus_per_task": 1, "time_minutes": 30}
ONE_NODE = TWO_NODES | {"nodes": 1}


def write_experiment(folder):
    shutil.copy(Path(__file__).with_name("troubled.py"), folder)
    return write_toml(folder / "config.toml", CONFIG)


def write_toml(path, values):
    Path(path).write_text(tomli_w.dumps(values))
    return path


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cltoolkit(*arguments):
    command = [sys.executable, "-m", "cltoolkit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def until(condition, patience=280):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, f"waited {patience} s in vain"
        time.sleep(0.1)


def mark(name):
    return Path(os.environ["MARKS"], name)


def loaders():
    """The DataLoaders that each rank had during its first step, by host and then rank."""
    return [json.loads(path.read_text()) for path in sorted(mark("").glob("loader-*"))]


def tuned_loader(workers):
    found = {"workers": workers, "processes": workers, "persistent_workers": True}
    return [found | {"pin_memory": torch.cuda.is_available()}]


def results(folder="run"):
    return json.loads(Path(folder, "results.json").read_text())


def assert_same_weights(folder, expected):
    weights = torch.load(Path(folder, "model.pt"))
    assert any("running_mean" in name for name in weights)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def forget_job(folder):
    """Make the run's job one that squeue does not list, as it is minutes after it has ended."""
    path = Path(folder, "job.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"name": "forgotten"}))
