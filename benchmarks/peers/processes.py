"""Child processes that may crash or hang without taking the benchmark with them."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


class Failure(Exception):
    """Says what became of a contender."""


class Child:
    """`python -m WORDS`, as the leader of a process group, with its output in `log`."""

    def __init__(self, words: list[str], log: Path) -> None:
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *words],
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                process_group=0,
            )

    def wait(self, limit: float, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Return when it has stopped itself or ended well."""
        deadline, watched = time.monotonic() + limit, psutil.Process(self.process.pid)
        while self.process.poll() is None and watched.status() != psutil.STATUS_STOPPED:
            if time.monotonic() > deadline:
                raise Failure(f"hangs: no answer in {limit:g} s")
            meanwhile()
            time.sleep(0.01)
        if code := self.process.returncode:
            lines = self.log.read_text(errors="replace").strip().splitlines() or ["no output"]
            raise Failure(f"crashes: {lines[-1]} (exit status {code}; see {self.log.name})")

    def tell(self, line: str) -> None:
        assert self.process.stdin is not None
        os.write(self.process.stdin.fileno(), f"{line}\n".encode())

    def resume(self) -> None:
        os.killpg(self.process.pid, signal.SIGCONT)

    def memory(self) -> int:
        """Bytes held by it and its workers, shared pages once. The page cache is left out."""
        total = 0
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            leader = psutil.Process(self.process.pid)
            for process in (leader, *leader.children(recursive=True)):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                own = [line for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem"))]
                total += sum(1024 * int(line.split()[1]) for line in own)
        return total

    def close(self) -> None:
        if self.process.stdin is not None and not self.process.stdin.closed:
            self.process.stdin.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
