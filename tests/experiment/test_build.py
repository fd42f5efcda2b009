import sys

import numpy as np
import pytest

import cltoolkit as cl
from cltoolkit.augment.transforms import describe, steps_of
from cltoolkit.experiment import named
from cltoolkit.experiment.build import build, train
from cltoolkit.experiment.config import load_config
from cltoolkit.experiment.schema import SCENARIOS
from tests.data import layouts

LAYOUTS = {
    "mnist": layouts.write_idx,
    "fashion-mnist": layouts.write_idx,
    "cifar10": layouts.write_cifar,
    "cifar100": lambda root: layouts.write_cifar(root, 100),
    "tiny-imagenet": lambda root: layouts.write_tiny_imagenet(root, 10),
    "imagenet100": lambda root: layouts.write_imagenet(root, 100, 1, 1),
    "imagenet": lambda root: layouts.write_imagenet(root, 1000, 1, 1),
    "imagenet-r": layouts.write_imagenet_r,
    "cub200": layouts.write_cub,
    "domainnet": layouts.write_domainnet,
    "domainnet-domains": layouts.write_domainnet,
}
OWN = """
import torch
from torchvision.transforms import v2
from tests import toys

def splits(seed, per_class):
    return toys.images(per_class, seed=seed), toys.images(2)

def stream(days):
    return ((toys.images(2, seed=day), toys.images(1)) for day in range(days))

def net(shape, classes, width):
    layers = torch.nn.Linear(shape[1] * shape[2], width), torch.nn.Linear(width, classes)
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)

small = v2.Compose([v2.RandomCrop(6), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(OWN)
    yield
    sys.modules.pop("mine", None)


def config(*words):
    return load_config(None, ["loader.torch_threads=1", *words])


@pytest.mark.parametrize("name", named.BENCHMARKS)
def test_a_named_benchmark_trains_from_its_published_layout(tmp_path, name):
    dataset, root = named.BENCHMARKS[name]["dataset"], tmp_path / "data"
    if dataset.startswith("core50-"):
        layouts.write_core50(root, dataset.removeprefix("core50-"))
    else:
        LAYOUTS[dataset](root)
    words = [f"benchmark.name={name}", f"benchmark.root={root}", "model.hidden=[2]"]
    results = train(config(*words, "benchmark.take=2", "train.batch_size=32", "optimizer.lr=1e-4"))
    assert (results.experiences, results.backend) == (2, "packed")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_scenario_learns_from_a_config(scenario):
    trainer, benchmark = build(config(f"benchmark.scenario={scenario}", "benchmark.take=1"))
    labels = benchmark.stream[0].test.targets
    constant_answer = np.bincount(labels).max() / len(labels)
    assert trainer.fit(benchmark).final_accuracy > constant_answer + 0.2


@pytest.mark.parametrize("name", named.STRATEGIES)
def test_one_config_serves_every_strategy(name):
    strategy = build(config(f"strategy.name={name}", "strategy.buffer_size=7"))[0].strategy
    assert strategy.buffer is None or strategy.buffer.size == 7


def test_a_penalty_is_added_to_a_replay_strategy():
    words = "strategy.name=er-ace", "strategy.penalty.name=ewc", "strategy.penalty.strength=3"
    strategy = build(config(*words))[0].strategy
    assert (type(strategy.method), strategy.penalty.strength) == (cl.strategies.ERACE, 3)


@pytest.mark.parametrize(
    ("words", "training", "evaluation"),
    [
        (["benchmark.normalize=false", "benchmark.pad=2"], ["Pad"], ["Pad"]),
        (
            ["train.augment=[erase,crop]"],
            ["RandomCrop", "Normalize", "RandomErasing"],
            ["Normalize"],
        ),
        (
            ["train.augment=[resized-crop]", "benchmark.mean=[0]", "benchmark.std=[1]"],
            ["RandomResizedCrop", "Normalize"],
            ["Resize", "CenterCrop", "Normalize"],
        ),
    ],
)
def test_the_transforms_follow_the_config(words, training, evaluation):
    benchmark = build(config(*words))[1]
    for transform, names in (
        (benchmark.transform, training),
        (benchmark.eval_transform, evaluation),
    ):
        assert [n for n in map(describe, steps_of(transform)) if not n.startswith("To")] == names


def test_the_helpers_compose_in_a_config():
    words = "benchmark.validation=0.5", "benchmark.validation_as_test=true", "benchmark.online=100"
    results = train(config(*words, "benchmark.take=10", "benchmark.keep_past=false"))
    assert (results.steps, results.evaluated_after) == (20, [4, 9])


def test_users_own_dataset_model_and_transform_load_by_import_path():
    data = "benchmark.dataset=mine:splits", "benchmark.args.per_class=4", "benchmark.experiences=2"
    rest = "model.name=mine.py:net", "model.width=5", "benchmark.transform=mine:small"
    trainer, benchmark = build(config(*data, *rest))
    assert trainer.fit(benchmark).experiences == 2
    assert [tuple(layer.weight.shape) for layer in trainer.model[1:]] == [(5, 36), (6, 5)]


def test_a_file_that_another_module_hides_is_refused(tmp_path):
    (tmp_path / "random.py").write_text(OWN)
    with pytest.raises(cl.InputError, match="Rename your file"):
        build(config("model.name=random.py:net"))


@pytest.mark.parametrize("word", ["benchmark.blur=0.1", "benchmark.pad=1"])
def test_settings_that_a_users_benchmark_overrules_are_refused(word):
    with pytest.raises(cl.InputError, match=f"does not use {word.partition('=')[0]}"):
        build(config("benchmark.stream=mine:toys.benchmark", word))


def test_angles_need_not_be_whole():
    words = "benchmark.scenario=rotated", "benchmark.experiences=[0,22.5]"
    assert len(build(config(*words))[1].stream) == 2


def test_users_own_stream_loads_by_import_path():
    words = "benchmark.stream=mine:stream", "benchmark.args.days=3", "benchmark.keep_past=false"
    assert train(config(*words)).seen == [1, 2, 3]


@pytest.mark.parametrize("name", ["torchvision/shufflenet_v2_x0_5", "timm/resnet10t"])
def test_a_library_model_gets_a_head_for_the_data(name):
    assert len(build(config(f"model.name={name}"))[0].model.head.bias) == 10


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.name=mine:nett"], "Did you mean net?"),
        (["model.name=yours:net"], "No module named 'yours'"),
        (["model.name=yours.py:net"], "there is no file yours.py"),
        (["model.name=mine:net"], "missing a required argument: 'width'"),
        (["model.name=mine:net", "model.widht=1"], "Did you mean width?"),
        (["strategy.name=mine:stream", "strategy.days=1"], "must be a cltoolkit.strategies"),
        (["benchmark.dataset=mine:stream", "benchmark.args.days=1"], r"return \(train, test\)"),
        (["model.name=mine:toys.SHAPE"], "Name a class or a function"),
        (["strategy.buffer_size=100000000000"], "the limit is"),
        (["benchmark.mean=[1,2]", "benchmark.std=[1,2]"], "one value per channel"),
        (["benchmark.stream=mine:toys.benchmark", "benchmark.keep_past=false"], "keeps its past"),
        (["benchmark.experiences=11"], "10 classes cannot fill 11 experiences"),
        (["benchmark.transform=mine:small", "train.augment=[flip]"], "Keep one"),
    ],
)
def test_a_part_that_cannot_be_built_is_named(words, message):
    with pytest.raises(cl.InputError, match=message):
        build(config(*words))
