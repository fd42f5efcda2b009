"""The services that the trainer offers a strategy. `strategies.Context` describes them."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial, reduce
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.benchmarks.stream import Experience
from cltoolkit.data import fields
from cltoolkit.data.convert import as_dataset
from cltoolkit.data.dataset import Dataset, join
from cltoolkit.models.heads import overlaid
from cltoolkit.models.network import DTYPES, FrozenModel, Network, widened
from cltoolkit.objectives.base import Objective, row_weights
from cltoolkit.objectives.metrics import Metric
from cltoolkit.parallel import graph, sharded
from cltoolkit.strategies.phase import Phase
from cltoolkit.strategies.rows import Attached, Columns, Forward, Rows, Share, Tensors
from cltoolkit.strategies.step import only
from cltoolkit.training import features, scoring
from cltoolkit.training.feed import Feed
from cltoolkit.training.learner import Learner
from cltoolkit.training.monitor import Monitor
from cltoolkit.training.pairs import Pairs
from cltoolkit.training.passes import Passes
from cltoolkit.training.position import Position
from cltoolkit.training.pretrained import cached_backbone
from cltoolkit.training.setup import Setup
from cltoolkit.training.targets import check_data, in_given_order, with_runs_labels
from cltoolkit.training.updates import Updates


class TrainingContext:
    experience: Experience

    def __init__(
        self,
        setup: Setup,
        benchmark: Benchmark,
        learner: Learner,
        updates: Updates,
        passes: Passes,
        position: Position,
        monitor: Monitor,
        stop_unsaved: Callable[[], None],
    ) -> None:
        self.model = learner.model
        self.device = learner.device
        self.stream = benchmark.stream
        self.batch_size = setup.train.batch_size
        self.phase: Phase | None = None
        self.objective = setup.objective
        self.invariant = updates.invariant
        self.tasks = self.old_tasks = self._listed(set())
        self._classes = self._old_classes = self._listed(set())
        self._new_classes = self._experience_classes = self._classes
        self._setup = setup
        self._benchmark = benchmark
        self._learner = learner
        self._updates = updates
        self._passes = passes
        self._position = position
        self._monitor = monitor
        self._stop_unsaved = stop_unsaved
        self._network = self._network_of(self.model)
        self._has_own_outputs = type(self.objective).outputs is not Objective.outputs
        self._phase_network: Network | None = None  # where a phase has a model of its own
        self._feed: Feed | None = None
        self._seen_classes: set[int] = set()
        self._seen_before: set[int] = set()  # this experience
        self._seen_tasks: set[int] = set()
        self._outputs_needed = 0
        self.pairs = Pairs([setup.strategy, *setup.callbacks])

    def _network_of(self, model: nn.Module) -> Network:
        return Network(model, self.device, self._setup.train.precision)

    # The trainer calls these.

    def enter(self, experience: Experience) -> None:
        self.experience = experience
        self._old_classes = self._classes
        self._seen_before = set(self._seen_classes)
        self._new_classes = self._listed(set())
        present = experience.classes if self._setup.has_classes else ()
        self._experience_classes = self._listed(set(present))
        self.old_tasks = self.tasks
        self._note_labels(experience.train)

    @contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        self.phase = phase
        try:
            yield
        finally:
            self.phase = None

    @contextmanager
    def feeding(self, feed: Feed, model: nn.Module | None) -> Iterator[None]:
        """A phase's groups may reach past the experience, as Joint's do."""
        for part in feed.unseen:
            self._note_labels(part)
        self.grow_heads()
        self._feed = feed
        if model is not None:
            self._phase_network = self._network_of(model)
        try:
            yield
        finally:
            self._feed = self._phase_network = None

    def _note_labels(self, images: Dataset) -> None:
        classes = _distinct(images.targets) if self._setup.has_classes else []
        self.note_seen(classes, _distinct(images.tasks))

    def seen(self) -> list[list[int]]:
        """The arguments for `note_seen`."""
        return [sorted(self._seen_classes), sorted(self._seen_tasks)]

    def note_seen(self, classes: list[int], tasks: list[int]) -> None:
        if not (self._seen_classes.issuperset(classes) and self._seen_tasks.issuperset(tasks)):
            self._seen_classes.update(classes)
            self._seen_tasks.update(tasks)
            self._classes = self._listed(self._seen_classes)
            self._new_classes = self._listed(self._seen_classes - self._seen_before)
            self.tasks = self._listed(self._seen_tasks)
            self._outputs_needed = max(self._seen_classes, default=-1) + 1

    def _listed(self, values: set[int]) -> torch.Tensor:
        return torch.tensor(sorted(values), dtype=torch.int64, device=self.device)

    def grow_heads(self) -> None:
        seed = key_of("head", self._setup.seed, self.experience.index)
        self._learner.grow(self._outputs_needed, max(self._seen_tasks) + 1, seed)

    def scores(
        self,
        datasets: list[Dataset],
        between_batches: Callable[[], None] | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> scoring.Scores:
        images = join(datasets)
        self._check_tasks(images)

        def pausing(batches: Iterable[Rows]) -> Iterator[Rows]:
            for rows in batches:
                yield rows
                if between_batches is not None:
                    between_batches()

        sizes = [len(dataset) for dataset in datasets]
        predict = self._setup.strategy.predict
        metrics = metrics or self._setup.metrics
        with closing(self._rows_of(images, between_batches)) as batches:
            has_classes = self._setup.has_classes
            return scoring.scores(
                pausing(batches), sizes, predict, metrics, self.device, has_classes
            )

    def predictions(self, data: Any) -> torch.Tensor:
        images = self._like_the_run(data, has_labels=False)
        self._check_tasks(images)
        predict = self._setup.strategy.predict
        has_classes = self._setup.has_classes
        with self._evaluation():
            found = self.gather(
                images, lambda rows: scoring.checked_scores(predict(rows), rows, has_classes)
            )
        scoring.require_defined(int(scoring.undefined_rows(found)), len(found))
        given = self._benchmark.given_labels
        if not has_classes or given is None:
            return found
        names = images.names
        is_the_runs = names is not None and names == self.experience.train.names
        return found if is_the_runs else in_given_order(found, given)

    def _check_tasks(self, images: Dataset) -> None:
        heads = [head.shape[0] for head in self._learner.heads if head.per_task]
        if heads and images.tasks.max() >= min(heads):
            raise InputError(
                f"The test data has the task {images.tasks.max()}, for which the model has no head "
                "yet. Make its Head with that many tasks, or give each experience its own test set."
            )

    def _like_the_run(self, data: Any, has_labels: bool) -> Dataset:
        """A user's dataset, with the run's labels."""
        if data is None:
            raise InputError(
                "There is no data to evaluate. For context.experience.validation, hold some out "
                "with benchmark.with_validation(0.1), or benchmark.validation in a config."
            )
        images = as_dataset(data)
        if not len(images):
            raise InputError("The dataset to evaluate has no samples.")
        if self._setup.has_classes:
            images = (
                with_runs_labels(images, self._benchmark, self.experience) if has_labels else images
            )
        else:
            images = images.with_own_targets()
        if has_labels:
            check_data(images, self._setup)
        return images

    @contextmanager
    def _evaluation(self) -> Iterator[dict[str, float]]:
        """The hooks around one that a hook or the user asks for. It yields figures to fill in."""
        owners = self.pairs.to_begin()
        figures: dict[str, float] = {}
        for owner in self.pairs.beginning(owners):
            owner.begin_evaluation(self)
        try:
            yield figures
        finally:
            for owner in self.pairs.ending(owners):
                owner.end_evaluation(self, dict(figures))

    # Rows and our own strategies call these.

    @property
    def moment(self) -> int:
        return self._updates.moment

    def output(self, columns: Columns) -> Any:
        network = self._network
        compiled = self._updates.compiled
        if self._phase_network is not None and not self._passes.is_over_images:
            network = self._phase_network
            compiled = None
        if not self._has_own_outputs:
            return self._pass_over(
                columns.x, partial(network.output, columns.x, columns.task, compiled)
            )
        outputs = partial(self.objective.outputs, cast(Any, compiled or network.model))
        return self._pass_over(columns.x, partial(network.run, outputs, columns))

    def _pass_over(self, x: Any, forward: Callable[[], Any]) -> Any:
        rows = fields.row_count(x)
        with (
            self._learner.special_layers.adjusted(rows),
            nullcontext() if self.invariant is None else self.invariant.forward(x),
        ):
            output = forward()
        if not rows:
            graph.note_filler(output)
        return output

    def note_rows(self, columns: Columns) -> None:
        if self.invariant is not None and columns.key is not None:
            self.invariant.note_rows(columns.x, columns.key)

    def sum_over_gradients(
        self,
        images: Dataset,
        loss: Callable[[Rows], torch.Tensor],
        add: Callable[[torch.Tensor, torch.Tensor], Any],
    ) -> Tensors:
        is_sharded = self._learner.is_sharded

        def of_batch(rows: Rows, sums: Tensors) -> Tensors:
            for row in _single_rows(rows, of_all_ranks=is_sharded):
                with torch.enable_grad():
                    gradients = self._updates.gradient_of_one_row(loss(row))
                for total, gradient in zip(sums.values(), gradients, strict=True):
                    add(total, gradient)
            return sums

        if not is_sharded:
            return self.sum(images, lambda rows: of_batch(rows, self.padded({})))
        with closing(self._rows_of(images)) as batches:
            return reduce(lambda sums, rows: of_batch(rows, sums), batches, self.padded({}))

    def logits_in(self, output: Any) -> torch.Tensor:
        logits = self._network.logits_in(output)
        if logits.ndim and logits.shape[-1] < self._outputs_needed:
            raise InputError(
                f"The model has {logits.shape[-1]} outputs, but the data has the label "
                f"{self._outputs_needed - 1}. Widen its last layer, or end it in a "
                "cltoolkit.models.Head, which grows."
            )
        return logits

    # Strategies call the rest.

    @property
    def classes(self) -> torch.Tensor:
        return self._if_classifying(self._classes)

    @property
    def old_classes(self) -> torch.Tensor:
        return self._if_classifying(self._old_classes)

    @property
    def new_classes(self) -> torch.Tensor:
        return self._if_classifying(self._new_classes)

    @property
    def experience_classes(self) -> torch.Tensor:
        return self._if_classifying(self._experience_classes)

    def _if_classifying(self, classes: torch.Tensor) -> torch.Tensor:
        if not self._setup.has_classes:
            raise InputError(
                f"The strategy asks for the classes, and {type(self.objective).__name__} has none. "
                "If it has, derive it from cltoolkit.objectives.Classification."
            )
        return classes

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def place(self) -> tuple[int, int]:
        """The epoch, and the step in it."""
        return self._current_feed("place").place(self._position)

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return self._learner.parameters

    def attach(self, name: str, module: Attached, **optimizer_group: Any) -> Attached:
        self._learner.attach(name, module, optimizer_group)
        return module

    def logits(self, x: torch.Tensor, task: torch.Tensor | None = None) -> torch.Tensor:
        return self.logits_in(self.output(_inputs_alone(x, task, self._has_own_outputs)))

    def features(self, x: torch.Tensor, task: torch.Tensor | None = None) -> torch.Tensor:
        return self._pass_over(x, partial(self._network.features, x, task))

    def masked(self, logits: torch.Tensor) -> torch.Tensor:
        masks = self._setup.train.mask_unseen and len(self._classes)
        return only(logits, self._classes) if masks else logits

    def frozen_model(self) -> FrozenModel:
        copied = partial(sharded.copied, compute_dtype=DTYPES[self._setup.train.precision])
        if not self._has_own_outputs:
            return self._network.frozen(copied)
        return self._network.frozen(copied, partial(_own_output, self.objective))

    def gradient(self, loss: torch.Tensor) -> Tensors:
        return self._updates.gradient(loss)

    def trial(self) -> AbstractContextManager[None]:
        return self._updates.trial()

    def padded(self, tensors: Tensors) -> Tensors:
        def fitted(tensor: torch.Tensor | None, weight: torch.Tensor) -> torch.Tensor:
            if tensor is not None and tensor.shape == weight.shape:
                return tensor
            return overlaid(torch.zeros_like(weight), tensor)

        return {name: fitted(tensors.get(name), weight) for name, weight in self.parameters.items()}

    def restart(self, state: Tensors) -> None:
        self._learner.restart(state)
        self.grow_heads()
        self._learner.reset_optimizer()

    def new_labels(self) -> torch.Tensor:
        labels = self._current_feed("new_labels").new_labels(self._position)
        return fields.uploaded(labels, self.device)

    def end_phase(self) -> None:
        self._current_feed("end_phase")
        self._position.end_phase_early()

    def _current_feed(self, name: str) -> Feed:
        if self._feed is None:
            raise InputError(f"context.{name} is for a step or the end of an epoch, not this hook.")
        return self._feed

    def log(self, name: str, value: Any) -> None:
        self._monitor.note(name, value)

    def evaluate(self, data: Any, metrics: Mapping[str, Metric] | None = None) -> dict[str, float]:
        with self._monitor.clock(running=False):
            images = self._like_the_run(data, has_labels=True)
            with self._evaluation() as figures:
                found = self.scores([images], metrics=metrics)
                figures |= {f"{name}/mean": row[0] for name, row in found.items()}
        return {name: figures[0] for name, figures in found.items()}

    def cached(
        self, data: Any, frozen_module: nn.Module, pause: Callable[[], None] | None = None
    ) -> Dataset:
        if self._setup.train.parallel == "fsdp" or as_dataset(data).has_own_targets:
            raise InputError(
                'context.cached is for labelled samples and parallel = "ddp". Run the frozen '
                "module in each step."
            )
        network = Network(frozen_module.to(self.device), self.device, self._setup.train.precision)

        def compute(images: Dataset) -> torch.Tensor:
            batches = self._passes.rows_of(images, self)
            return _joined(batches, len(images), lambda rows: widened(network.output(rows.x, None)))

        benchmark = self._benchmark
        setup = self._setup
        images = setup.loader.store, setup.loader.max_side, setup.collate_fn
        made_with = (
            benchmark.eval_transform,
            benchmark.ffcv.settings(),
            images,
            setup.train.precision,
        )
        return features.cached(
            as_dataset(data),
            frozen_module,
            made_with,
            compute,
            setup.loader.cache_dir,
            pause or self._stop_unsaved,
            setup.evaluation_rows * distributed.world_size(),
        )

    def _rows_of(
        self, images: Dataset, pause: Callable[[], None] | None = None
    ) -> Generator[Rows, None, None]:
        backbone = cached_backbone(self._setup, images)
        if backbone is None:
            return self._passes.rows_of(images, self)
        return self._passes.rows_of(self.cached(images, backbone, pause), self, are_features=True)

    def gather(self, images: Dataset, function: Callable[[Rows], torch.Tensor]) -> torch.Tensor:
        return _joined(self._rows_of(images), len(images), function)

    def sum(self, images: Dataset, function: Callable[[Rows], Tensors]) -> Tensors:
        sums: Tensors = {}
        with closing(self._rows_of(images)) as batches:
            for rows in batches:
                for name, value in function(rows).items():
                    sums[name] = sums[name] + value if name in sums else value
        return {name: distributed.total(value.contiguous()) for name, value in sums.items()}


def _distinct(labels: np.ndarray) -> list[int]:
    if len(labels) and labels.min() == labels.max():  # a corpus's take no memory, and must not
        return [int(labels[0])]
    return np.flatnonzero(np.bincount(labels)).tolist()


def _single_rows(rows: Rows, of_all_ranks: bool) -> Iterator[Rows]:
    """Each row alone. With `of_all_ranks`, the other ranks' come as no rows, in their turn."""
    context = rows._forward.context
    world = distributed.world_size() if of_all_ranks else 1
    for place in range(rows.global_count if of_all_ranks else len(rows.index)):
        row, owner = divmod(place, world)
        is_own = not of_all_ranks or owner == distributed.rank()
        columns = rows._columns.take(slice(row, row + is_own))
        weights = row_weights(context.objective, columns)
        weight = None if weights is None else weights.double().sum()
        yield Rows(Forward(context, columns), Share(1, 1, None, weight))


def _joined(
    batches: Generator[Rows, None, None], size: int, function: Callable[[Rows], torch.Tensor]
) -> torch.Tensor:
    result: Any = None
    with closing(batches):
        for rows in batches:
            values = function(rows)
            if result is None:
                result = values.new_zeros(size, *values.shape[1:])
            result[rows.index] = values
    return distributed.total(result)


def _inputs_alone(x: Any, task: torch.Tensor | None, needs_task: bool) -> Columns:
    unknown: Any = None
    if task is None and needs_task:
        device = next(fields.tensors_in(x)).device
        task = torch.zeros(fields.row_count(x), dtype=torch.int64, device=device)
    return Columns(x, unknown, cast(Any, task), unknown)


def _own_output(objective: Objective, network: Network, x: Any, task: torch.Tensor | None) -> Any:
    rows = _inputs_alone(x, task, needs_task=True)
    return network.run(partial(objective.outputs, network.model), rows)
