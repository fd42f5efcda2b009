"""Refuses, before a run starts, the parts and settings that do not go together."""

import torch
from torch import nn

from cltoolkit.base.errors import InputError
from cltoolkit.base.options import TrainOptions
from cltoolkit.objectives.base import Objective
from cltoolkit.objectives.classification import is_cross_entropy
from cltoolkit.parallel import recompute, sharded
from cltoolkit.strategies.base import Callback, Strategy, members
from cltoolkit.training import optimizers

# Settings that cannot both be on.
_CLASHES = (
    ("fsdp", "compile"),
    ("fsdp", "channels_last"),
    ("fsdp", "fp16"),
    ("world_invariant", "compile"),
    ("activation_checkpointing", "compile"),
)
_SPELLINGS = {"fsdp": 'parallel = "fsdp"', "fp16": 'precision = "fp16"'}


def check(
    strategy: Strategy,
    objective: Objective,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    options: TrainOptions,
) -> None:
    is_fsdp = options.parallel == "fsdp"
    for member in members(strategy):
        name = type(member).__name__
        if not is_cross_entropy(objective) and not _serves_any_objective(member):
            raise InputError(
                f"{name} is a method for classes under cross-entropy, and the objective is "
                f"{type(objective).__name__}. Use one that serves any, such as Replay, Mix or EWC."
            )
        if is_fsdp and getattr(member, "_needs_whole_weights", False):
            raise InputError(
                f"{name} needs whole weights on each rank, so it cannot run with "
                'parallel = "fsdp". Use "ddp".'
            )
    is_on = options.model_dump() | {"fsdp": is_fsdp, "fp16": options.precision == "fp16"}
    for pair in _CLASHES:
        if all(is_on[key] for key in pair):
            first, second = (f"train.{_SPELLINGS.get(key, key)}" for key in pair)
            raise InputError(f"{first} does not work together with {second}. Leave one out.")
    if is_fsdp and optimizers.needs_closure(optimizer):
        raise InputError(f'{type(optimizer).__name__} needs whole weights. Use parallel = "ddp".')
    if not is_fsdp and sharded.is_sharded(model):
        raise InputError('The model is sharded. Pass the plain model, and parallel="fsdp".')
    if options.activation_checkpointing:
        recompute.recomputed_blocks(model)


def _serves_any_objective(strategy: Callback) -> bool:
    """A user's strategy is taken to be as fit as the one of ours that it derives from."""
    ours = next(kind for kind in type(strategy).__mro__ if kind.__module__.startswith("cltoolkit."))
    return vars(ours).get("_serves_any_objective", False)
