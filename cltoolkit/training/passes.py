"""Passes over a dataset without training: each sample once, no augmentation, evaluation mode."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager

from torch import nn

from cltoolkit import distributed
from cltoolkit.augment.pipelines import UNTRANSFORMED, Pipelines
from cltoolkit.base import heartbeat
from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats import features
from cltoolkit.loading.batch import sampled_pass
from cltoolkit.loading.engine import Engine
from cltoolkit.models.heads import CACHED_FEATURES
from cltoolkit.parallel import replicated
from cltoolkit.sampling.sampler import DistributedGroupSampler
from cltoolkit.strategies.rows import Backstage, Columns, Forward, Rows, Share
from cltoolkit.training.trained import Trained, evaluating, modes_of, set_modes


class Passes:
    def __init__(
        self, trained: Trained, engine: Engine, pipelines: Pipelines, local_batch_size: int
    ) -> None:
        self.is_over_images = False  # a pass is under way, and not for a phase's own model
        self._trained = trained
        self._engine = engine
        self._pipelines = pipelines
        self._local_batch_size = local_batch_size
        self._training_modes: dict[nn.Module, bool] | None = None  # while a pass is under way

    def rows_of(
        self, images: Dataset, context: Backstage, are_features: bool = False
    ) -> Generator[Rows, None, None]:
        """This rank's share. It ends any pass of training, which its feed then takes up again.

        With `are_features`, the rows are the backbone's outputs, and are marked so for the model.
        """
        if self._training_modes is not None:
            raise InputError(
                "A strategy cannot gather, sum or evaluate inside another such pass, or inside "
                "predict. Do it beforehand, in begin_evaluation or end_experience."
            )
        rank = distributed.rank()
        world = distributed.world_size()
        sampler = DistributedGroupSampler([images], self._local_batch_size * world, shuffle=False)
        replicated.share_statistics(self._trained)
        with evaluating(self._trained) as self._training_modes:
            is_table = features.are_features(images)
            self.is_over_images = are_features or not is_table
            pipelines = UNTRANSFORMED if is_table else self._pipelines
            try:
                work = sampled_pass(images.compact(), pipelines, sampler, 0, evaluation=True)
                for batch in self._engine.batches(work):
                    count = sum(batch.global_counts)
                    x = {CACHED_FEATURES: batch.x} if are_features else batch.x
                    forward = Forward(context, Columns(x, batch.y, batch.task, batch.index))
                    yield Rows(forward, Share(count, world, range(rank, count, world)))
                    heartbeat.beat()
            finally:
                self._training_modes = None
                self.is_over_images = False

    @contextmanager
    def as_in_training(self) -> Iterator[None]:
        """The modules' modes of training, for a checkpoint in the middle of a pass."""
        present = modes_of(self._trained)
        set_modes(self._training_modes or {})
        try:
            yield
        finally:
            set_modes(present)
