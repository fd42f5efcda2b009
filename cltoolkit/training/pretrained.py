"""What the trainer does for a pretrained or frozen backbone."""

from dataclasses import replace

from torch import nn

from cltoolkit.augment.transforms import run_on_first
from cltoolkit.base.console import say, warn_once
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.features import are_features
from cltoolkit.models.heads import Classifier
from cltoolkit.objectives.metrics import Mean
from cltoolkit.strategies.base import members
from cltoolkit.training.setup import Setup


def with_models_transform(
    benchmark: Benchmark, model: nn.Module, has_earlier_defaults: bool
) -> Benchmark:
    """`benchmark`, with the model's own preprocessing if it has no transform at all."""
    has_transform = benchmark.transform or benchmark.eval_transform or benchmark.ffcv.pipeline
    own = model.preprocessing if isinstance(model, Classifier) else None
    if has_transform or own is None or (has_earlier_defaults and not own.resizes):
        return benchmark
    if (first := next(iter(benchmark.stream), None)) is None:
        return benchmark
    example = run_on_first([], first.train)
    if example.is_floating_point() and not 0 <= example.min() <= example.max() <= 1:
        return benchmark  # the user's dataset has normalised it
    own = own.as_earlier() if has_earlier_defaults else own
    resized = f"resized to {own.side} pixels and " * own.resizes
    say(f"Images are {resized}normalised, as the model wants them.")
    transform = own.transform(channels=len(example))
    return replace(benchmark, transform=transform, eval_transform=transform)


def cached_backbone(setup: Setup, images: Dataset) -> nn.Module | None:
    """The backbone whose stored features can take the place of `images`, if there is one."""
    model = setup.model
    if (
        type(model) is not Classifier
        or not model.is_frozen
        or are_features(images)
        or not len(images)
    ):
        return None
    weights = list(model.backbone.parameters())
    if not weights or any(weight.requires_grad for weight in weights):
        return None
    if reason := _unsupported_reason(setup, model.backbone, images):
        warn_once(f"The frozen backbone's features are not cached, since {reason}.")
        return None
    return model.backbone


def _unsupported_reason(setup: Setup, backbone: nn.Module, images: Dataset) -> str | None:
    for owner in (*members(setup.strategy), *setup.callbacks):
        if not getattr(owner, "takes_features", _is_ours(type(owner))):
            return (
                f"{type(owner).__name__} may look at the images. If it only passes rows.x on to "
                "the model, give its class takes_features = True"
            )
    for name, metric in setup.metrics.items():
        own = metric.function if isinstance(metric, Mean) else metric
        if not getattr(own, "takes_features", _is_ours(own)):
            return f"the metric {name} may look at the images. If not, set its takes_features"
    for layer in backbone.modules():
        if layer.training or layer._forward_hooks or layer._forward_pre_hooks:
            return f"its {type(layer).__name__} is in training mode, or has a hook"
    if setup.train.parallel == "fsdp" or not setup.has_classes:
        return 'that is for classification with parallel = "ddp"'
    if images.compact().user_sources:
        return "a dataset of your own may augment its samples. Use a reader of cl.data"
    return None


def _is_ours(code: object) -> bool:
    return getattr(code, "__module__", "").startswith("cltoolkit.")
