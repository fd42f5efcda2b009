"""A plain PyTorch loop. It imports nothing of cltoolkit, and is told only what `Notes` notes."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tests.generated import ingredients
from tests.generated.ingredients import CLASS_ORDER


def tensors(case, split):
    """x, y, and the experience to which each sample's class belongs."""
    pixels, labels = ingredients.samples(split)
    x = torch.from_numpy(pixels)[:, None].double() / 255
    x = {
        "none": x,
        "normalise": (x - 0.4) / 0.5,
        "always flip": x.flip(-2),
        "quarter turn": x.rot90(1, (-2, -1)),
        "function": x.flip(-2),
    }[case.transform]
    y = torch.from_numpy(
        np.argsort(CLASS_ORDER)[labels] if case.scenario == "renumbered" else labels
    )
    return x, y % 2 if case.scenario == "tasks" else y, y // 2


class Model(nn.Module):
    def __init__(self, case, head):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = ingredients.backbone(case.model).double()
        self.backbone.requires_grad_(case.model != "frozen")
        self.head = nn.ParameterDict({name: value.clone() for name, value in head.items()})

    def forward(self, x, task):
        features = self.backbone(x).double()
        weight, bias = self.head["weight"], self.head["bias"]
        if weight.ndim == 2:
            return features @ weight.T + bias
        return torch.einsum("rf,rcf->rc", features, weight[task]) + bias[task]


def padded(old, new):
    new = new.clone()
    new[tuple(map(slice, old.shape))] = old
    return new


def grow(model, optimizer, head):
    for name, old in list(model.head.items()):
        new = model.head[name] = nn.Parameter(padded(old.detach(), head[name]))
        for group in optimizer.param_groups:
            group["params"] = [new if weight is old else weight for weight in group["params"]]
        for key, value in optimizer.state.pop(old, {}).items():
            optimizer.state[new][key] = padded(value, new.detach() * 0) if value.ndim else value


def add_gradient(case, model, data, groups):
    """Each of accumulate's parts has the next block of each group."""
    x, y, task = data
    count = case.accumulate
    for part in range(count):
        blocks = [g[len(g) * part // count : len(g) * (part + 1) // count] for g in groups]
        if rows := [row for block in blocks for row in block]:
            losses = functional.cross_entropy(model(x[rows], task[rows]), y[rows], reduction="none")
            loss = losses.sum() / sum(map(len, groups))
            if case.strategy == "own total loss":
                loss = loss + 0.5 * losses[: len(blocks[0])].sum() / len(groups[0])
            loss.backward()


@torch.no_grad()
def outputs(case, model, data, rows):
    x, y, task = data
    share = 0.5 if case.strategy == "scores an average" else 1
    weights = {name: share * w for name, w in model.named_parameters() if w.requires_grad}
    logits = torch.func.functional_call(model.eval(), weights, (x[rows], task[rows]))
    model.train()
    return logits, y[rows]


def train_experience(case, model, optimizer, data, notes):
    rates = [group["lr"] for group in optimizer.param_groups]
    steps = sum(map(len, notes.epochs.values()))
    make = ingredients.scheduler_of(case, optimizer)
    scheduler = make and make(optimizer, max(steps, 1))
    assert len(notes.epochs) == case.epochs
    for batches in notes.epochs.values():
        rows = [row for groups in batches for row in groups[0]]
        dropped = len(notes.train) % case.batch_size if case.drop_last else 0
        assert len(set(rows) & set(notes.train)) == len(rows) == len(notes.train) - dropped
        for groups in batches:
            optimizer.zero_grad()
            add_gradient(case, model, data, groups)
            for weight in model.parameters():
                if case.strategy == "hook on the object" and weight.grad is not None:
                    weight.grad *= 0.5
            if case.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), case.clip_norm)
            optimizer.step()
            if case.scheduler in ("each step", "from the closure"):
                scheduler.step()
        if case.scheduler == "each epoch":
            scheduler.step()
        if case.scheduler == "plateau":
            scheduler.step(functional.cross_entropy(*outputs(case, model, data, notes.validation)))
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
        group.pop("initial_lr", None)


def weights_and_scores(case, experiences):
    data = tensors(case, "train")
    model = Model(case, experiences[0].head)
    optimizer = ingredients.optimizer_of(case, model.named_parameters())
    for notes in experiences:
        grow(model, optimizer, notes.head)
        train_experience(case, model, optimizer, data, notes)
    test = tensors(case, "test")
    found = (outputs(case, model, test, test[2] == number) for number in range(3))
    scores = [(logits.argmax(1) == y).double().mean().item() for logits, y in found]
    return model.state_dict(), scores
