import copy
import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.base.run_files import read_metrics
from cltoolkit.launchers.processes import on_ranks
from cltoolkit.training.eval.results import summarise
from tests import toys
from tests.strategies.test_every_strategy import MAKERS, trainer_of


def test_training_is_a_plain_loop_over_the_same_batches():
    batches, model = [], toys.mlp()
    twin = copy.deepcopy(model)
    strategy = cl.strategies.Replay(12, 5) + toys.Watch(lambda step: batches.append(step))
    trained = toys.weights(toys.trainer(strategy, model, clip_norm=0.5, schedule="cosine"))
    optimizer = torch.optim.SGD(twin.parameters())
    for number, step in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 + math.cos(math.pi * (number % 5) / 5)) / 2
        optimizer.zero_grad()
        functional.cross_entropy(twin(step.x), step.y).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        optimizer.step()
    assert [len(step.y) for step in batches] == [8] * 5 + [13] * 10
    assert toys.distance(trained, twin.state_dict()) < 1e-6


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"schedule": "linear"}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"schedule": "step"}, [1, 1, 1, 1, 0.1]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1]),
    ],
)
def test_the_schedule_starts_again_with_each_experience(settings, factors):
    rows = []
    toys.weights(toys.trainer(lr=0.1, loggers=[rows.append], log_every=1, **settings))
    rates = [row["train/lr"] / 0.1 for row in rows if "train/lr" in row]
    assert rates == pytest.approx(factors * 3)


@pytest.mark.parametrize("count", [1, 3, 17])
def test_every_past_experience_is_replayed_in_the_ratio(count):
    data, steps = toys.images(24, classes=2 * count + 2), []
    strategy = cl.strategies.Replay(200) + toys.Watch(steps.append)
    trainer = toys.trainer(strategy, toys.mlp(2 * count + 2), batch_size=16, epochs=5)
    trainer.fit(cl.benchmarks.class_incremental(data, data, count + 1))
    last = steps[-15:]
    assert {(len(step.new.y), len(step.replayed.y)) for step in last} == {(16, 16)}
    assert {y // 2 for step in last for y in step.replayed.y.tolist()} == set(range(count))


def test_experiences_smaller_than_the_world_train_as_on_one_rank():
    def train():
        data = toys.images()
        parts = [data.subset(slice(1)), data.subset(slice(1, 4)), data.subset(slice(4, 21))]
        found = {}
        for name, model in (("mlp", toys.mlp()), ("cnn", toys.cnn())):
            trainer = toys.trainer(cl.strategies.DERpp(6), model)
            found[name] = toys.weights(trainer, cl.benchmarks.from_stream(parts, data))
        return found

    ranks = on_ranks(4, train)
    assert all(toys.distance(rank["mlp"], train()["mlp"]) < 1e-5 for rank in ranks)
    assert all(torch.equal(r["cnn"]["head.weight"], ranks[0]["cnn"]["head.weight"]) for r in ranks)


@pytest.mark.parametrize("world", [1, 2, 3, 8])
def test_five_test_samples_with_one_right_give_a_fifth(world):
    class AlwaysZero(cl.strategies.Strategy):
        def predict(self, rows):
            return functional.one_hot(torch.zeros_like(rows.y), 6)

    def accuracy():
        data = toys.images(1)
        stream = cl.benchmarks.from_stream([data], data.subset(slice(5)))
        return toys.trainer(AlwaysZero()).fit(stream).final_accuracy

    assert on_ranks(world, accuracy) == [0.2] * world


def test_the_figures_follow_from_the_accuracy_matrix():
    figures = summarise([[0.9], [0.7, 0.8], [0.5, 0.6, 0.9]], [1, 2, 3])
    assert figures == pytest.approx(
        {
            "final_accuracy": 2 / 3,
            "average_accuracy": (0.9 + 0.75 + 2 / 3) / 3,
            "forgetting": 0.3,
            "backward_transfer": -0.3,
            "forward_transfer": None,
        }
    )
    assert summarise([[0.9, 0.4], [0.7, 0.8]], [1, 2], [0.1, 0.15])["forward_transfer"] == 0.25


def test_evaluation_on_all_test_sets_and_by_steps():
    rows = []
    settings = {"on": "all", "every": 2, "every_steps": 4}
    results = toys.trainer(eval=settings, loggers=[rows.append]).fit(toys.benchmark())
    anytime = {row["step"]: row["accuracy/anytime"] for row in rows if "accuracy/anytime" in row}
    assert (results.evaluated_after, results.seen) == ([1, 2], [2, 3])
    assert [len(row) for row in results.accuracy_matrix] == [3, 3]
    assert results.forward_transfer is not None
    assert list(anytime) == [4, 8, 12]
    assert results.anytime_accuracy == pytest.approx(np.mean(list(anytime.values())))


@pytest.mark.parametrize(
    "settings",
    [
        {"eval": {"every_steps": 2}},
        {"loader": {"backend": "torch", "workers": 2, "torch_threads": 1}},
        {"loader": {"workers": 0, "torch_threads": 1}},
    ],
)
def test_evaluating_and_loading_in_other_ways_does_not_change_the_weights(settings):
    def weights(**own):
        return toys.weights(toys.trainer(cl.strategies.DER(12), toys.cnn(), **own))

    assert toys.distance(weights(**settings), weights()) == 0


def test_fused_momentum_starts_at_zero_when_the_first_fp16_step_overflows():
    def weights(fused):
        def optimizer(parameters, lr):
            return torch.optim.SGD(parameters, lr, momentum=0.9, fused=fused)

        class Steep(cl.strategies.Strategy):
            def loss(self, step):
                return step.cross_entropy() * (1e9 if step.context.place == (0, 0) else 1)

        return toys.weights(toys.trainer(Steep(), optimizer=optimizer, precision="fp16"))

    assert toys.distance(weights(True), weights(False)) < 1e-3


@pytest.mark.parametrize(
    "names",
    [["agem", "derpp + si + lwf"], pytest.param(list(MAKERS), marks=pytest.mark.long)],
    ids=["two forward passes", "all"],
)
def test_every_strategy_trains_compiled_and_fused_as_it_does_plainly(names):
    """Only torch.compile's code generator, which needs a C++ compiler, is left out."""

    def distances():
        def weights(name, fast):
            def optimizer(parameters, lr):
                return torch.optim.SGD(parameters, lr, fused=fast)

            return toys.weights(trainer_of(name, optimizer=optimizer, compile=fast))

        with torch.compiler.set_stance(force_backend="aot_eager"):
            found = [toys.distance(weights(name, True), weights(name, False)) for name in names]
        return found, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    found, graphs = on_ranks(2, distances)[0]
    assert graphs > 0
    assert max(found) < 1e-4


def test_masking_leaves_the_outputs_of_unseen_classes_alone():
    trained = toys.weights(toys.trainer(mask_unseen=True), toys.benchmark().take(2))
    moved = (trained["head.bias"] != toys.mlp().head.bias).tolist()
    assert moved == [True] * 4 + [False] * 2


def test_replayed_samples_can_have_a_transform_of_their_own():
    steps, plain = [], [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    transforms = [v2.Compose(plain), v2.Compose([*plain, v2.Normalize([2], [1])])]
    strategy = cl.strategies.Replay(12) + toys.Watch(steps.append)
    toys.weights(toys.trainer(strategy), toys.benchmark(transforms))
    assert steps[-1].new.x.min() >= 0
    assert -2 <= steps[-1].replayed.x.min() < steps[-1].replayed.x.max() <= -1


def test_any_dataset_and_any_module_train():
    x = torch.randn(400, 5, generator=torch.Generator().manual_seed(0))
    data, model = TensorDataset(x, x[:, :4].argmax(1)), nn.Linear(5, 4)
    trainer = toys.trainer(cl.strategies.Replay(100), model, lr=0.5, loader={"workers": 0})
    results = trainer.fit(cl.benchmarks.class_incremental(data, data, 2))
    assert results.backend == "torch"
    assert results.final_accuracy > 0.8


def test_the_run_folder_has_the_results_the_weights_and_the_throughput(tmp_path):
    trainer = toys.trainer(model=toys.cnn(), output=tmp_path, epochs=3)
    results = trainer.fit(toys.benchmark())
    saved, model = json.loads((tmp_path / "results.json").read_text()), toys.cnn().eval()
    model.load_state_dict(torch.load(tmp_path / "model.pt"))
    x, y = toys.arrays(5, seed=1)
    right = model(torch.from_numpy(x)[:, None] / 255).argmax(1).numpy() == y
    assert saved["final_accuracy"] == results.final_accuracy == pytest.approx(right.mean())
    assert (saved["steps"], saved["world_size"], saved["resumed_from_step"]) == (45, 1, 0)
    row = next(read_metrics(tmp_path))
    images = row["throughput/images_per_second"] * row["throughput/step_seconds"]
    assert images == pytest.approx(8)


def test_a_loss_that_turns_nan_is_one_error_on_all_ranks(tmp_path):
    def train():
        with pytest.raises(cl.InputError) as caught:
            toys.weights(toys.trainer(lr=1e30, output=tmp_path))
        return str(caught.value)

    first, second = on_ranks(2, train)
    assert first == second
    assert "Lower optimizer.lr" in (tmp_path / "failure.txt").read_text()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: toys.trainer(precison="bf16"), "Did you mean precision"),
        (lambda: toys.trainer(loader={"worker": 1}), "worker in loader is not a setting"),
        (lambda: toys.trainer(batch_size=0), "batch_size is 0"),
        (lambda: toys.trainer("replay"), "Pass one such as"),
        (lambda: toys.trainer(checkpoint={"keep": 1}), "Pass output"),
        (lambda: toys.trainer().fit(toys.images()), "fit takes a benchmark"),
        (lambda: toys.trainer(optimizer=lambda _, lr: toys.trainer().optimizer), "not the model's"),
        (lambda: toys.trainer().fit(cl.benchmarks.from_stream([], toys.images())), "no experien"),
        (lambda: toys.trainer().fit(cl.benchmarks.from_stream([toys.images()])), "no test data"),
        (
            lambda: toys.weights(toys.trainer(model=nn.Sequential(nn.Flatten(), nn.Linear(64, 3)))),
            "has 3 outputs, but the data has the label 3",
        ),
    ],
)
def test_a_mistake_is_named_with_its_remedy(attempt, message):
    with pytest.raises(cl.InputError, match=message):
        attempt()


def test_the_validation_split_is_evaluated_with_the_last_evaluation():
    rows = []
    trainer = toys.trainer(eval={"every": 0}, loggers=[rows.append])
    trainer.fit(toys.benchmark().with_validation(0.2))
    assert "accuracy/validation" in rows[-1]
