"""What a user gets with no setting is right, or is refused with the remedy."""

import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit import strategies as s
from cltoolkit.augment.transforms import steps_of
from cltoolkit.experiment.benchmark import build_benchmark
from cltoolkit.experiment.build import build
from cltoolkit.experiment.config import load_config
from cltoolkit.launchers.processes import on_ranks
from cltoolkit.parallel import order
from cltoolkit.reporting.report import read_report
from cltoolkit.training.trainer import seen_tests
from tests import toys
from tests.data import layouts


@pytest.mark.parametrize(
    ("sizes", "batch_size", "ratios", "epochs"),
    [
        ([6000, 500], 64, [15, 1], 1),
        ([400] * 100, 200, None, 1),
        ([63 * 800, 100], 8, [63, 1], 1),  # a row of the second at every eighth step
        ([60, 500], 64, [15, 1], 800),  # an epoch is one step
    ],
)
def test_each_of_eight_ranks_gets_each_group_in_its_ratio(sizes, batch_size, ratios, epochs):
    def counts(**layout):
        sampler = cl.DistributedGroupSampler(sizes, batch_size, ratios, **layout)
        rows = np.concatenate([batch for _ in range(epochs) for batch in sampler])
        return np.bincount(np.searchsorted(np.cumsum(sizes), rows, "right"), minlength=len(sizes))

    for rank in range(8):
        assert counts(num_replicas=8, rank=rank) == pytest.approx(counts() / 8, rel=0.25)


@pytest.mark.slow
def test_in_training_every_rank_gets_replayed_rows_also_from_a_buffer_that_changes():
    def replayed_rows():
        counts = []
        strategy = s.Replay(20, 1, "reservoir", "step")
        watch = toys.Watch(lambda step: counts.append(len(step.replayed.y)))
        toys.trainer(strategy + watch, batch_size=3).fit(toys.benchmark())
        return sum(counts) / len(counts)

    assert on_ranks(3, replayed_rows) == pytest.approx([1 / 3] * 3, abs=0.08)


def test_batchnorm_learns_from_single_images_as_in_torch():
    model = toys.cnn()
    toys.trainer(s.Naive(), model, batch_size=1).fit(toys.benchmark().take(1))
    assert model.backbone[1].num_batches_tracked == 40


def test_batchnorm1d_learns_from_single_sequences():
    layers = nn.Flatten(1, 2), nn.BatchNorm1d(8), nn.Flatten(), nn.Linear(64, 6)
    toys.trainer(s.Naive(), nn.Sequential(*layers), batch_size=1).fit(toys.benchmark().take(1))
    assert layers[1].num_batches_tracked == 40


def with_batchnorm1d():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 6))


@pytest.mark.parametrize("settings", [{"batch_size": 1}, {"batch_size": 4, "accumulate": 4}])
def test_batchnorm_that_would_only_get_single_values_is_refused(settings):
    with pytest.raises(cl.InputError, match="would get single rows"):
        toys.weights(toys.trainer(s.Naive(), with_batchnorm1d(), **settings))


def test_with_batchnorm_a_resume_cannot_change_accumulate(tmp_path):
    toys.weights(toys.trainer(model=toys.cnn(), output=tmp_path))
    with pytest.raises(cl.InputError, match="accumulate, with BatchNorm, is 2, and was 1"):
        toys.weights(toys.trainer(model=toys.cnn(), output=tmp_path, accumulate=2))


class Cosine(nn.Module):
    """It divides by a norm, which must not be 0 on a rank that has no rows."""

    def __init__(self):
        super().__init__()
        self.inner = with_batchnorm1d()

    def forward(self, x):
        features = self.inner[:3](x)
        return self.inner[3](features / features.norm(dim=1, keepdim=True))


@pytest.mark.slow
def test_a_rank_with_no_rows_leaves_the_weights_as_one_rank_has_them():
    def train():
        return toys.weights(toys.trainer(s.Naive(), Cosine(), lr=0.001, batch_size=2))

    assert toys.distance(on_ranks(3, train)[0], train()) < 1e-3


@pytest.mark.slow
def test_ranks_that_call_different_batchnorm_layers_are_stopped_and_can_opt_out():
    class ByRank(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(with_batchnorm1d() for _ in range(2))

        def forward(self, x):
            return self.experts[torch.distributed.get_rank()](x)

    def train():
        toys.weights(toys.trainer(model=ByRank(), sync_batchnorm=False))
        order.MEETING_TIMEOUT /= 100
        with pytest.raises(cl.InputError, match=r"calls experts\.\d\.2.*sync_batchnorm to false"):
            toys.weights(toys.trainer(model=ByRank()))

    on_ranks(2, train)


@pytest.mark.slow
def test_what_each_rank_has_gathered_is_not_lost_to_a_resume_on_other_ranks(tmp_path):
    class Seen(s.Callback):
        rows = ()

        def after_step(self, step):
            self.rows += tuple(step.index.tolist())

    def train(*loggers):
        settings = {"output": tmp_path, "log_every": 1, "loggers": loggers}
        toys.trainer(callbacks=[Seen()], **settings).fit(toys.benchmark())

    with pytest.raises(cl.Interrupted):
        on_ranks(2, lambda: train(toys.signal_at(3)))
    with pytest.raises(cl.InputError, match=r"rows differs between the 2 ranks.*Resume on 2"):
        train()


def evaluation_steps(*steps):
    return steps_of(toys.benchmark(v2.Compose(steps)).eval_transform)


@pytest.mark.parametrize("library", [v1, v2])
def test_evaluation_keeps_the_steps_that_do_the_same_to_every_image(library):
    fixed = [
        library.RandomRotation((90, 90)),
        library.RandomHorizontalFlip(p=1),
        library.RandomAffine((0, 0), scale=(2, 2)),
        library.ColorJitter(contrast=(0.5, 0.5)),
        library.GaussianBlur(3, sigma=1),
        library.RandomInvert(1),
    ]
    random = library.RandomRotation(10), library.RandomVerticalFlip(), library.ColorJitter(0.4)
    assert evaluation_steps(*random, *fixed) == fixed
    assert evaluation_steps(library.RandomApply([fixed[0], random[0]], p=1)) == fixed[:1]


def test_a_step_that_never_gives_the_plain_image_needs_an_eval_transform():
    with pytest.raises(cl.InputError, match=r"never leaves an image as it is.*eval_transform"):
        evaluation_steps(v2.RandomRotation((80, 100)))


def test_a_transform_is_called_once_for_each_sample():
    calls = []
    images = toys.images(4)
    with cl.make_loader(
        images, 8, transform=lambda x: calls.append(1) or x.float(), workers=0
    ) as loader:
        list(loader)
        calls.clear()
        list(loader)
    assert len(calls) == len(images)


def test_an_online_stream_replays_as_many_rows_as_were_asked_for():
    def most(strategy):
        counts = []
        watch = toys.Watch(lambda step: counts.append(step.replayed.global_count))
        toys.trainer(strategy + watch, batch_size=64).fit(toys.benchmark().online(10))
        return max(counts)

    assert (most(s.Replay(50, replay_batch_size=32)), most(s.Replay(50))) == (32, 10)


def test_data_to_evaluate_has_the_labels_that_the_scenario_was_given():
    trainer = toys.trainer(s.Cumulative(), epochs=6)
    results = trainer.fit(toys.benchmark(class_order=[1, 2, 3, 4, 5, 0], renumber=True))
    assert trainer.evaluate(toys.images(5, seed=1))["accuracy"] == results.final_sample_accuracy
    own, runs = toys.images(5, seed=1), seen_tests(trainer)[0]
    is_right = trainer.predict(own).argmax(1).numpy() == own.targets
    assert is_right.mean() == results.final_sample_accuracy > 0.2
    is_right = trainer.predict(runs).argmax(1).numpy() == runs.targets
    assert is_right.mean() == results.accuracy_matrix[-1][0]
    with pytest.raises(cl.InputError, match="has the label 9"):
        trainer.evaluate(toys.images().relabel(9))


def test_a_run_on_validation_data_is_reported_as_such(tmp_path):
    toys.trainer(output=tmp_path).fit(toys.benchmark().with_validation(0.2, as_test=True))
    assert [group.is_validation for group in read_report(tmp_path).groups] == [True]


def test_a_thawed_weight_that_the_optimizer_lacks_is_refused():
    model = toys.mlp()
    model.backbone.requires_grad_(False)
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.1)

    class Thaws(s.Strategy):
        def end_experience(self, context):
            context.model.requires_grad_(True)

    with pytest.raises(cl.InputError, match="has been thawed, but it cannot train"):
        cl.Trainer(model, optimizer, Thaws()).fit(toys.benchmark())


def test_a_warmup_that_outlasts_the_first_experience_is_refused():
    with pytest.raises(cl.InputError, match="warmup_steps is 6, and the first experience has 5"):
        toys.weights(toys.trainer(warmup_steps=6))


def test_lora_leaves_frozen_batchnorm_as_it_is(tmp_path):
    words = ["model.name=cnn", "model.hidden=[2]", 'model.lora={r=2,target_modules=["backbone.0"]}']
    trainer, benchmark = build(
        load_config(None, [*words, "benchmark.take=1", f"output={tmp_path}"])
    )
    trainer.fit(benchmark)
    assert trainer.model.backbone[1].running_var.tolist() == [1, 1]


@pytest.mark.parametrize(
    "words",
    [
        ["model.name=resnet32", "model.pretrained=true"],
        ["model.name=torchvision/resnet18", "model.dropout=0.5"],
        ["benchmark.scenario=task-incremental", "benchmark.blur=0.3"],
        ["benchmark.test_fraction=0.5"],
        ["benchmark.args.anything=1"],
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(words):
    key = ".".join(words[-1].partition("=")[0].split(".")[:2])
    with pytest.raises(cl.InputError, match=f"does not use {key}"):
        build(load_config(None, words))


def test_own_images_are_not_mirrored_and_every_seed_has_the_same_test_images(tmp_path):
    layouts.write_class_folders(tmp_path, per_class=10)
    words = ["benchmark.dataset=image-folder", f"benchmark.root={tmp_path}"]

    def benchmark(word):
        return build_benchmark(load_config(None, [*words, "benchmark.experiences=1", word]))

    first, second, third = map(benchmark, ["seed=0", "seed=1", "benchmark.split_seed=1"])
    assert "Flip" not in str(first.transform)
    rows = [one.stream[0].test.rows.tolist() for one in (first, second, third)]
    assert rows[0] == rows[1] != rows[2]


@pytest.mark.parametrize("names", [("training_set", "test_set"), ("seg_train", "seg_val")])
def test_folders_that_are_named_for_splits_are_the_splits(tmp_path, names):
    for name, count in zip(names, (3, 1), strict=True):
        layouts.write_class_folders(tmp_path / name, ("cat", "dog"), count)
    train, test = cl.data.load("image-folder", tmp_path)
    assert (train.classes, len(train), len(test)) == (["cat", "dog"], 6, 2)


def test_test_files_are_never_trained_on(tmp_path):
    layouts.write_class_folders(tmp_path / "all", ("cat", "dog"), 3)
    images = cl.data.image_folder(tmp_path / "all")
    rows = [f"{path},{path.parent.name}\n" for path in sorted(tmp_path.glob("all/*/*.*"))]
    (tmp_path / "train.csv").write_text("".join(["path,label\n", *rows[:5]]))
    (tmp_path / "test.csv").write_text("".join(["path,label\n", rows[0], rows[5]]))
    lists = {f"{name}_list": tmp_path / f"{name}.csv" for name in ("train", "test")}
    listed = cl.data.file_list(tmp_path / "test.csv")
    for overlapping in (
        lambda: cl.data.load("file-list", **lists),
        lambda: cl.benchmarks.class_incremental(images, listed, 1),
        lambda: cl.benchmarks.class_incremental(images, images.subset([0, 5]), 1),
        lambda: list(cl.benchmarks.from_stream([images], listed).stream),
    ):
        with pytest.raises(cl.InputError, match="in both the training and the test data"):
            overlapping()
    cl.benchmarks.class_incremental(images.subset([1, 2, 3, 4]), listed, 1)


def test_a_tiff_of_twelve_bits_has_4095_for_white(tmp_path):
    strip = bytes.fromhex("000555aaafff")
    tags = {256: 4, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: len(strip)}
    table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    (tmp_path / "scans").mkdir()
    head = b"II*\0" + struct.pack("<I", 8 + len(strip))
    (tmp_path / "scans/a.tif").write_bytes(head + strip + b"\x09\0" + table + bytes(4))
    Image.fromarray(np.array([[0, 4095, 65535]], np.uint16)).save(tmp_path / "scans/b.tif")
    images = cl.data.image_folder(tmp_path, grey=True)
    assert [x.flatten().tolist() for x, _ in images] == [[0, 85, 170, 255], [0, 16, 255]]
