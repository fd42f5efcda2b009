"""Finds a peer's best settings on this machine, within the run."""

from collections.abc import Callable
from typing import Any

Settings = dict[str, Any]
Options = dict[str, list[Any]]  # the values to try for each setting, the likeliest first

MARGIN = 1.05  # trials are short, so chance must not displace the likeliest setting


def likeliest(options: Options) -> Settings:
    return {name: values[0] for name, values in options.items()}


def tune(options: Options, speed: Callable[[Settings], float]) -> tuple[Settings, list[Settings]]:
    """Vary one setting at a time, and keep what is faster. Returns the best, and all trials."""
    best = likeliest(options)
    if all(len(values) == 1 for values in options.values()):
        return best, []
    trials = [best | {"speed": (to_beat := speed(best))}]
    for name, values in options.items():
        for value in values[1:]:
            settings = best | {name: value}
            trials.append(settings | {"speed": (found := speed(settings))})
            if found > MARGIN * to_beat:
                best, to_beat = settings, found
    return best, trials
