"""The model with its optimizer, on this rank: DDP, precision, growth, and one optimizer step."""

import copy
import sys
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
from cltoolkit.training import optimizers
from cltoolkit.training.network import Network


class Learner:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainOptions,
        device: torch.device,
    ) -> None:
        if options.sync_batchnorm and distributed.has_peers():
            model = _with_sync_batchnorm(model, device)
        if not model.training:  # otherwise, parts that the user has put in eval mode stay so
            model.train()
        layout = torch.channels_last if options.channels_last else torch.preserve_format
        self.model = model.to(device, memory_format=layout)  # type: ignore[call-overload]
        self.optimizer, self.options, self.device = optimizer, options, device
        self._fresh_state = copy.deepcopy(optimizers.state_by_name(optimizer, model))
        self.reset_optimizer()
        distributed.copy_from_first(self.model.state_dict().values())
        self.network = Network(self.model, device, options.precision)
        self.scaler = torch.amp.GradScaler(device.type, enabled=options.precision == "fp16")
        self.base_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self.heads = [module for module in self.model.modules() if isinstance(module, Head)]
        self.forward_seconds = 0.0
        self.in_loss = False  # forward passes then go through the wrappers
        self._take_parameters()

    def _take_parameters(self) -> None:
        self._all = list(self.model.parameters())
        self._trains = [parameter.requires_grad for parameter in self._all]
        self._trainable = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.model.zero_grad()
        self.wrapped: Any = None  # compiled, around DDP
        self.ddp: Any = None

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that train now. A strategy may have frozen or thawed some."""
        if [parameter.requires_grad for parameter in self._all] != self._trains:
            self._take_parameters()
        return self._trainable

    def seed(self, key: int) -> None:
        """Seed torch on the CPU and on this rank's device. `torch.manual_seed` is far slower."""
        torch.default_generator.manual_seed(key)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(key)

    def set_rate(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            group["lr"] = rate * factor

    def step(self, strategy: Strategy, step: Step) -> torch.Tensor:
        """One optimizer step. Returns this rank's loss, whose mean over ranks is the batch's."""
        parameters = self.parameters.values()
        if self.wrapped is None:
            self._wrap(step)
        for parameter in parameters:
            parameter.grad = None
        count = self.options.accumulate
        if count == 1:
            loss = self._backward(strategy, step, 1)
        else:
            parts, loss = step.parts(count), torch.zeros((), device=self.device)
            for part in parts:
                with nullcontext() if part is parts[-1] or self.ddp is None else self.ddp.no_sync():
                    loss += self._backward(strategy, part, count)
            step.join(parts)
        self.scaler.unscale_(self.optimizer)
        strategy.adjust_gradients(step)
        if self.options.clip_norm is not None:
            nn.utils.clip_grad_norm_(parameters, self.options.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def _backward(self, strategy: Strategy, step: Step, count: int) -> torch.Tensor:
        started, self.in_loss = time.perf_counter(), True
        loss, extra = strategy.loss(step), strategy.extra_loss(step)
        if not isinstance(loss, torch.Tensor):
            raise InputError(f"The strategy's loss returned {loss!r}. It must return a tensor.")
        loss = loss if extra is None else loss + extra
        loss = loss if count == 1 else loss / count
        self.forward_seconds += time.perf_counter() - started
        self.in_loss = False
        self.scaler.scale(loss).backward()
        return loss.detach()

    def _wrap(self, step: Step) -> None:
        self.wrapped = self.model
        if distributed.has_peers():
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self.wrapped = self.ddp = DistributedDataParallel(
                    self.model,
                    init_sync=False,
                    broadcast_buffers=False,  # they would be overwritten between two forward passes
                    gradient_as_bucket_view=True,
                    find_unused_parameters=self.options.find_unused_parameters,
                )
            self._rehearse(step)
        if self.options.compile:
            torch.compiler.reset()  # or after eight growths of a head, it would stop compiling
            self.wrapped = torch.compile(self.wrapped)

    def _rehearse(self, step: Step) -> None:
        """A backward pass that is thrown away.

        DDP regroups its buckets after its first one, which changes the order of its sums. Without
        this, a resumed run's first step would round differently from the unbroken run's.
        """
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        rows = slice(None, None, self.options.accumulate)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            self.network.logits(step.x[rows], step.task[rows], self.ddp).sum().backward()
        unused = [name for name, parameter in self.parameters.items() if parameter.grad is None]
        if unused and not self.options.find_unused_parameters:
            raise InputError(
                f"The model's forward pass does not use {unused[0]}. Freeze such parameters, or "
                "set train.find_unused_parameters to true."
            )
        self.network.load_buffers(buffers)

    def gradient(self, loss: torch.Tensor) -> Tensors:
        named, parameters = self.parameters, list(self.parameters.values())
        gradients = torch.autograd.grad(self.scaler.scale(loss), parameters, materialize_grads=True)
        flat = distributed.total(torch.cat([gradient.flatten() for gradient in gradients]))
        flat /= distributed.world_size()
        if self.scaler.is_enabled():
            flat = (flat / self.scaler.scale(flat.new_ones(()))).nan_to_num(0, 0, 0)
        pieces = flat.split([parameter.numel() for parameter in parameters])
        return {n: piece.view(named[n].shape) for n, piece in zip(named, pieces, strict=True)}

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
            if old is not new:
                optimizers.replace_parameter(self.optimizer, old, new)
                self._take_parameters()

    def reset_optimizer(self) -> None:
        optimizers.load_by_name(self.optimizer, self.model, self._fresh_state)

    def has_finite_weights(self) -> bool:
        return bool(nn.utils.get_total_norm(self.model.parameters()).isfinite())

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this, and rank 0 gets the whole state. The model is not changed."""
        own = {name: buffer.cpu() for name, buffer in self.model.named_buffers()}
        return {
            "model": self.model.state_dict() | self.network.averaged_buffers(),
            "rank_buffers": distributed.gather_on_first(own),
            "trainable": list(self.parameters),
            "modes": self.network.modes(),
            "optimizer": optimizers.state_by_name(self.optimizer, self.model),
            "scheduler": {"base_rates": self.base_rates},
            "scaler": self.scaler.state_dict(),
        }

    def load_weights(self, weights: Tensors) -> None:
        with self._replacing_parameters():
            self.model.load_state_dict(weights)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_weights(state["model"])
        if len(state["rank_buffers"]) == distributed.world_size():
            self.network.load_buffers(state["rank_buffers"][distributed.rank()])
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in state["trainable"])
        self.network.set_modes(state["modes"])
        optimizers.load_by_name(self.optimizer, self.model, state["optimizer"])
        self.base_rates = state["scheduler"]["base_rates"]
        self.scaler.load_state_dict(state["scaler"])


def _with_sync_batchnorm(model: nn.Module, device: torch.device) -> nn.Module:
    if device.type != "cuda":
        raise InputError("train.sync_batchnorm needs GPUs. Set it to false on CPUs.")
    # timm's BatchNorm layers hold their activations, which torch's converter would drop.
    converter: Any = sys.modules.get("timm.layers", nn.SyncBatchNorm)
    return converter.convert_sync_batchnorm(model)
