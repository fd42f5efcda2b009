"""Reads a config file and `key=value` overrides. Loads no torch, so mistakes are told at once."""

import contextlib
import os
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from cltoolkit.base import files
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import parse
from cltoolkit.experiment import named
from cltoolkit.experiment.schema import BenchmarkSection, Config

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def load_config(
    path: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()
) -> Config:
    """The validated config. Modules beside the file become importable, for its import paths."""
    values: dict[str, Any] = {}
    if path is not None:
        path = files.expand(path)
        values = {"output": f"runs/{path.stem}"} | read_toml(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
    overridden = [_override(values, text) for text in overrides]

    def origin(key: str) -> str:
        if key in overridden or any(key.startswith(f"{other}.") for other in overridden):
            return " on the command line"
        in_both = any(other.startswith(f"{key}.") for other in overridden)  # a table
        return "" if path is None or in_both else f" in {Path(path).name}"

    _apply_named_benchmark(values)
    return parse(Config, values, origin)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write key = value, with plain spaces, and "
            'text in "straight quotes".'
        ) from None


def _apply_named_benchmark(values: dict[str, Any]) -> None:
    section = values.get("benchmark")
    if not isinstance(section, dict) or section.get("name") is None:
        return
    with contextlib.suppress(ValidationError):  # reported with the rest
        name = _adapter(BenchmarkSection, "name").validate_python(section["name"])
        preset = named.BENCHMARKS[name]
        given = _adapter(BenchmarkSection, "dataset").validate_python(
            section.get("dataset", preset["dataset"])
        )
        if given != preset["dataset"]:
            raise InputError(
                f"benchmark.name is {name}, but benchmark.dataset is {given}. Remove one of them "
                "(on the command line: benchmark.dataset=none)."
            )
        values["benchmark"] = preset | section


def _adapter(section: type[BaseModel], key: str) -> TypeAdapter[Any]:
    return TypeAdapter(section.model_fields[key].rebuild_annotation())


def _override(values: dict[str, Any], text: str) -> str:
    key, equals, given = text.partition("=")
    key = key.strip()
    if not equals or not key:
        raise InputError(f"{text!r} is not an override. Write key=value, as in optimizer.lr=0.1.")
    *tables, last = key.split(".")
    section: Any = Config
    for table in tables:
        values = values.setdefault(table, {})
        if not isinstance(values, dict):
            raise InputError(f"{key} is not a setting: {table} is a value, not a table.")
        field = getattr(section, "model_fields", {}).get(table)
        section = field and field.annotation
    value = parse_value(given)
    if value is None:
        values.pop(last, None)
    elif last in getattr(section, "model_fields", ()) and _wants_text(
        _adapter(section, last), value, given
    ):
        values[last] = given  # as in output=2024
    else:
        values[last] = value
    return key


def _wants_text(field: TypeAdapter[Any], value: Any, text: str) -> bool:
    def accepts(candidate: Any) -> bool:
        try:
            field.validate_python(candidate, strict=True)
        except ValidationError:
            return False
        return True

    return not accepts(value) and accepts(text)


def parse_value(text: str) -> Any:
    """A value as typed in a shell: TOML, where quotes around words may be left out."""
    word = text.strip()
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    if not any(mark in word for mark in "#\n") or word[0] in "\"'":
        with contextlib.suppress(tomllib.TOMLDecodeError):
            value = tomllib.loads(f"value = {word}")["value"]
            if isinstance(value, bool | int | float | str | list | dict):
                return value
    if word.startswith("[") and word.endswith("]"):
        return [parse_value(part.strip()) for part in word[1:-1].split(",") if part.strip()]
    with contextlib.suppress(ValueError):
        return int(word) if word.isdecimal() else float(word)
    return text
