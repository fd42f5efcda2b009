"""What people do in strategies and models of their own."""

import copy

import pytest
import torch
from torch import nn

import cltoolkit as cl
from cltoolkit import strategies as s
from cltoolkit.base import console
from tests import toys


@pytest.fixture(autouse=True)
def nothing_has_been_said(monkeypatch):
    monkeypatch.setattr(console, "_said", set())


class FreezeAndThaw(s.Strategy):
    def end_experience(self, context):
        context.model.backbone.requires_grad_(context.experience.index != 0)


def test_layers_can_be_frozen_and_thawed_on_two_ranks_and_across_a_kill():
    cl.testing.check_strategy(FreezeAndThaw)


def test_a_part_in_eval_mode_stays_so_also_across_a_stop(tmp_path):
    class Settle(s.Strategy):
        def end_experience(self, context):
            context.model.backbone.eval()

    def train(*loggers):
        settings = {"output": tmp_path, "log_every": 1, "loggers": loggers}
        return toys.weights(toys.trainer(Settle(), toys.cnn(), **settings))

    with pytest.raises(cl.Interrupted):
        train(toys.signal_at(7))
    assert train()["backbone.1.num_batches_tracked"] == 5
    frozen = toys.cnn()
    frozen.backbone.eval()
    assert toys.weights(toys.trainer(model=frozen))["backbone.1.num_batches_tracked"] == 0


def test_a_used_strategy_is_not_carried_into_another_run():
    strategy = s.Replay(12)
    toys.weights(toys.trainer(strategy + s.LwF()))
    with pytest.raises(cl.InputError, match="This Replay has been used"):
        toys.weights(toys.trainer(strategy))


def test_a_copy_of_the_model_comes_back_after_a_stop(tmp_path):
    class Copying(s.Strategy):
        def end_experience(self, context):
            if context.experience.index == 0:
                self.old = copy.deepcopy(context.model)

    def train(strategy, *loggers):
        toys.weights(toys.trainer(strategy, output=tmp_path, log_every=1, loggers=loggers))

    with pytest.raises(cl.Interrupted):
        train(first := Copying(), toys.signal_at(7))
    train(second := Copying())
    assert toys.distance(second.old.state_dict(), first.old.state_dict()) == 0


def test_attributes_of_every_kind_come_back_after_a_stop(tmp_path):
    class Hoarder(s.Strategy):
        def __init__(self):
            self.layers, self.hoard = [nn.Linear(1, 1)], {}

        def end_experience(self, context):
            labels = context.experience.train.targets
            self.hoard[context.experience.index, "a"] = ({labels.max()}, [labels[:2], None])

    def train(strategy, *loggers):
        toys.weights(toys.trainer(strategy, output=tmp_path, log_every=1, loggers=loggers))

    with pytest.raises(cl.Interrupted):
        train(first := Hoarder(), toys.signal_at(7))
    train(second := Hoarder())
    assert torch.equal(second.layers[0].weight, first.layers[0].weight)
    assert repr(second.hoard[0, "a"]) == repr(first.hoard[0, "a"])


def test_features_are_those_of_the_last_layer_to_run_also_when_compiled():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.body = nn.Linear(16, 6), nn.Linear(64, 16)

        def forward(self, x):
            return self.last(self.body(x.flatten(1)))

    class Small(s.Strategy):
        def loss(self, step):
            loss = step.cross_entropy()
            widths.append(step.features.shape[1])
            return loss + step.mean(step.features.square())

    widths = []
    with torch.compiler.set_stance(force_backend="eager"):
        toys.weights(toys.trainer(Small(), HeadFirst(), compile=True))
    assert widths == [16] * 15


def test_a_loss_that_returns_nothing_is_named():
    class Silent(s.Strategy):
        def loss(self, step): ...

    with pytest.raises(cl.InputError, match="loss returned None"):
        toys.weights(toys.trainer(Silent()))


def test_tasks_that_would_share_one_head_are_refused():
    tasks = cl.benchmarks.task_incremental(toys.images(), toys.images(), 3)
    with pytest.raises(cl.InputError, match="Make the model with tasks=1"):
        toys.weights(toys.trainer(), tasks)


@pytest.mark.parametrize("strategy", [s.ICaRL, s.NCM])
def test_nearest_mean_strategies_refuse_task_labels(strategy):
    tasks = cl.benchmarks.task_incremental(toys.images(), toys.images(), 3)
    with pytest.raises(cl.InputError, match="without task labels"):
        toys.weights(toys.trainer(strategy(), toys.mlp(2, 3)), tasks)
