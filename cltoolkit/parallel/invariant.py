"""`world_invariant`: BatchNorm over the global batch, and dropout that is keyed by row.

It steps into torch's functions, so no module is replaced.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn, overrides
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data import fields
from cltoolkit.parallel import batchnorm, keyed

_TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_CAN_REDISPATCH = hasattr(overrides, "redispatch_function")


@dataclass
class _Pass:
    """A forward pass of the model."""

    rows: int  # with 0, the model runs on one row that does not count
    keys: torch.Tensor | None  # of the rows, if they are a step's
    key: int | None = None  # its own, once it has drawn
    draws: int = 0


class Invariant(overrides.TorchFunctionMode):
    def __init__(self, trained: nn.Module, device: torch.device) -> None:
        super().__init__()
        self._trained = trained
        self._device = device
        self._is_in_step = False
        self._is_in_attention = False
        self._pass: _Pass | None = None
        self._keys: dict[int, tuple[Any, torch.Tensor]] = {}  # by the id of x, which it holds
        self._step_key = 0
        self._loss = 0  # which of the step's losses is being computed; below 0 after it
        self._passes = 0  # that have drawn, since then
        self._names_layers = True
        draw = self._uniform
        self._rules: dict[Any, Callable[..., Any]] = {
            functional.batch_norm: self._batch_norm,
            functional.dropout: partial(keyed.dropout, draw, None),
            functional.dropout1d: partial(keyed.dropout, draw, -1),
            functional.dropout2d: partial(keyed.dropout, draw, 2),
            functional.dropout3d: partial(keyed.dropout, draw, 2),
            functional.scaled_dot_product_attention: partial(keyed.attention, draw),
            torch.Tensor.bernoulli_: partial(keyed.bernoulli_in_place, draw),
            torch.rand: partial(keyed.rand, draw),
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # An older torch cannot look inside it. Its dropout is then refused as any other draw is.
        if func is functional.multi_head_attention_forward and _CAN_REDISPATCH:
            return self._inside_attention(func, types, args, kwargs)
        rule = self._rules.get(func)
        result = NotImplemented if rule is None else rule(*args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result

    def _inside_attention(self, func: Any, *call: Any) -> Any:
        self._is_in_attention = True
        try:
            with self:
                return overrides.redispatch_function(func, *call)
        finally:
            self._is_in_attention = False

    def begin_step(self, key: int) -> None:
        self._keys.clear()
        self._step_key = key
        self._loss = self._passes = 0

    def note_rows(self, x: Any, keys: torch.Tensor) -> None:
        self._keys[id(x)] = x, keys

    def begin_phase(self) -> None:
        self._names_layers = True
        for name, layer in self._trained.named_modules():
            if layer.training and (why := _unsupported_reason(layer)):
                raise _cannot(f"{name.removeprefix('model.')} {why}")

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a strategy's `train_step`. What still draws from torch's generator is refused."""
        before = self._generator_state()
        with ExitStack() as stack:
            if self._names_layers:  # it slows the step, so only a phase's first has it
                for name, layer in self._trained.named_modules():
                    watch = partial(self._require_no_draw, before, name.removeprefix("model."))
                    stack.enter_context(layer.register_forward_hook(watch))
            self._names_layers = False
            self._is_in_step = True
            stack.callback(setattr, self, "_is_in_step", False)
            stack.enter_context(self)
            yield
        self._require_no_draw(before, "The strategy or the model")

    def _generator_state(self) -> list[torch.Tensor]:
        on_gpu = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    def _require_no_draw(self, before: list[torch.Tensor], name: str, *_: Any) -> None:
        if not all(map(torch.equal, before, self._generator_state())):
            raise _cannot(
                f"{name} draws from torch's generator. Use nn.Dropout or DropPath in the model, "
                "and draw what all ranks share from random or numpy"
            )

    @contextmanager
    def loss(self, number: int) -> Iterator[None]:
        """Around each micro-batch of the step's loss `number`, counted from 1."""
        self._loss = number
        self._passes = 0
        try:
            yield
        finally:
            self._loss = -number
            self._passes = 0

    @contextmanager
    def forward(self, x: Any) -> Iterator[None]:
        _, keys = self._keys.get(id(x), (None, None))
        self._pass = _Pass(fields.row_count(x), keys)
        try:
            with nullcontext() if self._is_in_step else self:
                yield
        finally:
            self._pass = None

    def repeater(self) -> AbstractContextManager[None]:
        """For a block that is computed again in the backward pass."""
        if self._pass is not None:
            self._name_pass(self._pass)
        return _Repetition(self, self._pass and replace(self._pass))

    def _name_pass(self, present: _Pass) -> int:
        """Passes that never draw take no number, since their count may depend on the ranks."""
        if present.key is None:
            present.key = key_of(self._step_key, self._loss, self._passes)
            self._passes += 1
        return present.key

    def _uniform(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        present = self._pass
        if present is None or present.keys is None:
            raise _cannot(
                "dropout or a random draw is applied to something other than a step's rows. Keep "
                "it in the model, and use rows.logits, or pass rows.x itself to context.logits"
            )
        rows = max(present.rows, 1)
        may_be_second = len(shape) == 3 and rows > 1 and shape[1] == rows and shape[0] != rows
        if not shape or shape[0] % rows or (may_be_second and not self._is_in_attention):
            raise _cannot(
                f"dropout is applied to the shape {tuple(shape)}, in a pass over {rows} rows. Let "
                "the rows come first, as with batch_first=True"
            )
        present.draws += 1
        keys = present.keys if present.rows else present.keys.new_zeros(1)
        own = key_of(self._name_pass(present), present.draws)
        return keyed.uniform(keys.to(device) ^ own, shape)

    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        """For a model that calls the function itself. BatchNorm's layers do not get here."""
        if not training or not distributed.has_peers():
            return NotImplemented

        def normalise(x: torch.Tensor) -> torch.Tensor:
            statistics = running_mean, running_var
            return batchnorm.batch_norm(x, *statistics, weight, bias, training, momentum, eps)

        is_filler = self._pass is not None and not self._pass.rows
        return batchnorm.without_filler(normalise, input) if is_filler else normalise(input)


class _Repetition(AbstractContextManager[None]):
    def __init__(self, mode: Invariant, first: _Pass | None) -> None:
        self._mode = mode
        self._first = first

    def __enter__(self) -> None:
        self._outer = self._mode._pass
        self._mode._pass = self._first and replace(self._first)
        self._mode.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._mode.__exit__(*error)
        self._mode._pass = self._outer


def _unsupported_reason(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.SyncBatchNorm):
        return "is a SyncBatchNorm. Use plain BatchNorm, which then sees the global batch"
    if isinstance(layer, _BatchNorm) and not layer.track_running_stats:
        return "would normalise test batches by themselves. Set its track_running_stats"
    if isinstance(layer, _InstanceNorm) and layer.track_running_stats:
        return "keeps statistics of each rank's rows. Set its track_running_stats to False"
    if (
        isinstance(layer, _TRANSFORMER_LAYERS)
        and layer.dropout.p > 0
        and not layer.self_attn.batch_first
    ):
        return "has the rows second. Make it with batch_first=True"
    return None


def _cannot(why: str) -> InputError:
    return InputError(f"world_invariant cannot hold: {why}. Or set it to false.")
