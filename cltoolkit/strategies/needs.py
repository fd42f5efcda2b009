"""What methods need of the model and the stream, and what they say where it is missing."""

import torch
from torch import nn

from cltoolkit.base.errors import InputError
from cltoolkit.models.heads import Classifier, Head
from cltoolkit.strategies.base import Strategy
from cltoolkit.strategies.rows import Context


def refuse_tasks(strategy: Strategy, context: Context) -> None:
    """Raise InputError if the experience has task labels."""
    if context.experience.train.tasks.any():
        raise _for_tasks(strategy)


def _for_tasks(strategy: Strategy) -> InputError:
    return InputError(
        f"{type(strategy).__name__} tells classes apart by their labels, and tasks share those. "
        "Use one head, and a scenario without task labels, such as class-incremental."
    )


def classifier_of(strategy: Strategy, context: Context) -> Classifier:
    """The model, once it is sure to have a backbone and one `Head`."""
    refuse_tasks(strategy, context)
    model = context.model
    if not isinstance(model, Classifier) or not isinstance(model.head, Head):
        raise InputError(
            f"{type(strategy).__name__} works on the backbone and the head apart. Make the model "
            "a cltoolkit.models.Classifier(backbone, cltoolkit.models.Head(features))."
        )
    if model.head.per_task:
        raise _for_tasks(strategy)
    return model


def require_chosen_weights(strategy: Strategy, model: nn.Module) -> None:
    """A method that keeps the backbone as it is gets nothing from weights that were forgotten."""
    if isinstance(model, Classifier) and model.is_random_by_default and not model.is_pretrained:
        raise InputError(
            f"{type(strategy).__name__} does not train the backbone, whose weights are random. Set "
            "pretrained to true, or to false if that is meant. If you have loaded weights "
            "yourself, set model.is_pretrained = True."
        )


def is_among(labels: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """As `torch.isin`, which waits for the GPU where there are more than a few classes."""
    return (labels[..., None] == classes).any(-1)
