import json
import logging
import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import cltoolkit as cl
from cltoolkit.base.run_files import read_metrics
from cltoolkit.launchers.processes import RankDiedError, on_ranks
from cltoolkit.training.storage import FolderStorage
from tests import toys
from tests.shares import are_the_shares

WORKERS = {"backend": "torch", "workers": 1, "torch_threads": 1}


def run(output, *loggers, strategy=None, model=toys.cnn, stream=None, **settings):
    """The final weights, or the step at which a signal stopped it."""
    settings = {"epochs": 2, "log_every": 1, "schedule": "cosine", "lr": 0.01} | settings
    strategy = strategy or cl.strategies.DERpp(12)
    trainer = toys.trainer(
        strategy, model(), torch.optim.Adam, output=output, loggers=loggers, **settings
    )
    try:
        return toys.weights(trainer, stream)
    except cl.Interrupted as stop:
        return stop.step


def saved(folder):
    return sorted(folder.glob("checkpoints/*"))


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("settings", [{}, {"precision": "fp16", "eval": {"every_steps": 4}}])
def test_a_run_stopped_at_every_step_is_the_unbroken_run(tmp_path, settings):
    def growing():
        return cl.models.Classifier(toys.cnn().backbone, cl.models.Head(64))

    settings = settings | {"model": growing, "epochs": 1}
    for step in range(1, 16):
        assert run(tmp_path / "a", toys.signal_at(step), **settings) == step
    assert toys.distance(run(tmp_path / "a", **settings), run(tmp_path / "b", **settings)) == 0
    broken, unbroken = results(tmp_path / "a"), results(tmp_path / "b")
    assert (broken["resumed_from_step"], unbroken["resumed_from_step"]) == (15, 0)
    for name in ("accuracy_matrix", "anytime_accuracy", "steps"):
        assert broken[name] == unbroken[name]
    assert len(saved(tmp_path / "a")) == 3


def test_with_batchnorm_and_dropout_a_resume_on_three_ranks_is_exact(tmp_path):
    def both():
        stopped = run(tmp_path / "a", toys.signal_at(13))
        return stopped, toys.distance(run(tmp_path / "a"), run(tmp_path / "b"))

    assert on_ranks(3, both) == [(14, 0)] * 3


@pytest.mark.parametrize("stop", [7, 15, "evaluation"])
def test_a_run_stopped_on_two_ranks_sees_the_same_batches_on_three(tmp_path, stop):
    marker = tmp_path / "stop in an evaluation"

    def batches(folder, stop=None):
        seen = []

        class Noting(cl.strategies.DERpp):
            def after_step(self, step):
                super().after_step(step)
                seen.append(step.x)

            def predict(self, rows):
                if marker.exists() and rows.context.experience.index == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                return rows.logits

        # The ranks agree to stop one step after the signal.
        loggers = [toys.signal_at(stop - 1)] if isinstance(stop, int) else []
        run(folder, *loggers, strategy=Noting(12), model=toys.mlp, eval={"batch_size": 2})
        return seen

    if stop == "evaluation":
        marker.touch()
    before = list(zip(*on_ranks(2, lambda: batches(tmp_path / "a", stop)), strict=True))
    marker.unlink(missing_ok=True)
    after = list(zip(*on_ranks(3, lambda: batches(tmp_path / "a")), strict=True))
    assert len(before) == (20 if stop == "evaluation" else stop)
    pairs = zip(before + after, batches(tmp_path / "b"), strict=True)
    assert all(are_the_shares(*pair) for pair in pairs)
    assert results(tmp_path / "a")["accuracy_matrix"] == results(tmp_path / "b")["accuracy_matrix"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2, signal.SIGINT])
def test_a_signal_to_one_rank_and_its_workers_stops_all_at_one_step(tmp_path, number):
    def stop():
        def send(step):
            if dist.get_rank() == 1 and step.context.place == (0, 2):
                workers = psutil.Process().children()
                assert len(workers) == 1
                for process in (*workers, psutil.Process()):
                    process.send_signal(number)

        return run(tmp_path, strategy=toys.Watch(send), loader=WORKERS)

    assert on_ranks(2, stop) == [4, 4]
    assert [path.name for path in saved(tmp_path)] == ["step-0000000004.pt"]


def test_a_signal_after_the_last_step_stops_every_rank_once_the_run_is_whole(tmp_path):
    def stop():
        finish = FolderStorage.finish

        def finish_with_a_signal(*arguments):
            if dist.get_rank() == 1:
                signal.raise_signal(signal.SIGTERM)
            finish(*arguments)

        with patch.object(FolderStorage, "finish", finish_with_a_signal):
            return run(tmp_path, epochs=1)

    assert on_ranks(2, stop) == [15, 15]
    assert results(tmp_path)["steps"] == 15


def test_a_kill_during_a_save_leaves_the_earlier_checkpoint(tmp_path):
    def train(folder):
        strategy = cl.strategies.DERpp(12)
        return run(tmp_path / folder, strategy=strategy, checkpoint={"every_steps": 4})

    def die_with_the_second_file_unfinished():
        sync = os.fsync

        def sync_or_die(descriptor):
            if len(saved(tmp_path / "a")) > 1:
                os.kill(os.getpid(), signal.SIGKILL)
            sync(descriptor)

        os.fsync = sync_or_die
        train("a")

    with pytest.raises(RankDiedError):
        on_ranks(1, die_with_the_second_file_unfinished)
    assert [path.suffix for path in saved(tmp_path / "a")] == [".partial", ".pt"]
    assert toys.distance(train("a"), train("b")) == 0
    assert results(tmp_path / "a")["resumed_from_step"] == 4
    assert {path.suffix for path in saved(tmp_path / "a")} == {".pt"}


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:3000] + b"oops" + data[3004:]],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, caplog, damage):
    run(tmp_path / "a", toys.signal_at(13), checkpoint={"every_steps": 4})
    newest = saved(tmp_path / "a")[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    assert toys.distance(run(tmp_path / "a"), run(tmp_path / "b")) == 0
    assert results(tmp_path / "a")["resumed_from_step"] == 12
    assert any(r.levelno == logging.WARNING and newest.name in r.message for r in caplog.records)


def test_with_every_checkpoint_damaged_nothing_is_overwritten(tmp_path):
    run(tmp_path, toys.signal_at(3))
    saved(tmp_path)[0].write_bytes(b"oops")
    with pytest.raises(cl.InputError, match="Every checkpoint"):
        run(tmp_path)


def test_a_write_that_fails_leaves_the_earlier_checkpoint(tmp_path):
    def train_with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        with pytest.raises(cl.InputError, match="Earlier checkpoints are intact"):
            run(tmp_path / "a", checkpoint={"every_steps": 1})

    run(tmp_path / "a", toys.signal_at(3))
    on_ranks(1, train_with_little_room)
    assert len(saved(tmp_path / "a")) == 1
    assert toys.distance(run(tmp_path / "a"), run(tmp_path / "b")) == 0


def test_checkpoints_follow_the_clock_and_the_minimum_interval(tmp_path):
    def steps(name, **settings):
        run(tmp_path / name, checkpoint={"keep": 99, **settings})
        return [int(path.stem.removeprefix("step-")) for path in saved(tmp_path / name)]

    assert steps("rarely") == [10, 30]  # one comes before the first end_experience
    assert steps("each experience", min_seconds=0) == [10, 20, 30]
    assert steps("all the time", every_minutes=1e-9) == list(range(1, 31))


def test_a_finished_run_is_loaded_and_not_trained_again(tmp_path):
    first, rows = run(tmp_path), []
    assert toys.distance(run(tmp_path, rows.append), first) == 0
    assert rows == []


@pytest.mark.parametrize("stop", [13, None])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"lr": 0.02}, "optimizer.lr is 0.02, and was 0.01"),
        (lambda: {"seed": 1}, "seed is 1, and was 0"),
        (lambda: {"strategy": cl.strategies.DERpp(13)}, "strategy.buffer_size is 13, and was 12"),
        (lambda: {"strategy": cl.strategies.DER(12)}, 'strategy is "DER", and was "DERpp"'),
        (lambda: {"model": toys.mlp}, "model.backbone"),
        (lambda: {"stream": toys.benchmark(transform=None)}, "transform is"),
        (lambda: {"stream": toys.benchmark(class_order="random")}, "The data has changed"),
    ],
)
def test_another_experiment_is_refused_with_the_difference_named(tmp_path, stop, change, message):
    run(tmp_path, toys.signal_at(stop))
    before = saved(tmp_path)
    with pytest.raises(cl.InputError, match=message):
        run(tmp_path, **change())
    assert saved(tmp_path) == before
    assert isinstance(run(tmp_path), dict)


def test_settings_that_cannot_change_the_result_may_change(tmp_path):
    run(tmp_path / "a", toys.signal_at(13))
    resumed = run(tmp_path / "a", loader=WORKERS, log_every=7, checkpoint={"keep": 1})
    assert toys.distance(resumed, run(tmp_path / "b")) == 0


def test_a_folder_with_other_files_of_those_names_is_refused(tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    with pytest.raises(cl.InputError, match="not from cltoolkit"):
        run(tmp_path)


def test_two_jobs_cannot_write_one_folder(tmp_path):
    def intrude():
        from cltoolkit.recording import run_folder

        run_folder.LOCK_TIMEOUT = 0
        run(tmp_path)

    def while_training(row):
        if row["step"] == 2:
            with pytest.raises(cl.InputError, match="Another job is writing"):
                on_ranks(1, intrude)

    run(tmp_path, while_training)
    assert {row["attempt"] for row in read_metrics(tmp_path)} == {1}


def test_a_checkpoint_is_as_large_for_a_million_samples_as_for_a_thousand(tmp_path):
    sizes = []
    for count in (1000, 1_000_000):
        data = cl.data.from_arrays(np.zeros((count, 1, 1), np.uint8), np.arange(count) % 2)
        stream = cl.benchmarks.from_stream([data], data.subset([0]))
        model = cl.models.mlp((1, 1, 1), 2)
        run(tmp_path / str(count), toys.signal_at(3), stream=stream, model=lambda: model)  # noqa: B023
        sizes.append(saved(tmp_path / str(count))[0].stat().st_size)
    assert sizes[1] == pytest.approx(sizes[0], abs=128)


def test_throughput_leaves_out_the_downtime(tmp_path, monkeypatch):
    run(tmp_path, toys.signal_at(13))
    clock = time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1e6)
    run(tmp_path)
    rows = [row for row in read_metrics(tmp_path) if "train/loss" in row]
    assert [row["step"] for row in rows] == list(range(1, 31))
    seconds = sum(row["throughput/step_seconds"] for row in rows)
    assert seconds <= results(tmp_path)["train_seconds"] < 1e6


def test_state_that_cannot_be_saved_is_named_at_the_start(tmp_path):
    strategy, rows = cl.strategies.Naive(), []
    strategy.numbers = (number for number in range(3))
    with pytest.raises(cl.InputError, match=r"Naive\.numbers holds a generator"):
        run(tmp_path, rows.append, strategy=strategy)
    assert rows == []


def test_a_stuck_rank_logs_its_stack_and_host_and_exits():
    program = (
        "import time; from cltoolkit.recording import watchdog\n"
        "def stuck_here(): time.sleep(600)\n"
        "watchdog._STALL_GRACE_SECONDS = 0\n"
        "with watchdog.watching(0.005): stuck_here()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 75
    assert f"Rank 0 on {os.uname().nodename}" in done.stderr
    assert "stuck_here" in done.stderr


def test_a_fused_optimizer_goes_on_in_another_memory_layout(tmp_path):
    def train(name, *loggers, **settings):
        torch.manual_seed(0)
        model = cl.models.cnn(toys.SHAPE, 6, hidden=[4, 4])
        optimizer = partial(torch.optim.Adam, fused=True)
        settings |= {"output": tmp_path / name, "log_every": 1, "loggers": loggers}
        return toys.weights(toys.trainer(None, model, optimizer, 0.01, **settings))

    with pytest.raises(cl.Interrupted):
        train("a", toys.signal_at(7))
    assert toys.distance(train("a", channels_last=True), train("b")) < 1e-5


def test_settings_of_your_own_are_checked_and_hide_none_of_ours(tmp_path):
    run(tmp_path, config={"train": True, "output_width": [1, None]})
    with pytest.raises(cl.InputError, match=r"output_width is 2.*train\.epochs is 3"):
        run(tmp_path, config={"train": True, "output_width": 2}, epochs=3)


def test_joint_has_seen_every_class_after_a_resume(tmp_path):
    class Noting(cl.strategies.Joint):
        def end_experience(self, context):
            seen.append(len(context.classes))

    seen = []
    assert run(tmp_path, toys.signal_at(30), strategy=Noting()) == 30
    assert run(tmp_path, lambda row: os.kill(os.getpid(), signal.SIGTERM), strategy=Noting()) == 30
    run(tmp_path, strategy=Noting())
    assert seen == [6, 6, 6]
