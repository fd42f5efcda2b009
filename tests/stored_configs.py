"""Runs of configs whose defaults have changed since 0.1, which stored them as fixtures.

In a checkout of that release: python -m tests.stored_configs ARCHIVE
"""

import contextlib
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

import cltoolkit as cl
from cltoolkit.experiment.build import build
from cltoolkit.experiment.config import load_config
from cltoolkit.launchers.processes import on_ranks
from tests import toys

SMALL = "model.hidden=[3]", "train.batch_size=4", "train.log_every=1", "loader.torch_threads=1"
PHOTOS = "benchmark.dataset=image-folder", "benchmark.root=photos", "benchmark.experiences=2"
PHOTOS += "benchmark.image_size=4", "seed=1", *SMALL
TOKEN = "made-up-token"
# Each has its ranks, and its overrides.
CONFIGS = {
    "flip-and-split": (1, *PHOTOS),
    "ignored-setting": (1, *PHOTOS, "benchmark.visits=3"),
    "secret": (1, *SMALL, "benchmark.dataset=tests.stored_configs:splits", "benchmark.take=1",
               "benchmark.experiences=3", f"benchmark.args.token={TOKEN}"),
    "own-parts": (1, *PHOTOS[:4], *SMALL[1:], "model.name=tests.stored_configs:net",
                  "model.freeze=['1']", "strategy.name=tests.stored_configs:Own",
                  "strategy.margin=2.0"),
    "sharded": (2, *PHOTOS, "train.parallel=fsdp"),
    "batchnorm": (2, *PHOTOS, "model.name=cnn"),
}  # fmt: skip


def splits(token):
    assert token == TOKEN
    return toys.images(), toys.images(5, seed=1)


def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 3), nn.Linear(3, 4))


class Own(cl.strategies.Strategy):
    def __init__(self, margin):
        self.margin = margin

    def loss(self, step):
        return self.margin * step.loss()


def _train(folder, words, stop):
    with contextlib.chdir(folder), contextlib.suppress(cl.Interrupted):
        trainer, benchmark = build(load_config(None, words))
        trainer._loggers = [toys.signal_at(3)] if stop else []
        return trainer.fit(benchmark)


def train(name, state, stop=False):
    """In the working folder, with the command that began the run."""
    ranks, *words = CONFIGS[name]
    work = partial(_train, Path.cwd(), [*words, f"output={name}/{state}"], stop)
    return work() if ranks == 1 else on_ranks(ranks, work)[0]


def store(path):
    with tarfile.open(path, "w:xz") as archive, tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch):
            for number, pixels in enumerate(np.random.default_rng(0).bytes(48) for _ in range(40)):
                image = np.roll(np.frombuffer(pixels, np.uint8), number).reshape(4, 4, 3)
                Path(f"photos/{number % 4}").mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(f"photos/{number % 4}/{number}.bmp")
            for name in CONFIGS:
                train(name, "stopped", stop=True)
                train(name, "finished")
        for name in "photos", *CONFIGS:
            archive.add(Path(scratch, name), name)


if __name__ == "__main__":
    store(sys.argv[1])
