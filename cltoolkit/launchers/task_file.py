"""A task as a JSON file, in which it waits for its job. Secrets travel in the environment."""

import base64
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cltoolkit.base import secrets
from cltoolkit.base.errors import InputError
from cltoolkit.base.version import VERSION
from cltoolkit.launchers.profile import Profile
from cltoolkit.launchers.scripts import Script
from cltoolkit.launchers.snapshot import Snapshot

FORMAT = 1
SUBMIT_AGAIN = (
    "This job was queued by another release of cltoolkit. Its run folder is untouched: submit it "
    "again."
)


@dataclass(frozen=True)
class TaskSpec:
    """What each rank of a job is given. It has one of `function`, `script` and `configs`."""

    result: Path | None  # where to keep what it returns
    device: str
    folder: Path  # of the submission
    snapshot: Snapshot
    profile: Profile | None  # None on the submitting machine
    function: bytes | None = None  # a pickle. It may need the snapshot, so it is loaded after that.
    script: Script | None = None
    configs: list[dict[str, Any]] | None = None  # one to train or, with a `result`, some to pack
    accepts_changes: bool = False


def write(path: Path, task: TaskSpec) -> None:
    """Only its owner can read it, since a function may hold anything."""
    snapshot = task.snapshot
    fields = {
        "format": FORMAT,
        "release": VERSION,
        "result": task.result,
        "device": task.device,
        "folder": task.folder,
        "snapshot": [list(snapshot.before.items()), list(snapshot.after.items()), snapshot.trees],
        "profile": task.profile and task.profile.model_dump(exclude_unset=True),
        "function": task.function and base64.b64encode(task.function).decode(),
        "script": task.script and secrets.masked(vars(task.script)),
        "configs": secrets.masked(task.configs),
        "accepts_changes": task.accepts_changes,
    }
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump(fields, file, indent=1, default=str)


def read(path: Path) -> TaskSpec:
    fields = json.loads(path.read_bytes())
    if fields["format"] != FORMAT:
        raise InputError(SUBMIT_AGAIN)
    fields = secrets.restored(fields)
    before, after, trees = (
        {Path(folder): Path(copy) for folder, copy in pairs} for pairs in fields["snapshot"]
    )
    script = fields["script"]
    return TaskSpec(
        fields["result"] and Path(fields["result"]),
        fields["device"],
        Path(fields["folder"]),
        Snapshot(before, after, tuple(trees.items())),
        fields["profile"] and Profile.model_validate(fields["profile"]),
        fields["function"] and base64.b64decode(fields["function"]),
        script and Script(Path(script["path"]), script["arguments"], script["command"]),
        fields["configs"],
        fields.get("accepts_changes", False),
    )
