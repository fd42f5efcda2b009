"""The process that passes the lines of metrics.jsonl to wandb. `wandb_logging` starts it.

Each row carries its line number, so a relay can be killed at any moment and started again: online
it goes on after the last line that the server has, and offline after the last in a finished file.

It is run by its path and imports nothing from cltoolkit, which would load torch. Its input is a
line of JSON, and later a line that says how training ended. Its output is lines for the user.
"""

import contextlib
import fcntl
import itertools
import json
import os
import select
import shutil
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import psutil

FINISHED = "finished"
INTERRUPTED = "interrupted"
FAILED = "failed"
SERVICE_LOST = 75  # an exit code: SLURM's TERM also reaches wandb's service, which cannot block it
ORPHAN_SECONDS = 20  # how long a relay may outlive a killed trainer
POLL_SECONDS = 0.1
DELIVERY_SECONDS = 5  # how long the server may take to show the last row


class Watcher(threading.Thread):
    """Learns how training ended. It ends the process where a call to wandb might never return."""

    def __init__(self, orders: BinaryIO, messages: int, trainer: int) -> None:
        super().__init__(daemon=True)
        self.orders = orders
        self.messages = messages
        self.trainer = trainer
        self._checking = threading.Lock()
        self.ending: str | None = None
        self.service: list[psutil.Process] = []

    def tell(self, text: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # the trainer was killed
            os.write(self.messages, " ".join(text.split())[:500].encode() + b"\n")

    def check(self) -> None:
        """Exit if rows no longer arrive."""
        with self._checking:
            try:
                if any(process.status() == psutil.STATUS_ZOMBIE for process in self.service):
                    leave(SERVICE_LOST)
            except psutil.NoSuchProcess:
                leave(SERVICE_LOST)

    def run(self) -> None:
        deadline = float("inf")
        while time.monotonic() < deadline:
            if self.ending is None and select.select([self.orders], [], [], 0)[0]:
                self.ending = self.orders.readline().decode().strip() or FAILED
            # The end of our input would not tell: forked loader workers hold the pipe open too.
            if os.getppid() != self.trainer:
                self.ending = self.ending or FAILED
                deadline = min(deadline, time.monotonic() + ORPHAN_SECONDS)
            self.check()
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


def rows_from(first: int, path: Path, watcher: Watcher) -> Iterator[dict[str, Any]]:
    """The rows from line `first` on, each with its line. Damaged lines are left out."""
    for number, line in itertools.islice(enumerate(follow(path, watcher)), first, None):
        try:
            row = json.loads(line.rpartition(b"\0")[2])  # a crashed node leaves zeros before a row
            row |= {"line": number, "_timestamp": row["time"]}
        except (ValueError, KeyError, TypeError):
            watcher.tell(f"Line {number + 1} of {path} is damaged, so wandb does not get it.")
        else:
            yield row


class Outbox:
    """The offline files of a run, of which no two have the same row.

    `wandb sync` appends all that a file holds, and skips only files that it has read to their end.
    So a file is written out of its sight, and never changes once it has been moved into place.
    """

    def __init__(self, folder: Path, run_id: str) -> None:
        self.folder = folder
        self.run_id = run_id
        self.drafts = folder.resolve() / "unfinished"
        self._note = folder / f"{run_id}.json"  # apart from the files, which `wandb clean` removes

    def recover(self) -> int:
        """Clear up after a killed relay. Returns the first line that has not been passed on."""
        try:
            note = json.loads(self._note.read_bytes())
            line = int(note["line"])
            draft = note["draft"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            self.discard_files()  # what they hold is not known, so all rows are written again
            return 0
        if draft is not None and (self.drafts / draft).exists():
            self.advance(line, self.drafts / draft)
        shutil.rmtree(self.drafts, ignore_errors=True)
        return line

    def advance(self, line: int, draft: Path | None = None) -> None:
        """Note that all before `line` is passed on: to the server, or to the finished `draft`."""
        name = None if draft is None else str(draft.resolve().relative_to(self.drafts))
        partial = self._note.with_suffix(".partial")
        partial.write_text(json.dumps({"format": 1, "line": line, "draft": name}))
        partial.replace(self._note)
        if draft is not None:
            draft.rename(self.folder / f"{draft.name}-{time.time_ns()}")  # two may share a second

    def files(self) -> list[Path]:
        return list(self.folder.glob(f"offline-run-*-{self.run_id}*"))

    def discard_files(self) -> None:
        for folder in (*self.files(), self.drafts):
            shutil.rmtree(folder, ignore_errors=True)


def relay(job: dict[str, Any], watcher: Watcher) -> None:
    import wandb

    metrics = Path(job["metrics"])
    options = job["init"]
    chosen = {"mode": options["mode"]} if options["mode"] else {}
    mode = wandb.setup(wandb.Settings(**chosen)).settings.mode  # or else from `wandb offline`
    if mode == "disabled":
        return
    watcher.service = psutil.Process().children()
    outbox = Outbox(metrics.parent / "wandb", options["id"])
    with (outbox.folder / "relay.lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # the relay of a killed trainer may still be at work
        if mode in ("offline", "dryrun"):
            write_files(job, outbox, watcher)
        else:
            send(job, outbox, watcher)


def send(job: dict[str, Any], outbox: Outbox, watcher: Watcher) -> None:
    metrics = Path(job["metrics"])
    run = begin(job, metrics.parent)
    watcher.tell(f"wandb run: {run.url}")
    line = within(metrics, run.summary.get("line", -1) + 1)
    # All that the server lacks is sent from here, so a later sync would repeat it.
    outbox.advance(line)
    outbox.discard_files()
    for row in rows_from(line, metrics, watcher):
        run.log(row)
        line = row["line"] + 1
    path = run.path
    end(run, watcher)
    require_delivered(path, line - 1)
    outbox.advance(line)


def require_delivered(path: str, last_line: int) -> None:
    """Ask the server, since wandb goes on as if all were well when rows are refused."""
    import wandb

    deadline = time.monotonic() + DELIVERY_SECONDS
    while wandb.Api().run(path).summary.get("line", -1) < last_line:
        if time.monotonic() > deadline:
            raise RuntimeError("the server does not show the last rows")
        time.sleep(1)


def write_files(job: dict[str, Any], outbox: Outbox, watcher: Watcher) -> None:
    metrics = Path(job["metrics"])
    line = within(metrics, outbox.recover())
    outbox.drafts.mkdir()
    run = begin(job, outbox.drafts)
    begun_at = time.monotonic()
    for row in rows_from(line, metrics, watcher):
        run.log(row, step=row["line"])  # or each file would count from 0
        line = row["line"] + 1
        if time.monotonic() - begun_at > job["file_seconds"]:
            draft = Path(run.dir).parent
            run.finish()
            watcher.check()
            outbox.advance(line, draft)
            run = begin(job, outbox.drafts)
            begun_at = time.monotonic()
    draft = Path(run.dir).parent
    end(run, watcher)
    outbox.advance(line, draft)
    shutil.rmtree(outbox.drafts, ignore_errors=True)


def within(metrics: Path, line: int) -> int:
    """`line`, or the file's end if damage has cut it shorter: new rows are numbered from there."""
    with metrics.open("rb") as lines:
        return min(line, sum(text.endswith(b"\n") for text in lines))


def begin(job: dict[str, Any], folder: Path) -> Any:
    import wandb

    run = wandb.init(
        **job["init"],
        dir=folder,
        resume="allow",
        allow_val_change=True,  # such as loader.workers, on another node
        settings=wandb.Settings(console="off", program=job["program"], save_code=False),
    )
    # Training steps repeat after a resume, and wandb drops a row whose own step is not new.
    run.define_metric("*", step_metric="step")
    return run


def end(run: Any, watcher: Watcher) -> None:
    if watcher.ending == INTERRUPTED:
        run.mark_preempting()
    run.finish(exit_code=int(watcher.ending != FINISHED))
    watcher.check()


def leave(code: int) -> NoReturn:
    """Exit without wandb's exit hooks, which wait for the server."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(code)


def main() -> None:
    messages = os.dup(1)
    os.dup2(2, 1)  # all that wandb prints goes to the log file
    orders = os.fdopen(0, "rb", buffering=0)
    job = json.loads(orders.readline())
    watcher = Watcher(orders, messages, job["trainer"])
    watcher.start()
    try:
        relay(job, watcher)
    except Exception as error:
        traceback.print_exc()
        watcher.check()
        watcher.tell(f"error: {error}")
        leave(1)
    leave(0)


if __name__ == "__main__":
    main()
