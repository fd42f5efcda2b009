"""What a checkpoint holds, and the pauses at which one is written."""

from typing import Any, NoReturn

import torch

from cltoolkit.base import heartbeat
from cltoolkit.base.console import say
from cltoolkit.base.errors import Interrupted
from cltoolkit.checkpointing import by_rank, modules, single
from cltoolkit.checkpointing.values import Packed, packed_state
from cltoolkit.parallel import replicated
from cltoolkit.recording import preemption
from cltoolkit.training.monitor import diverged
from cltoolkit.training.run import Run


class Saver:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._flags = preemption.Flags()

    def pause(self, after_step: bool = False, after_experience: bool = False) -> None:
        """A point at which all ranks can save, and stop. They all take the same decision."""
        heartbeat.beat()
        journal = self._run.journal
        if journal.path is None:
            return
        stop, is_time, may_save = self._flags.agree([preemption.received(), *journal.timers()])
        step = self._run.position.step
        every = journal.options.every_steps
        by_steps = after_step and every is not None and step % every == 0
        is_kept = after_experience and journal.options.each_experience
        if stop:
            self.stop(stop, is_kept)
        if is_time or by_steps or is_kept or (after_experience and may_save):
            self.save(is_kept)

    def stop(self, signal: int, is_kept: bool = False) -> NoReturn:
        """Save and leave, for a signal that all ranks have agreed on."""
        self.save(is_kept, is_last=True)
        step = self._run.position.step
        say(f"Saved at step {step}. Run the same command again to go on.")
        raise Interrupted(signal, step)

    def save(self, is_kept: bool = False, is_last: bool = False) -> None:
        """With `is_kept`, it is also the experience's own checkpoint, which is never deleted."""
        run = self._run
        self._flags.settle()
        run.monitor.log_training()
        if not run.learner.has_finite_weights():
            raise diverged(f"The weights are NaN or infinite at step {run.position.step}")
        experience = run.position.experience if is_kept else None
        run.journal.save(run.position.step, experience, capture(run), may_lag=not is_last)
        run.saved_step = run.position.step

    def check_early(self) -> None:
        """Fail now for what cannot be saved, and not when a signal comes."""
        run = self._run
        if run.journal.path is not None and run.position.experience < 2:
            run.owners.state_dict()
            weights = run.learner.model.state_dict().values()
            extras = [value for value in weights if not isinstance(value, torch.Tensor)]
            if extras:
                single.from_bytes(single.to_bytes(extras))


def capture(run: Run) -> dict[str, Any]:
    """All ranks call this, and rank 0 gets the whole state. It refers to the live tensors."""
    learner = run.learner
    trained = learner.trained
    own = learner.state_dict()
    with run.passes.as_in_training():
        structure, not_restorable = run.tracker.describe()
        flags = modules.flags_of(trained)
        weights = {name: modules.weights_of(part) for name, part in trained.named_children()}
    owners = run.owners.state_dict()
    sections: by_rank.Sections = [
        dict(trained.named_buffers()),
        structure,
        flat_attributes(owners["attributes"]),
    ]
    differences = by_rank.differences(sections)
    for path, mean in replicated.averaged_statistics(trained).items():
        part, _, name = path.partition(".")
        if differences and path in differences[0][0]:  # for another number of ranks
            weights[part][name] = mean
    return weights | {
        "structure": structure,
        "not_restorable": not_restorable,
        "flags": flags,
        "by_rank": differences,
        "learner": own | {"optimizer": packed_state(own["optimizer"], "the optimizer")},
        "scaler": run.updates.scaler.state_dict(),
        "schedule": run.schedules.state_dict(),
        "owners": owners,
        "seen": run.context.seen(),
        "position": run.position.state_dict(),
        "evaluations": run.evaluator.state_dict(),
        "monitor": run.monitor.state_dict(),
        "device": learner.device.type,
    }


def flat_attributes(owners: list[dict[str, Packed]]) -> dict[str, Packed]:
    return {f"{n}.{name}": value for n, own in enumerate(owners) for name, value in own.items()}
