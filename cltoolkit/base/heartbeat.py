"""When this process last made progress. Long work beats; a watchdog listens."""

import time

_last = time.monotonic()


def beat() -> None:
    global _last
    _last = time.monotonic()


def seconds_since_beat() -> float:
    return time.monotonic() - _last
