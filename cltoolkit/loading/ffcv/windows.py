"""From the sampler's steps to the `indices` of an `ffcv.Loader`.

FFCV gives rank r the entries `[r::world]` of its indices, and cuts those into equal batches. So
each step is padded to the same multiple of `world`, and rotated as the ranks take their turns. The
padding is dropped on arrival.

A Loader lists all its indices in advance, so a pass is handed over in windows of many steps.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cltoolkit import distributed
from cltoolkit.data.dataset import Dataset
from cltoolkit.loading.batch import Job, Pass
from cltoolkit.sampling.epoch import Draw

WINDOW_ROWS = 2**18
MIN_WINDOW_STEPS = 32
MAX_WINDOW_STEPS = 4096


class Window(NamedTuple):
    indices: np.ndarray  # [steps * world * width] samples of the file, with the padding
    is_real: np.ndarray  # [steps, width], for this rank's share of them
    job: Job  # this rank's rows

    @property
    def width(self) -> int:
        return self.is_real.shape[1]

    def jobs(self, steps: int) -> Iterator[tuple[Job, np.ndarray]]:
        """Each run of `steps` steps, with a mask of the real rows among those that FFCV gives."""
        draw = self.job.draw
        end = 0
        for first in range(0, len(self.is_real), steps):
            part = slice(first, first + steps)
            is_real = self.is_real[part].reshape(-1)
            rows = slice(end, end + int(np.count_nonzero(is_real)))
            end = rows.stop
            counts = draw.global_counts[part], draw.local_counts[part]
            own = Draw(*counts, draw.group[rows], draw.index[rows], draw.key[rows])
            yield Job(own, self.job.positions[rows]), is_real


def windows(work: Pass, is_distributed: bool, lengthened: int = 1) -> Iterator[Window]:
    """The windows of `work`: all ranks' rows for a Loader that shards them, or else this rank's."""
    job = work.job
    rank = 0
    world = 1
    if is_distributed:
        assert work.global_job is not None
        job = work.global_job
        rank = distributed.rank()
        world = work.world
    steps = WINDOW_ROWS // (work.local_batch_size * world)
    steps = lengthened * min(max(steps, MIN_WINDOW_STEPS), MAX_WINDOW_STEPS)
    start = work.start
    while work.stop is None or start < work.stop:
        stop = start + steps if work.stop is None else min(start + steps, work.stop)
        firsts = work.first_rows(start, stop) % world
        yield _window(job(start, stop), work.data, firsts[:, None], rank, world)
        start = stop


def _window(whole: Job, data: Dataset, firsts: np.ndarray, rank: int, world: int) -> Window:
    draw = whole.draw
    group_ends = draw.local_counts.cumsum(1)  # [steps, groups]
    sizes = group_ends[:, -1:]
    width = max(-(-sizes.max() // world), 1)
    slots = np.arange(width * world)
    is_real = slots < sizes
    indices = np.full(is_real.shape, data.take([0]).rows[0], np.uint64)
    indices[is_real] = data.take(whole.positions).rows
    in_turn = slots - slots % world + (slots + firsts - rank) % world  # [steps, entries]
    indices = np.take_along_axis(indices, in_turn, 1)
    own_slots = in_turn[:, rank::world]
    is_real = own_slots < sizes
    own = (sizes.cumsum(0) - sizes + own_slots)[is_real]
    local_counts = np.diff((group_ends - firsts + world - 1) // world, prepend=0)
    share = Draw(draw.global_counts, local_counts, draw.group[own], draw.index[own], draw.key[own])
    return Window(indices.reshape(-1), is_real, Job(share, whole.positions[own]))
