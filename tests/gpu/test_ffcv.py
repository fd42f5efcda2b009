"""FFCV feeding a GPU: with our kernels, and with its own operations."""

import threading

import numpy as np
import pytest
import torch

import cltoolkit as cl
from cltoolkit.data.formats import beton_format
from tests import toys
from tests.gpu.tools import keep_busy, noting_waits, on_gpus, weights, weights_and_waits
from tests.loading.samples import noise
from tests.loading.test_ffcv_loader import colour_benchmark, colour_trainer
from tests.parts import require_ffcv

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("ffcv")]


@pytest.fixture(autouse=True)
def ffcv():
    require_ffcv()
    return beton_format.load_ffcv()


def pipeline(*last):
    ffcv = beton_format.load_ffcv()
    steps = ffcv.transforms
    return [
        ffcv.fields.rgb_image.SimpleRGBImageDecoder(),
        steps.ToTensor(),
        *last,
        steps.ToTorchImage(),
    ]


def images():
    return cl.data.from_arrays(noise(96), np.arange(96))


def test_two_ranks_train_in_distributed_mode_as_one_cpu_does_without_ffcv():
    def train():
        def make(**more):
            return colour_trainer(cl.strategies.DERpp(12), **more)

        return weights_and_waits(make, cl.enable_ffcv(colour_benchmark()))

    expected = weights(colour_trainer(cl.strategies.DERpp(12)), colour_benchmark())
    for found, waits in on_gpus(2, train):
        assert waits == []
        assert toys.distance(found, expected) < 1e-4


@pytest.mark.parametrize("has_to_device", [False, True])
def test_its_own_operations_give_the_right_images_to_a_loop_that_never_waits(has_to_device, ffcv):
    last = [ffcv.transforms.ToDevice(torch.device("cuda"))] if has_to_device else []
    settings = {"pipeline": pipeline(*last), "num_workers": 1}
    kept = []
    with cl.make_loader(images(), 4, ffcv=settings, device="cuda") as loader:
        list(loader)
        with noting_waits() as waits:
            for _ in range(2):
                for batch in loader:
                    keep_busy()
                    kept.append((batch.x, batch.y))
    assert waits == []
    pixels = torch.from_numpy(noise(96)).permute(0, 3, 1, 2)
    assert len(kept) == 48
    for x, y in kept:
        assert x.is_cuda and torch.equal(x.cpu(), pixels[y.cpu()])


class NoteDevice(torch.nn.Module):
    seen = set()  # noqa: RUF012

    def forward(self, x):
        self.seen.add((threading.current_thread().daemon, torch.cuda.current_device()))
        return x


def test_its_thread_takes_the_ranks_own_gpu_and_another_is_refused(ffcv):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with cl.make_loader(
        images(), 48, ffcv={"pipeline": pipeline(NoteDevice())}, device="cuda:1"
    ) as loader:
        assert {batch.x.device.index for batch in loader} == {1}
    assert NoteDevice.seen == {(True, 1)}
    on_first = {"pipeline": pipeline(ffcv.transforms.ToDevice(0))}
    with pytest.raises(cl.InputError, match=r"ToDevice\(cuda:0\), but this rank's GPU is cuda:1"):
        list(cl.make_loader(images(), 48, ffcv=on_first, device="cuda:1"))
