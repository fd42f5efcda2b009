"""Makes a benchmark's data fit the objective: labels for classes, or else the samples' targets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from cltoolkit.base.errors import InputError
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.benchmarks.stream import Experience
from cltoolkit.data.class_names import match_classes
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.tokens import Tokens
from cltoolkit.data.user_code.samples import is_whole_row
from cltoolkit.models.heads import Classifier, Head
from cltoolkit.models.network import takes_task
from cltoolkit.objectives.base import Objective
from cltoolkit.strategies.base import overrides
from cltoolkit.training.setup import Setup


def with_targets(benchmark: Benchmark, setup: Setup) -> Benchmark:
    if setup.has_classes:
        return benchmark
    changed: WeakKeyDictionary[Dataset, Dataset] = WeakKeyDictionary()  # a test set may be shared

    def of(images: Any) -> Any:
        if images is None or (own := changed.get(images) or images.with_own_targets()) is images:
            return images
        return changed.setdefault(images, own)

    def mapped(experience: Experience) -> Iterator[Experience]:
        names = "train", "test", "validation"
        yield replace(experience, **{name: of(getattr(experience, name)) for name in names})

    tests = benchmark.all_tests
    return replace(
        benchmark._reshaped(mapped, benchmark.stream.length),
        all_tests=tests and (lambda: [of(test) for test in tests()]),
    )


def check_data(images: Dataset | None, setup: Setup) -> None:
    if images is None or (setup.has_classes and not images.has_own_targets):
        return
    sample = images.example_sample()
    if not is_whole_row(sample):  # which a collate_fn takes apart
        setup.objective.check(*images.example())
    _check_vocabulary(images.compact(), setup.model)


def _check_vocabulary(images: Dataset, model: nn.Module) -> None:
    """On a GPU, an id or a position that is too large ends in an assertion that names nothing."""
    config = getattr(model, "config", None)
    size = getattr(config, "vocab_size", None)
    positions = getattr(config, "max_position_embeddings", None)
    for source in (source for source in images.sources if isinstance(source, Tokens)):
        if positions and source.length > positions:
            raise InputError(
                f"Windows have {source.length} tokens, and the model has {positions} positions. "
                "Lower the length, or raise max_position_embeddings in the model's config."
            )
        if size and source.largest_sampled >= size:
            raise InputError(
                f"{source._title} has the token {source.largest_sampled}, and the model's "
                f"vocabulary has {size}. Use the model's own tokenizer, and check the file's dtype."
            )


def with_runs_labels(images: Dataset, benchmark: Benchmark, experience: Experience) -> Dataset:
    """Data to evaluate has the class names, or else the labels, that the scenario was given."""
    names = experience.train.names
    if images.names is None and benchmark.given_labels is not None:
        return _renumbered(images, benchmark.given_labels)
    if names is not None:
        images = match_classes(images, names, "the dataset to evaluate")
    elif images.names not in (None, tuple(map(str, range(len(images.classes))))):
        raise InputError(
            f"The dataset has classes such as {images.classes[0]!r}, and the run's have no names "
            "to match them with. Give it the run's labels with its relabel, or pass a test set of "
            "the benchmark, as in stream[0].test."
        )
    if benchmark.reuses_labels and images.targets.max() >= (benchmark.classes or 0):
        raise InputError(
            f"The dataset has the label {images.targets.max()}, and this run's experiences have "
            "labels of their own. Pass a test set of the benchmark, as in stream[0].test."
        )
    return images


def _renumbered(images: Dataset, given_labels: Sequence[int]) -> Dataset:
    new_label = {given: label for label, given in enumerate(given_labels)}
    present, places = np.unique(images.targets, return_inverse=True)
    for label in set(present.tolist()) - new_label.keys():
        raise InputError(
            f"The dataset has the label {label}, which the benchmark's data does not have. Give it "
            "the labels that the scenario was given: the run's own are looked up from those."
        )
    return images.relabel(np.array([new_label[label] for label in present.tolist()])[places])


def in_given_order(scores: torch.Tensor, given_labels: Sequence[int]) -> torch.Tensor:
    """With a column for each label that the scenario was given, from the lowest up."""
    if list(given_labels) == sorted(given_labels):
        return scores
    lacking = max(len(given_labels) - scores.shape[1], 0)  # of a head that has not grown so far
    padded = nn.functional.pad(scores, (0, lacking), value=-torch.inf)
    return padded[:, np.argsort(given_labels).tolist()]


def require_a_head_for_each_task(benchmark: Benchmark, setup: Setup) -> None:
    """Tasks that number their classes from 0 would overwrite each other in one head."""
    model = setup.model
    if not (benchmark.reuses_labels and (benchmark.tasks or 1) > 1):
        return
    if type(model) is Classifier:
        sees_tasks = not isinstance(model.head, Head) or model.head.per_task
    else:
        sees_tasks = takes_task(model)
    has_own_outputs = type(setup.objective).outputs is not Objective.outputs
    if not (sees_tasks or has_own_outputs or overrides(setup.strategy, "predict")):
        raise InputError(
            "The benchmark is task-incremental, but all tasks would share one head. Make the model "
            "with tasks=1, which grows, or give its forward a task argument. For one head, use "
            "the shared_labels scenario."
        )
