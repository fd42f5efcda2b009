"""What the GPU tests share. All of it works on a real GPU and on the stand-in."""

import os
import socket
import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist

import cltoolkit as cl
from cltoolkit import distributed
from cltoolkit.launchers.processes import on_ranks
from cltoolkit.parallel.sharded import whole
from tests import toys


def is_standin():
    return "STANDIN_GPUS" in os.environ


def on_gpus(count, function):
    """As `on_ranks`, in the group that the trainer makes: NCCL, if each rank can have a GPU."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def in_the_trainers_group():
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        dist.barrier()
        distributed.stop()
        distributed.start("cuda")
        assert dist.get_backend() == ("nccl" if torch.cuda.device_count() >= count else "gloo")
        with without_tf32():
            return function()

    return on_ranks(count, in_the_trainers_group)


@contextmanager
def without_tf32():
    """Convolutions then round as the CPU's do."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def weights(trainer, stream=None):
    """The trained model's, whole and on the CPU."""
    trainer.fit(toys.benchmark() if stream is None else stream)
    return {name: whole(value).cpu() for name, value in trainer.model.state_dict().items()}


def keep_busy():
    """Queue work on the main stream, so that side streams and the host run ahead of it."""
    busy = torch.rand(*[8 if is_standin() else 4096] * 2, device="cuda")
    for _ in range(20):
        busy = busy @ busy


def convolution():
    """It has BatchNorm, and no dropout, whose draws differ between devices."""
    return cl.models.Classifier(toys.cnn().backbone[:-1], cl.models.Head(64, 6))


@contextmanager
def noting_waits():
    """Yields a list, which gets a message whenever the host waits for the GPU."""
    waits = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: (
            "called a synchronizing" in str(message) and waits.append(str(message))
        )
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


def weights_and_waits(make_trainer, stream=None):
    """The weights of a run on the GPU, and the waits of its step that had the most.

    A step is all from one `after_step` to the next in an epoch, so it includes the loader's work.
    """
    steps = []

    class Between(cl.strategies.Callback):
        def after_step(self, step):
            if step.context.place[1]:
                steps.append(list(waits))
            waits.clear()

    with noting_waits() as waits:
        found = weights(make_trainer(device="cuda", log_every=1000, callbacks=[Between()]), stream)
    return found, max(steps, key=len, default=[])
