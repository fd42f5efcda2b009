"""The releases that have trained a run. A stored run keeps the defaults that it began with."""

from pathlib import Path
from typing import Any

from cltoolkit.base import run_files
from cltoolkit.base.version import VERSION

UNRECORDED = "0.1.0"  # run.json names its releases from 0.2.0
KEPT_IF_UNSET = ("sync_batchnorm",)  # of [train]
# For a user's own part, 0.1 stored these among its `args`.
STORED_IN_ARGS = {
    "model": ("freeze", "head", "lora"),
    "strategy": ("exemplars_per_class", "margin", "share"),
}


def with_this_one(record: dict[str, Any]) -> list[str]:
    """For run.json, from its earlier contents, if it has any."""
    earlier = record.get("releases", [UNRECORDED]) if record else []
    return earlier if earlier[-1:] == [VERSION] else [*earlier, VERSION]


def has_earlier_defaults(folder: Path) -> bool:
    """Whether the folder's run began before the changes that CHANGELOG.md lists for 0.2.0."""
    return with_this_one(_record(folder))[0] == UNRECORDED


def kept_settings(folder: Path) -> dict[str, Any]:
    stored = _record(folder).get("settings", {})
    found = {key: stored.get(f"train.{key}") for key in KEPT_IF_UNSET}
    return {key: value for key, value in found.items() if value is not None}


def _record(folder: Path) -> dict[str, Any]:
    try:
        return run_files.read_json(folder / run_files.RUN) or {}
    except (run_files.DamagedError, OSError):  # opening the folder names it, or mends it
        return {}
