"""The GPU feed's torch operations, run on the CPU, against the numba kernels."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.augment import on_device, planning, rendering
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.options import LoaderOptions
from cltoolkit.loading.batch import sampled_pass
from cltoolkit.loading.prefetcher import DevicePrefetcher
from cltoolkit.loading.readers import Readers
from cltoolkit.loading.resident import ResidentBackend
from cltoolkit.loading.stores import OpenStores
from tests.loading.samples import assert_same, epoch, folder_of, noise

FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
FLIPS = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
ERASED = v2.Compose([*FLOATS, v2.RandomErasing(0.8, value=0.3), v2.Normalize([0.4], [0.2])])
TRANSFORMS = {
    "none": None,
    "uint8": v2.Compose([v2.RandomCrop(9, 3), *FLIPS, v2.PILToTensor()]),
    "fill": v2.Compose([*FLIPS, v2.RandomCrop((7, 25), (1, 2, 9, 4), fill=90), ERASED]),
    "edge": v2.Compose([v2.RandomCrop(20, 6, padding_mode="edge"), *FLIPS]),
    "reflect": v2.Compose([v2.RandomCrop(40, 30, padding_mode="reflect"), *FLIPS]),
    "centre": v2.CenterCrop((15, 4)),
    "per group": [v2.Compose([*FLIPS, ERASED]), v2.Compose([*FLOATS, v2.Normalize([0.1], [3])])],
}


CPU = torch.device("cpu")


def resident(limit=2**20):
    return ResidentBackend(Readers(OpenStores(LoaderOptions(), 1, 2**30), False), CPU, limit)


def served(backend, work, channels_last=False):
    prefetcher = DevicePrefetcher(CPU, False, channels_last)
    return list(prefetcher.batches(backend.chunks(work), work.world))


def suits(backend, work):
    return backend.unsupported(work.data, work.pipelines, evaluation=False) is None


def work_of(groups, transform=None, **layout):
    sampler = cl.DistributedGroupSampler(groups, 8, **layout)
    return sampled_pass(cl.data.concat(groups), Pipelines(transform), sampler, 0)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_resident_data_is_augmented_as_the_kernels_do_it(name, channels):
    groups = [cl.data.from_arrays(noise(n, 11, 18, channels), range(n)) for n in (50, 7)]
    batches = served(resident(), work_of(groups, TRANSFORMS[name]))
    assert_same(batches, epoch(groups, transform=TRANSFORMS[name], backend="packed"))


@pytest.mark.parametrize("rank", [0, 5, 8])
def test_resident_ranks_get_their_own_rows_or_none(rank):
    groups, layout = [cl.data.from_arrays(noise(21), range(21))], {"num_replicas": 9, "rank": rank}
    batches = served(resident(), work_of(groups, ERASED, **layout), channels_last=True)
    assert_same(batches, epoch(groups, transform=ERASED, **layout))
    assert batches[0].x.is_contiguous(memory_format=torch.channels_last)


def test_only_a_few_arrays_that_fit_and_need_no_resize_are_resident(tmp_path):
    small, other = (cl.data.from_arrays(noise(10, seed=seed), range(10)) for seed in (0, 1))
    backend = resident(limit=noise(15).nbytes)
    assert suits(backend, work_of([small])) and suits(backend, work_of([other]))
    assert not suits(backend, work_of([small], v2.Resize(6)))
    assert not suits(backend, work_of([folder_of(tmp_path, noise(1))]))
    served(backend, work_of([small]))
    assert not suits(backend, work_of([other]))


def test_uint8_that_the_device_finishes_is_what_the_kernels_finish():
    images = cl.data.from_arrays(noise(30, 40, 50), range(30))
    transform = v2.Compose([v2.RandomResizedCrop(19), *FLIPS, ERASED, v2.Normalize([1, 2, 3], [4])])
    work = work_of([images], transform, shuffle=False)
    draw = work.job(0, work.stop).draw
    plan = planning.plan(
        images.sources[0].records(draw.index), draw.key, draw.group, work.pipelines
    )
    pixels = np.empty((30, 19, 19, 3), np.uint8)
    planning.set_output(plan.table, pixels.ctypes.data, pixels[0].nbytes, None)
    rendering.run(plan)
    sent = map(torch.from_numpy, (pixels, plan.table, work.pipelines.normalisation))
    finished = on_device.finish(*sent, work.pipelines)
    expected = torch.cat([batch.x for batch in epoch(images, transform=transform, shuffle=False)])
    torch.testing.assert_close(finished, expected)
