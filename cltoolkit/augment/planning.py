"""Draws the augmentation of some samples, and says where their pixels go."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cltoolkit.augment.effects.base import Draws
from cltoolkit.augment.effects.choices import in_turn
from cltoolkit.augment.kernels import geometry
from cltoolkit.augment.kernels.calls import CALL_LENGTH
from cltoolkit.augment.kernels.geometry import FILTER, NORMALISATION, OUTPUT, PIPELINE, SIZE
from cltoolkit.augment.kernels.noise import NO_NOISE
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.augment.translation import Pipeline
from cltoolkit.base.errors import InputError
from cltoolkit.data.images.records import ADDRESS, BYTES, CHANNELS, COLUMNS, HEIGHT, KIND, WIDTH

_FIRST_BRANCH = 2**32  # for the effects' keys. Operations have the numbers below it


class Plan(NamedTuple):
    """Each array has a row for each sample."""

    tables: list[np.ndarray]  # a work table for each stage
    programs: list[np.ndarray]  # the calls of effects after each stage but the last
    noise_keys: np.ndarray | None = None

    @property
    def table(self) -> np.ndarray:
        """The last stage's, which writes the batch."""
        return self.tables[-1]

    @property
    def is_plain(self) -> bool:
        """Whether it only copies pixels."""
        return len(self.tables) == 1 and self.noise_keys is None and is_plain(self.table)

    def take(self, rows: slice | np.ndarray) -> "Plan":
        return Plan(
            [table[rows] for table in self.tables],
            [program[rows] for program in self.programs],
            None if self.noise_keys is None else self.noise_keys[rows],
        )

    def with_views_together(self) -> "Plan":
        """Neighbouring rows share the decoding of their image."""
        first = self.tables[0]
        return self.take(np.argsort(first[:, ADDRESS])) if first[:, KIND].any() else self

    def parts(self, length: int) -> list["Plan"]:
        """Of about `length` rows. The views of one encoded image stay in one part."""
        plan = self.with_views_together()
        starts = list(range(0, len(self.table), length))
        if plan is not self:
            addresses = plan.tables[0][:, ADDRESS]
            starts = np.unique(np.searchsorted(addresses, addresses[starts])).tolist()
        return [plan.take(slice(*ends)) for ends in pairwise([*starts, None])]


def is_plain(table: np.ndarray) -> bool:
    return not (table[:, KIND].any() or table[:, FILTER].any())


def plan(records: np.ndarray, keys: np.ndarray, groups: np.ndarray, pipelines: Pipelines) -> Plan:
    places = pipelines.of_groups(groups)
    tables = [_placed(np.ascontiguousarray(records), keys, places, pipelines.operations[0])]
    programs = []
    for stage, operations in enumerate(pipelines.operations[1:]):
        programs.append(_program(tables[-1], keys, pipelines, stage))
        tables.append(_placed(_records_after(tables[-1]), keys, places, operations))
    if not pipelines.has_noise:
        return Plan(tables, programs)
    has_noise = np.array([one.has_noise for one in pipelines.each])
    return Plan(tables, programs, np.where(has_noise[places], keys, NO_NOISE))


def _placed(
    records: np.ndarray, keys: np.ndarray, places: np.ndarray, operations: np.ndarray
) -> np.ndarray:
    table, failed = geometry.place(records, keys, places, operations)
    if failed >= 0:
        raise InputError(
            f"An image of {records[failed, WIDTH]} x {records[failed, HEIGHT]} pixels is smaller "
            "than the transform's crop. Start the transform with a Resize, or crop less."
        )
    return table


def _records_after(table: np.ndarray) -> np.ndarray:
    """Of the raw pixels that a stage writes. They get their addresses when it runs."""
    records = np.zeros((len(table), COLUMNS), np.int64)
    records[:, HEIGHT] = table[:, SIZE]
    records[:, WIDTH] = table[:, SIZE + 1]
    records[:, CHANNELS] = table[:, CHANNELS]
    records[:, BYTES] = table[:, SIZE] * table[:, SIZE + 1] * table[:, CHANNELS]
    return records


def _program(table: np.ndarray, keys: np.ndarray, pipelines: Pipelines, stage: int) -> np.ndarray:
    """The effects of a stage: [rows, calls, CALL_LENGTH]."""
    draws = Draws(keys, table[:, SIZE], table[:, SIZE + 1]).branch(_FIRST_BRANCH + stage)
    drawn = []
    for place, one in enumerate(pipelines.each):
        effects = one.stages[stage].effects if stage < len(one.stages) else []
        rows = np.flatnonzero(table[:, PIPELINE] == place)
        drawn.append((rows, in_turn(effects, draws.take(rows))))
    program = np.zeros((len(table), max(len(calls) for _, calls in drawn), CALL_LENGTH))
    for rows, calls in drawn:
        for number, call in enumerate(calls):
            program[rows, number] = call
    return program


def example_shape(record: np.ndarray, pipelines: Pipelines) -> tuple[int, int, int]:
    """The shape that the first group's transform gives one sample, whose record is [1, COLUMNS]."""
    zero = np.zeros(1, np.int64)
    table = _placed(np.ascontiguousarray(record), zero, zero, pipelines.operations[0])
    for operations in pipelines.operations[1:]:
        table = _placed(_records_after(table), zero, zero, operations)
    return shape_of(table, pipelines)


def shape_of(table: np.ndarray, pipelines: Pipelines | Pipeline) -> tuple[int, int, int]:
    """The (channels, height, width) that all rows of `table` come out with."""
    shapes = table[:, (CHANNELS, SIZE, SIZE + 1)]
    differs = shapes != shapes[0]
    if differs.any():
        raise InputError(
            f"Images come out with the shapes {shapes[0].tolist()} and "
            f"{shapes[differs.any(1)][0].tolist()}, so they cannot share a batch. Give them the "
            "same channels, and one size with Resize and CenterCrop, or RandomResizedCrop."
        )
    channels, height, width = shapes[0].tolist()
    if channels < pipelines.channels:
        raise InputError(
            "The transform has values for 3 channels, but the images are grey. Give one."
        )
    return channels, height, width


def set_output(
    table: np.ndarray, address: int, sample_bytes: int, normalisation: np.ndarray | None
) -> None:
    """Say where the rows go. With `normalisation` they are float planes; without, uint8 pixels."""
    table[:, OUTPUT] = np.arange(address, address + len(table) * sample_bytes, sample_bytes)
    if normalisation is not None:
        table[:, NORMALISATION] = (
            normalisation.ctypes.data + normalisation.strides[0] * table[:, PIPELINE]
        )
