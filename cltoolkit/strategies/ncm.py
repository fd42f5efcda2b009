"""Nearest class mean, on a backbone that is never trained."""

import torch
from torch.nn import functional

from cltoolkit.strategies.base import Strategy
from cltoolkit.strategies.phase import Group
from cltoolkit.strategies.rows import Context, Rows, Tensors
from cltoolkit.strategies.tools import refuse_tasks, require_chosen_weights


class NCM(Strategy):
    """Predicts the class whose mean feature is nearest. Give it a pretrained model.

    Janson et al. 2022, "A Simple Baseline that Questions the Use of Pretrained-Models in Continual
    Learning". The features are taken as they are, where the authors' code scales them to unit
    length.
    """

    needs_cross_entropy = True
    takes_features = True
    takes_steps = False

    def __init__(self) -> None:
        self.totals: Tensors = {}

    def begin_experience(self, context: Context) -> None:
        refuse_tasks(self, context)
        require_chosen_weights(self, context.model)

    def groups(self, context: Context) -> list[Group]:
        return []

    def end_experience(self, context: Context) -> None:
        totals = context.sum(context.experience.train, class_totals)
        for name, old in self.totals.items():
            totals[name][: len(old)] += old
        self.totals = totals

    def predict(self, rows: Rows) -> torch.Tensor:
        if not self.totals:
            return rows.logits
        counts = self.totals["counts"]
        return nearness(rows.features, self.totals["features"] / counts[:, None], counts > 0)


def class_totals(rows: Rows, features: torch.Tensor | None = None) -> Tensors:
    """The sum of each class's features, [classes, features], and its count, [classes]."""
    features = rows.features if features is None else features
    members = functional.one_hot(rows.y, int(rows.context.classes.max()) + 1).to(features.dtype)
    return {"features": members.T @ features, "counts": members.sum(0)}


def nearness(features: torch.Tensor, means: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    """Minus the distance to each mean, [rows, classes]; minus infinity where none is `known`."""
    return torch.where(known, -torch.cdist(features, means), -torch.inf)
