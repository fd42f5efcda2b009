"""Runs the kernels for a plan, and turns their failures into errors."""

from collections.abc import Callable
from itertools import groupby, pairwise

import numpy as np

from cltoolkit.augment.kernels import jpeg
from cltoolkit.augment.kernels.calls import run_calls
from cltoolkit.augment.kernels.geometry import OUTPUT
from cltoolkit.augment.kernels.noise import fill_with_noise
from cltoolkit.augment.kernels.render import render, render_plain
from cltoolkit.augment.planning import Plan, is_plain
from cltoolkit.base.console import warn_once
from cltoolkit.base.errors import InputError
from cltoolkit.data.images.decoding import pixels_of
from cltoolkit.data.images.records import (
    ADDRESS,
    BYTES,
    COLUMNS,
    ENCODED,
    JPEG,
    KIND,
    RAW,
    ImageRecord,
)
from cltoolkit.data.store.mapping import bytes_at

DAMAGED = (
    "A stored JPEG has changed on disk. Delete its store from the cache folder, and run again."
)
BETWEEN_STAGES_BYTES = 2**20  # rows go through all stages in runs that stay in the CPU's cache

RenderTable = Callable[[np.ndarray], None]


def render_table(table: np.ndarray) -> None:
    if is_plain(table):
        render_plain(table)
        return
    library = jpeg.library()
    for_pillow = table[:, KIND] >= ENCODED
    if library is jpeg.UNAVAILABLE and (table[:, KIND] == JPEG).any():
        warn_once("This Pillow has no libjpeg-turbo, so JPEGs decode slowly. Install it with pip.")
        for_pillow = table[:, KIND] != RAW
    if for_pillow.any():
        _render_by_pillow(table[for_pillow])
        table = table[~for_pillow]
    if render(table, library) >= 0:
        raise InputError(DAMAGED)


def _render_by_pillow(table: np.ndarray) -> None:
    for record, views in groupby(table, key=lambda work: work[:COLUMNS].tolist()):
        address, size, *facts = record
        stored = ImageRecord(bytes_at(address, size), *facts)
        pixels = pixels_of(stored)
        if pixels.shape != (stored.height, stored.width, stored.channels):
            raise InputError(
                "A stored image is not of the size that its file lists. Write it again."
            )
        decoded = ImageRecord.raw(pixels)
        own = np.array(list(views))
        own[:, :COLUMNS] = decoded.record()
        render(own, jpeg.UNAVAILABLE)


def run(plan: Plan, render_first: RenderTable = render_table) -> None:
    """Render `plan` on this thread. `render_first` reads the sources."""
    if len(plan.tables) == 1:
        render_first(plan.table)
    else:
        largest = max(int(table[:, BYTES].max()) for table in plan.tables[1:])
        for part in plan.parts(max(BETWEEN_STAGES_BYTES // largest, 1)):
            _run_stages(part, render_first)
    if plan.noise_keys is not None:
        fill_with_noise(plan.table, plan.noise_keys)


def _run_stages(plan: Plan, render_first: RenderTable) -> None:
    between = []  # the tables hold bare addresses of these
    for table, following in pairwise(plan.tables):
        sizes = following[:, BYTES]
        pixels = np.empty(sizes.sum(), np.uint8)
        between.append(pixels)
        addresses = pixels.ctypes.data + sizes.cumsum() - sizes
        table[:, OUTPUT] = addresses
        following[:, ADDRESS] = addresses
    render_first(plan.tables[0])
    for (table, following), program in zip(pairwise(plan.tables), plan.programs, strict=True):
        run_calls(table, program)
        render_table(following)
