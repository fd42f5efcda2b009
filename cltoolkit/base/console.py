"""Messages and progress bars. A terminal gets a bar; a log file gets plain lines."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cltoolkit.base import heartbeat, ranks

PLAIN_LINE_SECONDS = 30

log = logging.getLogger("cltoolkit")
_said: set[str] = set()


class _DefaultHandler(logging.Handler):
    """Prints our messages unless the program has set up logging for itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            sys.stderr.write(f"{prefix}{record.getMessage()}\n")
            sys.stderr.flush()


log.addHandler(_DefaultHandler())
log.setLevel(logging.INFO)


def is_first_rank() -> bool:
    """Whether this process speaks for the job."""
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_initialized():
        return group.get_rank() == 0
    return ranks.place().rank == 0


def say(message: str, level: int = logging.INFO) -> None:
    """Log `message` once for the job, not once per rank."""
    if is_first_rank():
        log.log(level, message)


def warn_once(message: str) -> None:
    """Warn, unless this process has already."""
    if message not in _said:
        _said.add(message)
        say(message, logging.WARNING)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int, str], None]]:
    """Yield `show(title, done, total, note)`. It is cheap enough to call many times a second."""
    if sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            refresh_per_second=4,
        ) as bar:
            task = bar.add_task("", note="", visible=False)

            def draw(title: str, done: int, total: int, note: str) -> None:
                heartbeat.beat()
                bar.update(
                    task, description=title, completed=done, total=total, note=note, visible=True
                )

            yield draw
        return

    last_line = time.monotonic()

    def write(title: str, done: int, total: int, note: str) -> None:
        nonlocal last_line
        heartbeat.beat()
        if time.monotonic() - last_line >= PLAIN_LINE_SECONDS:
            last_line = time.monotonic()
            log.info(f"{title}: {done}/{total} {note}".rstrip())

    yield write
