"""A user's own strategy, which tests copy beside their config. It meets trouble at chosen steps.

$TROUBLE is a JSON list of [step, rank, action]. Each happens once, and leaves a file in $MARKS.
"""

import gc
import json
import os
import signal
import time
from pathlib import Path

import psutil
from torch.utils.data import DataLoader

from cltoolkit import distributed, strategies
from cltoolkit.recording import preemption


class Trouble(strategies.Callback):
    steps = 0

    def after_step(self, step):
        self.steps += 1
        if "MARKS" not in os.environ:
            return
        marks, rank = Path(os.environ["MARKS"]), distributed.rank()
        if self.steps == 1:
            (marks / f"loader-{os.uname().nodename}-{rank}").write_text(json.dumps(live_loaders()))
        for due, victim, action in json.loads(os.environ.get("TROUBLE", "[]")):
            mark = marks / f"{action}-{due}"
            if (due, victim) == (self.steps, rank) and not mark.exists():
                mark.write_text(str(distributed.world_size()))
                ACTIONS[action]()


class Troubled(strategies.Replay):
    steps = 0
    after_step = Trouble.after_step


def live_loaders():
    return [
        {
            "workers": loader.num_workers,
            "processes": len(psutil.Process().children()),
            "persistent_workers": loader.persistent_workers,
            "pin_memory": loader.pin_memory,
        }
        for loader in gc.get_objects()
        if type(loader) is DataLoader
    ]


def wait_for_signal():
    while not preemption.received():
        time.sleep(0.05)


def linger():
    """As a slow step would, take some of the time between SIGTERM and SIGKILL."""
    wait_for_signal()
    time.sleep(8)


def hang_for_ever():
    while True:
        time.sleep(1)


def crash():
    raise ZeroDivisionError("the user's own mistake")


ACTIONS = {
    "wait": wait_for_signal,
    "linger": linger,
    "hang": hang_for_ever,
    "crash": crash,
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
}
