"""Arguments that several commands take."""

import os
from typing import Annotated

import typer

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="A TOML config, then settings that override it, such as optimizer.lr=0.1.",
        show_default=False,
    ),
]


def config_and_overrides(words: list[str] | None) -> tuple[str | None, list[str]]:
    """Tell the config file, if there is one, from the overrides."""
    words = list(words or [])
    is_file = bool(words) and (
        "=" not in words[0] or (words[0].endswith(".toml") and os.path.isfile(words[0]))
    )
    return (words[0], words[1:]) if is_file else (None, words)
