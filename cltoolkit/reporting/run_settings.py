"""Read the settings by which a report tells one run from another."""

import hashlib
import json
import tomllib
from pathlib import Path
from typing import Any

from cltoolkit.base.options import flattened
from cltoolkit.base.run_files import CONFIG
from cltoolkit.recording.differences import ARGUMENT, BUILT, CODE, DETAIL


def settings_of(
    folder: Path, record: dict[str, Any], experiences: int | None, results: dict[str, Any]
) -> dict[str, Any]:
    """Return them by dotted key. `record` is run.json, and `results` is empty until the end."""
    recorded = record["settings"]
    settings = flattened(tomllib.loads((folder / CONFIG).read_text(encoding="utf-8")), whole=())
    if "benchmark.scenario" not in settings or "strategy.name" not in settings:  # from a script
        found = {"benchmark.experiences": experiences} | _of_objects(recorded)
        settings = {key: value for key, value in found.items() if value is not None} | settings
    if code := {key: _source(value) for key, value in recorded.items() if key.startswith(CODE)}:
        settings["code.signature"] = _digest(code)
    if record["origin"]:
        settings["start_from.step"] = record["origin"]["step"]
        settings["start_from.signature"] = record["origin"]["signature"]
    _note_batchnorm(settings, recorded, results)
    return settings


def _of_objects(recorded: dict[str, Any]) -> dict[str, Any]:
    built = {
        key.removeprefix(BUILT): value
        for key, value in recorded.items()
        if key.startswith(BUILT) and not key.startswith(DETAIL) and value is not None
    }
    if built.get("objective") == "Classification":  # which earlier releases did not record
        del built["objective"]
    found = {}
    parts: dict[str, dict[str, Any]] = {"model": {}, "transform": {}}
    for key, value in built.items():
        if key.startswith(("model", "layers")):
            parts["model"][key] = value
        elif key.startswith(("transform", "eval_transform")):
            parts["transform"][key] = value
        else:
            found[f"{key}.name" if key in ("strategy", "optimizer") else key] = value
    # Layers and transforms have too many settings for a column each.
    kinds = {"model": built.get("model", [])[:1], "transform": built.get("transform", [])}
    for key, part in parts.items():
        found[f"{key}.signature"] = " ".join([*kinds[key], _digest(part)])
    for key, value in recorded.items():
        if key.startswith(ARGUMENT) and _is_hyperparameter(key, value):
            found.setdefault(key.removeprefix(ARGUMENT), value)
    return found


def _is_hyperparameter(key: str, value: Any) -> bool:
    """An argument such as a script's `args` also holds what each seed's run has of its own."""
    is_word = isinstance(value, str) and value.replace("-", "").replace("_", "").isalpha()
    return (isinstance(value, int | float) or is_word) and "seed" not in key.lower()


def _source(digests: Any) -> Any:
    """Return a function's last digest: that of its source, if any, which all Pythons share."""
    return digests.split()[-1] if isinstance(digests, str) else digests


def _digest(values: dict[str, Any]) -> str:
    return f"#{hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:6]}"


def _note_batchnorm(
    settings: dict[str, Any], recorded: dict[str, Any], results: dict[str, Any]
) -> None:
    """Where each rank had statistics of its own, the number of ranks is part of the experiment."""
    is_local = settings.pop("train.sync_batchnorm", None) is False
    layers = (value for key, value in recorded.items() if key.startswith("built.model"))
    has_layer = any(isinstance(layer, list) and layer[:1] == ["BatchNorm"] for layer in layers)
    ranks = results.get("world_size", 1)
    if is_local and has_layer and ranks > 1 and not settings.get("train.world_invariant"):
        settings["train.sync_batchnorm"] = f"false, on {ranks} ranks"
