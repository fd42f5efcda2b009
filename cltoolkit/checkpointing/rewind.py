"""Take objects back to their first structure, so that a second `fit` can resume as a new process.

It copies no tensor. A checkpoint is loaded afterwards, and has their values.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from cltoolkit.checkpointing.modules import GRADIENT_HOOKS
from cltoolkit.strategies.base import Callback


class Rewind:
    def __init__(self, roots: Iterable[Any]) -> None:
        self._contents: dict[int, tuple[Any, Any]] = {}  # each container, and a copy of it
        self._hooks: dict[tuple[torch.Tensor, str], dict[int, Any]] = {}  # torch makes these late
        for root in roots:
            self._note(root)

    def _note(self, value: Any) -> None:
        if isinstance(value, torch.nn.Parameter):
            self._hooks |= {(value, k): dict(getattr(value, k) or {}) for k in GRADIENT_HOOKS}
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer | Callback):
            value = vars(value)
        if id(value) in self._contents or not isinstance(value, dict | list | set | deque | tuple):
            return
        contents = dict(value) if isinstance(value, dict) else list(value)
        if not isinstance(value, tuple):
            self._contents[id(value)] = value, contents
        for part in contents.values() if isinstance(contents, dict) else contents:
            self._note(part)

    def __call__(self) -> None:
        for (parameter, kind), first in self._hooks.items():
            if hooks := getattr(parameter, kind):
                hooks.clear()
                hooks.update(first)
        for container, contents in self._contents.values():
            container.clear()
            if isinstance(container, dict | set):
                container.update(contents)
            else:
                container.extend(contents)
