"""A workload's augmentation and normalisation, in torchvision's terms."""

from typing import Any

import torch
from torchvision.transforms import v2

from benchmarks.peers.workloads import Workload


def augmentation(workload: Workload) -> list[Any]:
    side, padding = workload.side, workload.padding
    crop = v2.RandomCrop(side, padding) if padding else v2.RandomResizedCrop(side)
    return [crop, v2.RandomHorizontalFlip()]


def normalisation(workload: Workload) -> list[Any]:
    to_float = v2.ToDtype(torch.float32, scale=True)
    return [to_float, v2.Normalize(workload.mean, workload.std, inplace=True)]


def whole(workload: Workload) -> v2.Compose:
    return v2.Compose([v2.ToImage(), *augmentation(workload), *normalisation(workload)])
