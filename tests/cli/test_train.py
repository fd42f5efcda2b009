import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests import parts, toys
from tests.commands import CLTOOLKIT, TORCHRUN, in_process, run

ROOT = Path(__file__).parents[2]


def test_help_and_import_load_nothing_heavy():
    program = (
        "import sys, cltoolkit.cli\n"
        "cltoolkit.cli.app(['--help'], standalone_mode=False)\n"
        "print({'torch', 'numba', 'wandb', 'submitit', 'ffcv'} & set(sys.modules))"
    )
    printed = run(sys.executable, "-c", program)
    assert "train" in printed
    assert printed.endswith("set()\n")


@pytest.mark.long
def test_the_default_run_has_the_same_weights_on_one_two_and_three_ranks(tmp_path):
    alone = in_process("train", f"output={tmp_path / '1'}")
    run(*TORCHRUN, "--nproc-per-node=2", "-m", "cltoolkit", "train", f"output={tmp_path / '2'}")
    three = run(*CLTOOLKIT, "train", "output=3", "--nproc", 3, cwd=tmp_path)
    one, *others = (torch.load(tmp_path / f"{count}/model.pt") for count in (1, 2, 3))
    assert all(toys.distance(other, one) < 2e-3 for other in others)
    assert float(re.search(r"Final accuracy +([\d.]+)%", alone)[1]) > 60
    assert three.count("Final accuracy") == 1
    assert "on 3 ranks, with the packed backend" in three
    assert three.endswith(f"Run folder: {tmp_path / '3'}\n")
    assert "\x1b" not in three


DEADLY = """
import os, torch, cltoolkit

def kill(image):
    if torch.utils.data.get_worker_info():
        os.kill(os.getpid(), 9)
    return image

class Typo(cltoolkit.strategies.Strategy):
    def loss(self, step):
        return step.nope if os.environ["RANK"] == "1" else step.cross_entropy()
"""


def test_a_crash_on_one_rank_ends_with_that_ranks_error(tmp_path):
    (tmp_path / "deadly.py").write_text(DEADLY)
    printed = run(
        *CLTOOLKIT, "train", "strategy.name=deadly:Typo", "--nproc=2", status=1, cwd=tmp_path
    )
    assert printed.count("Traceback") == 1
    assert printed.splitlines()[-1].startswith("error: Rank 1 failed with AttributeError")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["strategy.bufer_size=1"], "Did you mean buffer_size?"),
        (["optimizer.lr=1e20", "--nproc=2"], "The loss turned NaN"),
        (["benchmark.transform=deadly:kill", "loader.workers=1"], "A loader worker has died"),
    ],
)
def test_a_mistake_is_one_error_with_no_traceback(tmp_path, words, message):
    (tmp_path / "deadly.py").write_text(DEADLY)
    printed = run(*CLTOOLKIT, "train", *words, status=1, cwd=tmp_path)
    assert printed.count("error: ") == printed.count(message) == 1
    assert "Traceback" not in printed


def test_a_terminal_shows_a_bar_and_ctrl_c_saves(tmp_path):
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*CLTOOLKIT, "train", "train.epochs=9999", f"output={tmp_path}"],
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100"},
    )
    try:
        shown = b""
        while b"images/s" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        while b"Saved at step" not in shown:
            shown += os.read(screen, 4096)
        assert process.wait() == 130
    finally:
        process.kill()
    assert "━".encode() in shown
    assert len(list(tmp_path.glob("checkpoints/*.pt"))) == 1


@pytest.mark.long
def test_a_run_killed_at_random_moments_ends_as_the_unbroken_run():
    printed = run(sys.executable, ROOT / "scripts/kill_stress.py", "--kills=4", "--cases=2")
    assert printed.count("differ from the unbroken run's: 0 of") == 2


RECORDER = """
import os, torch
from cltoolkit.strategies import Replay

class Recorded(Replay):
    seen = []

    def after_step(self, step):
        self.seen.append((step.x, step.y))
        torch.save(self.seen, f"{os.environ['BACKEND']}-{os.environ['RANK']}.pt")
"""


@pytest.mark.long
def test_resnet18_sees_the_same_jpeg_batches_on_two_ranks_with_each_backend(tmp_path):
    parts.require_ffcv()
    for number in range(24):
        (folder := tmp_path / "photos" / "abcd"[number % 4]).mkdir(parents=True, exist_ok=True)
        colours = np.random.default_rng(number).integers(0, 256, (5, 6, 3), np.uint8)
        Image.fromarray(colours).resize((180 + number, 150)).save(folder / f"{number}.jpg")
    (tmp_path / "recorder.py").write_text(RECORDER)
    (tmp_path / "each_backend.py").write_text(
        "import os, sys\n"
        "from cltoolkit.cli import app\n"
        "for name in ('packed', 'torch', 'ffcv'):\n"
        "    os.environ['BACKEND'] = name\n"
        "    words = [*sys.argv[1:], f'loader.backend={name}', f'output={name}']\n"
        "    app(words, standalone_mode=False)"
    )
    words = ["train", ROOT / "examples/photos.toml", "benchmark.root=photos", "train.epochs=1"]
    words += ["benchmark.image_size=16", "train.batch_size=6", "strategy.name=recorder:Recorded"]
    run(*TORCHRUN, "--nproc-per-node=2", "each_backend.py", *words, cwd=tmp_path)
    for rank in (0, 1):
        seen = torch.load(tmp_path / f"ffcv-{rank}.pt")  # it ran last, so it has all three's
        packed, by_torch, ffcv = (seen[start : start + 4] for start in (0, 4, 8))
        for (x, y), (same_x, same_y), (near_x, near_y) in zip(packed, by_torch, ffcv, strict=True):
            assert torch.equal(y, same_y) and torch.equal(y, near_y)
            assert torch.equal(x, same_x)
            assert (x - near_x).abs().mean((1, 2, 3)).max() < 0.04  # FFCV's decoder is coarser
    for name in ("packed", "torch", "ffcv"):
        results = json.loads((tmp_path / name / "results.json").read_text())
        assert (results["backend"], results["world_size"], results["steps"]) == (name, 2, 4)
