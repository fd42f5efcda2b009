"""A trainer's arguments, once they have been checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from cltoolkit import distributed
from cltoolkit.augment.pipelines import CollateFunction, Pipelines
from cltoolkit.augment.transforms import Transforms
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import EvalOptions, LoaderOptions, TrainOptions
from cltoolkit.data.collate import Collate
from cltoolkit.objectives import Classification, LanguageModel, Metric, Objective
from cltoolkit.strategies.base import Callback, Strategy, overrides
from cltoolkit.training import optimizers, schedules, suitability


@dataclass(frozen=True)
class Setup:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    strategy: Strategy
    callbacks: Sequence[Callback]
    metrics: Mapping[str, Metric]
    scheduler: schedules.MakeScheduler | None
    seed: int
    train: TrainOptions
    eval: EvalOptions
    loader: LoaderOptions
    objective: Objective
    collate_fn: CollateFunction | None = None

    @property
    def score(self) -> str:
        return next(iter(self.metrics))

    @property
    def has_classes(self) -> bool:
        return isinstance(self.objective, Classification)

    @property
    def evaluation_rows(self) -> int:
        """On each rank. A language model's logits are large, so it gets no more than in a step."""
        if not isinstance(self.objective, LanguageModel):
            return self.eval.batch_size
        parts = distributed.world_size() * self.train.accumulate
        return min(self.eval.batch_size, -(-self.train.batch_size // parts))

    def pipelines(self, transform: Transforms) -> Pipelines:
        """A Hugging Face decoder finds a row's last token by its own padding token."""
        collate = Collate() if self.collate_fn is None else self.collate_fn
        if type(collate) is Collate and collate.pad_token_id is None:
            configs = (getattr(module, "config", None) for module in self.model.modules())
            tokens = (getattr(config, "pad_token_id", None) for config in configs)
            token = next((token for token in tokens if isinstance(token, int)), None)
            collate = replace(collate, pad_token_id=token)
        return Pipelines(transform, collate, keeps_rows=True)

    def __post_init__(self) -> None:
        _check_owners(self.strategy, self.callbacks)
        _check_model(self.model, self.optimizer)
        Pipelines(None, self.collate_fn)
        if optimizers.needs_closure(self.optimizer) and overrides(
            self.strategy, "adjust_gradients"
        ):
            raise InputError(
                f"{type(self.optimizer).__name__} searches along the loss's own gradient, and this "
                "strategy changes the gradient. Use another optimizer."
            )
        self._check_schedules()
        suitability.check(self.strategy, self.objective, self.model, self.optimizer, self.train)

    def _check_schedules(self) -> None:
        first = schedules.options_for(self.train, 0)
        if self.scheduler is not None:
            schedules.check_maker(self.scheduler)
            if schedules.has_schedule(self.train) or schedules.has_schedule(first):
                raise InputError(
                    "There is a scheduler, and also train.schedule, warmup_steps or milestones. "
                    "Use only one of the two."
                )
        schedules.check_lengths(self.train)
        if first.gamma is not None and not (first.milestones or self.train.milestones):
            raise InputError("train.gamma is the factor at each of train.milestones. Set those.")


def _check_owners(strategy: Any, callbacks: Sequence[Any]) -> None:
    if not isinstance(strategy, Strategy):
        raise InputError(
            f"strategy is {strategy!r}. Pass one such as cltoolkit.strategies.Replay()."
        )
    for callback in callbacks:
        if isinstance(callback, Strategy):
            raise InputError(
                f"The callback {type(callback).__name__} is a strategy. Add it to the other with "
                "+, or derive it from cltoolkit.strategies.Callback."
            )
        if not isinstance(callback, Callback):
            raise InputError(
                f"callbacks has {callback!r}. Pass objects of a class that derives from "
                "cltoolkit.strategies.Callback. A function of each logged row goes in loggers."
            )


def _check_model(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        raise InputError(
            "Pass the plain model. The trainer wraps it in DDP, and compile=True compiles it."
        )
    if not set(optimizers.members(optimizer)) <= set(model.parameters()):
        raise InputError(
            "The optimizer has parameters that are not the model's. Make it from this model, and "
            "give the trainer a strategy's own layers with context.attach, in adapt_model."
        )
