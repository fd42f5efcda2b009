"""Track the classes and tasks that a run has seen."""

from collections.abc import Iterable

import torch

from cltoolkit.checkpointing.state import State
from cltoolkit.data.dataset import Dataset
from cltoolkit.training.targets import Targets, distinct


class SeenLabels:
    """Its tensors list labels in order, on the device."""

    def __init__(self, targets: Targets, device: torch.device) -> None:
        self._targets = targets
        self._device = device
        self._classes: set[int] = set()
        self._tasks: set[int] = set()
        self._earlier_classes: set[int] = set()
        self.classes = self.old_classes = self.new_classes = self._listed(())
        self.experience_classes = self.tasks = self.old_tasks = self.classes
        self.present: list[int] = []  # as `experience_classes`, on the host
        self.outputs_needed = 0
        self.tasks_needed = 0

    def enter(self, train: Dataset) -> None:
        """Begin the experience that has this training data."""
        present = self.present = self._targets.classes_in(train)
        self._earlier_classes = set(self._classes)
        self.old_classes = self.classes
        self.old_tasks = self.tasks
        self.new_classes = self._listed(())
        self.experience_classes = self._listed(present)
        self._add(present, distinct(train.tasks))

    def note(self, data: Dataset) -> None:
        """Count `data` as seen. A phase's groups may reach past the experience, as Joint's do."""
        self._add(self._targets.classes_in(data), distinct(data.tasks))

    def _add(self, classes: list[int], tasks: list[int]) -> None:
        if self._classes.issuperset(classes) and self._tasks.issuperset(tasks):
            return
        self._classes.update(classes)
        self._tasks.update(tasks)
        self.classes = self._listed(self._classes)
        self.new_classes = self._listed(self._classes - self._earlier_classes)
        self.tasks = self._listed(self._tasks)
        self.outputs_needed = max(self._classes, default=-1) + 1
        self.tasks_needed = max(self._tasks, default=-1) + 1

    def _listed(self, labels: Iterable[int]) -> torch.Tensor:
        return torch.tensor(sorted(labels), dtype=torch.int64, device=self._device)

    def state_dict(self) -> State:
        return {"classes": sorted(self._classes), "tasks": sorted(self._tasks)}

    def load_state_dict(self, state: State) -> None:
        self._add(state["classes"], state["tasks"])
