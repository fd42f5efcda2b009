"""The process that passes the lines of metrics.jsonl to wandb. `wandb_logging` starts it.

Line n of the file is always row n of the wandb run, so a relay can be killed at any moment and
started again: online it goes on from the rows that the server has, and offline it writes them all.

It is run by its path and imports nothing from cltoolkit, which would load torch. Its input is a
line of JSON, and later a line that says how training ended. Its output is lines for the user.
"""

import json
import os
import select
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import psutil

FINISHED, INTERRUPTED, FAILED = "finished", "interrupted", "failed"
SERVICE_LOST = 75  # an exit code: SLURM's TERM also reaches wandb's service, which cannot block it
ORPHAN_SECONDS = 20  # how long a relay may outlive a killed trainer
POLL_SECONDS = 0.1


class Watcher(threading.Thread):
    """Learns how training ended. It ends the process where a call to wandb might never return."""

    def __init__(self, orders: BinaryIO, trainer: int) -> None:
        super().__init__(daemon=True)
        self.orders, self.trainer = orders, trainer
        self.ending: str | None = None
        self.service: list[psutil.Process] = []

    def has_lost_service(self) -> bool:
        try:
            return any(process.status() == psutil.STATUS_ZOMBIE for process in self.service)
        except psutil.NoSuchProcess:
            return True

    def run(self) -> None:
        deadline = float("inf")
        while time.monotonic() < deadline:
            if self.ending is None and select.select([self.orders], [], [], 0)[0]:
                self.ending = self.orders.readline().decode().strip() or FAILED
            # The end of our input would not tell: forked loader workers hold the pipe open too.
            if os.getppid() != self.trainer:
                self.ending = self.ending or FAILED
                deadline = min(deadline, time.monotonic() + ORPHAN_SECONDS)
            if self.has_lost_service():
                leave(SERVICE_LOST)
            time.sleep(POLL_SECONDS)
        leave(1)


def follow(path: Path, watcher: Watcher) -> Iterator[bytes]:
    """The file's whole lines, as they come, until training has ended."""
    offset = 0
    while True:
        has_ended = watcher.ending is not None
        with path.open("rb") as lines:
            lines.seek(offset)
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                offset += len(line)
                yield line
        if has_ended:
            return
        time.sleep(POLL_SECONDS)


def relay(job: dict[str, Any], watcher: Watcher, messages: int) -> None:
    import wandb

    metrics, options = Path(job["metrics"]), job["init"]
    superseded = list(metrics.parent.glob(f"wandb/offline-run-*-{options['id']}*"))
    chosen = {"mode": options["mode"]} if options["mode"] else {}
    mode = wandb.setup(wandb.Settings(**chosen)).settings.mode  # or else from `wandb offline`
    if mode == "disabled":
        return
    is_offline = mode in ("offline", "dryrun")
    watcher.service = psutil.Process().children()
    run = wandb.init(
        **options,
        dir=metrics.parent,
        resume=None if is_offline else "allow",
        allow_val_change=True,  # such as loader.workers, on another node
        settings=wandb.Settings(console="off", program=job["program"], save_code=False),
    )
    if not is_offline:
        tell(messages, f"wandb run: {run.url}")
    # Training steps repeat after a resume, and wandb drops a row whose own step is not new.
    run.define_metric("*", step_metric="step")
    delivered = run.step
    for number, line in enumerate(follow(metrics, watcher)):
        if number >= delivered:
            row = json.loads(line)
            run.log(row | {"_timestamp": row["time"]}, step=number, commit=True)
    if watcher.ending == INTERRUPTED:
        run.mark_preempting()
    run.finish(exit_code=int(watcher.ending != FINISHED))
    if watcher.has_lost_service():
        leave(SERVICE_LOST)
    for folder in superseded:
        shutil.rmtree(folder, ignore_errors=True)


def tell(messages: int, text: str) -> None:
    try:
        os.write(messages, " ".join(text.split())[:500].encode() + b"\n")
    except BrokenPipeError:
        print(text)


def leave(code: int) -> NoReturn:
    """Exit without wandb's exit hooks, which wait for the server."""
    for child in psutil.Process().children(recursive=True):
        try:
            child.kill()
        except psutil.NoSuchProcess:
            continue
    os._exit(code)


def main() -> None:
    messages = os.dup(1)
    os.dup2(2, 1)  # all that wandb prints goes to the log file
    orders = os.fdopen(0, "rb", buffering=0)
    job = json.loads(orders.readline())
    watcher = Watcher(orders, job["trainer"])
    watcher.start()
    try:
        relay(job, watcher, messages)
    except Exception as error:
        traceback.print_exc()
        if watcher.has_lost_service():
            leave(SERVICE_LOST)
        tell(messages, f"error: {error}")
        leave(1)
    leave(0)


if __name__ == "__main__":
    main()
