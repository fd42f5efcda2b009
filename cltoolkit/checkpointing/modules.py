"""A module's layers and plain attributes, which its state dict leaves out.

On a resume the program builds the model again, and `rebuild_module` makes up the difference:
the layers that hooks added, replaced or removed, and the attributes that they or the model set.
"""

import dataclasses
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing import values
from cltoolkit.checkpointing.devices import Placer
from cltoolkit.checkpointing.values import KEPT, Constant, Packed, Packer, Unpacker
from cltoolkit.parallel import sharded

Structure = dict[str, dict[str, Any]]  # by each module's path
Slot = tuple[str, list[int], torch.dtype]  # a tensor's first path, its shape and its type

_TORCHS_OWN = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # of a parameter


def references_to(root: nn.Module) -> dict[int, str]:
    """The path of each module and tensor in `root`, by its id."""
    named = (*root.named_buffers(), *root.named_parameters(), *root.named_modules())
    return {id(value): path for path, value in named}


def follow(root: nn.Module, path: str) -> Any:
    found: Any = root
    for name in path.split(".") if path else ():
        found = getattr(found, name)
    return found


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


class Describer:
    """Describes a tree of modules once. What it cannot save, it lists in `opaque`."""

    def __init__(self, root: nn.Module, made_again: Container[str], prefix: str = "") -> None:
        """`made_again` has the places of objects that the program makes, below `prefix`."""
        self.opaque: dict[str, Any] = {}  # by place
        self._made_again = made_again
        self._paths = references_to(root)
        self._packer = Packer(self._fallback, self._paths)
        with sharded.as_plain(root):
            self.structure: Structure = {
                path: self._describe(module, _join(prefix, path))
                for path, module in root.named_modules()
            }

    def _describe(self, module: nn.Module, place: str) -> dict[str, Any]:
        self._note_hooks(module, _HOOKS, place)
        for name, parameter in module.named_parameters(recurse=False):
            self._note_hooks(parameter, GRADIENT_HOOKS, f"{place}.{name}")
        unsaved = sorted(module._non_persistent_buffers_set & module._buffers.keys())
        return {
            "class": values.class_name(module),
            "children": {name: self._paths.get(id(m)) for name, m in module._modules.items()},
            "parameters": {name: self._slot(p) for name, p in module._parameters.items()},
            "buffers": {name: self._slot(b) for name, b in module._buffers.items()},
            "unsaved_buffers": unsaved,
            "attributes": {
                name: self._packer.pack(value, f"{place}.{name}")
                for name, value in vars(module).items()
                if name not in _TORCHS_OWN and getattr(value, "grad_fn", None) is None
            }
            | {name: ("plain", module._buffers[name]) for name in unsaved},
        }

    def _note_hooks(self, owner: Any, kinds: tuple[str, ...], place: str) -> None:
        for kind in kinds:
            hooks = (getattr(owner, kind) or {}).values()
            self.opaque |= {f"{place}.{kind}[{n}]": hook for n, hook in enumerate(hooks)}

    def _slot(self, tensor: torch.Tensor | None) -> Slot | None:
        if tensor is None:
            return None
        return self._paths[id(tensor)], list(tensor.shape), tensor.dtype

    def _fallback(self, value: Any, place: str) -> Packed:
        is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if is_record and hasattr(value, "__dict__") and place not in self._made_again:
            return self._packer.pack_fields(value, place)
        if isinstance(value, torch.device):
            return "device", value.type
        self.opaque[place] = value
        return KEPT


class _Everywhere:
    def __contains__(self, _: object) -> bool:
        return True


class Tracker:
    """Knows which parts of the trained modules the program makes again, and which it does not."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        first = Describer(root, _Everywhere())
        self._made_again = set(first.opaque)
        self._made_by_adapting: set[str] = set()
        self._made_by_hooks: set[str] = set()
        # Attributes that still have their first values are settings, and are not saved.
        self._first = {
            path: (module["class"], _digests(module["attributes"]))
            for path, module in first.structure.items()
        }

    @contextmanager
    def adapting(self) -> Iterator[None]:
        """Around `adapt_model`, which a resume calls again."""
        with self._new_places(_Everywhere()) as places:
            yield
        self._made_again.update(places)
        self._made_by_adapting.update(places)
        self._made_by_hooks.difference_update(places)
        self._note_changes(Describer(self._root, self._made_again).structure)

    @contextmanager
    def watching(self) -> Iterator[list[str]]:
        """Around any other hook. Afterwards the list has the places that cannot be restored."""
        with self._new_places(self._made_again) as places:
            yield places
        self._made_by_hooks.update(places)

    @contextmanager
    def _new_places(self, made_again: Container[str]) -> Iterator[list[str]]:
        before = Describer(self._root, made_again).opaque
        places: list[str] = []
        yield places
        after = Describer(self._root, made_again).opaque
        places += [place for place, value in after.items() if before.get(place) is not value]

    def _note_changes(self, structure: Structure) -> None:
        for path, (kind, digests) in list(self._first.items()):
            if path not in structure or structure[path]["class"] != kind:
                del self._first[path]
                continue
            now = _digests(structure[path]["attributes"])
            for name in [name for name, first in digests.items() if now.get(name) != first]:
                del digests[name]

    def describe(self) -> tuple[Structure, list[str]]:
        """The structure, and the places of what hooks have made and no resume can."""
        found = Describer(self._root, self._made_again)
        self._note_changes(found.structure)
        lost = sorted(self._made_by_hooks & found.opaque.keys())
        return self._without_settings(found.structure, ""), lost

    def describe_copy(self, module: nn.Module, of: str) -> Structure:
        """Of a copy that was once taken of the module at the path `of`."""
        return self._without_settings(Describer(module, self._made_again, of).structure, of)

    def _without_settings(self, structure: Structure, prefix: str) -> Structure:
        for path, module in structure.items():
            kind, digests = self._first.get(_join(prefix, path), (None, {}))
            if kind == module["class"]:
                attributes = module["attributes"].items()
                module["attributes"] = {k: v for k, v in attributes if k not in digests}
        return structure

    def require_made_again(self, places: list[str]) -> None:
        if lost := [place for place in places if place not in self._made_by_adapting]:
            raise InputError(f"{not_restorable(lost[0])} Then run it again: nothing is lost.")


def not_restorable(place: str) -> str:
    return (
        f"A hook has set {place}, which a checkpoint cannot hold. Make that change in the "
        "strategy's adapt_model, which a resume calls again."
    )


def _digests(attributes: dict[str, Packed]) -> dict[str, str]:
    return {name: values.digest(packed) for name, packed in attributes.items()}


def rebuild_module(present: Any, structure: Structure, place: Placer, name: str) -> nn.Module:
    """`present` with the described layers and attributes, or a new module that has them.

    New tensors hold no values until a state dict is loaded.
    """
    if not structure:
        return present
    builder = _Builder(structure, place, name)
    with sharded.as_plain(present) if isinstance(present, nn.Module) else nullcontext():
        root = builder.module("", present)
    for path, module in builder.modules.items():
        builder.set_attributes(root, path, module)
    return root


class _Builder:
    def __init__(self, structure: Structure, place: Placer, name: str) -> None:
        self.modules: dict[str, nn.Module] = {}
        self._structure = structure
        self._place = place
        self._device = place.device
        self._name = name
        self._tensors: dict[str, Any] = {}
        self._used: set[int] = set()
        self._blank: set[str] = set()

    def module(self, path: str, present: Any) -> nn.Module:
        if path in self.modules:  # it is used in two places
            return self.modules[path]
        saved = self._structure[path]
        if id(present) in self._used or not _may_stay(present, saved):
            kind = values.find_class(saved["class"], nn.Module, _join(self._name, path))
            present = kind.__new__(kind)
            nn.Module.__init__(present)
            self._blank.add(path)
        self.modules[path] = present
        self._used.add(id(present))
        children = {
            name: None if own is None else self.module(own, present._modules.get(name))
            for name, own in saved["children"].items()
        }
        parameters = self._slots(saved["parameters"], present._parameters, nn.Parameter)
        buffers = self._slots(saved["buffers"], present._buffers, torch.Tensor)
        for name in (*children, *parameters, *buffers):
            vars(present).pop(name, None)  # such as a None that the constructor left in its place
        _refill(present._modules, children)
        _refill(present._parameters, parameters)
        _refill(present._buffers, buffers)
        present._non_persistent_buffers_set = set(saved["unsaved_buffers"])
        return present

    def _slots(self, saved: dict[str, Any], present: dict[str, Any], kind: type) -> dict[str, Any]:
        return {
            name: None if slot is None else self._tensor(slot, present.get(name), kind)
            for name, slot in saved.items()
        }

    def _tensor(self, slot: Slot, present: Any, kind: type) -> torch.Tensor:
        path, shape, dtype = slot
        if path not in self._tensors:
            fits = present is not None and (list(present.shape), present.dtype) == (shape, dtype)
            if not fits or id(present) in self._used:
                empty = torch.empty(shape, dtype=dtype, device=self._device)
                present = nn.Parameter(empty, False) if kind is nn.Parameter else empty
            self._tensors[path] = present
            self._used.add(id(present))
        return self._tensors[path]

    def set_attributes(self, root: nn.Module, path: str, module: nn.Module) -> None:
        def kept(packed: Packed, present: Any, place: str) -> Any:
            if packed[0] == "device":
                is_ours = packed[1] == self._device.type
                return present or (self._device if is_ours else torch.device("cpu"))
            if present is None and path in self._blank:
                raise InputError(not_restorable(place))
            return present

        unpacker = Unpacker(kept, lambda target: follow(root, target), place=self._place)
        own = vars(module)
        for name, packed in self._structure[path]["attributes"].items():
            place = _join(_join(self._name, path), name)
            value = unpacker.unpack(packed, own.get(name), place)
            if name in module._non_persistent_buffers_set:
                module._buffers[name] = value
            elif packed[0] != KEPT[0]:
                own[name] = value


def _may_stay(present: Any, saved: dict[str, Any]) -> bool:
    """A program may convert its BatchNorm layers only where there are several ranks."""
    are_norms = isinstance(present, _BatchNorm) and "BatchNorm" in saved["class"]
    if are_norms and present._modules.keys() == saved["children"].keys():
        return True
    return values.is_of_class(present, saved["class"])


def _refill(mapping: dict[str, Any], contents: dict[str, Any]) -> None:
    mapping.clear()
    mapping.update(contents)


def weights_of(module: nn.Module) -> dict[str, Any]:
    """Its state dict, with frozen weights and the buffers of frozen layers marked as constant."""
    constant = {id(parameter) for parameter in module.parameters() if not parameter.requires_grad}
    for layer in module.modules():
        constant.update(() if layer.training else map(id, layer.buffers(recurse=False)))
    named = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    names = {name for name, tensor in named if id(tensor) in constant}
    return {
        name: Constant(value) if name in names else value
        for name, value in module.state_dict().items()
    }


def load_weights(module: nn.Module, weights: Mapping[str, Any], place: Placer) -> None:
    """Those that `weights_of` gave. A layer's extra state is handed over on its own device."""
    extra = {key: place.tree(v) for key, v in weights.items() if key.endswith("_extra_state")}
    sharded.load_weights(module, {**weights, **extra})


def flags_of(module: nn.Module) -> dict[str, Any]:
    return {
        "trainable": [name for name, p in module.named_parameters() if p.requires_grad],
        "modes": {name: layer.training for name, layer in module.named_modules()},
    }


def set_flags(module: nn.Module, flags: Mapping[str, Any]) -> None:
    trainable = set(flags["trainable"])
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name in trainable)
    for name, layer in module.named_modules():
        layer.training = flags["modes"].get(name, layer.training)
