"""The model with its optimizer, on this rank: DDP, precision, growth, and one optimizer step."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import TrainOptions
from cltoolkit.models.heads import Head
from cltoolkit.strategies.base import Strategy, Tensors
from cltoolkit.strategies.step import Step
from cltoolkit.training.network import Network

STEP_DECAYS = (0.7, 0.9)  # the "step" schedule divides by 10 at these shares of an experience


def rate_factor(options: TrainOptions, step: int, steps: int) -> float:
    """The multiple of the learning rate at `step` of an experience's `steps`."""
    if step < options.warmup_steps:
        return (step + 1) / options.warmup_steps
    done = (step - options.warmup_steps) / (steps - options.warmup_steps)
    if options.schedule == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    if options.schedule == "step":
        return 0.1 ** sum(done >= share for share in STEP_DECAYS)
    return 1 - done if options.schedule == "linear" else 1


class Learner:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainOptions,
        device: torch.device,
    ) -> None:
        if options.sync_batchnorm and distributed.has_peers():
            if device.type != "cuda":
                raise InputError("train.sync_batchnorm needs GPUs. Set it to false on CPUs.")
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        layout = torch.channels_last if options.channels_last else torch.preserve_format
        self.model = model.to(device, memory_format=layout).train()  # type: ignore[call-overload]
        self.optimizer, self.options, self.device = optimizer, options, device
        optimizer.load_state_dict(optimizer.state_dict())  # moves any state to the device
        distributed.copy_from_first(self.model.state_dict().values())
        self.network = Network(self.model, device, options.precision)
        self.scaler = torch.amp.GradScaler(device.type, enabled=options.precision == "fp16")
        self.base_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self.heads = [module for module in self.model.modules() if isinstance(module, Head)]
        self.parameters = self._trainable()
        self.forward_seconds = 0.0
        self.through: Any = None  # the wrapper, while a loss is being computed
        self._wrapped: Any = None
        self._ddp: DistributedDataParallel | None = None
        self._fresh_state = _copied(optimizer.state_dict()["state"])

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def set_rate(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            group["lr"] = rate * factor

    def step(self, strategy: Strategy, step: Step) -> torch.Tensor:
        """One optimizer step. Returns this rank's loss, whose mean over ranks is the batch's."""
        if self._wrapped is None:
            self._wrap(step)
        for parameter in self.parameters.values():
            parameter.grad = None
        count = self.options.accumulate
        if count == 1:
            loss = self._backward(strategy, step, 1)
        else:
            parts, loss = step.parts(count), torch.zeros((), device=self.device)
            for part in parts:
                last = part is parts[-1] or self._ddp is None
                with nullcontext() if last else self._ddp.no_sync():  # type: ignore[union-attr]
                    loss += self._backward(strategy, part, count)
            step.join(parts)
        self.scaler.unscale_(self.optimizer)
        strategy.adjust_gradients(step)
        if self.options.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.options.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def _backward(self, strategy: Strategy, step: Step, count: int) -> torch.Tensor:
        started, self.through = time.perf_counter(), self._wrapped
        loss, extra = strategy.loss(step), strategy.extra_loss(step)
        loss = loss if extra is None else loss + extra
        loss = loss if count == 1 else loss / count
        self.forward_seconds += time.perf_counter() - started
        self.through = None
        self.scaler.scale(loss).backward()
        return loss.detach()

    def _wrap(self, step: Step) -> None:
        self._wrapped = self.model
        if distributed.has_peers():
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._wrapped = self._ddp = DistributedDataParallel(
                    self.model,
                    init_sync=False,
                    broadcast_buffers=False,  # they would be overwritten between two forward passes
                    gradient_as_bucket_view=True,
                    find_unused_parameters=self.options.find_unused_parameters,
                )
            self._rehearse(step)
        if self.options.compile:
            self._wrapped = torch.compile(self._wrapped)

    def _rehearse(self, step: Step) -> None:
        """A backward pass that is thrown away.

        DDP regroups its buckets after its first one, which changes the order of its sums. Without
        this, a resumed run's first step would round differently from the unbroken run's.
        """
        buffers = _copied(dict(self.model.named_buffers()))
        rows = slice(None, None, self.options.accumulate)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            self.network.logits(step.x[rows], step.task[rows], self._ddp).sum().backward()
        unused = [name for name, parameter in self.parameters.items() if parameter.grad is None]
        if unused and not self.options.find_unused_parameters:
            raise InputError(
                f"The model's forward pass does not use {unused[0]}. Freeze such parameters, or "
                "set train.find_unused_parameters to true."
            )
        self.load_buffers(buffers)

    def gradient(self, loss: torch.Tensor) -> Tensors:
        parameters = list(self.parameters.values())
        gradients = torch.autograd.grad(self.scaler.scale(loss), parameters, materialize_grads=True)
        flat = distributed.total(torch.cat([gradient.flatten() for gradient in gradients]))
        flat /= distributed.world_size()
        if self.scaler.is_enabled():
            flat = (flat / self.scaler.scale(flat.new_ones(()))).nan_to_num(0, 0, 0)
        pieces = flat.split([parameter.numel() for parameter in parameters])
        return {
            n: piece.view(p.shape)
            for (n, p), piece in zip(self.parameters.items(), pieces, strict=True)
        }

    def grow(self, classes: int, tasks: int, seed: int) -> None:
        with self._replacing_parameters():
            for head in self.heads:
                head.grow(classes, tasks, seed)

    @contextmanager
    def _replacing_parameters(self) -> Iterator[None]:
        """Point the optimizer at parameters that the block replaces, and carry their state over."""
        before = [parameter for head in self.heads for parameter in head.parameters()]
        yield
        after = [parameter for head in self.heads for parameter in head.parameters()]
        for old, new in zip(before, after, strict=True):
            if old is new:
                continue
            for group in self.optimizer.param_groups:
                group["params"] = [new if p is old else p for p in group["params"]]
            for name, value in self.optimizer.state.pop(old, {}).items():
                per_weight = isinstance(value, torch.Tensor) and value.shape == old.shape
                self.optimizer.state[new][name] = padded(value, new) if per_weight else value
            self.parameters, self._wrapped, self._ddp = self._trainable(), None, None

    def reset_optimizer(self) -> None:
        self._load_optimizer(_copied(self._fresh_state))

    def _load_optimizer(self, state: dict[int, Any]) -> None:
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})

    def averaged_buffers(self) -> Tensors:
        """BatchNorm's statistics, averaged over ranks. In float64, so a second average is exact."""
        buffers = {
            n: b
            for n, b in self.model.named_buffers()
            if n.endswith(("running_mean", "running_var"))
        }
        if not buffers or not distributed.has_peers():
            return {}
        flat = distributed.total(
            torch.cat([buffer.flatten() for buffer in buffers.values()]).double()
        )
        pieces = (flat / distributed.world_size()).split(
            [buffer.numel() for buffer in buffers.values()]
        )
        return {
            n: piece.view_as(b).to(b.dtype)
            for (n, b), piece in zip(buffers.items(), pieces, strict=True)
        }

    @torch.no_grad()
    def load_buffers(self, buffers: Tensors) -> None:
        for name, value in buffers.items():
            self.model.get_buffer(name).copy_(value)

    def has_finite_weights(self) -> bool:
        return bool(nn.utils.get_total_norm(self.model.parameters()).isfinite())

    def _optimized_names(self) -> list[str]:
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return [names[p] for group in self.optimizer.param_groups for p in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this, and rank 0 gets the whole state. The model is not changed."""
        own = {name: buffer.cpu() for name, buffer in self.model.named_buffers()}
        names = self._optimized_names()
        return {
            "model": self.model.state_dict() | self.averaged_buffers(),
            "rank_buffers": distributed.gather_on_first(own),
            "optimizer": {
                names[n]: state for n, state in self.optimizer.state_dict()["state"].items()
            },
            "scheduler": {"base_rates": self.base_rates},
            "scaler": self.scaler.state_dict(),
        }

    def load_weights(self, weights: Tensors) -> None:
        with self._replacing_parameters():
            self.model.load_state_dict(weights)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_weights(state["model"])
        if len(state["rank_buffers"]) == distributed.world_size():
            self.load_buffers(state["rank_buffers"][distributed.rank()])
        numbers = {name: number for number, name in enumerate(self._optimized_names())}
        self._load_optimizer({numbers[name]: value for name, value in state["optimizer"].items()})
        self.base_rates = state["scheduler"]["base_rates"]
        self.scaler.load_state_dict(state["scaler"])


def padded(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` in a corner of zeros that have the shape of `like`."""
    if tensor.shape == like.shape:
        return tensor
    result = torch.zeros_like(like)
    result[tuple(map(slice, tensor.shape))] = tensor
    return result


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copied(part) for name, part in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else value
