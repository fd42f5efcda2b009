"""The reference experiment for the peers, as one process: MODULE FOLDER OUTPUT [SETTINGS].

Without settings, it finds the best on the first two experiences, and writes those.
"""

import json
import sys
import tomllib
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.peers.tuning import likeliest, tune
from benchmarks.peers.workloads import Workload, read_fashion_mnist

CONFIG = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
EXPERIENCES = CONFIG["benchmark"]["experiences"]
NEW, REPLAYED = CONFIG["train"]["batch_size"], CONFIG["strategy"]["replay_batch_size"]
BUFFER = CONFIG["strategy"]["buffer_size"]
CLASSES = 10


class Data(NamedTuple):
    """Normalised images and labels of each experience."""

    train: list[tuple[torch.Tensor, torch.Tensor]]
    test: list[tuple[torch.Tensor, torch.Tensor]]


class Outcome(NamedTuple):
    train_seconds: float  # with the buffer's upkeep, and without evaluation
    steps: int
    final_accuracy: float


def learner(fused: bool) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(CONFIG["seed"])
    sizes = [28 * 28, *CONFIG["model"]["hidden"]]
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(nn.Flatten(), *layers, nn.Linear(sizes[-1], CLASSES))
    return model, torch.optim.SGD(model.parameters(), CONFIG["optimizer"]["lr"], fused=fused)


def _experiences(folder: str, split: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    x, y = map(torch.from_numpy, read_fashion_mnist(folder, split))
    small = Workload("S", folder, "")
    mean, std = 255 * small.mean[0], 255 * small.std[0]
    masks = (y * EXPERIENCES // CLASSES == number for number in range(EXPERIENCES))
    return [(x[mask].unsqueeze(1).float().sub_(mean).div_(std), y[mask]) for mask in masks]


def main(module: str, folder: str, output: str, settings: str | None = None) -> None:
    peer = import_module(module)
    data = Data(_experiences(folder, "train"), _experiences(folder, "t10k"))
    if settings is None:
        peer.train(data, 1, **likeliest(peer.TRAIN_OPTIONS))  # the first run is the slowest
        best, trials = tune(
            peer.TRAIN_OPTIONS,
            lambda tried: 1 / min(peer.train(data, 2, **tried).train_seconds for _ in range(2)),
        )
        found = {"settings": best, "trials": trials}
    else:
        found = peer.train(data, EXPERIENCES, **json.loads(settings))._asdict()
    Path(output).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
