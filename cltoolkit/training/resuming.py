"""Brings a new run to where a checkpoint was written.

It walks the stream without training, and lets the strategy adapt the model for each experience
again. The buffers take their samples back on the way. Only then is the state loaded.
"""

from collections.abc import Callable, Container, Iterator
from itertools import chain
from typing import Any

import torch

from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing import by_rank, devices, modules
from cltoolkit.checkpointing.migration import migrated, with_data_keys
from cltoolkit.checkpointing.values import Packed, Unpacker
from cltoolkit.data.user_code.seeding import seeded
from cltoolkit.parallel import sharded
from cltoolkit.training.position import Position, Stop
from cltoolkit.training.run import Run


def resume(run: Run, checkpoint: dict[str, Any]) -> Iterator[Stop]:
    """Returns the experiences that are still to do."""
    state = migrated(checkpoint)
    own_buffers = _take_own_rank(state, run.learner.device)
    position = Position(**state["position"])
    run.owners.load_buffers(state["owners"])
    stops = run.stops(position)
    unfinished = _walk_to(position, run, stops, run.owners.replay_numbers(state["owners"]))
    run.buffers.assemble()
    _load(run, state | {"position": position.state_dict()}, own_buffers)
    if position.stage == "done" and position.experience >= 0:
        run.evaluator.drop_closing_row(run.context.experience)
    return chain(iter(unfinished), stops)


def load_weights(run: Run, results: dict[str, Any], weights: dict[str, Any]) -> Iterator[Stop]:
    """For a finished run whose checkpoints are gone. Returns any further experiences."""
    keys = {k: v for k, v in with_data_keys(results).items() if k in ("contents", "legacy_data")}
    position = Position(results["experiences"] - 1, step=results["steps"], **keys)
    stops = run.stops(position)
    _walk_to(position, run, stops, lambda experience: None)
    try:
        sharded.load_weights(run.learner.model, weights)
    except RuntimeError as error:
        raise InputError(
            f"The last checkpoint of {run.journal.path} is gone, and model.pt alone does not fit "
            f"the model that the program makes. Restore the checkpoint. {error}"
        ) from None
    run.learner.follow()
    run.position.load_state_dict(position.state_dict())
    return stops


def _take_own_rank(state: dict[str, Any], device: torch.device) -> dict[str, torch.Tensor]:
    """Put this rank's own values into `state`, and return those of the modules' buffers."""
    buffers, structure, attributes = by_rank.own_entries(state["by_rank"], 3, shared_by_design=2)
    state["structure"] |= structure
    for place, value in attributes.items():
        owner, _, name = place.partition(".")
        state["owners"]["attributes"][int(owner)][name] = value
    if state["device"] == "cpu" != device.type:  # which cannot say what belongs on a GPU
        devices.mark_where(state["owners"], lambda _: True)
    return buffers


def _walk_to(
    position: Position, run: Run, stops: Iterator[Stop], set_numbers: Callable[[int], None]
) -> list[Stop]:
    """Pass over the experiences that have been trained. Returns the last, if it is unfinished."""
    if position.experience < 0:
        return []
    misfit = None
    for stop in stops:
        experience = stop.experience
        is_current = experience.index == position.experience
        if is_current and not position.has_data_of(stop):
            break
        if is_current:
            position.take_keys_of(stop)
        run.context.grow_heads()
        if run.hooks.adapts:
            set_numbers(experience.index)
            with seeded(0):
                run.hooks.adapt_model()
        if is_current and position.stage == "train":
            run.buffers.begin(experience)
        else:
            try:
                run.buffers.recover(experience)
            except IndexError as error:  # it has shrunk, which the check of the data will show
                misfit = error
        if is_current and misfit is not None:
            raise misfit
        if is_current:
            return [] if position.stage == "done" else [stop]
    raise InputError(
        f"The data has changed since {run.journal.path or 'the run'} was written: the training or "
        f"test samples of experiences 0 to {position.experience} are not the same. Restore the "
        "data, or choose another output."
    )


@torch.no_grad()
def _load(run: Run, state: dict[str, Any], own_buffers: dict[str, torch.Tensor]) -> None:
    learner = run.learner
    trained = learner.trained
    run.tracker.require_made_again(state["not_restorable"])
    place = devices.Placer(learner.device)
    modules.conform(trained, state["structure"], place, "")
    for name, part in trained.named_children():
        modules.load_weights(part, state[name], place)
    for name, value in own_buffers.items():
        owner, _, key = name.rpartition(".")
        setattr(trained.get_submodule(owner), key, value.to(learner.device))
    modules.set_flags(trained, state["flags"])
    optimizer = _optimizer_state(state["learner"]["optimizer"], trained.by_name(), place)
    learner.load_state_dict(state["learner"] | {"optimizer": optimizer})
    run.updates.scaler.load_state_dict(state["scaler"])
    run.schedules.load_state_dict(place.tree(state["schedule"]))
    run.owners.load_state_dict(state["owners"])
    run.context.note_seen(*state["seen"])
    run.position.load_state_dict(state["position"])
    run.evaluator.load_state_dict(state["evaluations"])
    run.monitor.load_state_dict(state["monitor"])


def _optimizer_state(packed: Packed, names: Container[str], place: devices.Placer) -> Any:
    """Each weight's own state stays on the host, until the optimizer copies it."""
    saved = Unpacker().unpack(packed, None, "the optimizer")
    by_weight = saved.pop("state")
    state = {key: own if key in names else place.tree(own) for key, own in by_weight.items()}
    return place.tree(saved) | {"state": state}
