"""A run's settings: all of them for the record, and those that must not change on a resume."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from cltoolkit.base import secrets
from cltoolkit.base.options import Section, without_none
from cltoolkit.base.releases import KEPT_IF_UNSET, STORED_IN_ARGS

# These change no batch, and the arithmetic no more than another number of ranks does.
_FREE = (
    *("output", "checkpoint.", "wandb.", "loader.", "optimizer.fused"),
    *("eval.batch_size", "eval.top_k", "metrics."),  # metrics are compared when training goes on
    *("train.device", "train.accumulate", "train.find_unused_parameters", "train.compile"),
    *("train.channels_last", "train.deterministic", "train.log_every", "train.stall_minutes"),
    *("train.parallel", "train.activation_checkpointing"),
    *("benchmark.corpora", "benchmark.test_corpora", "benchmark.tokenizer"),
    *("benchmark.root", "benchmark.train_list", "benchmark.test_list"),  # the data is checked
    "benchmark.preprocessing",  # and so are the transforms
)
# These tell how long the stream is. That it begins as it did is checked by its data.
_OF_LENGTH = ("benchmark.take", "benchmark.experiences", "benchmark.class_order")


@dataclass(frozen=True)
class Settings:
    config: dict[str, Any]  # as config.toml has it
    decisive: dict[str, Any]  # by dotted key. Those told from the objects start with "built."
    defaults: dict[str, Any] | None = None  # None where `decisive` has only some of the keys
    may_extend: bool = False

    @classmethod
    def of(
        cls, seed: int, sections: Mapping[str, Section], config: Mapping[str, Any] | Section | None
    ) -> Self:
        """From a trainer's tables, and a config: the user's own, or one that built the run."""
        own = {"seed": seed} | {name: section.model_dump() for name, section in sections.items()}
        defaults = {name: type(section)().model_dump() for name, section in sections.items()}
        if isinstance(config, Section):
            defaults |= type(config)().model_dump()
            config = config.model_dump()
        given = secrets.masked(as_json(config or {}))
        return cls(
            without_none(own | given), of_config(given) | of_config(own), flattened(defaults)
        )

    def with_built(self, built: Mapping[str, Any]) -> Self:
        return replace(self, decisive=self.decisive | secrets.masked(flattened(built, "built.")))

    def with_train(self, values: Mapping[str, Any]) -> Self:
        config = self.config | {"train": self.config["train"] | dict(values)}
        return replace(self, config=config, decisive=self.decisive | flattened(values, "train."))

    def extending(self) -> Self:
        return replace(self, may_extend=True)

    def differences(self, earlier: Mapping[str, Any]) -> list[str]:
        """Each setting that is not as `earlier` has it, in words."""
        now = _out_of_args(json.loads(json.dumps(self.decisive)))
        earlier = _out_of_args(secrets.masked(earlier))
        changed = {}
        for key in [*now, *(key for key in earlier if key not in now)]:
            # What objects tell on one side only comes from another release of some library.
            is_on_both = key in now and key in earlier
            if not is_on_both and (self.defaults is None or key.startswith("built.")):
                continue
            if key.removeprefix("train.") in KEPT_IF_UNSET and now.get(key) is None:
                continue
            default = (self.defaults or {}).get(key)
            values = now.get(key, default), earlier.get(key, default)
            if values[0] != values[1] and not self._may_change(key):
                changed[key] = "is {}, and was {}".format(*map(json.dumps, values))
        # The keys that the user wrote say it best, and details of the objects least well.
        kinds = {key: key.startswith("built.") + key.startswith("built.detail.") for key in changed}
        named = [key for key in changed if kinds[key] == min(kinds.values())]
        return [
            f"{key.removeprefix('built.').removeprefix('detail.')} {changed[key]}" for key in named
        ]

    def _may_change(self, key: str) -> bool:
        is_head_size = key.startswith("built.detail.model") and key.endswith(".outputs")
        return _is_free(key) or (self.may_extend and (key in _OF_LENGTH or is_head_size))


def _out_of_args(settings: dict[str, Any]) -> dict[str, Any]:
    for table, keys in STORED_IN_ARGS.items():
        args = settings.get(f"{table}.args")
        for key in (key for key in keys if isinstance(args, dict) and key in args):
            settings.pop(f"{table}.{key}", None)
            settings |= flattened({key: settings[f"{table}.args"].pop(key)}, f"{table}.")
    return settings


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_table = isinstance(value, Mapping) and key != "args"
        flat |= flattened(value, f"{prefix}{key}.") if is_table else {f"{prefix}{key}": value}
    return flat


def as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with only JSON's types. Others, such as paths, become text."""
    return json.loads(json.dumps(dict(config), default=str))


def of_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flattened(config).items() if not _is_free(key)}


def _is_free(key: str) -> bool:
    return key != "loader.max_side" and (key in _FREE or f"{key.partition('.')[0]}." in _FREE)
