"""What a user asks of FFCV: pipelines of its own operations, and options for its Loader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.base.options import Count, Section, parse
from cltoolkit.data.formats.beton_format import load_ffcv

Operations = tuple[Any, ...]

_SAMPLERS_OWN = ("batch_size", "order", "indices", "seed", "drop_last", "distributed")
# FFCV sets these on an operation when it compiles it.
_SET_BY_FFCV = ("metadata", "memory_read", "field", "max_height", "max_width", "enable_int16conv")


class FfcvOptions(Section):
    os_cache: bool = True
    batches_ahead: Count | None = None
    num_workers: Count | None = None
    recompile: bool = False


@dataclass(frozen=True)
class FfcvSetup:
    pipeline: Operations | None = None
    eval_pipeline: Operations | None = None
    options: FfcvOptions | None = None

    @classmethod
    def of(cls, pipeline: Any, eval_pipeline: Any, options: Mapping[str, Any]) -> "FfcvSetup":
        """Check what the user gave."""
        for name in options.keys() & _SAMPLERS_OWN:
            raise InputError(
                f"FFCV's option {name} cannot be set: the sampler decides the batches, and the "
                "process group decides distributed mode. Leave it out."
            )
        return cls(
            _checked("pipeline", pipeline),
            _checked("eval_pipeline", eval_pipeline),
            parse(FfcvOptions, options, " among FFCV's options") if options else None,
        )

    @property
    def has_operations(self) -> bool:
        return self.pipeline is not None or self.eval_pipeline is not None

    def require_backend(self, backend: str) -> None:
        if self.has_operations and backend not in ("ffcv", "prefer-ffcv"):
            raise InputError(
                f"The {backend} backend cannot run an FFCV pipeline. Use the ffcv backend, or give "
                "a torchvision transform in its place."
            )

    def operations(self, evaluation: bool) -> Operations | None:
        return self.eval_pipeline if evaluation else self.pipeline

    def settings(self) -> dict[str, Any]:
        """What decides a run's result, as flat JSON. It is empty without FFCV's own operations."""
        found: dict[str, Any] = {}
        for name in "pipeline", "eval_pipeline":
            if (operations := getattr(self, name)) is not None:
                found[f"ffcv.{name}"] = [type(each).__name__ for each in operations]
                for place, operation in enumerate(operations):
                    prefix = f"ffcv.{name}.{place}.{type(operation).__name__}"
                    found |= {f"{prefix}.{key}": v for key, v in _arguments(operation).items()}
        if found:
            found["ffcv.recompile"] = self.options is not None and self.options.recompile
        return found


NO_SETUP = FfcvSetup()


def _checked(name: str, pipeline: Any) -> Operations | None:
    if pipeline is None:
        return None
    ffcv = load_ffcv()
    example = "[RandomResizedCropRGBImageDecoder((224, 224)), ToTensor(), ToTorchImage()]"
    if not isinstance(pipeline, list | tuple) or not pipeline:
        raise InputError(
            f"{name} is {pipeline!r}. Give a list of FFCV's operations for the image, as in "
            f"{example}."
        )
    for step in pipeline:
        if not isinstance(step, ffcv.pipeline.operation.Operation | torch.nn.Module):
            raise InputError(
                f"{name} holds {step!r}, which is neither an FFCV operation nor a torch module. "
                f"Write it as in {example}."
            )
    is_cpu_tensor = False
    for step in pipeline:
        if isinstance(step, ffcv.transforms.NormalizeImage) and is_cpu_tensor:
            raise InputError(
                f"{name} has NormalizeImage after ToTensor, which FFCV can run only on a GPU. "
                "Move it before ToTensor."
            )
        if isinstance(step, ffcv.transforms.ToTensor):
            is_cpu_tensor = True
        elif isinstance(step, ffcv.transforms.ToDevice):
            is_cpu_tensor = torch.device(step.device).type == "cpu"
    return tuple(pipeline)


def _arguments(operation: Any) -> dict[str, Any]:
    """An operation's settings. They are the same before and after FFCV has run it."""
    from ffcv.transforms import NormalizeImage, ToDevice

    if isinstance(operation, ToDevice):  # it differs between ranks
        return {}
    if isinstance(operation, NormalizeImage):  # its other attributes follow the device
        return {"table": _described(operation.lookup_table)}
    public = {key: v for key, v in vars(operation).items() if not key.startswith("_")}
    if isinstance(operation, torch.nn.Module):
        public |= dict(operation.named_children())
    return {key: _described(v) for key, v in public.items() if key not in _SET_BY_FFCV}


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    if isinstance(value, np.generic):
        return _described(value.item())
    if isinstance(value, np.ndarray):
        return _described(value.tolist()) if value.size <= 16 else f"{key_of(value):016x}"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Sequence):
        return [_described(part) for part in value]
    if isinstance(value, torch.nn.Module):
        return [type(value).__name__, _arguments(value)]
    if isinstance(value, torch.dtype | np.dtype):
        return str(value)
    # Never a repr, which may hold an address. Enums have a name; functions and classes, a __name__.
    return str(getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__))
