"""Finds a peer's best settings on this machine, within the run."""

from collections.abc import Callable
from typing import Any

Settings = dict[str, Any]
Options = dict[str, list[Any]]  # the values to try for each setting, the likeliest first

MARGIN = 1.05  # trials are short, so chance must not displace the likeliest setting


def likeliest(options: Options) -> Settings:
    return {name: values[0] for name, values in options.items()}


def tune(options: Options, speed: Callable[[Settings], float]) -> tuple[Settings, list[Settings]]:
    """Vary one setting at a time, and keep what is faster. Returns the best, and all trials.

    A setting's values are tried there and back, and each counts with its better trial. A slow
    spell of the machine then does not decide between them.
    """
    best, trials = likeliest(options), []
    for name, values in options.items():
        if len(values) == 1:
            continue
        speeds = dict.fromkeys(values, 0.0)
        for value in [*values, *reversed(values)]:
            settings = best | {name: value}
            trials.append(settings | {"speed": (found := speed(settings))})
            speeds[value] = max(speeds[value], found)
        speeds[values[0]] *= MARGIN
        best[name] = max(values, key=speeds.__getitem__)
    return best, trials
