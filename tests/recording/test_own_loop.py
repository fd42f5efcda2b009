import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import cltoolkit as cl
from cltoolkit.base.run_files import read_metrics
from cltoolkit.launchers.processes import on_ranks
from cltoolkit.recording import own_loop
from tests import toys


def images_in(row, steps):
    return row["throughput/images_per_second"] * row["throughput/step_seconds"] * steps


def test_rows_count_every_ranks_images_and_have_the_trainers_keys(tmp_path):
    def loop():
        with cl.Throughput(tmp_path / "own", log_every=4) as meter:
            for batch in cl.make_loader(toys.images(), 11):
                meter.step(batch, loss=torch.tensor(float(dist.get_rank())))

    on_ranks(3, loop)
    rows = list(read_metrics(tmp_path / "own"))
    assert [row["step"] for row in rows] == [4, 8, 11]
    # The clock starts at the first step, and the last batch is short.
    assert list(map(images_in, rows, [3, 4, 3])) == pytest.approx([33, 44, 32])
    assert [row["train/loss"] for row in rows] == [1, 1, 1]
    assert all(0 < row["throughput/data_wait_share"] < 1 for row in rows)
    toys.weights(toys.trainer(output=tmp_path / "trainer"))
    trainers = next(read_metrics(tmp_path / "trainer"))
    assert trainers.keys() - rows[0].keys() == {"experience", "experiences", "phase", "train/lr"}


@pytest.mark.parametrize(
    "batch", [5, np.int64(5), torch.zeros(5, 2), [torch.zeros(5), 1], {"x": torch.ones(5)}]
)
def test_any_batch_is_counted_and_what_is_not_measured_is_null(tmp_path, batch):
    with cl.Throughput(tmp_path) as meter:
        for _ in range(3):
            meter.step(batch)
    (row,) = read_metrics(tmp_path)
    assert images_in(row, 2) == pytest.approx(10)
    assert row["throughput/data_wait_share"] is row["train/loss"] is None


def test_time_after_the_last_step_does_not_count(tmp_path, monkeypatch):
    with cl.Throughput(tmp_path) as meter:
        meter.step(1)
        meter.step(1)
        clock = time.perf_counter
        monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1e6)
    assert next(read_metrics(tmp_path))["throughput/step_seconds"] < 1e5


def test_a_restarted_loop_goes_on_in_the_same_file(tmp_path):
    for step in (None, None, 4):
        with cl.Throughput(tmp_path, step=step) as meter:
            for _ in range(3):
                meter.step(1)
    rows = [(row["attempt"], row["step"]) for row in read_metrics(tmp_path)]
    assert rows == [(1, 3), (2, 6), (3, 7)]


def test_a_meter_on_one_rank_alone_is_an_error_and_no_hang(tmp_path):
    def loop():
        own_loop.ROW_TIMEOUT = timedelta(seconds=0.2)
        if dist.get_rank() == 0:
            with cl.Throughput(tmp_path, log_every=2) as meter:
                meter.step(1)
                meter.step(1)

    with pytest.raises(cl.InputError, match="Make one on every rank"):
        on_ranks(2, loop)


def test_a_file_of_the_users_own_is_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}')
    with pytest.raises(cl.InputError, match="that no Throughput wrote"):
        cl.Throughput(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}'


def test_a_step_with_no_rows_has_no_part_in_the_loss(tmp_path):
    with cl.Throughput(tmp_path) as meter:
        for losses in torch.ones(2), torch.full((2,), 3.0), torch.ones(0):
            meter.step(losses, losses.mean())
    assert next(read_metrics(tmp_path))["train/loss"] == 3


@pytest.mark.parametrize("text", ["", "\0" * 40, "{}", '{"format": 1, "id": "a", "attemp": 1}'])
def test_a_damaged_record_is_named(tmp_path, text):
    (tmp_path / "throughput.json").write_text(text)
    with pytest.raises(cl.InputError, match=r"throughput\.json is damaged"):
        cl.Throughput(tmp_path)
