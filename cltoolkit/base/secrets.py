"""Keeps tokens and passwords out of all that we write. A short hash stands for each."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from cltoolkit.base.errors import InputError

VARIABLE = "CLTOOLKIT_SECRETS"  # takes them to a job

_NAME = re.compile(
    r"(^|[^a-z])(token|secrets?|passwords?|passwd|credentials?|auth|authorization)$"
    r"|(^|[^a-z])(api|access|account|secret|private|license)[-_]?keys?$"
)
_OF_A_TOKENIZER = re.compile(
    r"(^|[^a-z])(pad|eos|bos|unk|sep|cls|mask|start|end|stop|image)_token$"
)
_ANY_KEY = re.compile(r"(^|[^a-z])key$")
_RANDOM = re.compile(r"(?=[A-Za-z]*[0-9])[A-Za-z0-9]{12}")  # as no name of a field is
_IN_URL = re.compile(r"(?<=://)([^/@:\s]*:|(?=[^/@:\s]{16}))([^/@\s]+)(?=@)")  # or a long user
_IN_QUERY = re.compile(r"(?<=[?&])([\w-]+)=([^&#\s\"']+)")
_SIGNATURE = re.compile(r"(^|-)sig(nature)?$", re.IGNORECASE)
_OF_A_SHELL = re.compile(r"\"?\$([{(]|[A-Z_][A-Z0-9_]*\b)")  # which will look it up
_MASK = re.compile(r"<secret-[0-9a-f]{8}>")

_behind: dict[str, str] = {}  # each secret that this process has masked, by its mask


def is_secret(name: str, value: Any) -> bool:
    if not isinstance(value, str) or not value or _MASK.fullmatch(value):
        return False
    if _OF_A_SHELL.match(value):
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _NAME.search(name):
        return not _OF_A_TOKENIZER.search(name)
    return bool(_ANY_KEY.search(name) and _RANDOM.search(value))


@cache
def _mask(secret: str) -> str:
    """The hash is slow and short, so it tells whether a secret has changed, and no more."""
    digest = hashlib.scrypt(os.fsencode(secret), salt=b"cltoolkit", n=2**14, r=8, p=1, dklen=4)
    mask = f"<secret-{digest.hex()}>"
    _behind[mask] = secret
    return mask


def masked(value: Any, name: str = "") -> Any:
    """A copy of plain data. A list may hold pairs of a name and a value, or a command's words."""
    if is_secret(name, value):
        return _mask(value)
    if isinstance(value, Mapping):
        return {key: masked(part, str(key)) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_mask(w) if is_secret(name, w) else w for w in _masked_words(value))
    if isinstance(value, str) and not _MASK.search(value):
        value = _IN_URL.sub(lambda found: found[1] + _mask(found[2]), value)
        return _IN_QUERY.sub(_masked_parameter, value)
    return value


def _masked_parameter(found: re.Match[str]) -> str:
    name, value = found.groups()
    return (
        f"{name}={_mask(value)}" if is_secret(name, value) or _SIGNATURE.search(name) else found[0]
    )


def _masked_words(words: Sequence[Any]) -> list[Any]:
    found = []
    for place, word in enumerate(words):
        before = words[place - 1] if place and isinstance(words[place - 1], str) else ""
        is_named = before.startswith("-") or (len(words) == 2 and place == 1)
        name, _, rest = word.partition("=") if isinstance(word, str) else ("", "", "")
        if is_named and is_secret(before, word) and not word.startswith("--"):
            found.append(_mask(word))
        else:
            found.append(f"{name}={_mask(rest)}" if is_secret(name, rest) else masked(word))
    return found


def for_jobs() -> dict[str, str]:
    """The environment in which `restored` finds the secrets that this process has masked."""
    return {VARIABLE: json.dumps(_behind)} if _behind else {}


def restored(value: Any, name: str = "") -> Any:
    """What `masked` was given, in a job. Elsewhere a mask is refused."""
    if isinstance(value, dict):
        return {key: restored(part, f"{name}.{key}".lstrip(".")) for key, part in value.items()}
    if isinstance(value, list):
        return [restored(part, name) for part in value]
    if not isinstance(value, str):
        return value

    def secret_of(found: re.Match[str]) -> str:
        known = json.loads(os.environ.get(VARIABLE, "{}"))
        if found[0] not in known:
            raise InputError(
                f"{name} is a secret, which run folders do not keep. Give it again, as in "
                f"{name}=VALUE on the command line."
            )
        return known[found[0]]

    return _MASK.sub(secret_of, value)
