"""Damage anywhere in a checkpoint, runs with no steps, NaN, and signals during long hooks."""

import contextlib
import math
import os
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import cltoolkit as cl
from cltoolkit import strategies as s
from cltoolkit.base.run_files import DamagedError
from cltoolkit.checkpointing import serialization
from cltoolkit.launchers.processes import on_ranks
from cltoolkit.reporting.report import read_report, write_report
from cltoolkit.training import long_hooks
from cltoolkit.training.eval import feature_cache
from tests import toys


def flip(path, place=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if place is None else place] ^= 1
    path.write_bytes(data)


def newest(folder, pattern="step-*.pt"):
    return max((folder / "checkpoints").glob(pattern), key=lambda path: path.stem)


def test_a_flipped_bit_in_any_byte_of_a_file_is_noticed(tmp_path):
    path = tmp_path / "file.pt"
    serialization.write(path, {"weights": torch.arange(5.0)})
    assert torch.load(path)["weights"].tolist() == [0, 1, 2, 3, 4]
    for place in range(path.stat().st_size):
        flip(path, place)
        with pytest.raises(DamagedError):
            serialization.read_whole(path)
        flip(path, place)


def test_a_run_with_no_steps_falls_back_on_an_earlier_checkpoint(tmp_path):
    def make(output, *loggers):
        often = {"checkpoint": {"min_seconds": 0}} if output else {}
        return toys.trainer(s.NCM(), output=output, loggers=loggers, **often)

    def stop(row):
        if row["experience"] == 1:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(cl.Interrupted):
        make(tmp_path, stop).fit(toys.benchmark())
    flip(newest(tmp_path))
    expected = make(None).fit(toys.benchmark()).accuracy_matrix
    assert make(tmp_path).fit(toys.benchmark()).accuracy_matrix == expected


def test_a_sharded_run_falls_back_on_an_earlier_checkpoint(tmp_path):
    def fit(*loggers):
        often = {"checkpoint": {"every_steps": 3}, "log_every": 1, "loggers": loggers}
        with contextlib.suppress(cl.Interrupted):
            return toys.trainer(output=tmp_path, parallel="fsdp", **often).fit(toys.benchmark())

    on_ranks(2, lambda: fit(toys.signal_at(7)))
    [shards] = torch.load(newest(tmp_path))["shards"]
    flip(next((tmp_path / "checkpoints" / shards).glob("*.distcp")))
    assert on_ranks(2, fit)[0].resumed_from_step == 6
    assert toys.distance(torch.load(tmp_path / "model.pt"), toys.weights(toys.trainer())) < 1e-5


class NaNForSomeTests:
    def terms(self, outputs, rows):
        return {"zeros": rows.y == 0}

    def value(self, sums):
        return (sums["zeros"] / sums["zeros"]).item()


def test_a_nan_in_a_metric_is_loaded_and_reported_as_nan(tmp_path):
    for _ in range(2):
        trainer = toys.trainer(output=tmp_path, metrics={"own": NaNForSomeTests()})
        results = trainer.fit(toys.benchmark())
        assert np.isnan(results.metrics["own"][-1]).tolist() == [False, True, True]
    report = read_report(tmp_path)
    (group,) = report.groups
    assert group.values("final_accuracy") == [results.final_accuracy]
    assert math.isnan(group.spread("metrics.own.final")[0])
    write_report(report)


class Slow(s.Replay):
    """While the file exists, its `end_experience` gets a signal, and never ends."""

    def __init__(self, marker, work):
        super().__init__(12)
        self.marker = str(marker)
        self.work = work
        self.scale = 1.0

    def end_experience(self, context):
        self.scale *= 0.5
        if os.path.exists(self.marker):
            if not dist.is_initialized() or dist.get_rank() == 0:
                os.kill(os.getpid(), signal.SIGTERM)
            with contextlib.suppress(BaseException):  # as a bare `except` does
                while True:
                    self.work(context)

    def loss(self, step):
        return self.scale * step.loss()


WORK = {
    "passes": lambda context: context.gather(context.experience.train, lambda rows: rows.logits),
    "plain Python": lambda context: time.sleep(0.01),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("work", WORK)
def test_a_signal_ends_a_long_hook_and_no_step_is_lost(work, ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(long_hooks, "GRACE_SECONDS", 0.1)
    marker = tmp_path / "slow"

    def make(output):
        return toys.trainer(Slow(marker, WORK[work]), output=output)

    def stop():
        with pytest.raises(cl.Interrupted) as raised:
            make(tmp_path / "run").fit(toys.benchmark())
        return raised.value.step

    marker.touch()
    assert (on_ranks(2, stop) if ranks == 2 else [stop()]) == [5] * ranks
    marker.unlink()
    assert toys.distance(toys.weights(make(tmp_path / "run")), toys.weights(make(None))) < 1e-5


def test_a_failed_write_of_pretrained_is_explained_and_the_same_command_ends_the_run(tmp_path):
    def fit(save):
        model = toys.mlp()
        model.save_pretrained = save
        return toys.trainer(model=model, output=tmp_path).fit(toys.benchmark())

    blocker = tmp_path / "pretrained"
    blocker.touch()

    def save(path, state_dict):
        path.mkdir()

    with pytest.raises(cl.InputError, match="pretrained cannot be written"):
        fit(save)
    blocker.unlink()
    assert fit(save).resumed_from_step == 15 and blocker.is_dir()


def test_no_flipped_bit_in_a_file_of_features_gives_an_error_or_other_features(tmp_path):
    feature_cache._write(tmp_path, {7: np.arange(4.0)})
    (path,) = tmp_path.glob("*.npz")
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole)
        flip(path, place)
        found = feature_cache._read(tmp_path, np.array([7]))
        assert {key: row.tolist() for key, row in found.items()} in ({}, {7: [0, 1, 2, 3]})


def test_an_experiences_own_checkpoint_is_a_fallback_too(tmp_path):
    def fit(*loggers):
        options = {"checkpoint": {"keep": 1, "each_experience": True}, "log_every": 1}
        return toys.trainer(output=tmp_path, loggers=loggers, **options).fit(toys.benchmark())

    with pytest.raises(cl.Interrupted):
        fit(toys.signal_at(12))
    flip(newest(tmp_path))
    assert fit().resumed_from_step == 10
