"""Keeps a wandb run in step with metrics.jsonl, from a process of its own.

The trainer never imports wandb or calls it, so no server can stall a step.
"""

import contextlib
import importlib.util
import json
import logging
import os
import select
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cltoolkit.base import files, run_files
from cltoolkit.base.console import say
from cltoolkit.base.errors import STOP_SIGNALS, InputError, Interrupted
from cltoolkit.base.options import WandbOptions
from cltoolkit.base.stopping import StopRequested
from cltoolkit.recording import preemption, wandb_relay
from cltoolkit.recording.wandb_relay import (
    FAILED,
    FINISHED,
    INTERRUPTED,
    POLL_SECONDS,
    SERVICE_LOST,
)

CONNECT_SECONDS = 15
# Seconds that a relay gets once training has ended: after a finished run, and after a stop or an
# error. The two short ones fit into the 30 s that SLURM and torchrun leave between TERM and KILL.
ONLINE_TIMEOUT = 20, 8
OFFLINE_TIMEOUT = 300, 12
UPLOAD_TIMEOUT = 1800, 1800
OFFLINE_FILE_SECONDS = 1800  # after which an offline file is closed, so that it can be uploaded
MAX_STARTS = 3  # of a relay that keeps losing wandb's service
OPTIONS = "options.json"  # in a run's wandb folder, for `upload`
# With these, which a sweep's agent sets, wandb puts every run of the process into the trial's.
_TRIAL_VARIABLES = "WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH"
_OF_THE_SHELL = "project", "entity"

_first_of_trial: dict[str, str] = {}  # our id of the first run in each trial


def require_wandb() -> None:
    spec = importlib.util.find_spec("wandb")
    if spec is None or spec.origin is None:  # a folder of runs named wandb has no origin
        raise InputError(
            "Logging to wandb needs the wandb package. Run `pip install wandb`, or set "
            'wandb.mode = "disabled".'
        )


@contextlib.contextmanager
def relaying(
    folder: Path, options: WandbOptions, run_id: str, config: dict[str, Any]
) -> Iterator[None]:
    """Pass all rows of the folder's metrics.jsonl, old and new, to the wandb run `run_id`."""
    mode = options.mode or os.environ.get("WANDB_MODE") or None
    if mode == "disabled":
        yield
        return
    require_wandb()
    init = options.model_dump() | {"id": run_id, "config": config, "mode": mode}
    init["name"] = options.name or os.environ.get("WANDB_NAME") or folder.name
    (folder / "wandb").mkdir(exist_ok=True)
    is_trial = _stands_for_trial(run_id)
    # An upload may run in another environment.
    found = {key: init[key] or os.environ.get(f"WANDB_{key.upper()}") for key in _OF_THE_SHELL}
    found["id"] = (
        os.environ["WANDB_RUN_ID"] if is_trial and "WANDB_SWEEP_ID" in os.environ else run_id
    )
    files.write_text(folder / "wandb" / OPTIONS, json.dumps(init | found))
    supervisor = _Supervisor(folder, init, is_trial)
    supervisor.start()
    ending = FAILED
    try:
        yield
        ending = FINISHED
    except (Interrupted, KeyboardInterrupt, StopRequested):
        ending = INTERRUPTED
        raise
    finally:
        supervisor.ending = ending
        supervisor.join()


def _stands_for_trial(run_id: str) -> bool:
    """A trial's first run does, unless the user's code has opened the trial's run itself."""
    trial = os.environ.get("WANDB_RUN_ID")
    if trial is None or getattr(sys.modules.get("wandb"), "run", None) is not None:
        return False
    return _first_of_trial.setdefault(trial, run_id) == run_id


def upload(folder: Path) -> None:
    """Send the rows that the server lacks, and remove the offline files. It asks the server."""
    require_wandb()
    init = run_files.read_json(folder / "wandb" / OPTIONS)
    if init is None:
        raise InputError(
            f"{folder} has no wandb/{OPTIONS}. Give the output folder of a run or a sweep that has "
            "logged to wandb. For a run of cltoolkit 0.1, use `wandb sync`."
        )
    try:
        with files.locked(folder / ".lock", timeout=0):
            supervisor = _Supervisor(folder, init, stands_for_trial=False)
            supervisor.ending = FINISHED if (folder / run_files.RESULTS).exists() else INTERRUPTED
            problem = supervisor.deliver("online", UPLOAD_TIMEOUT)
    except TimeoutError:
        raise InputError(f"{folder} is training. Upload it once its attempt has ended.") from None
    if problem:
        raise InputError(f"{folder} was not uploaded: {problem}. See {supervisor.log}.")


class _Supervisor(threading.Thread):
    """Runs a relay, and an offline one in its place if the server cannot be used."""

    def __init__(self, folder: Path, init: dict[str, Any], stands_for_trial: bool) -> None:
        super().__init__(name="wandb", daemon=True)
        self.folder = folder
        self.init = init
        self.stands_for_trial = stands_for_trial
        self.log = folder / "wandb" / "relay.log"
        self.ending: str | None = None
        self._ended_at: float | None = None  # when the present mode first learnt of the ending

    def run(self) -> None:
        # The relay inherits this thread's mask, so it is deaf to stop signals from its start.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        if self.init["mode"] == "offline":
            say(f"wandb is offline. To upload the run: {self._upload_command()}")
        elif problem := self.deliver(self.init["mode"], ONLINE_TIMEOUT):
            say(
                f"wandb cannot be used online: {problem}. The rows are kept offline. To upload "
                f"them: {self._upload_command()}",
                logging.WARNING,
            )
        else:
            return
        if problem := self.deliver("offline", OFFLINE_TIMEOUT):
            say(
                f"wandb's offline files are not complete: {problem}. See {self.log}. All rows are "
                f"in {run_files.METRICS}.",
                logging.WARNING,
            )

    def _upload_command(self) -> str:
        """The server may have rows from an online attempt, which `wandb sync` would repeat."""
        if any(self.log.parent.glob("run-*")):
            return f"cltoolkit upload {shlex.quote(str(self.folder))}"
        return f"wandb sync {shlex.quote(str(self.log.parent))}/offline-run-*"

    def deliver(self, mode: str | None, timeout: tuple[float, float]) -> str | None:
        """Relay all rows, until training has ended. Returns what went wrong, if anything did."""
        self._ended_at = None
        for _ in range(MAX_STARTS):
            try:
                with self._process(mode) as process:
                    problem = self._attend(process, timeout)
            except OSError as error:
                return str(error)
            if process.returncode != SERVICE_LOST:
                return problem
        return "its service keeps stopping"

    @contextlib.contextmanager
    def _process(self, mode: str | None) -> Iterator[subprocess.Popen[bytes]]:
        environment = {"WANDB_INIT_TIMEOUT": str(CONNECT_SECONDS), **os.environ}
        environment.pop("WANDB_SERVICE", None)  # of a wandb run that the user's own code has
        for name in () if self.stands_for_trial else _TRIAL_VARIABLES:
            environment.pop(name, None)
        with (
            self.log.open("ab") as log,
            subprocess.Popen(
                [sys.executable, "-P", wandb_relay.__file__],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,
            ) as process,
        ):
            job = {
                "metrics": str(self.folder / run_files.METRICS),
                "init": self.init | {"mode": mode},
                "trainer": os.getpid(),
                "file_seconds": OFFLINE_FILE_SECONDS,
                "program": sys.argv[0],
            }
            try:
                _send(process, json.dumps(job))
                yield process
            finally:
                process.kill()  # wandb's service follows its parent

    def _attend(self, process: Any, timeout: tuple[float, float]) -> str | None:
        problem = None
        has_told = False
        while True:
            if select.select([process.stdout], [], [], POLL_SECONDS)[0]:
                line = process.stdout.readline().decode().strip()
                if not line:
                    code = process.wait()
                    return (problem or f"its process ended with status {code}") if code else None
                if line.startswith("error: "):
                    problem = line.removeprefix("error: ").rstrip(".")
                else:
                    say(line)
            if self.ending is None:
                continue
            if not has_told:
                _send(process, self.ending)
                has_told = True
                self._ended_at = self._ended_at or time.monotonic()
            limit = timeout[self.ending != FINISHED or bool(preemption.received())]
            if time.monotonic() - (self._ended_at or 0) > limit:
                return f"it had not taken all rows {limit} s after training ended"


def _send(process: Any, line: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # its exit status tells more
        process.stdin.write(line.encode() + b"\n")
