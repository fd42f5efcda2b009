"""What a strategy may do (its hooks), and what the trainer does for it (the context)."""

import inspect
from collections.abc import Callable
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import torch
from torch import nn

from cltoolkit.base.console import say_once
from cltoolkit.base.errors import InputError, suggestion
from cltoolkit.benchmarks.stream import Experience, Stream
from cltoolkit.data.images import Images
from cltoolkit.memory import Buffer

if TYPE_CHECKING:
    from cltoolkit.strategies.step import Rows, Step

Tensors = dict[str, torch.Tensor]


class Group(NamedTuple):
    """Data that every batch draws from. One pass over the first group is an epoch."""

    data: Images | Buffer
    global_batch_size: int
    joint: bool = True  # if not, its rows get a forward pass of their own; such groups come last


class Context(Protocol):
    """The trainer, as a strategy sees it. All ranks call a method together, and get one result."""

    model: nn.Module
    experience: Experience
    stream: Stream
    batch_size: int
    device: torch.device
    classes: torch.Tensor  # the labels seen so far, this experience's included
    old_classes: torch.Tensor  # those seen before this experience
    old_tasks: torch.Tensor

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that train, by name."""

    def logits(self, x: torch.Tensor, task: torch.Tensor | None) -> torch.Tensor:
        """A forward pass in float32, which also takes a batch of no rows."""

    def features(self, x: torch.Tensor, task: torch.Tensor | None) -> torch.Tensor:
        """What the last linear layer to run takes."""

    def masked(self, logits: torch.Tensor) -> torch.Tensor:
        """`logits`, without the classes not seen yet if `mask_unseen` is set."""

    def frozen_model(self) -> Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]:
        """A copy of the model as it is now, called as `logits` is, in evaluation mode."""

    def gradient(self, loss: torch.Tensor) -> Tensors:
        """The gradient of `loss` over the global batch. It leaves `.grad` alone."""

    def gather(self, images: Images, function: Callable[["Rows"], torch.Tensor]) -> torch.Tensor:
        """`function`'s rows for all `images`, in order: no augmentation, evaluation mode."""

    def sum(self, images: Images, function: Callable[["Rows"], Tensors]) -> Tensors:
        """As `gather`, but `function` gives sums over its rows, and these are added up."""

    def padded(self, tensors: Tensors) -> Tensors:
        """`tensors`, one per parameter, with zeros where one is missing or a head has grown."""

    def restart(self, state: Tensors) -> None:
        """Set the model back to `state`, and clear the optimizer."""

    def new_labels(self) -> torch.Tensor:
        """The labels of the first group's rows in this step's global batch."""


class Strategy:
    """Plain fine-tuning, and the base of every method. Override the hooks that yours needs.

    Attributes are checkpointed: numbers, strings, tensors, arrays, modules, frozen models, and
    lists and dicts of them. They must be the same on all ranks.
    """

    buffer: Buffer | None = None
    _arguments: dict[str, Any]
    _has_trained = False

    def __new__(cls, *arguments: Any, **named: Any) -> Self:
        # A resume is refused if these differ from the checkpoint's.
        strategy = super().__new__(cls)
        signature = inspect.signature(cls.__init__)
        bound = signature.bind_partial(strategy, *arguments, **named)
        bound.apply_defaults()
        strategy._arguments = dict(list(bound.arguments.items())[1:])
        return strategy

    def __init__(self) -> None:
        pass

    def __init_subclass__(cls) -> None:
        """Warn of a method that is meant as a hook, and would never be called."""
        hooks = [name for name, v in vars(Strategy).items() if callable(v) and name[0] != "_"]
        for name in (name for name, v in vars(cls).items() if callable(v) and name not in hooks):
            if name.startswith(("before_", "after_")) or get_close_matches(name, hooks, 1, 0.85):
                say_once(f"{cls.__name__}.{name} is not a hook. {suggestion(name, hooks)}")

    def begin_experience(self, context: Context) -> None:
        """Called once, before the experience's first step."""

    def groups(self, context: Context) -> list[Group]:
        """What batches are made of; nothing, to skip training. Called again after a resume."""
        return [Group(context.experience.train, context.batch_size)]

    def loss(self, step: "Step") -> torch.Tensor:
        """Average over rows with `rows.mean`, and add penalties on weights as they are."""
        return step.cross_entropy()

    def extra_loss(self, step: "Step") -> torch.Tensor | None:
        """A term that is added to the loss, also when this strategy is added to another."""
        return None

    def adjust_gradients(self, step: "Step") -> None:
        """Called when `.grad` holds the global batch's gradient, before clipping."""

    def after_step(self, step: "Step") -> None:
        """Called after the optimizer's step, and the buffer's update."""

    def end_experience(self, context: Context) -> None:
        """Called once, after the last step and the buffer's update, and before evaluation."""

    def predict(self, rows: "Rows") -> torch.Tensor:
        """Scores [rows, classes] for evaluation."""
        return rows.context.masked(rows.logits)

    def __add__(self, penalty: "Strategy") -> "Strategy":
        if isinstance(penalty, Combined):
            return self + penalty.method + penalty.penalty
        return Combined(self, penalty)


class Combined(Strategy):
    """`method + penalty`. The method decides the batches, the loss and the predictions."""

    def __init__(self, method: Strategy, penalty: Strategy) -> None:
        for hook in ("groups", "loss", "predict"):
            if getattr(type(penalty), hook) is not getattr(Strategy, hook):
                raise InputError(
                    f"{type(penalty).__name__} has its own `{hook}`, so it cannot be added to "
                    "another strategy. Put it first, and add penalties such as EWC, SI or LwF."
                )
        self.method, self.penalty = method, penalty

    @property
    def buffer(self) -> Buffer | None:  # type: ignore[override]
        return self.method.buffer

    def begin_experience(self, context: Context) -> None:
        self.method.begin_experience(context)
        self.penalty.begin_experience(context)

    def groups(self, context: Context) -> list[Group]:
        return self.method.groups(context)

    def loss(self, step: "Step") -> torch.Tensor:
        return self.method.loss(step)

    def extra_loss(self, step: "Step") -> torch.Tensor | None:
        first, second = self.method.extra_loss(step), self.penalty.extra_loss(step)
        return second if first is None else first if second is None else first + second

    def adjust_gradients(self, step: "Step") -> None:
        self.method.adjust_gradients(step)
        self.penalty.adjust_gradients(step)

    def after_step(self, step: "Step") -> None:
        self.method.after_step(step)
        self.penalty.after_step(step)

    def end_experience(self, context: Context) -> None:
        self.method.end_experience(context)
        self.penalty.end_experience(context)

    def predict(self, rows: "Rows") -> torch.Tensor:
        return self.method.predict(rows)
