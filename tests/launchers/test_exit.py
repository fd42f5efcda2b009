"""Ranks exit cleanly, also when gloo's threads are slow to get their turn."""

from pathlib import Path

import pytest

from tests.commands import TORCHRUN
from tests.launchers.experiment import ROOT, run

# From the first step on, gloo's threads run only while the main thread sleeps.
STARVED = """
import os, sys
from pathlib import Path
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

def starve(*_):
    cpus = sorted(os.sched_getaffinity(0))
    cpu = cpus[int(os.environ["RANK"]) % len(cpus)]
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {cpu})
        if "gloo" in (thread / "comm").read_text():
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(0.05)

register_optimizer_step_pre_hook(starve)
"""
FIT = """
import cltoolkit as cl
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(16, 3), torch.arange(16) % 2)
model = torch.nn.Linear(3, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
strategy = cl.strategies.Replay(4)
trainer = cl.Trainer(model, optimizer, strategy, batch_size=8, device="cpu", loader={"workers": 0})
trainer.fit(cl.benchmarks.class_incremental(data, data, 1))
"""
SCRIPTS = {
    "a trainer": FIT,
    "a trainer in the user's group": f"torch.distributed.init_process_group('gloo'){FIT}",
    "the plain example": (ROOT / "examples/plain_ddp.py").read_text(),
}


@pytest.mark.long  # it needs idle CPUs
@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("name", SCRIPTS)
def test_no_thread_of_gloo_aborts_the_exit(name):
    Path("train.py").write_text(f"{STARVED}{SCRIPTS[name]}\nprint('ended')")
    assert run(*TORCHRUN, "--nproc-per-node=2", "train.py", "--out", "run").count("ended") == 2
