"""Read run.json, and refuse a folder whose run is not the one that is about to train."""

import json
from pathlib import Path
from typing import Any

from cltoolkit.base import files, migrations, run_files
from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError
from cltoolkit.base.run_files import CHECKPOINTS, CONFIG, EXTENSION, METRICS, MODEL, RESULTS, RUN
from cltoolkit.checkpointing import folder
from cltoolkit.recording.differences import Difference, worded
from cltoolkit.recording.settings import Settings

Record = dict[str, Any]

ACCEPT_CHANGES = "pass accept_changes=True (--accept-changes on the command line)"


def check(
    path: Path, record: Record, settings: Settings, accepts_changes: bool
) -> tuple[Record, list[Difference]]:
    """Raise InputError unless `record` is of this run, or of one that has nothing to lose.

    Returns:
        The record to go on from, or {} for a new one. Then the changes that are accepted.
    """
    if record and migrations.is_of_earlier_release(record) and not run_files.has_begun(path):
        return {}, []
    differences = _differences(record, settings)
    if not differences:
        return record, []
    if (copy := _copy_of(record, path)) and not _differences(copy, settings):  # damaged, but JSON
        return _from_checkpoint(path, copy, f"{path / RUN} is not as the checkpoints have it"), []
    other_settings = [difference for difference in differences if not difference.can_be_accepted]
    if not run_files.has_begun(path):
        return {}, []
    if other_settings:
        raise _other_settings(path, other_settings, settings.extending(), record)
    if not run_files.has_trained(path):  # it starts from the beginning, so only the new code counts
        return record, []
    if not accepts_changes:
        raise InputError(
            f"{path} holds a different experiment: {worded(differences)}. To train this one from "
            f"the beginning, choose another output. To go on with the stored run all the same, "
            f"{ACCEPT_CHANGES}."
        )
    return record, differences


def _differences(record: Record, settings: Settings) -> list[Difference]:
    return settings.differences(record["settings"]) if record.get("settings") else []


def _copy_of(record: Record, path: Path) -> Record | None:
    """Return the newest checkpoint's copy of `record`, unless the two have reason to differ."""
    copy = migrations.record_in(folder.newest_metadata(path / CHECKPOINTS))
    if not copy or not copy["settings"] or (path / EXTENSION).exists():
        return None
    return copy if copy.get("changes", []) == record["changes"] else None


def _other_settings(
    path: Path, differences: list[Difference], extending: Settings, record: Record
) -> InputError:
    remedy = (
        "To go on from its checkpoint with the new settings, also pass start_from (--from on the "
        "command line)."
    )
    if all(difference.can_be_accepted for difference in _differences(record, extending)):
        remedy = (
            "To train its run on a longer stream, use `cltoolkit train --extend`, or extend=True."
        )
    return InputError(
        f"{path} holds a different experiment: {worded(differences)}. Choose another folder with "
        f"output=FOLDER, or delete this one. {remedy}"
    )


def read(path: Path, accepts_changes: bool = False) -> Record:
    """Return run.json, or else the copy of it that checkpoints hold, or {} for a new folder."""
    damage = None
    try:
        if (record := run_files.read_json(path / RUN)) is not None:
            return migrations.run_record(record)
    except run_files.DamagedError as error:
        damage = error.what
    copy = migrations.record_in(folder.newest_metadata(path / CHECKPOINTS))
    why = damage or f"{path / RUN} is gone"
    if copy and (copy["settings"] or accepts_changes):
        return _from_checkpoint(path, copy, why)
    if copy:
        raise InputError(
            f"{why}, and the checkpoints have no copy of the settings to compare. Restore it. If "
            f"you know that the settings are the same, {ACCEPT_CHANGES}."
        )
    if damage is not None:
        raise InputError(f"{damage}. Restore it, or choose another output.")
    for name in (CONFIG, METRICS, MODEL, RESULTS, CHECKPOINTS):
        if (path / name).exists():
            raise InputError(
                f"{path} has a {name} that is not from cltoolkit, as there is no {RUN} beside it. "
                "Choose another output."
            )
    return {}


def _from_checkpoint(path: Path, copy: Record, why: str) -> Record:
    record = migrations.run_record(copy)
    if migrations.is_of_earlier_release(record) and not migrations.has_earlier_defaults(path):
        # Without run.json, this program has been built with the present defaults.
        files.write_text(path / RUN, json.dumps({"format": run_files.FORMAT} | record, indent=1))
        raise InputError(f"{why}. It has been written again. Run the same command once more.")
    log.warning(f"{why}. A checkpoint's copy of it is used.")
    return record
