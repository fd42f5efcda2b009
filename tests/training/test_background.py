import threading

import pytest
import torch

import cltoolkit as cl
from cltoolkit.checkpointing import folder, serialization
from tests import toys


def trainer(output, background, **settings):
    checkpoint = {"every_steps": 4, "keep": 100, "background": background}
    strategy = cl.strategies.DERpp(12) + cl.strategies.SI()
    parts = strategy, toys.cnn(), torch.optim.Adam
    return toys.trainer(*parts, output=output, checkpoint=checkpoint, log_every=1, **settings)


def test_a_save_that_lags_behind_training_holds_its_own_step(tmp_path, monkeypatch):
    unbroken = toys.weights(trainer(tmp_path / "blocking", False))
    has_trained_on = threading.Semaphore(0)
    write = serialization.write

    def late_write(path, value):
        if threading.current_thread().name == "save" and path.stem[-2:] in ("04", "08"):
            assert has_trained_on.acquire(timeout=60)
        write(path, value)

    def note(row):
        if "train/loss" in row and row["step"] in (5, 11):
            has_trained_on.release()

    monkeypatch.setattr(serialization, "write", late_write)
    with pytest.raises(cl.Interrupted):
        trainer(tmp_path / "run", True, loggers=[note, toys.signal_at(11)]).fit(toys.benchmark())
    monkeypatch.undo()
    *earlier, last = folder.listed(tmp_path / "run/checkpoints")
    assert [path.stem[-2:] for path in earlier] == ["04", "05", "08"]
    last.unlink()
    assert toys.distance(toys.weights(trainer(tmp_path / "run", True)), unbroken) == 0


def test_a_save_that_fails_in_the_background_stops_the_run(tmp_path):
    def block_the_folder(row):
        if row["step"] == 1:
            (tmp_path / "checkpoints/step-0000000004.pt").mkdir()

    with pytest.raises(cl.InputError, match=r"step-0000000004\.pt cannot be written"):
        trainer(tmp_path, True, loggers=[block_the_folder]).fit(toys.benchmark())
