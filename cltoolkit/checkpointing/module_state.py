"""Save and load all modules that train: their layers, weights, attributes and modes."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import nn

from cltoolkit.checkpointing import by_rank, devices, modules
from cltoolkit.checkpointing.state import State
from cltoolkit.parallel import replicated


class ModuleState:
    def __init__(
        self,
        root: nn.Module,
        tracker: modules.Tracker,
        device: torch.device,
        in_training_modes: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`in_training_modes` undoes `eval()`, for a checkpoint in the middle of an evaluation."""
        self._root = root
        self._tracker = tracker
        self._device = device
        self._in_training_modes = in_training_modes

    def state_dict(self) -> State:
        root = self._root
        with self._in_training_modes():
            structure, not_restorable = self._tracker.describe()
            flags = modules.flags_of(root)
            weights = {name: modules.weights_of(part) for name, part in root.named_children()}
        buffers_by_rank = by_rank.differing(dict(root.named_buffers()))
        for path, mean in replicated.averaged_statistics(root).items():
            part, _, name = path.partition(".")
            if buffers_by_rank and path in buffers_by_rank[0]:  # for another number of ranks
                weights[part][name] = mean
        return {
            "weights": weights,
            "structure": structure,
            "not_restorable": not_restorable,
            "flags": flags,
            "buffers_by_rank": buffers_by_rank,
            "structure_by_rank": by_rank.differing(structure),
        }

    @torch.no_grad()
    def load_state_dict(self, state: State) -> None:
        """Call it once `adapt_model` has been called again for each experience so far."""
        root = self._root
        self._tracker.require_made_again(state["not_restorable"])
        place = devices.Placer(self._device)
        structure = state["structure"] | by_rank.own(state["structure_by_rank"])
        modules.rebuild_module(root, structure, place, "")
        for name, part in root.named_children():
            modules.load_weights(part, state["weights"][name], place)
        for name, value in by_rank.own(state["buffers_by_rank"]).items():
            owner, _, key = name.rpartition(".")
            setattr(root.get_submodule(owner), key, value.to(self._device))
        modules.set_flags(root, state["flags"])
