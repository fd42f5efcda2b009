"""Tokenise text or JSON Lines files into one `.npy` file of tokens."""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import numpy as np

from cltoolkit.base import files, heartbeat
from cltoolkit.base.errors import InputError, explained
from cltoolkit.base.keys import key_of

SUFFIXES = (".txt", ".jsonl", ".ndjson")
_PIECE_CHARACTERS = 2**16  # a long text is tokenised in runs of whole lines of about this size
_PIECES_AT_ONCE = 256


class _Piece(NamedTuple):
    text: str
    ends_document: bool


def is_text(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def load_tokenizer(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InputError("Tokenising needs transformers. Run: pip install transformers") from None
    folder = files.expand(name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(str(folder) if folder.is_dir() else name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"The tokenizer {name} cannot be loaded ({error}). Give the name or the folder of a "
            "Hugging Face tokenizer."
        ) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # as it comes for a folder without one
        raise InputError(f"{name} has no tokenizer files. Name a tokenizer that suits the model.")
    return tokenizer


def cached(paths: Sequence[Path], tokenizer: Any, field: str, cache: Path) -> Path:
    """Tokenise `paths` into the cache, once for each version of the files and each tokenizer."""
    stamps = []
    for path in paths:
        stat = _stat(path)
        stamps.append((str(path), stat.st_size, stat.st_mtime_ns))
    rules = getattr(tokenizer, "backend_tokenizer", None)
    meaning = rules.to_str() if rules is not None else str(sorted(tokenizer.get_vocab().items()))
    key = key_of(str(stamps), meaning, str(tokenizer.eos_token_id), field)
    output = cache / "tokens" / f"{key:016x}.npy"
    if not output.exists():
        with files.locked(output.with_suffix(".lock")):
            if not output.exists():
                write_tokens(paths, tokenizer, field, output)
    return output


def write_tokens(paths: Sequence[Path], tokenizer: Any, field: str, output: Path) -> int:
    """Write the tokens, with the end-of-text token after each text file and each JSON line."""
    for path in paths:
        _stat(path)
    dtype = np.dtype(np.uint16 if len(tokenizer) <= 2**16 else np.uint32)
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces = (piece for path in paths for piece in _pieces(path, field))
    count = 0
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(output) as partial, partial.open("wb") as file:
            _write_header(file, dtype, 0)
            while some := list(islice(pieces, _PIECES_AT_ONCE)):
                texts = [piece.text for piece in some]
                encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
                for piece, ids in zip(some, encoded, strict=True):
                    tokens = np.array(ids + ending * piece.ends_document, dtype)
                    file.write(tokens.tobytes())
                    count += len(tokens)
                heartbeat.beat()
            if not count:
                raise InputError(f"{paths[0]} holds no text. Check the path.")
            file.seek(0)
            _write_header(file, dtype, count)  # numpy leaves room in it for any length
    except OSError as error:
        raise InputError(
            f"{output} cannot be written: {error.strerror} ({error.filename}). Check the paths "
            "and the free space."
        ) from None
    return count


def _write_header(file: BinaryIO, dtype: np.dtype, count: int) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(file, header)


def _stat(path: Path) -> os.stat_result:
    if not is_text(path):
        raise InputError(f"{path} is not text. Give files that end in {', '.join(SUFFIXES)}.")
    with explained(f"{path} cannot be read", "Check the path."):
        return path.stat()


def _pieces(path: Path, field: str) -> Iterator[_Piece]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() == ".txt":
                yield from _pieces_of_text(file)
            else:
                yield from _pieces_of_json_lines(file, field, path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _pieces_of_text(file: TextIO) -> Iterator[_Piece]:
    lines = file.readlines(_PIECE_CHARACTERS)
    while lines:
        following = file.readlines(_PIECE_CHARACTERS)
        yield _Piece("".join(lines), ends_document=not following)
        lines = following


def _pieces_of_json_lines(file: TextIO, field: str, path: Path) -> Iterator[_Piece]:
    for number, line in enumerate(file, 1):
        if line.strip() and (text := _text_in(line, field, f"Line {number} of {path}")):
            yield _Piece(text, ends_document=True)


def _text_in(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise InputError(f"{where} is not JSON ({error}). Give one object on each line.") from None
    text = record.get(field) if isinstance(record, dict) else None
    if not isinstance(text, str):
        keys = list(record) if isinstance(record, dict) else []
        raise InputError(
            f"{where} has no text under {field!r}. Its keys are {keys}. Name one with --field, or "
            "with benchmark.text_field in a config."
        )
    return text
