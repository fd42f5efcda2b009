"""Decide how a call of `fit` starts, from what is stored and what is asked for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cltoolkit.recording.run_folder import Contents


@dataclass(frozen=True)
class Fresh:
    """Train from the beginning."""


@dataclass(frozen=True)
class Branch:
    """Begin a new run at another run's checkpoint."""

    source: Path


@dataclass(frozen=True)
class Resume:
    """Go on from the newest checkpoint."""


@dataclass(frozen=True)
class Extend:
    """Train a finished run on, if the stream turns out to be longer."""

    results: dict[str, Any]


@dataclass(frozen=True)
class Finished:
    """Load a finished run, and train nothing."""

    results: dict[str, Any]


Start = Fresh | Branch | Resume | Extend | Finished


def decide(stored: Contents, extend: bool, start_from: Path | None, length: int | None) -> Start:
    """`length` is that of the stream, if it is known."""
    if stored.results is not None:
        may_be_longer = length is None or length > stored.results["experiences"]
        can_extend = extend and may_be_longer and stored.has_checkpoints
        return Extend(stored.results) if can_extend else Finished(stored.results)
    if stored.has_checkpoints:
        return Resume()
    return Fresh() if start_from is None else Branch(start_from)
