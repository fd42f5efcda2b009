"""What our strategies use is public, and gives what plain PyTorch gives."""

import ast
import inspect
import threading
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import cltoolkit as cl
from cltoolkit import strategies as s
from cltoolkit.launchers.processes import on_ranks
from tests import toys

API = {"base", "phase", "rows", "step"}
METHODS = sorted(
    {Path(inspect.getfile(getattr(s, name))) for name in s.__all__ if name != "Buffer"}
    - {Path(s.__file__).with_name(f"{name}.py") for name in (*API, "tools")}
)


@pytest.mark.parametrize("path", METHODS, ids=lambda path: path.stem)
def test_a_method_of_ours_uses_only_public_names(path):
    public = {*cl.__all__, *s.__all__, *s.tools.__all__, *cl.data.__all__, *cl.models.__all__}
    public |= {*cl.objectives.__all__, *cl.benchmarks.__all__}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cltoolkit"):
            stem = node.module.removeprefix("cltoolkit.strategies.")
            is_of_methods = stem != node.module and stem not in (*API, "needs", "hook_check")
            assert is_of_methods or {name.name for name in node.names} <= public, node.module
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            is_own = ast.unparse(node.value) in ("self", "super()")
            assert is_own or node.attr.startswith(("__", "_foreach", "_replace")), ast.unparse(node)


class AtEnd(s.Callback):
    def __init__(self, function):
        self.end_experience = function


def at_end(function):
    found = []
    callback = AtEnd(lambda context: found.append(function(context)))
    toys.trainer(callbacks=[callback]).fit(toys.benchmark().take(1))
    return found[0]


def test_per_sample_gradients_are_torchs_on_each_rank():
    def compare(context):
        data = context.experience.train.subset(range(5))
        expected = []
        for x, y in zip(*context.gather(data, lambda rows: (rows.x, rows.y)), strict=True):
            loss = cross_entropy(context.model(x[None]), y[None])
            gradients = torch.autograd.grad(loss, list(context.parameters.values()))
            expected.append(dict(zip(context.parameters, gradients, strict=True)))
        found = context.per_sample_gradients(data, lambda row: row.loss())
        torch.testing.assert_close(list(found), expected)
        squares = {name: sum(g[name].square() for g in expected) / 5 for name in expected[0]}
        torch.testing.assert_close(found.mean(torch.square), squares)

    on_ranks(2, lambda: at_end(compare))


class GradientPenalty(s.Strategy):
    def loss(self, step):
        gradient = step.context.gradient(step.loss(), create_graph=True)
        return step.loss() + sum(part.square().sum() for part in gradient.values())


class TorchsGradientPenalty(s.Strategy):
    def loss(self, step):
        weights = list(step.context.parameters.values())
        gradient = torch.autograd.grad(step.loss(), weights, create_graph=True)
        return step.loss() + sum(part.square().sum() for part in gradient)


def test_a_loss_of_the_gradient_trains_on_two_ranks_as_torchs_does_on_one():
    expected = toys.weights(toys.trainer(TorchsGradientPenalty()))
    found = on_ranks(2, lambda: toys.weights(toys.trainer(GradientPenalty())))[1]
    assert (
        toys.distance(found, expected)
        < 1e-5
        < toys.distance(found, toys.weights(toys.trainer(s.Naive())))
    )


def test_randn_is_normal_new_at_each_call_and_the_same_for_a_row_on_any_ranks():
    def draws():
        found = []

        def draw(step):
            found.extend([step.gathered(step.randn(200)), step.gathered(step.randn(200))])

        toys.trainer(s.Replay(12) + toys.Watch(draw)).fit(toys.benchmark())
        return torch.cat(found)

    alone = draws()
    assert torch.equal(on_ranks(2, draws)[0], alone)
    assert len(alone.unique(dim=0)) == len(alone)
    assert abs(alone.mean()) < 0.02 and abs(alone.std() - 1) < 0.02


class WithLock(s.Strategy):
    def begin_experience(self, context):
        self.lock = threading.Lock()


def test_an_attribute_that_cannot_be_saved_is_refused_until_it_is_marked(tmp_path):
    with pytest.raises(cl.InputError, match="not_saved"):
        toys.trainer(WithLock(), output=tmp_path / "a").fit(toys.benchmark())
    marked = type("Marked", (WithLock,), {"not_saved": ("lock",)})
    toys.trainer(marked(), output=tmp_path / "b").fit(toys.benchmark())
    loaded = toys.trainer(marked(), output=tmp_path / "b")
    loaded.fit(toys.benchmark())
    assert not hasattr(loaded.strategy, "lock")


def test_joint_gets_the_steps_of_all_its_experiences():
    assert toys.trainer(s.Joint(), steps=4).fit(toys.benchmark()).steps == 12


class Pair(torch.nn.Linear):
    def forward(self, x):
        return "logits", super().forward(x.flatten(1))


def with_hook(name, function):
    return {"strategy": type("Mine", (s.Strategy,), {name: function})()}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: with_hook("train_step", lambda self, step: step.loss()), "returned a loss"),
        (lambda: with_hook("loss", lambda self, step: None), "loss"),
        (lambda: with_hook("loss", lambda self, step: step.losses()), "rows.mean|step.mean"),
        (lambda: with_hook("adapt_model", lambda self, context: toys.mlp()), "adapt_model"),
        (lambda: {"model": Pair(64, 6)}, "logits"),
        (lambda: {"model": torch.compile(toys.mlp())}, "compile"),
    ],
)
def test_what_would_be_misread_is_explained(parts, message):
    with pytest.raises(cl.InputError, match=message):
        toys.trainer(**parts()).fit(toys.benchmark())
