"""A case's data, model, optimizer and scheduler, in plain PyTorch. The oracle shares these."""

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torchvision.transforms import v2

CLASSES = 6
FEATURES = 8
CLASS_ORDER = [3, 0, 5, 1, 4, 2]  # of the renumbered scenario
SIDE = 8


def samples(split, change="nothing"):
    """uint8 [samples, 8, 8] and labels, sorted by class as a folder lists them."""
    each = {"train": 9, "test": 4}[split]
    labels = np.arange(CLASSES).repeat(each)
    patterns = np.random.default_rng(99).integers(0, 160, (CLASSES, SIDE, SIDE))
    noise = np.random.default_rng(each).integers(0, 96, (len(labels), SIDE, SIDE))
    pixels = (patterns[labels] + noise).astype(np.uint8)
    if split == "train" and change == "pixels":
        pixels[12] = 255 - pixels[12]
    if split == "train" and change == "labels":
        labels[each - 1] = 1
    return pixels, labels


def upside_down(image):
    return image.flip(-2)


def steps_of(name):
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return {
        "none": floats,
        "normalise": [*floats, v2.Normalize([0.4], [0.5])],
        "always flip": [v2.RandomVerticalFlip(p=1), *floats],
        "quarter turn": [v2.RandomRotation((90, 90)), *floats],
        "function": [*floats, upside_down],
        "augment": [v2.RandomCrop(SIDE, padding=1), v2.RandomHorizontalFlip(), *floats],
    }[name]


class Exact(nn.Module):
    """Every transform here gives multiples of 1/255. This takes float32's rounding off them."""

    def forward(self, x):
        return (x.double() * 255).round() / 255


class Experts(nn.Module):
    """A pixel chooses each row's expert. An expert that no row of a batch takes is not called."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(SIDE**2, FEATURES)
        self.weights = nn.ParameterList(torch.randn(FEATURES, FEATURES) / 4 for _ in range(4))

    def forward(self, x):
        route = (x[:, 27] * 255).round().long() % len(self.weights)
        hidden = self.first(x).tanh()
        result = hidden.clone()
        for number, weight in enumerate(self.weights):
            if (is_own := route == number).any():
                result[is_own] = (hidden[is_own] @ weight).tanh()
        return result


class AsFloat32(nn.Module):
    def forward(self, x):
        return x.float()


def backbone(name):
    def dense(*between):
        return [nn.Flatten(), nn.Linear(SIDE**2, FEATURES, bias=not between), *between, nn.Tanh()]

    if name == "batchnorm":
        layers = [nn.Conv2d(1, 2, 3, stride=3, bias=False), nn.BatchNorm2d(2), nn.Tanh()]
        layers += [nn.Flatten()]
    elif name == "batchnorm1d":
        layers = dense(nn.Unflatten(1, (4, 2)), nn.BatchNorm1d(4), nn.Flatten())
    elif name == "dropout":
        layers = dense(nn.Dropout(0.25))
    elif name == "tied":
        first, second = (nn.Linear(FEATURES, FEATURES) for _ in range(2))
        second.weight = first.weight
        layers = [*dense(), first, nn.Tanh(), second]
    elif name == "experts":
        layers = [nn.Flatten(), Experts()]
    else:
        layers = [*dense(), AsFloat32()] if name == "frozen" else dense()
    return nn.Sequential(Exact(), *layers)


def optimizer_of(case, named_weights):
    rate = 0.06 if case.change == "rate" else 0.05
    named = list(named_weights)
    weights = [weight for _, weight in named]
    if case.optimizer == "adamw":  # with a small eps, it would magnify rounding in zero gradients
        return torch.optim.AdamW(weights, rate / 10, eps=1e-3)
    if case.optimizer == "momentum":
        return torch.optim.SGD(weights, rate, momentum=0.5, weight_decay=0.01)
    if case.optimizer == "two groups":
        head = [weight for name, weight in named if name.startswith("head")]
        rest = [weight for name, weight in named if not name.startswith("head")]
        return torch.optim.SGD([{"params": head}, {"params": rest, "lr": 0.02}], rate, 0.5)
    return torch.optim.SGD(weights, rate)


def scheduler_of(case, own_optimizer):
    return {
        "none": None,
        "each step": lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps),
        "each epoch": lambda optimizer, epochs: lr_scheduler.StepLR(optimizer, 1, 0.5),
        "from the closure": lambda _, steps: lr_scheduler.LinearLR(own_optimizer, 0.2, 1, steps),
        "plateau": lambda optimizer, epochs: lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=0.2
        ),
    }[case.scheduler]
