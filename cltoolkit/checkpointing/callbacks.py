"""Save and restore the attributes of strategies and callbacks, so that none needs code for it."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from cltoolkit import distributed
from cltoolkit.base import secrets
from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing import by_rank, devices, modules, new_settings, values
from cltoolkit.checkpointing.attributes import attributes_of, held_by, is_record
from cltoolkit.checkpointing.devices import Placer
from cltoolkit.checkpointing.state import State
from cltoolkit.checkpointing.values import KEPT, Packed, Packer, Unpacker
from cltoolkit.memory import Buffer
from cltoolkit.models.network import FrozenModel
from cltoolkit.parallel import sharded
from cltoolkit.strategies.base import Callback, members, not_saved_by

Attributes = dict[str, Packed]


def _secrets_of(owner: Callback) -> dict[str, str]:
    given = [value for name, value in owner._arguments.items() if secrets.is_secret(name, value)]
    texts = {name: value for name, value in attributes_of(owner).items() if isinstance(value, str)}
    return {
        name: text for name, text in texts.items() if text in given or secrets.is_secret(name, text)
    }


def _has_state(value: Any) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)


@dataclasses.dataclass(frozen=True)
class RestoreContext:
    """What attributes may refer to, or be copies of."""

    trained: nn.Module
    optimizer: torch.optim.Optimizer
    tracker: modules.Tracker
    frozen_model: Callable[[], FrozenModel]
    device: torch.device


class CallbackState:
    """The state of a run's owners of attributes: its strategy, and then its callbacks."""

    def __init__(self, owners: Sequence[Callback], context: RestoreContext) -> None:
        self._owners = owners
        self._context = context
        everyone = [member for owner in owners for member in (owner, *members(owner))]
        self._secrets = {id(member): _secrets_of(member) for member in everyone}
        self._made_again = self._held()  # by the constructors, or by adapt_model
        self._before_adapting: list[tuple[int, list[dict[str, Packed | None]]]] = []
        self._numbers: list[Attributes] = [{} for _ in owners]  # as last noted there
        self._initial = list(map(new_settings.digests_of, self._pack_leniently()))

    def _to_save(self, owner: Callback) -> Iterator[tuple[str, Any]]:
        """Yield all attributes but `not_saved`, and the secrets that the constructor sets again."""
        not_saved = not_saved_by(owner)
        own_secrets = self._secrets.get(id(owner), {})
        for name, value in attributes_of(owner).items():
            is_secret = name in own_secrets and value is own_secrets[name]
            if not is_secret and name not in not_saved:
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

    def state_dict(self) -> State:
        attributes = self.pack()
        flat = {f"{n}.{name}": v for n, own in enumerate(attributes) for name, v in own.items()}
        return {
            "attributes": attributes,
            "by_rank": by_rank.differing(flat),
            "before_adapting": self._before_adapting,
            "initial": self._initial,
            "callbacks": [type(owner).__name__ for owner in self._owners[1:]],
            "device": self._context.device.type,
        }

    def pack(self) -> list[Attributes]:
        """Return each owner's attributes, or raise InputError for one that cannot be saved."""
        return [self._pack(number, is_lenient=False) for number in range(len(self._owners))]

    def _pack_leniently(self) -> list[Attributes]:
        return [self._pack(number, is_lenient=True) for number in range(len(self._owners))]

    def _pack(self, number: int, is_lenient: bool) -> Attributes:
        references = modules.references_to(self._context.trained)
        references[id(self._context.optimizer)] = "<optimizer>"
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
                structure = self._context.tracker.describe_copy(value.model, of="model")
                return "teacher", _module_state(value.model, structure)
            if isinstance(value, nn.Module):
                state = _own_module_state(value, name, has_a_place)
                on_host = _is_beside_a_gpu(value, self._context.device)
                buffers = [key for key, _ in value.named_buffers() if key in state["weights"]]
                return "module", state | {"on_host": on_host, "buffers": buffers}
            if is_record(value) or (isinstance(value, LRScheduler) and not is_made_again):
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
                "in numbers, tensors, arrays, lists and dicts. If it is no state, list its name in "
                "the class's not_saved."
            )

        def lenient_fallback(value: Any, name: str) -> Packed:
            with suppress(InputError):
                return fallback(value, name)
            return KEPT

        packer = Packer(lenient_fallback if is_lenient else fallback, references)
        return pack_owner(self._owners[number])

    def fit_to_this_run(self, state: State, has_new_settings: bool) -> list[Callback]:
        """Change `state` to suit this rank, this device and these callbacks. Call it first.

        With `has_new_settings`, an attribute that the program now sets otherwise keeps that value.

        Returns:
            The callbacks that the checkpoint does not have.
        """
        _take_own_rank(state)
        if state["device"] == "cpu" != self._context.device.type:
            devices.mark_where(state, lambda _: True)  # it cannot say what belongs on a GPU
        places = [0, *_places_of(self._owners[1:], state["callbacks"])]

        def reordered(by_owner: list[Any]) -> list[Any]:
            return [{} if place is None else by_owner[place] for place in places]

        state["attributes"] = reordered(state["attributes"])
        state["before_adapting"] = [(n, reordered(each)) for n, each in state["before_adapting"]]
        if has_new_settings:
            if state["initial"] is None:
                raise new_settings.not_recorded()
            earlier = reordered(state["initial"])
            for owner, saved, before, now in zip(
                self._owners, state["attributes"], earlier, self._pack_leniently(), strict=True
            ):
                new_settings.apply(type(owner).__name__, saved, before, now)
        return [owner for owner, place in zip(self._owners, places, strict=True) if place is None]

    def load_buffers(self, state: Mapping[str, Any]) -> None:
        """Load the buffers early, since they take their samples back while the stream is walked."""

        def visit(packed: Packed, present: Any, name: str) -> None:
            kind, content = packed
            if isinstance(present, Buffer):
                present.load_state_dict(self._unpacker().unpack(content, None, name))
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
        """Return a function that sets the attributes which `adapt_model` saw at an experience.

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
        """Return an unpacker that shards tensors which are kept by the names of sharded weights."""
        named = self._context.trained.named_parameters()
        shards = {name.removeprefix("model."): p for name, p in named if sharded.is_shard(p)}
        return Unpacker(place=Placer(self._context.device), weights=shards, **more)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        context = self._context
        given: set[int] = set()

        def load_owner(owner: Callback, attributes: Attributes) -> None:
            given.update(id(value) for value in owner._arguments.values())
            own = vars(owner)
            for key in (key for key in attributes if key not in not_saved_by(owner)):
                name = f"{type(owner).__name__}.{key}"
                own[key] = unpacker.unpack(attributes[key], own.get(key), name)

        def fallback(packed: Packed, present: Any, name: str) -> Any:
            kind, content = packed
            if kind == "device":
                return torch.device("cpu") if content == "cpu" else context.device
            if kind == "teacher":
                teacher = context.frozen_model()
                _load_module(teacher.model, content, Placer(context.device), name)
                return teacher
            if kind == "module":
                return _load_module(present, content, Placer(context.device), name)
            if present is None:
                raise _not_made_again(name)
            if kind == "strategy":
                load_owner(present, content)
            elif kind == "kept" and content:
                vars(present).update(content)
            elif kind == "state" and not isinstance(present, Buffer):
                present.load_state_dict(unpacker.unpack(content, None, name))
            return present

        def resolve(path: str) -> Any:
            return (
                context.optimizer
                if path == "<optimizer>"
                else modules.follow(context.trained, path)
            )

        unpacker = self._unpacker(fallback=fallback, references=resolve, in_place=given)
        for owner, attributes in zip(self._owners, state["attributes"], strict=True):
            load_owner(owner, attributes)


def _take_own_rank(state: State) -> None:
    saved = state["by_rank"]
    if saved and saved[0] and len(saved) != distributed.world_size():
        raise InputError(
            f"The attribute {next(iter(saved[0])).partition('.')[2]} differs between the "
            f"{len(saved)} ranks that saved this run, so {distributed.world_size()} cannot resume "
            f"it. Resume on {len(saved)}. For any number, keep in it what all ranks share, as from "
            "rows.gathered."
        )
    for place, value in by_rank.own(saved).items():
        owner, _, name = place.partition(".")
        state["attributes"][int(owner)][name] = value


def _places_of(callbacks: Sequence[Callback], saved_names: list[str]) -> list[int | None]:
    """Match callbacks with the saved ones by class, in order. Their places count from 1."""
    unmatched = dict(enumerate(saved_names, 1))
    places = []
    for callback in callbacks:
        place = next((n for n, name in unmatched.items() if name == type(callback).__name__), None)
        unmatched.pop(place or 0, None)
        places.append(place)
    return places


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
    module = modules.rebuild_module(present, saved["structure"], place, name)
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
