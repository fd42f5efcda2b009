"""Let a strategy's new settings take effect, when a checkpoint is loaded into a changed program.

An attribute is state if training has changed it, and a setting if not. A checkpoint holds a digest
of each attribute as the program first made it, which tells the two apart.
"""

from collections.abc import Iterator
from typing import Any

import torch

from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing.values import Packed, digest, leaves, tensor_of

Attributes = dict[str, Packed]
# By path: of an attribute, of all in it but its tensors, and of its buffers if it is a module.
Digests = dict[str, tuple[str, str, str]]

_WITH_OWN_STATE = ("module", "teacher", "state", "generator")


def digests_of(attributes: Attributes) -> Digests:
    return {path: _digests(holder[name]) for path, holder, name in _places(attributes)}


def apply(owner: str, saved: Attributes, before: Digests, initial: Attributes) -> None:
    """Put into `saved` each setting of `initial` that differs from what `before` describes."""
    new = {path: holder[name] for path, holder, name in _places(initial)}
    for path, holder, name in _places(saved):
        if path not in before or path not in new:
            continue
        whole, without_tensors, buffers = _digests(new[path])
        has_other_form = without_tensors != before[path][1]
        has_other_buffers = buffers != before[path][2]
        if digest(holder[name]) == before[path][0]:
            # A module's other first weights may only be other random ones.
            has_other_values = whole != before[path][0] and new[path][0] not in _WITH_OWN_STATE
            if has_other_form or has_other_values:
                holder[name] = new[path]
            elif has_other_buffers:
                holder[name][1]["weights"].update(_buffers_of(new[path]))
        elif has_other_form or has_other_buffers:
            raise InputError(
                f"The program gives {owner}.{path} another value than it did. Training has changed "
                "that attribute too, so the checkpoint would overwrite the new value. Restore the "
                "setting, or train a new run from the beginning."
            )


def not_recorded() -> InputError:
    return InputError(
        "A setting of the strategy or a callback has changed, and a checkpoint of an earlier "
        "release does not tell settings from state. Restore the setting. It can be changed from "
        "the next checkpoint on."
    )


def _digests(packed: Packed) -> tuple[str, str, str]:
    others = [leaf for leaf in leaves(packed) if not isinstance(tensor_of(leaf), torch.Tensor)]
    return digest(packed), digest(others), digest(_buffers_of(packed))


def _buffers_of(packed: Packed) -> dict[str, Any]:
    kind, content = packed
    names = content.get("buffers", ()) if kind == "module" else ()
    return {name: content["weights"][name] for name in names}


def _places(attributes: Attributes, prefix: str = "") -> Iterator[tuple[str, Attributes, str]]:
    """Yield each attribute's path, holder and name, also in strategies that this one holds."""
    for name, (kind, content) in attributes.items():
        if kind == "strategy":
            yield from _places(content, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", attributes, name
