"""Checkpoints on a GPU: exact resumes, resumes on another device, and their memory."""

import gc
import threading

import pytest
import torch
from torch import nn

import cltoolkit as cl
from cltoolkit import distributed
from cltoolkit import strategies as s
from tests import toys
from tests.gpu.tools import convolution, on_gpus, weights
from tests.strategies.test_every_strategy import MAKERS, ON_A_VIT

pytestmark = pytest.mark.gpu


def run(output, strategy, model=toys.mlp, stop=None, device="cuda", **settings):
    """The final weights, or None if it is to be stopped at a step."""
    loggers = [toys.signal_at(stop)] if stop else []
    settings = {"log_every": 1, "deterministic": True, "lr": 0.01, "output": output} | settings
    optimizer = settings.pop("optimizer", torch.optim.Adam)
    trainer = toys.trainer(
        strategy(), model(), optimizer, device=device, loggers=loggers, **settings
    )
    if not stop:
        return weights(trainer)
    with pytest.raises(cl.Interrupted):
        weights(trainer)
    return None


def gap_after_resumes(output, strategy, devices=("cuda", "cuda"), **settings):
    """The last of `devices` finishes the run, which the others have each taken some steps of."""
    for stop, device in zip((7, 12), devices[:-1], strict=False):
        run(output, strategy, stop=stop, device=device, **settings)
    resumed = run(output, strategy, device=devices[-1], **settings)
    settings.pop("checkpoint", None)
    return toys.distance(resumed, run(None, strategy, **settings))


def from_a_background_save(output, strategy, **settings):
    """The stop's own checkpoint is written at once, so this resumes from the one before it."""
    saving = {"checkpoint": {"background": True, "every_steps": 3}}
    run(output, strategy, stop=13, **saving, **settings)
    distributed.run_on_rank0(lambda: max(output.glob("checkpoints/step-*.pt")).unlink())
    resumed = run(output, strategy, **saving, **settings)
    return toys.distance(resumed, run(None, strategy, **settings))


# One strategy for each kind of state: stored values, anchors, a teacher, a changed model, prompts.
KINDS = ["derpp + si + lwf", "ewc", "icarl", "bic", "dynamic-er", "mir", "dualprompt"]


@pytest.mark.parametrize("name", KINDS)
def test_a_run_resumes_from_a_gpu_on_a_cpu_and_back(name, tmp_path):
    settings = {"optimizer": torch.optim.SGD, "model": toys.vit if name in ON_A_VIT else toys.mlp}
    assert gap_after_resumes(tmp_path, MAKERS[name], ("cuda", "cpu", "cuda"), **settings) < 1e-4


@pytest.mark.parametrize(
    "settings", [{}, {"precision": "fp16"}, {"precision": "bf16", "channels_last": True}], ids=str
)
def test_a_resume_is_exact_with_batchnorm_and_dropout(settings, tmp_path):
    assert gap_after_resumes(tmp_path, MAKERS[KINDS[0]], model=toys.cnn, **settings) == 0


class OnBothDevices(s.Strategy):
    """It keeps a layer and a tally on the host, and a generator and a view on the GPU."""

    def __init__(self):
        torch.manual_seed(0)
        self.layer = nn.Linear(6, 1).requires_grad_(False)
        self.tally = torch.zeros(())
        self.generator = None

    def loss(self, step):
        device = step.context.device
        if self.generator is None:
            self.generator = torch.Generator(device).manual_seed(0)
            self.shifts = torch.zeros(2, 6, device=device)
            self.first_shift = self.shifts[0]
        self.shifts += torch.randn(2, 6, generator=self.generator, device=device) / 10
        return step.cross_entropy(step.logits + self.first_shift) * self.tally.cos().square()

    def after_step(self, step):
        self.tally += self.layer(step.logits.detach().cpu()).mean()


class WithExtraState(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(64, 6)
        self.shift = None

    def forward(self, x):
        if self.shift is None:
            self.shift = x.mean(0).flatten()[None]
        return super().forward(x.flatten(1) - self.shift)

    def get_extra_state(self):
        return self.shift

    def set_extra_state(self, state):
        self.shift = state


@pytest.mark.parametrize("resume", [gap_after_resumes, from_a_background_save])
def test_each_of_a_users_values_comes_back_on_its_own_device(resume, tmp_path):
    assert resume(tmp_path, OnBothDevices, model=WithExtraState) == 0


def test_a_gpus_generator_goes_on_on_a_cpu(tmp_path):
    run(tmp_path, OnBothDevices, stop=7)
    assert all(
        value.isfinite().all() for value in run(tmp_path, OnBothDevices, device="cpu").values()
    )


def test_on_two_ranks_resumes_are_exact_and_a_save_touches_no_other_gpu(tmp_path):
    cases = {
        "ddp": {"model": toys.cnn},
        "fp16": {"model": toys.cnn, "precision": "fp16"},
        "sync_batchnorm": {"model": convolution, "sync_batchnorm": True},
        "fsdp": {"model": convolution, "parallel": "fsdp", "precision": "bf16"},
    }

    def resume_each():
        from_threads = []
        current_stream = torch.cuda.current_stream

        def noting(device=None):
            if threading.current_thread().name == "save":
                from_threads.append(device)
            return current_stream(device)

        torch.cuda.current_stream = noting
        gaps = {
            name: from_a_background_save(tmp_path / name, MAKERS[KINDS[0]], **settings)
            for name, settings in cases.items()
        }
        return gaps, from_threads

    assert on_gpus(2, resume_each) == [(dict.fromkeys(cases, 0), [])] * 2


def test_a_run_goes_on_from_one_cpu_to_two_sharded_gpus_and_back(tmp_path):
    strategy = MAKERS[KINDS[0]]
    settings = {"optimizer": torch.optim.SGD}
    run(tmp_path, strategy, stop=7, device="cpu", **settings)
    on_gpus(2, lambda: run(tmp_path, strategy, stop=11, parallel="fsdp", **settings))
    resumed = run(tmp_path, strategy, device="cpu", **settings)
    assert toys.distance(resumed, run(None, strategy, **settings)) < 1e-4


def wide():
    """Its weights are nearly all of a run's memory."""
    torch.manual_seed(0)
    return cl.models.mlp(toys.SHAPE, 6, hidden=[256] * 5)


def peak_bytes(output, **settings):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(output, lambda: s.SI() + s.LwF(), wide, steps=2, **settings)
    return torch.cuda.max_memory_allocated() - before


def peaks(folder, **settings):
    """Of a resumed run, and of one that saves in the background, as shares of a fresh one's."""
    run(folder / "resumed", lambda: s.SI() + s.LwF(), wide, stop=3, steps=2, **settings)
    fresh = peak_bytes(folder / "fresh", **settings)
    resumed = peak_bytes(folder / "resumed", **settings)
    saving = {"background": True, "every_steps": 1}
    return resumed / fresh, peak_bytes(folder / "lagging", checkpoint=saving, **settings) / fresh


def test_neither_a_resume_nor_a_background_save_needs_more_gpu_memory(tmp_path):
    assert max(peaks(tmp_path)) < 1.01


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_nor_do_they_on_two_ranks(parallel, tmp_path):
    for shares in on_gpus(2, lambda: peaks(tmp_path, parallel=parallel)):
        assert max(shares) < 1.01
