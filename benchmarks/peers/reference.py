"""An experiment for the peers, as one process: NAME MODULE FOLDER OUTPUT [SETTINGS].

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
CONVOLUTIONAL = tomllib.loads(Path(__file__).with_name("convolutional.toml").read_text())
EXPERIENCES = CONFIG["benchmark"]["experiences"]
NEW, REPLAYED = CONFIG["train"]["batch_size"], CONFIG["strategy"]["replay_batch_size"]
BUFFER = CONFIG["strategy"]["buffer_size"]
CLASSES = 10


class Data(NamedTuple):
    """Images and labels of each experience. They are normalised, but for those to augment."""

    train: list[tuple[torch.Tensor, torch.Tensor]]
    test: list[tuple[torch.Tensor, torch.Tensor]]
    is_convolutional: bool  # then the training images are uint8


class Outcome(NamedTuple):
    train_seconds: float  # with the buffer's upkeep, and without evaluation
    steps: int
    final_accuracy: float


def learner(data: Data, fused: bool) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(CONFIG["seed"])
    model = _cnn() if data.is_convolutional else _mlp()
    return model, torch.optim.SGD(model.parameters(), CONFIG["optimizer"]["lr"], fused=fused)


def _mlp() -> nn.Module:
    sizes = [28 * 28, *CONFIG["model"]["hidden"]]
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(sizes[-1], CLASSES))


def _cnn() -> nn.Module:
    widths = [1, *CONVOLUTIONAL["model"]["hidden"]]
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(widths[-1] * 7 * 7, CLASSES))


def read_experiences(folder: str, split: str, raw: bool) -> list[tuple[torch.Tensor, torch.Tensor]]:
    x, y = map(torch.from_numpy, read_fashion_mnist(folder, split))
    small = Workload("S", folder, "")
    if not raw:
        x = x.unsqueeze(1).float().sub_(255 * small.mean[0]).div_(255 * small.std[0])
    masks = (y * EXPERIENCES // CLASSES == number for number in range(EXPERIENCES))
    return [(x[mask], y[mask]) for mask in masks]


def main(name: str, module: str, folder: str, output: str, settings: str | None = None) -> None:
    peer = import_module(module)
    is_convolutional = name == "convolutional"
    train = read_experiences(folder, "train", raw=is_convolutional)
    data = Data(train, read_experiences(folder, "t10k", raw=False), is_convolutional)
    if settings is None:
        if is_convolutional:  # it is slow, so it is tuned on a part
            data = data._replace(train=[(x[:2000], y[:2000]) for x, y in train])
        peer.train(data, 1, **likeliest(peer.TRAIN_OPTIONS))  # the first run is the slowest
        best, trials = tune(
            peer.TRAIN_OPTIONS,
            lambda tried: 1 / min(peer.train(data, 2, **tried).train_seconds for _ in range(2)),
        )
        found = {"settings": best, "trials": trials}
    else:
        experiences = CONVOLUTIONAL["benchmark"]["take"] if is_convolutional else EXPERIENCES
        found = peer.train(data, experiences, **json.loads(settings))._asdict()
    Path(output).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
