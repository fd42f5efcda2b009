"""What PyTorch users naturally write, and FSDP would get wrong or refuse in riddles."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from cltoolkit.base.errors import InputError
from cltoolkit.parallel import sharded

PENALTY_ADVICE = (
    "add a penalty's gradient to weight.grad in adjust_gradients, and make its anchor with "
    "weight.detach().clone()"
)
_ADVICE = {
    "does not support deepcopy": "A sharded model cannot be copied with deepcopy. Use "
    "context.frozen_model().",
    "mixed torch.Tensor and DTensor": "A sharded weight was used together with a tensor that is "
    "whole. Weights are whole only inside the forward pass of the model, or of their own block. "
    f"Call the model itself, or read weight.full_tensor() on all ranks; {PENALTY_ADVICE}.",
}


@contextmanager
def guarded() -> Iterator[None]:
    """Around a run with a sharded model."""
    from torch.distributed.tensor import DTensor

    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def checked_backward(*arguments: Any, **named: Any) -> Any:
        if not named.get("accumulate_grad", True) and any(map(sharded.is_shard, arguments[4])):
            raise InputError(
                'With parallel="fsdp", torch.autograd.grad would give zeros for the weights. Use '
                "context.gradient(loss)."
            )
        return run_backward(*arguments, **named)

    with ExitStack() as stack:
        stack.enter_context(patch("torch.autograd._engine_run_backward", checked_backward))
        stack.enter_context(patch.object(DTensor, "data", property(_data, _set_data), create=True))
        stack.enter_context(patch.object(DTensor, "item", _item, create=True))
        stack.enter_context(patch.object(DTensor, "__float__", _float, create=True))
        stack.enter_context(patch.object(DTensor, "__bool__", _bool, create=True))
        try:
            yield
        except (AssertionError, RuntimeError) as error:
            for sign, advice in _ADVICE.items():
                if sign in str(error):
                    raise InputError(f'{advice} This holds for parallel="fsdp".') from error
            if "BFloat16" in str(error):
                error.add_note(
                    "With bf16, FSDP gathers all weights in bf16. Where autocast is off, cast the "
                    "weight too, as in functional.linear(x.float(), layer.weight.float())."
                )
            raise


def _data(shard: torch.Tensor) -> torch.Tensor:
    return shard.detach()


@torch.no_grad()
def _set_data(shard: torch.Tensor, value: torch.Tensor) -> None:
    """FSDP keeps the memory that it began with, so `weight.data = ...` would change nothing."""
    shard.copy_(sharded.like(value, shard))


def _item(shard: torch.Tensor) -> Any:
    """Of a sum or a norm, torch would give this rank's part."""
    return sharded.whole(shard.detach()).item()


def _float(shard: torch.Tensor) -> float:
    return float(_item(shard))


def _bool(shard: torch.Tensor) -> bool:
    return bool(_item(shard))
