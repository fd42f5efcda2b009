"""Arguments that several commands take."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cltoolkit.base.errors import InputError

if TYPE_CHECKING:
    from cltoolkit.experiment.schema import Config

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="A TOML config, then settings that override it, such as optimizer.lr=0.1.",
        show_default=False,
    ),
]
AcceptChanges = Annotated[
    bool,
    typer.Option("--accept-changes", help="Take the stored run although code or data has changed."),
]
Nproc = Annotated[int, typer.Option(min=1, help="Ranks to start on this machine.")]


def config_and_overrides(words: list[str] | None) -> tuple[str | None, list[str]]:
    """Tell the config file, if there is one, from the overrides."""
    words = list(words or [])
    is_file = bool(words) and (
        "=" not in words[0] or (words[0].endswith((".toml", ".py")) and os.path.isfile(words[0]))
    )
    return (words[0], words[1:]) if is_file else (None, words)


def config_of(words: list[str] | None) -> "Config":
    from cltoolkit.experiment.config import load_config

    return load_config(*config_and_overrides(words))


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """Return the options that are given as a command line has them."""
    given = {name: v for name, v in options.items() if v is not None and v is not False}
    return [f"--{name}" if v is True else f"--{name}={v}" for name, v in given.items()]


def start_ranks(nproc: int, arguments: list[str]) -> None:
    """For more than one rank, run `cltoolkit ARGUMENTS` on each and exit with their status."""
    if nproc > 1:
        if "RANK" in os.environ:
            raise InputError("This process is a rank already. Leave out --nproc under torchrun.")
        from cltoolkit.launchers.torchrun import run_ranks

        raise typer.Exit(run_ranks(nproc, arguments))
