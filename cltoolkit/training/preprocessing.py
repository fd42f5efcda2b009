"""Give a benchmark the preprocessing of a pretrained model."""

from dataclasses import replace

from torch import nn

from cltoolkit.augment.transforms import run_on_first
from cltoolkit.base.console import say
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.models.heads import Classifier


def with_models_transform(
    benchmark: Benchmark, model: nn.Module, has_earlier_defaults: bool
) -> Benchmark:
    """Return `benchmark`, with the model's own preprocessing if it has no transform at all."""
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
