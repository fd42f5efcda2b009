"""The reference experiment as a bare PyTorch loop over ready tensors."""

from collections.abc import Iterator
from time import perf_counter

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.peers import reference
from benchmarks.peers.reference import BUFFER, NEW, REPLAYED
from benchmarks.peers.workloads import CPUS

TRAIN_OPTIONS = {"threads": sorted({1, CPUS // 2 or 1, CPUS}, reverse=True), "fused": [True, False]}


def train(data: reference.Data, experiences: int, threads: int, fused: bool) -> reference.Outcome:
    torch.set_num_threads(threads)
    model, optimizer = reference.learner(data, fused)
    steps = stepping(data, experiences, model, optimizer)
    start = perf_counter()
    count = sum(1 for _ in steps)
    seconds = perf_counter() - start
    with torch.no_grad():
        scores = [(model(x).argmax(1) == y).float().mean() for x, y in data.test[:experiences]]
    return reference.Outcome(seconds, count, torch.stack(scores).mean().item())


def stepping(
    data: reference.Data, experiences: int, model: nn.Module, optimizer: torch.optim.Optimizer
) -> Iterator[None]:
    """Return an iterator that takes one step at a time."""
    x, y = (torch.cat(column) for column in zip(*data.train, strict=True))
    parts = torch.arange(len(y)).split([len(labels) for _, labels in data.train])

    def steps() -> Iterator[None]:
        kept: list[torch.Tensor] = []  # the buffer's rows of each class
        for rows in parts[:experiences]:
            rows = rows[torch.randperm(len(rows))]
            batches = list(rows.split(NEW))
            if kept:
                buffer = torch.cat(kept)
                passes = len(batches) * REPLAYED // len(buffer) + 1
                replayed = buffer[torch.cat([torch.randperm(len(buffer)) for _ in range(passes)])]
                pairs = zip(batches, replayed.split(REPLAYED), strict=False)
                batches = [torch.cat(pair) for pair in pairs]
            for batch in batches:
                optimizer.zero_grad()
                cross_entropy(model(x.index_select(0, batch)), y.index_select(0, batch)).backward()
                optimizer.step()
                yield
            kept += [rows[y[rows] == label] for label in y[rows].unique()]
            kept = [of_class[: BUFFER // len(kept)] for of_class in kept]

    return steps()
