"""One rank on a GPU: it trains as the CPU does, and its steps do not wait."""

from functools import partial

import pytest
import torch
from torch import nn

import cltoolkit as cl
from cltoolkit import strategies as s
from tests import texts, toys
from tests.gpu.tools import convolution, weights, weights_and_waits
from tests.strategies.test_every_strategy import each_strategy, trainer_of

pytestmark = pytest.mark.gpu

# GEM solves its quadratic program on the host. MIR reads its candidates' slots, and its choice.
NEEDED_WAITS = {"gem": 1, "mir": 2}


@each_strategy
def test_a_strategy_trains_as_on_the_cpu_and_its_steps_do_not_wait(name):
    make = partial(trainer_of, name, clip_norm=1)
    found, waits = weights_and_waits(make)
    assert len(waits) == NEEDED_WAITS.get(name, 0), waits
    assert toys.distance(found, weights(make())) < 1e-4


def test_a_wait_in_a_users_loss_is_seen():
    class Waiting(s.Strategy):
        def loss(self, step):
            return step.loss() / step.loss().item()

    assert len(weights_and_waits(partial(toys.trainer, Waiting()))[1]) == 1


@pytest.mark.parametrize("name", ["lucir", "dynamic-er"])
def test_steps_do_not_wait_with_many_classes(name):
    strategy = s.LUCIR(80) if name == "lucir" else s.DynamicER(80, balanced_epochs=1)
    stream = cl.benchmarks.class_incremental(toys.images(1, 60), toys.images(1, 60), 2)
    _, waits = weights_and_waits(partial(toys.trainer, strategy, toys.mlp(60)), stream)
    assert waits == []


@pytest.mark.parametrize(
    "settings",
    [
        {"loader": {"resident_megabytes": 0}},
        {"loader": {"backend": "torch", "workers": 0}},
        {"accumulate": 2},
        {"activation_checkpointing": True, "model": lambda: with_blocks()},
        {"world_invariant": True, "model": toys.cnn},
        {"world_invariant": True, "model": toys.cnn, "batch_size": 1, "steps": 4},
        {"schedule": "cosine", "warmup_steps": 2, "mask_unseen": True},
    ],
    ids=lambda settings: " ".join(map(str, [*settings, *settings.get("loader", ())])),
)
def test_a_setting_trains_as_on_the_cpu_and_its_steps_do_not_wait(settings):
    def make(**more):
        model = settings.get("model", toys.mlp)()
        return toys.trainer(s.DERpp(12), **settings | {"model": model} | more)

    found, waits = weights_and_waits(make)
    assert waits == []
    assert toys.distance(found, weights(make())) < 1e-4


def with_blocks():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(size, 8), nn.Tanh()) for size in (64, 8)]
    return nn.Sequential(nn.Flatten(), *blocks, nn.Linear(8, 6))


@pytest.mark.parametrize(
    "settings", [{}, {"world_invariant": True, "activation_checkpointing": True, "accumulate": 2}]
)
def test_a_language_model_trains_as_on_the_cpu_and_its_steps_do_not_wait(settings):
    def make(**more):
        model = texts.gpt(dropout=0.1 if settings else 0)
        return texts.trainer(model, None, torch.optim.SGD, 0.1, steps=4, **settings, **more)

    found, waits = weights_and_waits(make, texts.benchmark())
    assert waits == []
    assert toys.distance(found, weights(make(), texts.benchmark())) < 1e-4


def test_a_frozen_backbones_cached_features_train_as_on_the_cpu():
    def make(**more):
        return toys.trainer(model=convolution().freeze(), **more)

    found, waits = weights_and_waits(make, toys.benchmark(None))
    assert waits == []
    assert toys.distance(found, weights(make(), toys.benchmark(None))) < 1e-4


def changes(name, **settings):
    """What training does to the weights that keep their name and shape, and its steps' waits."""
    is_fast = bool(settings)
    first = {}

    def make(**more):
        optimizer = partial(torch.optim.SGD, momentum=0.5, fused=is_fast or None)
        trainer = trainer_of(name, convolution(), optimizer=optimizer, lr=0.01, **settings, **more)
        first.update({key: p.detach().clone() for key, p in trainer.model.named_parameters()})
        return trainer

    last, waits = weights_and_waits(make) if is_fast else (weights(make()), [])
    kept = [key for key in first if key in last and last[key].shape == first[key].shape]
    return {key: last[key] - first[key] for key in kept}, waits


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, "bf16") for name in ("derpp + si + lwf", "lucir", "scr", "icarl", "ewc")),
        *((name, "fp16") for name in ("derpp + si + lwf", "agem", "gem", "mir", "bic")),
    ],
)
def test_half_precision_with_channels_last_and_a_fused_optimizer(name, precision):
    found, waits = changes(name, precision=precision, channels_last=True)
    assert len(waits) == NEEDED_WAITS.get(name, 0), waits
    assert 0 < toys.distance(found, changes(name)[0]) < 0.5  # with no training it would be 1


def test_a_compiled_model_trains_as_a_plain_one():
    found, _ = changes("derpp", compile=True)
    assert toys.distance(found, changes("derpp")[0]) < 1e-2


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.head = nn.Linear(8, 6)

    def forward(self, x):
        return self.head(self.lstm(x[:, 0])[0][:, -1])


@pytest.mark.hardware
def test_ewc_takes_gradients_through_an_lstm_in_evaluation_mode():
    found, expected = (
        weights(trainer_of("ewc", Recurrent(), device=device)) for device in ("cuda", "cpu")
    )
    assert toys.distance(found, expected) < 1e-3


def test_a_layer_with_no_deterministic_kernel_gets_a_remedy():
    layers = nn.Conv2d(1, 1, 1), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(9, 6)
    with pytest.raises(cl.InputError, match="no deterministic adaptive_avg_pool2d_backward"):
        weights(toys.trainer(model=nn.Sequential(*layers), device="cuda", deterministic=True))


def test_a_layer_that_is_not_attached_gets_the_advice_to_attach_it():
    class Projecting(s.Strategy):
        def __init__(self):
            self.projector = nn.Linear(6, 2)

        def extra_loss(self, step):
            return self.projector(step.logits).square().mean()

    with pytest.raises(cl.InputError, match=r'context.attach\("projector", self.projector\)'):
        weights(toys.trainer(Projecting(), device="cuda"))


def test_a_finished_run_evaluates_predicts_and_restores_and_its_model_file_is_for_a_cpu(tmp_path):
    settings = {"device": "cuda", "output": tmp_path, "checkpoint": {"each_experience": True}}
    trainer = trainer_of("icarl", **settings)
    stream = toys.benchmark()
    matrix = trainer.fit(stream).accuracy_matrix
    assert trainer.predict(stream.stream[0].test).is_cpu
    trainer.restore(1)
    assert trainer.evaluate(stream.stream[0].test)["accuracy"] == matrix[1][0]
    assert all(value.is_cpu for value in torch.load(tmp_path / "model.pt").values())
