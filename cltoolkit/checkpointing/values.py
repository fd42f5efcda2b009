"""Python values as a tree that loads with `weights_only=True`, and back.

Each node is (kind, content). What is no plain data goes to a fallback that the caller gives.
"""

import copy
import dataclasses
import enum
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.optim.lr_scheduler import LRScheduler
from torch.utils import _pytree as pytree

from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing.devices import Placer
from cltoolkit.parallel import sharded

Packed = tuple[str, Any]

KEPT: Packed = ("kept", None)  # the program makes it again
SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.Size)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_FACTORIES = (int, float, list, set, dict, Counter)
_MAPPINGS: dict[str, Callable[[], dict[Any, Any]]] = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    **{f"defaultdict({kind.__name__})": partial(defaultdict, kind) for kind in _FACTORIES},
}
MAPPING_KINDS = (*_MAPPINGS, "mapping")


class Constant(NamedTuple):
    """A tensor that training is not changing, so that checkpoints can share one copy of it."""

    tensor: torch.Tensor


def is_constant(node: Any) -> bool:
    """For pytree's `is_leaf`, which would otherwise take a `Constant` apart."""
    return isinstance(node, Constant)


def tensor_of(leaf: Any) -> Any:
    """A `Constant`'s tensor, and any other leaf as it is."""
    return leaf.tensor if isinstance(leaf, Constant) else leaf


def map_constants(function: Callable[[torch.Tensor], Any], state: Any) -> Any:
    return pytree.tree_map(
        lambda leaf: function(leaf.tensor) if is_constant(leaf) else leaf,
        state,
        is_leaf=is_constant,
    )


@dataclass
class Packer:
    fallback: Callable[[Any, str], Packed]  # takes a value, and its name for messages
    references: Mapping[int, str] = field(default_factory=dict)  # by id: what is saved elsewhere

    def pack(self, value: Any, name: str) -> Packed:
        kind = type(value).__name__
        if type(value) in SCALARS:
            return "plain", value
        if id(value) in self.references:
            return "reference", self.references[id(value)]
        if sharded.is_shard(value) and not value.placements[0].is_shard(0):  # such as a sum
            value = sharded.whole(value)
        if isinstance(value, torch.Tensor):
            return "plain", value if value.is_leaf else value.detach()
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            is_array = isinstance(value, np.ndarray)
            return "array" if is_array else "number", torch.from_numpy(np.array(value))
        if isinstance(value, np.generic):
            return "plain", value.item()
        if isinstance(value, enum.Enum):
            return "enum", (class_name(value), value.name)
        if _SEQUENCES.get(kind) is type(value):
            return kind, self._parts(value, name)
        if isinstance(value, deque):
            return "deque", (self._parts(value, name), value.maxlen)
        if isinstance(value, dict) and not hasattr(value, "state_dict"):
            pairs = [(self.pack(k, name), self.pack(v, f"{name}[{k}]")) for k, v in value.items()]
            if type(value) is defaultdict and value.default_factory in _FACTORIES:
                return f"defaultdict({value.default_factory.__name__})", pairs
            return kind if _MAPPINGS.get(kind) is type(value) else "mapping", pairs
        if (state := _generator_state(value)) is not None:
            return "generator", (class_name(value), self.pack(state, name))
        return self.fallback(value, name)

    def _parts(self, values: Collection[Any], name: str) -> list[Packed]:
        parts = [self.pack(value, f"{name}[{place}]") for place, value in enumerate(values)]
        # The order of a set of strings differs between processes.
        return sorted(parts, key=digest) if isinstance(values, set | frozenset) else parts

    def pack_fields(self, value: Any, name: str) -> Packed:
        """An object that is nothing but its attributes, such as a dataclass."""
        fields = {key: self.pack(part, f"{name}.{key}") for key, part in vars(value).items()}
        return "fields", (class_name(value), fields)


def packed_state(state: Any, owner: str) -> Packed:
    """The state dict of an optimizer or a scheduler, which may hold numpy's numbers too."""

    def refuse(value: Any, name: str) -> Packed:
        if callable(value):  # a setting, which the program makes again
            return KEPT
        raise InputError(
            f"The state_dict of {name} holds a {type(value).__name__}, which cannot be "
            "checkpointed. Keep its state in numbers, tensors, lists and dicts."
        )

    return Packer(refuse).pack(state, owner)


@dataclass
class Unpacker:
    # Takes a node, what the program has made in its place, and its name.
    fallback: Callable[[Packed, Any, str], Any] = lambda packed, present, name: present
    references: Callable[[str], Any] = lambda name: None
    in_place: Collection[int] = ()  # ids of lists and dicts that others hold too
    place: Placer | None = None  # with none, tensors stay on the host, and keep their marks
    # A tensor that a dict holds under the name of one of these is sharded as that weight is.
    weights: Mapping[Any, torch.Tensor] = field(default_factory=dict)

    def unpack(self, packed: Packed, present: Any, name: str) -> Any:
        kind, content = packed
        if kind == "plain":
            if not isinstance(content, torch.Tensor):
                return content
            return _tensor(content if self.place is None else self.place(content), present)
        if kind == "reference":
            return self.references(content)
        if kind == "array":
            return content.cpu().numpy()
        if kind == "number":
            return content.cpu().numpy()[()]
        if kind == "enum":
            return find_class(content[0], enum.Enum, name)[content[1]]
        if kind in _SEQUENCES:
            parts = self._parts(content, present, name)
            if kind == "list" and id(present) in self.in_place:
                present[:] = parts
                return present
            return _SEQUENCES[kind](parts)
        if kind == "deque":
            return deque(self._parts(content[0], present, name), content[1])
        if kind in MAPPING_KINDS:
            return self._mapping(kind, content, present, name)
        if kind == "generator":
            state = Unpacker().unpack(content[1], None, name)
            if isinstance(state, torch.Tensor):
                device = torch.device("cpu") if self.place is None else self.place.device
                return _torch_generator(state, present, device)
            return _generator(content[0], state, present)
        if kind == "fields":
            return self._fields(content[0], content[1], present, name)
        return self.fallback(packed, present, name)

    def _parts(self, parts: list[Packed], present: Any, name: str) -> list[Any]:
        made = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
        return [
            self.unpack(part, made.get(place), f"{name}[{place}]")
            for place, part in enumerate(parts)
        ]

    def _mapping(self, kind: str, pairs: list[Any], present: Any, name: str) -> dict[Any, Any]:
        made = present if isinstance(present, dict) else {}
        make_missing = getattr(made, "default_factory", None) or (lambda: None)
        found = {}
        for packed_key, part in pairs:
            key = self.unpack(packed_key, None, name)
            inner = made[key] if key in made else make_missing()
            if part[0] == "plain" and key in self.weights:
                part = "plain", sharded.like(part[1], self.weights[key])
            found[key] = self.unpack(part, inner, f"{name}[{key}]")
        if id(present) in self.in_place:
            mapping = made
        else:  # a copy keeps a defaultdict's factory
            mapping = _MAPPINGS[kind]() if kind in _MAPPINGS else copy.copy(made)
        mapping.clear()
        for key, value in found.items():
            mapping[key] = value
        return mapping

    def _fields(self, kind: str, fields: dict[str, Packed], present: Any, name: str) -> Any:
        if not is_of_class(present, kind):
            found = find_class(kind, object, name)
            if not (dataclasses.is_dataclass(found) or issubclass(found, LRScheduler)):
                raise _not_saved_by_us(name, kind)
            present = object.__new__(found)
        own = vars(present)
        for key, part in fields.items():
            own[key] = self.unpack(part, own.get(key), f"{name}.{key}")
        return present


def _not_saved_by_us(name: str, kind: str) -> InputError:
    return InputError(
        f"The checkpoint asks for a {kind} as {name}, which cltoolkit never saves. Remove it, or "
        "restore it from a copy."
    )


def _tensor(saved: torch.Tensor, present: Any) -> torch.Tensor:
    """An optimizer may hold the tensor that is there, so that one takes the saved values."""
    is_trained = isinstance(present, torch.Tensor) and present.is_leaf and present.requires_grad
    if not (is_trained or isinstance(present, torch.nn.Parameter)):
        return saved
    present.data = saved.detach()
    return present.requires_grad_(saved.requires_grad)


def _generator_state(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.getstate() if type(value) is random.Random else None


def _torch_generator(state: torch.Tensor, present: Any, device: torch.device) -> torch.Generator:
    """A CPU's and a GPU's keep different states. Between the two, the state becomes a seed."""
    generator = present
    if not isinstance(present, torch.Generator):
        was_on_cpu = len(state) == len(torch.default_generator.get_state())
        generator = torch.Generator("cpu" if was_on_cpu else device)
    if len(state) == len(generator.get_state()):
        return generator.set_state(state)
    return generator.manual_seed(int(digest(state)[:15], 16))


def _generator(kind: str, state: Any, present: Any) -> Any:
    if isinstance(state, tuple):
        plain = present if isinstance(present, random.Random) else random.Random()
        plain.setstate(state)
        return plain
    bits = find_class(f"numpy.random:{state['bit_generator']}", np.random.BitGenerator, kind)()
    if kind.endswith("RandomState"):
        legacy = present if is_of_class(present, kind) else np.random.RandomState(bits)
        legacy.set_state(state)
        return legacy
    modern = present if is_of_class(present, kind) else np.random.Generator(bits)
    modern.bit_generator.state = state
    return modern


def class_name(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def is_of_class(value: Any, name: str) -> bool:
    """By the last part of the name alone, since a script may be run or imported."""
    return type(value).__qualname__.rpartition(".")[2] == name.replace(":", ".").rpartition(".")[2]


def find_class(name: str, base: type, where: str) -> Any:
    """The class that `class_name` gave. Only loaded modules are searched: nothing is imported."""
    module, _, path = name.partition(":")
    found = reduce(
        lambda owner, key: getattr(owner, key, None), path.split("."), sys.modules.get(module)
    )
    if isinstance(found, type) and issubclass(found, base):
        return found
    alike = [other for other in _subclasses(base) if other.__qualname__ == path]
    alike = [other for other in alike if other.__module__ == module] or alike
    if not alike:
        raise InputError(
            f"{where} cannot be restored, as its class {path} has not been defined. Import it at "
            "the top of your file, or make the object in adapt_model."
        )
    return alike[-1]  # the newest, where a function defines it each time that it is called


def _subclasses(base: type) -> list[type]:
    found = dict.fromkeys([base])
    waiting = [base]
    while waiting:
        children: list[type] = type.__subclasses__(waiting.pop())
        new = [other for other in children if other not in found]
        found |= dict.fromkeys(new)
        waiting += new
    return list(found)


def leaves(tree: Any) -> Iterator[Any]:
    """Of a packed tree, with its keys and kinds."""
    if isinstance(tree, dict):
        for key, part in tree.items():
            yield key
            yield from leaves(part)
    elif isinstance(tree, list | tuple) and not isinstance(tree, Constant):
        yield len(tree)
        for part in tree:
            yield from leaves(part)
    else:
        yield tree


def digest(tree: Any) -> str:
    """The same for equal trees, in any process."""
    hashed = xxhash.xxh3_128()
    for leaf in leaves(tree):
        tensor = tensor_of(leaf)
        if sharded.is_shard(tensor):  # its parts differ by design
            hashed.update(f"{tensor.dtype}{tensor.shape}".encode())
        elif isinstance(tensor, torch.Tensor):
            dense = tensor.detach().to_dense().cpu().contiguous()
            hashed.update(f"{dense.dtype}{dense.shape}".encode())
            flat = dense.as_strided([dense.numel()], [1])  # under two values, strides are arbitrary
            hashed.update(flat.view(torch.uint8).numpy().data)
        else:
            hashed.update(f"{leaf!r},".encode(errors="surrogateescape"))
    return hashed.hexdigest()
