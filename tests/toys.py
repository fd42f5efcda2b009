"""Small data and small runs."""

import os
import signal

import numpy as np
import torch
from torchvision.transforms import v2

import cltoolkit as cl

SHAPE = (1, 8, 8)
AUGMENT = v2.Compose(
    [v2.RandomCrop(8, padding=1), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
)


def arrays(per_class=20, classes=6, seed=0):
    """Each class is one pattern plus noise."""
    patterns = np.random.default_rng(99).integers(0, 160, (classes, *SHAPE[1:]))
    labels = np.arange(per_class * classes) % classes
    noise = np.random.default_rng(seed).integers(0, 96, (len(labels), *SHAPE[1:]))
    return (patterns[labels] + noise).astype(np.uint8), labels


def images(per_class=20, classes=6, seed=0):
    return cl.data.from_arrays(*arrays(per_class, classes, seed))


def benchmark(transform=AUGMENT, **settings):
    return cl.benchmarks.class_incremental(images(), images(5, seed=1), 3, transform, **settings)


def mlp(classes=6, tasks=None):
    torch.manual_seed(0)
    return cl.models.mlp(SHAPE, classes, tasks, hidden=[16])


def cnn():
    """It has BatchNorm and dropout."""
    torch.manual_seed(0)
    return cl.models.cnn(SHAPE, 6, hidden=[4], dropout=0.2)


def vit():
    """Two blocks with random weights."""
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    model = cl.models.from_timm("vit_tiny_patch16_224", SHAPE, pretrained=False, **sizes)
    for weight in model.backbone.parameters():  # timm's are so small that attention would be even
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.3)
    return model


def trainer(strategy=None, model=None, optimizer=torch.optim.SGD, lr=0.05, **settings):
    model = mlp() if model is None else model
    strategy = cl.strategies.Replay(12) if strategy is None else strategy
    settings = {"batch_size": 8, "device": "cpu", "loader": {"torch_threads": 1}} | settings
    return cl.Trainer(model, optimizer(model.parameters(), lr=lr), strategy, **settings)


def weights(trainer, stream=None):
    trainer.fit(benchmark() if stream is None else stream)
    return {name: value.cpu() for name, value in trainer.model.state_dict().items()}


def distance(first, second):
    """Between two state dicts, relative to the second."""
    first, second = (torch.cat([v.flatten().double() for v in s.values()]) for s in (first, second))
    return ((first - second).norm() / second.norm()).item()


class Watch(cl.strategies.Strategy):
    """Added to a strategy, it calls `function(step)` after each step."""

    def __init__(self, function):
        self.function = function

    def after_step(self, step):
        self.function(step)


def signal_at(step, number=signal.SIGTERM):
    """A logger that signals rank 0. It needs log_every=1."""

    def log(row):
        if row["step"] == step and "train/loss" in row:
            os.kill(os.getpid(), number)

    return log
