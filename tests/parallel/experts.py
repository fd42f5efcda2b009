"""Models in which each row takes one expert, so that ranks use different weights."""

import torch
from torch import nn


class Routed(nn.Module):
    def __init__(self, calls_all=False, norm=False):
        super().__init__()
        self.calls_all = calls_all
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.norm = nn.BatchNorm1d(8) if norm else nn.Identity()

    def forward(self, x, route):
        out = x.clone()
        for number, expert in enumerate(self.experts):
            if (is_own := route == number).any() or self.calls_all:
                out[is_own] = out[is_own] + expert(x[is_own])
        return self.norm(out)


class Mixture(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.first = nn.Linear(64, 8)
        self.layers = layers
        self.head = nn.Linear(8, 6)

    def forward(self, x):
        route = (x.flatten(1)[:, 27] * 255).round().long() % 4
        x = self.first(x.flatten(1))
        for layer in self.layers.children():
            x = layer(x, route)
        return self.head(x)


def routed(**settings):
    """FSDP takes each of its layers for a block."""
    torch.manual_seed(0)
    return Mixture(nn.ModuleList(Routed(**settings) for _ in range(2)))


def with_experts_as_blocks(**settings):
    torch.manual_seed(0)
    return Mixture(nn.ModuleDict({"only": Routed(**settings)}))
