"""The Python side of the kernels: checks their input, and turns their failures into errors."""

import numpy as np

from cltoolkit.base.console import say_once
from cltoolkit.base.errors import InputError
from cltoolkit.data.decoding import pixels_of
from cltoolkit.data.mapping import bytes_at
from cltoolkit.data.records import (
    CHANNELS,
    COLUMNS,
    ENCODED,
    HEIGHT,
    JPEG,
    KIND,
    RAW,
    WIDTH,
    Sample,
)
from cltoolkit.loading.kernels import geometry, jpeg
from cltoolkit.loading.kernels.geometry import FILTER, OUTPUT, PIPELINE, SIZE, TONE
from cltoolkit.loading.kernels.render import render, render_plain
from cltoolkit.loading.translation import Pipelines

DAMAGED = (
    "A stored JPEG has changed on disk. Delete its store from the cache folder, and run again."
)


def plan(
    records: np.ndarray, keys: np.ndarray, groups: np.ndarray, pipelines: Pipelines
) -> np.ndarray:
    """The work table for these samples."""
    records = np.ascontiguousarray(records)
    table, failed = geometry.place(records, keys, pipelines.of_groups(groups), pipelines.operations)
    if failed >= 0:
        raise InputError(
            f"An image of {records[failed, WIDTH]} x {records[failed, HEIGHT]} pixels is smaller "
            "than the transform's crop. Start the transform with a Resize, or crop less."
        )
    return table


def shape_of(table: np.ndarray, pipelines: Pipelines) -> tuple[int, int, int]:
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


def aim(table: np.ndarray, address: int, sample_bytes: int, tones: np.ndarray | None) -> None:
    """Say where the rows go. With `tones` they are float planes; without, uint8 pixels."""
    table[:, OUTPUT] = np.arange(address, address + len(table) * sample_bytes, sample_bytes)
    if tones is not None:
        table[:, TONE] = tones.ctypes.data + tones.strides[0] * table[:, PIPELINE]


def is_plain(table: np.ndarray) -> bool:
    return not (table[:, KIND].any() or table[:, FILTER].any())


def run(table: np.ndarray) -> None:
    """Render `table` on this thread."""
    if is_plain(table):
        render_plain(table)
        return
    library, for_pillow = jpeg.library(), table[:, KIND] >= ENCODED
    if library is jpeg.UNAVAILABLE and (table[:, KIND] == JPEG).any():
        say_once("This Pillow has no libjpeg-turbo, so JPEGs decode slowly. Install it with pip.")
        for_pillow = table[:, KIND] != RAW
    if render(run_by_pillow(table, for_pillow), library) >= 0:
        raise InputError(DAMAGED)


def run_by_pillow(table: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Render the `chosen` rows, decoding them with Pillow, and return the others."""
    if not chosen.any():
        return table
    for work in table[chosen]:
        address, size, *facts = work[:COLUMNS].tolist()
        decoded = Sample.raw(pixels_of(Sample(bytes_at(address, size), *facts)))
        if decoded[1:4] != tuple(facts[:3]):
            raise InputError(
                "A stored image is not of the size that its file lists. Write it again."
            )
        work[:COLUMNS] = decoded.record()
        render(work[None], jpeg.UNAVAILABLE)
    return table[~chosen]
