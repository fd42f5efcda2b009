"""A user's own script as a submission: checking it, and filling in its arguments."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cltoolkit.base import files
from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError
from cltoolkit.experiment.config import parse_value
from cltoolkit.launchers.code_copy import CONFIG_SUFFIXES
from cltoolkit.launchers.snapshot import Snapshot
from cltoolkit.launchers.sweeps import as_text

_OUTPUT = "output"
_EXAMPLE = "cltoolkit submit train.py output=runs/x --sweep lr=0.1,0.3 -- --lr {lr} --out {output}"
# {name}, or {{name}} for that text itself. ${name} is a shell's or Hydra's.
_PLACEHOLDER = re.compile(r"\{(?P<escaped>\{(?P<inner>[^{}]+)\})\}|(?<!\$)\{(?P<name>[^{}]+)\}")
_WRITTEN_TO = re.compile(r"out|save|log|result|metric|state|resume|report", re.IGNORECASE)
OUTPUT_VARIABLE = "CLTOOLKIT_OUTPUT"  # a script's run folder


@dataclass(frozen=True)
class Script:
    """What each rank of one run starts."""

    path: Path
    arguments: list[str]
    command: list[str]  # the script's name and its arguments, which stay the same if the run moves

    def in_snapshot(self, snapshot: Snapshot) -> "Script":
        """The copy of the script, reading the copies of the configs that its arguments name."""
        arguments = list(self.arguments)
        for index, name in self._configs().items():
            copy = snapshot.copy_of(Path(name))
            if copy != Path(name):
                arguments[index] = f"{arguments[index].removesuffix(name)}{copy}"
        return replace(self, path=snapshot.copy_of(self.path), arguments=arguments)

    def name_copied_arguments(self, snapshot: Snapshot) -> None:
        for name in self._configs().values():
            if snapshot.copy_of(Path(name)) != Path(name):
                log.info(f"The script gets a copy of {name}, as it is now.")
            else:
                log.warning(f"{name} is not copied, so the jobs will see later edits to it.")

    def _configs(self) -> dict[int, str]:
        """The config files that arguments name, as in `--config a.yaml` or `--config=a.yaml`."""
        found = {}
        for index, argument in enumerate(self.arguments):
            option, equals, name = argument.partition("=")
            if not equals or os.path.isfile(argument):
                name = argument
                option = self.arguments[index - 1] if index else ""
            # The results of an earlier run are JSON too, and must be written where the user says.
            is_written = name.endswith(".json") and _WRITTEN_TO.search(option)
            is_config = name.endswith((*CONFIG_SUFFIXES, ".py")) and os.path.isfile(name)
            if is_config and not is_written and argument == self.command[index + 1]:
                found[index] = name
        return found


def is_script(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).endswith(".py")


def output_and_arguments(
    words: Sequence[Any], output: str | os.PathLike[str] | None
) -> tuple[Path, list[str]]:
    """Tell `output=FOLDER --`, which may lead as on the command line, from the script's own."""
    arguments = [as_text(word) for word in words]
    if output is None and arguments and arguments[0].startswith(f"{_OUTPUT}="):
        output = arguments.pop(0).partition("=")[2]
        if "--" in arguments[1:] and arguments[0] != "--":
            raise InputError(
                f"{arguments[0]} is no setting of a submitted script. Put the script's own "
                f"arguments after --, as in: {_EXAMPLE}"
            )
    if not output:
        raise InputError(f"A script needs output=FOLDER right after its name, as in: {_EXAMPLE}")
    return files.expand(output), arguments[1:] if arguments[:1] == ["--"] else arguments


def check(path: Path, arguments: Sequence[str], swept: Collection[str]) -> None:
    """Refuse now what would fail, or run one experiment many times, after hours in the queue."""
    try:
        compile(path.read_bytes(), path, "exec", dont_inherit=True)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}.") from None
    if _OUTPUT in swept:
        raise InputError("output cannot be swept. Each run gets a folder of its own inside it.")
    used = {found["name"] for word in arguments for found in _PLACEHOLDER.finditer(word)}
    for key in swept:
        if key not in used:
            raise InputError(
                f"{key} is swept, but no argument of the script has {{{key}}}, so every run would "
                f"be the same. Pass it on, as in: -- --{key} {{{key}}}"
            )
    for word in arguments:
        whole = re.fullmatch(r"(?:[^=]+=)?\{([A-Za-z_][\w.]*)\}", word)
        if whole and whole[1] not in (*swept, _OUTPUT):
            log.warning(f"{whole[1]} is not swept, so the script gets {word} as it stands.")
    if swept and _OUTPUT not in used and not _chooses_its_folder(path, arguments):
        raise InputError(
            "No argument of the script has {output}, so the runs of the sweep could overwrite "
            f"each other's checkpoints. Pass it on, as in -- --out {{output}}, or let the script "
            f"read {OUTPUT_VARIABLE}."
        )


def _chooses_its_folder(path: Path, arguments: Sequence[str]) -> bool:
    """From its environment, or from a path with a swept value in it, as in `runs/{lr}`."""
    has_path = any("/" in word and _PLACEHOLDER.search(word) for word in arguments)
    return has_path or OUTPUT_VARIABLE.encode() in path.read_bytes()


def fill(path: Path, arguments: Sequence[str], point: Mapping[str, Any], folder: Path) -> Script:
    """The script of one run. Braces around anything but a swept key or `output` stay as typed."""
    values = {key: _unquoted(as_text(value)) for key, value in point.items()}

    def filled(output: str) -> list[str]:
        known = values | {_OUTPUT: output}

        def value_of(found: re.Match[str]) -> str:
            if found["inner"] in known:
                return found["escaped"]
            return known.get(found["name"], found[0])

        return [_PLACEHOLDER.sub(value_of, word) for word in arguments]

    return Script(path.resolve(), filled(str(folder)), [path.name, *filled("{output}")])


def _unquoted(text: str) -> str:
    """Quotes in a sweep keep a comma in its value, and are no part of it."""
    value = parse_value(text)
    return value if isinstance(value, str) else text
