"""Backward passes and optimizer steps: precision, DDP, compilation, and trials that are undone."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.parallel import averaging, graph, recompute, replicated, sharded, traps
from cltoolkit.parallel.averaging import Loss
from cltoolkit.parallel.invariant import Invariant
from cltoolkit.recording.throughput import ForwardTimer
from cltoolkit.strategies.rows import Tensors
from cltoolkit.training import optimizers
from cltoolkit.training.learner import Learner


class Updates:
    """What a `Step` asks of the optimizer."""

    def __init__(
        self, learner: Learner, invariant: Invariant | None, forward_timer: ForwardTimer
    ) -> None:
        options = learner.options
        self.invariant = invariant
        self.micro_batches = options.accumulate
        self.scaler = torch.amp.GradScaler(learner.device.type, enabled=options.precision == "fp16")
        self.moment = 0  # forward passes of one moment may be used again
        self.is_updating = False
        self.compiled: Callable[..., Any] | None = None  # the model, while a loss is computed
        self.loss: torch.Tensor | None = None  # this rank's, of the step's last update
        self.rate: Any = None  # the first group's learning rate, at that update
        self._learner = learner
        self._forward_timer = forward_timer
        self._needs_closure = optimizers.needs_closure(learner.optimizer)
        self._moments = itertools.count(1)
        self._moment_of_loss = 0
        self._revision = -1  # of the learner, when the wrappers were made
        self._parameters: list[nn.Parameter] = []
        self._averaging: averaging.Averaging = averaging.Alone()
        self._compiled_model: Callable[..., Any] | None = None
        self._recomputed: list[nn.Module] = []
        self._backward_passes = 0  # of this step
        self._in_loss = False
        self._since_update: list[Sequence[Loss]] = []  # the backward passes
        self._has_old_gradients = False

    def begin_step(self) -> None:
        self._prepare()
        self._clear_gradients()
        self._since_update = []
        self.loss = None
        self.rate = self._learner.optimizer.param_groups[0]["lr"]
        graph.begin_step()
        self._learner.special_layers.begin_step()
        self._backward_passes = 0
        self.moment = self._moment_of_loss = next(self._moments)

    @property
    def has_batch_statistics(self) -> bool:
        return self._learner.special_layers.has_batch_statistics

    def end_step(self) -> None:
        """The hooks that follow see the forward passes from which the update was made."""
        self.moment = self._moment_of_loss

    def _prepare(self) -> None:
        learner = self._learner
        learner.follow()
        if self._revision == learner.revision:
            return
        self._revision = learner.revision
        self._parameters = list(learner.parameters.values())
        if not self._parameters:
            raise InputError(
                "Every parameter is frozen, so a step has nothing to train. Thaw some, or return "
                "no groups."
            )
        if learner.options.activation_checkpointing:
            self._recomputed = recompute.recomputed_blocks(learner.model)
        self._averaging = averaging.Alone()  # an earlier DDP's hooks go first
        self._averaging = averaging.of(learner.trained, sharded.guards_of(learner.model))
        if learner.options.compile:
            torch.compiler.reset()  # or after eight growths of a head, it would stop compiling
            self._compiled_model = torch.compile(learner.model)

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self._averaging.restart()
        self._has_old_gradients = False

    def backward(self, losses: Sequence[Loss], afresh: bool) -> torch.Tensor:
        if self._in_loss:
            raise InputError("step.backward was called inside a loss. Call it from train_step.")
        if self._since_update or self._has_old_gradients:
            self._prepare()  # a step with several passes may freeze and thaw between them
        if self._has_old_gradients:
            self._clear_gradients()
        if afresh:
            self.moment = next(self._moments)
        self._moment_of_loss = self.moment
        if self._since_update and self.scaler.is_enabled():
            self._scale_gradients_again()
        loss = self._backward(losses)
        self.loss = loss + self.loss if self._since_update and self.loss is not None else loss
        self._since_update.append(losses)
        self.scaler.unscale_(self._learner.optimizer)
        return loss

    def _backward(self, losses: Sequence[Loss]) -> torch.Tensor:
        values = []

        def scaled(function: Loss) -> torch.Tensor:
            loss = _plain(self._computed(function))
            loss = loss if len(losses) == 1 else loss / len(losses)
            values.append(loss.detach())
            return self.scaler.scale(loss)

        self._backward_passes += 1
        self._averaging.backward([partial(scaled, function) for function in losses])
        return sum(values[1:], values[0])

    def _computed(self, function: Loss) -> torch.Tensor:
        self._in_loss = True
        self.compiled = self._compiled_model
        try:
            with self._forward_timer.timing(), self._numbered(), self._recomputing():
                loss = function()
            self._learner.special_layers.end_loss()
        finally:
            self._in_loss = False
            self.compiled = None
        if self._learner.has_changed:
            raise InputError(
                "Layers were added, frozen or thawed while the loss was computed. Do that in "
                "adapt_model, or in a hook between two steps."
            )
        return loss

    def _numbered(self) -> AbstractContextManager[None]:
        invariant = self.invariant
        return nullcontext() if invariant is None else invariant.loss(self._backward_passes)

    def _recomputing(self) -> AbstractContextManager[None]:
        if not self._recomputed:
            return nullcontext()
        if self.invariant is None:
            return recompute.recomputing(self._recomputed, nullcontext)
        return recompute.recomputing(self._recomputed, self.invariant.repeater)

    def _scale_gradients_again(self) -> None:
        """So that the next backward pass adds to them in its own units."""
        scale = self._scale()
        for parameter in optimizers.members(self._learner.optimizer):
            if parameter.grad is not None:
                parameter.grad.mul_(scale)
        self.scaler.update(scale)

    def _scale(self) -> torch.Tensor:
        """fp16's factor. The scaler's own `get_scale` would wait for the GPU."""
        return self.scaler.scale(torch.ones((), device=self._learner.device))

    def update(self) -> None:
        if not self._since_update:  # the strategy has called torch's backward, or set `.grad`
            if self.scaler.is_enabled() or self._needs_closure:
                raise InputError("With fp16 or LBFGS, call step.backward before step.update.")
            self._averaging.average_users_gradients()
        self._clip()
        self.rate = self._learner.optimizer.param_groups[0]["lr"]
        self.is_updating = True
        try:
            if self._needs_closure:
                self._learner.optimizer.step(self._closure())
            else:
                self.scaler.step(self._learner.optimizer)
                self.scaler.update()
        finally:
            self.is_updating = False
        self._since_update = []
        self._has_old_gradients = True
        self.moment = next(self._moments)

    def _clip(self) -> None:
        if (most := self._learner.options.clip_norm) is not None:
            sharded.clip_gradients(self._parameters, most)

    def _closure(self) -> Any:
        """For optimizers such as LBFGS, which compute the loss again at other weights."""
        known = [self.loss]

        def global_loss() -> torch.Tensor:
            if not known:
                self._clear_gradients()
                self.moment = next(self._moments)
                known.append(torch.stack(list(map(self._backward, self._since_update))).sum())
                self._clip()
            loss: Any = known.pop()
            return distributed.means([loss])[0]

        return global_loss

    def gradient(self, loss: torch.Tensor) -> Tensors:
        if self._in_loss and self.micro_batches > 1:
            raise InputError(
                "Inside a loss, context.gradient would see only one of train.accumulate's parts. "
                "Call it from train_step or adjust_gradients."
            )
        named = self._learner.parameters
        if self._learner.is_sharded:
            return dict(zip(named, self._sharded_gradient(loss), strict=True))
        scaled = self.scaler.scale(loss)
        own = torch.autograd.grad(
            scaled, list(named.values()), retain_graph=True, materialize_grads=True
        )
        gradients = distributed.means(list(own))
        if self.scaler.is_enabled():
            scale = self._scale()
            gradients = [(gradient / scale).nan_to_num(0, 0, 0) for gradient in gradients]
        return dict(zip(named, gradients, strict=True))

    def gradient_of_one_row(self, loss: torch.Tensor) -> Sequence[torch.Tensor]:
        """Under FSDP all ranks call this together, and only one has the row."""
        if self._learner.is_sharded:
            return self._sharded_gradient(loss * distributed.world_size())
        parameters = list(self._learner.parameters.values())
        return torch.autograd.grad(loss, parameters, materialize_grads=True)

    @torch.enable_grad()
    def _sharded_gradient(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """FSDP delivers gradients only to `.grad`, so what is there is set aside meanwhile."""
        parameters = list(self._learner.parameters.values())
        guards: Any = sharded.guards_of(self._learner.model)
        aside = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        averaging.sharded_backward(_plain(loss), guards, retain_graph=True)
        replicated.average_gradients(parameters)
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        for parameter, gradient in zip(parameters, aside, strict=True):
            parameter.grad = gradient
        guards.used.reset()
        return found

    @contextmanager
    def trial(self) -> Iterator[None]:
        if self._in_loss:
            raise InputError("A trial cannot run inside a loss. Start it from train_step.")
        self._prepare()
        optimizer = self._learner.optimizer
        tensors = [*self._parameters, *self._learner.trained.buffers()]
        values = [tensor.detach().clone() for tensor in tensors]
        gradients = {p: p.grad.clone() for p in self._parameters if p.grad is not None}
        state = {key: copy.deepcopy(value) for key, value in optimizer.state.items()}
        settings = [optimizers.settings_of(group) for group in optimizer.param_groups]
        own = self.scaler, self.loss, self._since_update, self._has_old_gradients
        moments = self.moment, self._moment_of_loss
        if self.scaler.is_enabled():
            scale = self._scale()
            self.scaler = torch.amp.GradScaler(self._learner.device.type)
            self._scale()  # it makes its tensors at its first use
            self.scaler.update(scale)
        self._since_update = []
        self._clear_gradients()
        self.moment = next(self._moments)
        try:
            yield
        finally:
            for tensor, value in zip(tensors, values, strict=True):
                tensor.data.copy_(value)
            for parameter in self._parameters:
                parameter.grad = gradients.get(parameter)
            self._averaging.restart()
            optimizer.state.clear()
            optimizer.state.update(state)
            for group, saved in zip(optimizer.param_groups, settings, strict=True):
                for key in optimizers.settings_of(group).keys() - saved.keys():
                    del group[key]
                group.update(saved)
            self.scaler, self.loss, self._since_update, self._has_old_gradients = own
            self.moment, self._moment_of_loss = moments


def _plain(loss: torch.Tensor) -> torch.Tensor:
    if sharded.is_shard(loss):
        raise InputError(
            'With parallel="fsdp", a loss cannot have a term of the weights themselves: '
            f"{traps.PENALTY_ADVICE}."
        )
    return loss
