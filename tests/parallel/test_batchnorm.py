"""`sync_batchnorm`: several ranks train as torch's own BatchNorm does in one process."""

from functools import partial

import pytest
import timm
import torch
from torch import nn

import cltoolkit as cl
from cltoolkit import strategies as s
from cltoolkit.launchers.processes import on_ranks
from tests import texts, toys
from tests.parallel.test_invariant import DOUBLES


def network(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(size, 3, 3), norm(3), nn.Tanh()) for size in (1, 3)]
    return cl.models.Classifier(nn.Sequential(*blocks, nn.Flatten()), cl.models.Head(48))


class Projected(s.Strategy):
    """A rank with no rows calls the attached BatchNorm on none."""

    def adapt_model(self, context):
        if context.experience.index == 0:
            layers = nn.Linear(48, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
            self.projector = context.attach("projector", nn.Sequential(*layers).double())

    def extra_loss(self, step):
        return step.mean(self.projector(step.features).square())


def train(model=network, strategy=s.Naive, **settings):
    """An epoch ends in two rows, so one of three ranks has none, and the others one."""
    settings = {"batch_size": 19, "sync_batchnorm": True} | settings
    trainer = toys.trainer(strategy(), model().double(), **settings)
    trainer.fit(toys.benchmark(DOUBLES).take(2))
    return texts.whole_weights(trainer.model)


CASES = {
    "plain": train,
    "timm's, which holds its activation": partial(
        train, partial(network, timm.layers.BatchNormAct2d)
    ),
    "no weights": partial(train, partial(network, partial(nn.BatchNorm2d, affine=False))),
    "cumulative": partial(train, partial(network, partial(nn.BatchNorm2d, momentum=None))),
    "attached": partial(train, strategy=Projected),
    "a second pass": partial(train, strategy=lambda: s.AGEM(6, 4)),
    "a copied backbone": partial(train, strategy=lambda: s.DynamicER(8, balanced_epochs=1)),
    "recomputed": partial(train, activation_checkpointing=True),
    "sharded": partial(train, parallel="fsdp", activation_checkpointing=True),
}


def test_three_ranks_train_as_one():
    found = on_ranks(3, lambda: {name: case() for name, case in CASES.items()})[2]
    for name, case in CASES.items():
        assert texts.largest_gap(found[name], case()) < 1e-10, name


@pytest.mark.long
def test_a_compiled_model_does_too():
    def compiled():
        torch.compile = partial(torch.compile, backend="aot_eager")
        return train(compile=True)

    assert texts.largest_gap(on_ranks(3, compiled)[2], train()) < 1e-10


def test_it_leaves_the_layers_as_they_were():
    def layers():
        model = network()
        toys.trainer(model=model, sync_batchnorm=True).fit(toys.benchmark())
        return [(type(layer), vars(layer).keys()) for layer in model.backbone.modules()]

    fresh = [(type(layer), set(vars(layer))) for layer in network().backbone.modules()]
    assert on_ranks(2, lambda: [(kind, set(names)) for kind, names in layers()])[0] == fresh


def test_a_second_derivative_is_refused():
    class Penalised(s.Strategy):
        def extra_loss(self, step):
            weight = next(step.context.model.parameters())
            return torch.autograd.grad(step.loss(), weight, create_graph=True)[0].square().sum()

    with pytest.raises(cl.InputError, match="no second derivative"):
        on_ranks(2, lambda: train(strategy=Penalised))


def test_sharded_in_bf16_it_keeps_float32_statistics_and_weights():
    def weights(**settings):
        trainer = toys.trainer(s.LwF(), network(), sync_batchnorm=True, lr=0.01, **settings)
        trainer.fit(toys.benchmark().take(2))
        return texts.whole_weights(trainer.model)

    found = on_ranks(2, lambda: weights(parallel="fsdp", precision="bf16"))[0]
    assert {value.dtype for value in found.values()} == {torch.float32, torch.int64}
    assert 0 < toys.distance(found, weights()) < 2e-3
