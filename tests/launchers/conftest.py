import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from cltoolkit.experiment import build
from cltoolkit.experiment.config import load_config
from cltoolkit.launchers.processes import on_ranks
from tests import parts
from tests.launchers.experiment import AWKWARD, ROOT, run, until, write_experiment

SLURM_REMEDY = "apt-get install slurmctld slurmd slurm-client munge iproute2"


@pytest.fixture(scope="session")
def sandbox():
    """The slurm.conf of a real two-node cluster on loopback."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    programs = "munged", "slurmctld", "slurmd", "sbatch", "ss"
    parts.require(all(shutil.which(name, path=path) for name in programs), SLURM_REMEDY)
    with tempfile.TemporaryDirectory(prefix="slurm") as folder:  # short, for its sockets
        run(ROOT / "slurm/sandbox", "start", folder)
        yield f"{folder}/slurm.conf"
        run(ROOT / "slurm/sandbox", "stop", folder)


@pytest.fixture
def cluster(sandbox, project, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", sandbox)
    yield
    subprocess.run(["scancel", "--me"], check=True)
    until(lambda: not run("squeue", "--noheader"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with config.toml in it. Its name would trip a careless shell script."""
    folder = tmp_path / AWKWARD
    folder.mkdir()
    write_experiment(folder)
    (tmp_path / "marks").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MARKS", str(tmp_path / "marks"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def trouble(monkeypatch):
    """Call it with (step, rank, action) tuples, before starting a run."""
    return lambda *events: monkeypatch.setenv("TROUBLE", json.dumps(events))


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The weights of the experiment on two ranks that nothing disturbs."""
    folder = tmp_path_factory.mktemp("unbroken")
    config, output = write_experiment(folder), folder / "run"
    on_ranks(2, lambda: build.train(load_config(config, [f"output={output}"])))
    return torch.load(output / "model.pt")
