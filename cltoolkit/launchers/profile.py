"""A cluster profile: what each job asks SLURM for."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cltoolkit.base import files
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import Count, Natural, PathText, Positive, Section, parse
from cltoolkit.experiment.config import read_toml

# The sbatch options that a setting stands for, and those that requeueing and `status` rely on.
_SETTING_FOR = {
    **{name: name for name in ("partition", "account", "qos", "nodes")},
    **dict.fromkeys(("ntasks", "ntasks-per-node"), "tasks_per_node"),
    "cpus-per-task": "cpus_per_task",
    "time": "time_minutes",
    "signal": "signal_seconds",
    "no-requeue": "max_restarts",
}
_RESERVED = ("array", "job-name", "output", "error", "open-mode", "chdir", "wait", "clusters")


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError(f"{text!r} must be one line of text. Leave it out if it has no value.")
    return text


def _sbatch_options(options: dict[str, Any]) -> dict[str, Any]:
    checked = {}
    for key, value in options.items():
        name = key.removeprefix("--").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise ValueError(f"{key!r} is not the long name of an option, such as mail-type.")
        if name in _SETTING_FOR:
            raise ValueError(f"set {_SETTING_FOR[name]} in place of {key}, above the table.")
        if name in _RESERVED:
            raise ValueError(f"cltoolkit needs {key} for itself. Remove it.")
        if not isinstance(value, str | int):
            raise ValueError(f"{key} is {value!r}. It must be text, a whole number or true.")
        if value is not False:
            checked[name] = _one_line(value) if isinstance(value, str) else value
    return checked


Line = Annotated[str, AfterValidator(_one_line)]
Lines = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
SbatchOptions = Annotated[dict[str, Any], AfterValidator(_sbatch_options)]


class PackJob(Section):
    """The CPU-only job that packs the data. What is not set is as for the training jobs."""

    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    cpus_per_task: Count | None = None
    memory_gb: Positive | None = None
    time_minutes: Count | None = None
    sbatch: SbatchOptions = Field(default_factory=dict)


class Profile(Section):
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    nodes: Count = 1
    gpus_per_node: Natural = 0
    gpu_type: Line | None = None
    tasks_per_node: Count | None = None
    cpus_per_task: Count
    memory_gb: Positive | None = None
    time_minutes: Count
    signal_seconds: Annotated[int, Field(ge=1, le=65535)] | None = None
    max_restarts: Natural = 20
    max_parallel: Count | None = None
    cache_dir: PathText | None = None
    stage_dir: PathText | None = None
    setup: Lines = Field(default_factory=list)
    sbatch: SbatchOptions = Field(default_factory=dict)
    pack: PackJob = Field(default_factory=PackJob)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.gpu_type and not self.gpus_per_node:
            raise ValueError("gpu_type is set, but there are no GPUs. Set gpus_per_node.")
        if self.warning_seconds >= 60 * self.time_minutes:
            raise ValueError(
                f"signal_seconds is {self.signal_seconds}, which would stop a job of "
                f"{self.time_minutes} minutes as it starts. Lower it, or raise time_minutes."
            )
        return self

    @property
    def local_ranks(self) -> int:
        return self.tasks_per_node or self.gpus_per_node or 1

    @property
    def warning_seconds(self) -> int:
        """How long before its time limit a job is told to save."""
        return self.signal_seconds or min(120, 15 * self.time_minutes)

    def for_packing(self) -> "Profile":
        shared = {"partition", "account", "qos", "memory_gb", "time_minutes"}
        values = self.model_dump(include=shared | {"setup", "max_restarts", "cache_dir"})
        values["cpus_per_task"] = self.cpus_per_task * self.local_ranks
        return Profile(**values | self.pack.model_dump(exclude_none=True))


def load_profile(source: str | os.PathLike[str] | Mapping[str, Any]) -> Profile:
    """The profile in a TOML file, or in a dict with the same keys."""
    if isinstance(source, Mapping):
        return parse(Profile, source, " in the cluster profile")
    path = files.expand(source)
    return parse(Profile, read_toml(path), f" in {path.name}")


def with_variables(key: str, path: str) -> str:
    """A folder of the profile, with the variables of this machine, as in `$SCRATCH/cache`."""
    expanded = os.path.expandvars(path)
    if expanded.startswith("$"):
        raise InputError(
            f"{key} in the cluster profile is {path}, but that variable is not set on "
            f"{os.uname().nodename}. Set it, or write the path out."
        )
    return str(files.expand(expanded))
