"""Match a name that a user typed against the known ones."""

import re
from collections.abc import Iterable


def match_name(name: str, choices: Iterable[str]) -> str | None:
    """Return the first choice that is `name`, apart from letter case and separators."""
    return next((choice for choice in choices if _letters(choice) == _letters(name)), None)


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower()).replace("++", "pp")  # as in DER++
