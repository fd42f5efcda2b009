"""Saves and restores the attributes of strategies and callbacks, so that none needs code for it."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from cltoolkit.base import secrets
from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing import modules, values
from cltoolkit.checkpointing.devices import Placer
from cltoolkit.checkpointing.values import KEPT, Packed, Packer, Unpacker
from cltoolkit.memory import Buffer
from cltoolkit.models.network import FrozenModel
from cltoolkit.parallel import sharded
from cltoolkit.strategies.base import Callback, members

Attributes = dict[str, Packed]

_BOOKKEEPING = ("_arguments", "_has_trained")


def held_by(owner: Callback) -> Iterator[tuple[str, Any]]:
    """Each value in the attributes, and in their containers and strategies, with its name."""

    def inside(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if type(value) not in values.SCALARS:
            yield name, value
        if isinstance(value, Callback):
            yield from held_by(value)
        elif isinstance(value, dict | list | tuple):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                yield from inside(f"{name}[{key}]", part)
        elif _is_record(value):
            for key, part in vars(value).items():
                yield from inside(f"{name}.{key}", part)

    for name, value in _attributes(owner).items():
        yield from inside(f"{type(owner).__name__}.{name}", value)


def _attributes(owner: Callback) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING}


def _secrets_of(owner: Callback) -> dict[str, str]:
    given = [value for name, value in owner._arguments.items() if secrets.is_secret(name, value)]
    texts = {name: value for name, value in _attributes(owner).items() if isinstance(value, str)}
    return {
        name: text for name, text in texts.items() if text in given or secrets.is_secret(name, text)
    }


def _is_record(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance and hasattr(value, "__dict__") and not value.__dataclass_params__.frozen


def _has_state(value: Any) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)


def claim(owner: Callback, is_resumed: bool) -> None:
    """Refuse a strategy that holds what an earlier run taught it, unless that is overwritten."""
    if owner._has_trained and not is_resumed:
        raise InputError(
            f"This {type(owner).__name__} has been used to train, and would carry that run into "
            "this one. Make a new one, and a new trainer. With an output, a stopped run goes on."
        )
    vars(owner)["_has_trained"] = True
    for argument in owner._arguments.values():
        if isinstance(argument, Callback):
            claim(argument, is_resumed)


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What attributes may refer to, or be copies of."""

    trained: nn.Module
    optimizer: torch.optim.Optimizer
    tracker: modules.Tracker
    frozen_model: Callable[[], FrozenModel]
    device: torch.device


class Owners:
    """The strategy and the callbacks of one run."""

    def __init__(self, owners: Sequence[Callback], surroundings: Surroundings) -> None:
        self._owners = owners
        self._around = surroundings
        everyone = [member for owner in owners for member in (owner, *members(owner))]
        self._secrets = {id(member): _secrets_of(member) for member in everyone}
        self._made_again = self._held()  # by the constructors, or by adapt_model
        self._before_adapting: list[tuple[int, list[dict[str, Packed | None]]]] = []
        self._numbers: list[Attributes] = [{} for _ in owners]  # as last noted there

    def _to_save(self, owner: Callback) -> Iterator[tuple[str, Any]]:
        """All attributes but the secrets that the constructor will set again."""
        kept_out = self._secrets.get(id(owner), {})
        for name, value in _attributes(owner).items():
            if name not in kept_out or value is not kept_out[name]:
                yield name, value

    def _held(self) -> dict[str, Any]:
        return {
            f"{number}:{name}": value
            for number, owner in enumerate(self._owners)
            for name, value in held_by(owner)
        }

    @contextmanager
    def adapting(self) -> Iterator[None]:
        """Around `adapt_model`, which a resume calls again."""
        before = self._held()
        yield
        self._made_again |= {k: v for k, v in self._held().items() if before.get(k) is not v}

    def note_numbers(self, experience: int) -> None:
        """Keep the plain attributes that `adapt_model` is about to see, where they have changed."""
        changes = []
        for number, owner in enumerate(self._owners):
            packer = Packer(lambda *_: KEPT)
            own = self._to_save(owner)
            packed = {name: packer.pack(value, name) for name, value in own}
            now = {name: tree for name, tree in packed.items() if _is_numbers(tree)}
            before = self._numbers[number]
            changed = {name: tree for name, tree in now.items() if before.get(name) != tree}
            changes.append(dict.fromkeys(before.keys() - now.keys()) | changed)
            self._numbers[number] = now
        if any(changes):
            self._before_adapting.append((experience, changes))

    def state_dict(self) -> dict[str, Any]:
        references = modules.references_to(self._around.trained)
        references[id(self._around.optimizer)] = "<optimizer>"
        attributes = [self._pack(number, references) for number in range(len(self._owners))]
        return {"attributes": attributes, "before_adapting": self._before_adapting}

    def _pack(self, number: int, references: Mapping[int, str]) -> Attributes:
        made_again = {id(value) for value in self._made_again.values()}
        given: set[int] = set()

        def pack_owner(owner: Callback) -> Attributes:
            given.update(id(value) for value in owner._arguments.values())
            named = self._to_save(owner)
            return {key: packer.pack(v, f"{type(owner).__name__}.{key}") for key, v in named}

        def fallback(value: Any, name: str) -> Packed:
            is_made_again = id(value) in made_again or id(value) in given
            has_a_place = f"{number}:{name}" in self._made_again
            if isinstance(value, Callback):
                return "strategy", pack_owner(value)
            if isinstance(value, FrozenModel):
                structure = self._around.tracker.describe_copy(value.model, of="model")
                return "teacher", _module_state(value.model, structure)
            if isinstance(value, nn.Module):
                state = _own_module_state(value, name, has_a_place)
                return "module", state | {"on_host": _is_beside_a_gpu(value, self._around.device)}
            if _is_record(value) or (isinstance(value, LRScheduler) and not is_made_again):
                return packer.pack_fields(value, name)
            if _has_state(value):
                if not _is_like(self._made_again.get(f"{number}:{name}"), value):
                    raise _not_made_again(name)
                state = value.state_dict()
                if isinstance(state, dict) or not _has_state(state):
                    return "state", packer.pack(state, name)
            if isinstance(value, torch.device):
                return "device", value.type
            if callable(value) and self._made_again.get(f"{number}:{name}") is value:
                return "kept", _scalars_of(value)
            if callable(value) and not (is_made_again and not has_a_place):
                raise InputError(
                    f"{name} was set to a function after the constructor, and a resume cannot "
                    "set it again. Keep a number or a name that picks the function."
                )
            if id(value) in given or (is_made_again and dataclasses.is_dataclass(value)):
                return KEPT  # a setting
            raise InputError(
                f"{name} holds a {type(value).__name__}, which cannot be checkpointed. Keep state "
                "in numbers, tensors, arrays, lists and dicts, and pass the constructor all else."
            )

        packer = Packer(fallback, references)
        return pack_owner(self._owners[number])

    def load_buffers(self, state: Mapping[str, Any]) -> None:
        """First, since the buffers take their samples back while the stream is walked."""

        def visit(packed: Packed, present: Any, name: str) -> None:
            kind, content = packed
            if isinstance(present, Buffer):
                _load_state(present, packed, self._unpacker(), name)
            elif kind in ("strategy", "fields") and present is not None:
                for key, part in (content if kind == "strategy" else content[1]).items():
                    visit(part, vars(present).get(key), key)
            elif kind in ("list", "tuple") and isinstance(present, list | tuple):
                for part, inner in zip(content, present, strict=False):
                    visit(part, inner, name)
            elif kind in values.MAPPING_KINDS and isinstance(present, dict):
                for key, part in content:
                    visit(part, present.get(Unpacker().unpack(key, None, name)), name)

        for owner, attributes in zip(self._owners, state["attributes"], strict=True):
            visit(("strategy", attributes), owner, "")
        self._before_adapting = list(state["before_adapting"])

    def replay_numbers(self, state: Mapping[str, Any]) -> Callable[[int], None]:
        """A function that sets the attributes which `adapt_model` saw at an experience.

        Tensors and arrays are not kept by experience. They have their last values throughout.
        """
        changes_at = dict(state["before_adapting"])

        def set_to(experience: int) -> None:
            for number, changes in enumerate(changes_at.get(experience, ())):
                merged = self._numbers[number] | changes
                self._numbers[number] = {k: v for k, v in merged.items() if v is not None}
            for owner, saved, numbers in zip(
                self._owners, state["attributes"], self._numbers, strict=True
            ):
                data = {name: packed for name, packed in saved.items() if _is_data(packed)}
                for name, packed in (data | numbers).items():
                    present = vars(owner).get(name)
                    vars(owner)[name] = self._unpacker().unpack(
                        copy.deepcopy(packed), present, name
                    )

        return set_to

    def _unpacker(self, **more: Any) -> Unpacker:
        """Tensors that are kept by the names of weights, and were saved whole, follow them."""
        named = self._around.trained.named_parameters()
        shards = {name.removeprefix("model."): p for name, p in named if sharded.is_shard(p)}
        return Unpacker(place=Placer(self._around.device), weights=shards, **more)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        around = self._around
        given: set[int] = set()

        def load_owner(owner: Callback, attributes: Attributes) -> None:
            given.update(id(value) for value in owner._arguments.values())
            own = vars(owner)
            for key, packed in attributes.items():
                own[key] = unpacker.unpack(packed, own.get(key), f"{type(owner).__name__}.{key}")

        def fallback(packed: Packed, present: Any, name: str) -> Any:
            kind, content = packed
            if kind == "device":
                return torch.device("cpu") if content == "cpu" else around.device
            if kind in ("teacher", "frozen"):
                teacher = around.frozen_model()
                saved = content if kind == "teacher" else {"structure": {}, "weights": content}
                _load_module(teacher.model, saved, Placer(around.device), name)
                return teacher
            if kind == "module":
                return _load_module(present, content, Placer(around.device), name)
            if present is None:
                raise _not_made_again(name)
            if kind == "strategy":
                load_owner(present, content)
            elif kind == "kept" and content:
                vars(present).update(content)
            elif kind in ("state", "part") and not isinstance(present, Buffer):
                _load_state(present, packed, unpacker, name)
                if isinstance(present, nn.Module):
                    present.to(around.device)
            return present

        def resolve(path: str) -> Any:
            return (
                around.optimizer if path == "<optimizer>" else modules.follow(around.trained, path)
            )

        unpacker = self._unpacker(fallback=fallback, references=resolve, in_place=given)
        for owner, attributes in zip(self._owners, state["attributes"], strict=True):
            load_owner(owner, attributes)


def _load_state(present: Any, packed: Packed, unpacker: Unpacker, name: str) -> None:
    kind, content = packed
    is_raw = kind == "part"  # format 1
    assert unpacker.place is not None
    state = unpacker.place.tree(content) if is_raw else unpacker.unpack(content, None, name)
    present.load_state_dict(state)


def _is_like(first: Any, value: Any) -> bool:
    return first is value or (type(first) is type(value) and not isinstance(value, Buffer))


def _scalars_of(function: Any) -> dict[str, Any]:
    """An object that is called may also count."""
    own = {} if isinstance(function, type) else getattr(function, "__dict__", {})
    return {key: value for key, value in own.items() if type(value) in (bool, int, float)}


def _is_data(packed: Packed) -> bool:
    """Whether it is restored without the model, or anything that the program makes."""
    kind, content = packed
    if kind in ("list", "tuple", "set", "frozenset"):
        return all(map(_is_data, content))
    if kind in values.MAPPING_KINDS:
        return all(_is_data(part) for _, part in content)
    return kind in ("plain", "array", "number", "enum")


def _is_numbers(packed: Packed) -> bool:
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in values.leaves(packed))
    return _is_data(packed) and not has_tensors


def _module_state(module: nn.Module, structure: modules.Structure) -> dict[str, Any]:
    weights = modules.weights_of(module)
    return {"structure": structure, "weights": weights, **modules.flags_of(module)}


def _own_module_state(module: nn.Module, name: str, has_a_place: bool) -> dict[str, Any]:
    described = modules.Describer(module, made_again=())
    if described.opaque and not has_a_place:
        raise _not_made_again(name)
    return _module_state(module, described.structure)


def _is_beside_a_gpu(module: nn.Module, device: torch.device) -> bool:
    """Whether a strategy keeps it on the CPU, in a run that is not."""
    tensors = [*module.parameters(), *module.buffers()]
    return device.type != "cpu" and bool(tensors) and all(tensor.is_cpu for tensor in tensors)


def _load_module(present: Any, saved: dict[str, Any], place: Placer, name: str) -> nn.Module:
    module = modules.conform(present, saved["structure"], place, name)
    modules.load_weights(module, saved["weights"], place)
    if "modes" in saved:
        modules.set_flags(module, saved)
    sharded.move_whole_parts(module, torch.device("cpu") if saved.get("on_host") else place.device)
    return module


def _not_made_again(name: str) -> InputError:
    return InputError(
        f"{name} cannot be restored after a stop, as neither the constructor nor adapt_model "
        "makes it. Make it there; for a copy of the model, use context.frozen_model()."
    )
