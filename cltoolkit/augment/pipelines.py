"""The pipelines of a loader's groups, and their arrays for the kernels."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from cltoolkit.augment.kernels import geometry
from cltoolkit.augment.transforms import Transforms, has_own_code
from cltoolkit.augment.translation import translate
from cltoolkit.base.errors import InputError
from cltoolkit.data.collate import Collate
from cltoolkit.data.user_code.seeding import Generators

CollateFunction = Callable[[list[Any]], Any]


class Pipelines:
    """All that happens to samples on their way into a batch: a transform for each group, a collate.

    With `keeps_rows`, a collate_fn must give one row for each sample, in their order.
    """

    def __init__(
        self,
        transform: Transforms,
        collate_fn: CollateFunction | None = None,
        keeps_rows: bool = False,
    ) -> None:
        if collate_fn is not None:
            _check_collate_fn(collate_fn)
        self.collate = Collate() if collate_fn is None else collate_fn
        self.has_own_collate = type(self.collate) is not Collate
        self.keeps_rows = keeps_rows
        transforms: list[Any] = (
            list(transform) if isinstance(transform, list | tuple) else [transform]
        )
        if not transforms:
            raise InputError("transform is an empty list. Give one per group, or None.")
        self.each = [translate(one) for one in transforms]
        self.reason = next((one.reason for one in self.each if one.reason), None)
        if len({one.is_float for one in self.each if not one.reason}) > 1:
            raise InputError(
                "One group's transform gives uint8 and another's gives floats, so they cannot "
                "share a batch. End both with the same conversion."
            )
        self.is_float = self.each[0].is_float
        self.erases = any(one.erased for one in self.each)
        self.has_noise = any(one.has_noise for one in self.each)
        self.resamples = any(stage.resized for one in self.each for stage in one.stages)
        self.channels = max(one.channels for one in self.each)
        self.stages = max(len(one.stages) for one in self.each)
        self.operations = self._operations()
        normalisation = [(one.scale, one.shift, one.erase_value) for one in self.each]
        self.normalisation = np.array(normalisation, np.float32)  # [pipelines, 3, channel]

    def _operations(self) -> np.ndarray:
        """[stages, pipelines, operations, OPERATION_LENGTH].

        An operation's draws come from its number, which runs on through its pipeline's stages.
        Erasing is done as the floats are written, so always in the last stage.
        """
        longest = max(sum(len(stage.operations) for stage in one.stages) for one in self.each)
        table = np.zeros((self.stages, len(self.each), longest, geometry.OPERATION_LENGTH))
        for place, one in enumerate(self.each):
            staged = [
                (-1 if operation[0] == geometry.ERASE else stage_number, operation)
                for stage_number, stage in enumerate(one.stages)
                for operation in stage.operations
            ]
            for number, (stage_number, operation) in enumerate(staged):
                table[stage_number, place, number, : len(operation)] = operation
        return table

    @property
    def only_stacks(self) -> bool:
        """Whether a batch of images is just their stack."""
        collate: Any = self.collate
        return not self.has_own_collate and collate.x is None and collate.y is None

    @property
    def has_own_code(self) -> bool:
        return self.has_own_collate or any(has_own_code(one.steps) for one in self.each)

    @property
    def users_objects(self) -> list[Any]:
        return [self.collate, *(step for one in self.each for step in one.steps)]

    @property
    def generators(self) -> Generators:
        return {
            f"{place}{path}": generator
            for place, one in enumerate(self.each)
            for path, generator in one.generators.items()
        }

    def of_groups(self, groups: np.ndarray) -> np.ndarray:
        """Each row's pipeline. Groups past the end of the list share the last."""
        return np.minimum(groups, len(self.each) - 1)


UNTRANSFORMED = Pipelines(None)


def _check_collate_fn(collate_fn: Any) -> None:
    remedy = "Pass a function of a list of samples, or an object such as cltoolkit.data.Collate()."
    if not callable(collate_fn):
        raise InputError(f"collate_fn is {collate_fn!r}. {remedy}")
    try:
        inspect.signature(collate_fn).bind([])
    except ValueError:  # a builtin need not have a signature
        pass
    except TypeError as error:
        raise InputError(f"collate_fn cannot be given the samples ({error}). {remedy}") from None
