"""Users' datasets and transforms over time: handles, changes, generators and errors."""

import functools
import gc
import importlib
import logging
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.base import console
from cltoolkit.data.convert import as_dataset
from cltoolkit.data.user_code import isolation, object_graph
from tests import toys
from tests.loading import kinds
from tests.loading.samples import column, epoch, numbered
from tests.loading.test_torch_backend import Made


@pytest.fixture(autouse=True)
def warnings_are_new(monkeypatch):
    monkeypatch.setattr(console, "_said", set())


def warned(caplog):
    return " ".join(one.message for one in caplog.records if one.levelno == logging.WARNING)


class Connected:
    """Its sample is the process that opened its connection, which no fork can separate."""

    def __init__(self):
        self.is_open = False
        self.parts = {"ends": None}

    def __len__(self):
        return 8

    def __getitem__(self, row):
        if not self.is_open:
            self.parts["ends"], self.opener, self.is_open = socket.socketpair(), os.getpid(), True
        return torch.tensor([self.opener == os.getpid()]), row % 2


def test_our_own_reads_leave_no_connection_for_workers_to_share():
    dataset = Connected()
    benchmark = cl.benchmarks.class_incremental(dataset, dataset, 1, lambda x: x)
    benchmark.stream[0].train.fingerprint()
    assert vars(dataset) == vars(Connected())
    assert column(epoch(dataset, 2, workers=2)).all()


def test_data_that_is_loaded_at_the_first_read_is_loaded_once():
    loads = []

    class Loading(Made):
        data = None

        def __getitem__(self, row):
            if self.data is None:
                self.data = loads.append(1) or torch.eye(4)
            return self.data[row], row

    assert len(column(epoch(Loading(4, None), workers=0))) == 4 and loads == [1]


def test_two_datasets_may_open_one_lmdb_file(tmp_path):
    kinds.write_files(tmp_path)
    groups = [kinds.Lazy(tmp_path / "lmdb", kinds.ROWS["tensor"].make) for _ in range(2)]
    x = column(epoch(groups, shuffle=False, workers=1))
    pixels = torch.from_numpy(kinds.PIXELS).permute(0, 3, 1, 2).view(3, 1, 4, 3, 10, 10) / 255
    torch.testing.assert_close(x, pixels.expand(3, 2, 4, 3, 10, 10).flatten(0, 2))
    gc.collect()


def test_a_change_between_epochs_reaches_the_workers():
    class Scaled:
        factor = 1

        def __call__(self, x):
            return x * self.factor

    dataset, transform = Made(4, lambda row: (torch.ones(1), 0)), Scaled()
    with cl.make_loader(dataset, 2, transform=transform, workers=1) as loader:
        assert column(loader).unique().tolist() == [1]
        dataset.make = lambda row: (torch.ones(1) * 2, 0)
        assert column(loader).unique().tolist() == [2]
        transform.factor = 3
        assert column(loader).unique().tolist() == [6]
        dataset.size = 5
        with pytest.raises(cl.InputError, match="changed into other data"):
            list(loader)


class Soft:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return 4

    def __getitem__(self, row):
        return torch.tensor([os.getpid()]), torch.tensor(float(self.values[row]))


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, lambda size: [0] * size])
@pytest.mark.parametrize("is_too_large", [False, True])
def test_a_write_into_a_datasets_values_reaches_the_next_epoch(monkeypatch, make, is_too_large):
    if is_too_large:
        monkeypatch.setattr(object_graph, "COMPARE_SECONDS", -1)
    dataset = Soft(make(1000))
    with cl.make_loader(dataset, 4, shuffle=False, workers=1) as loader:
        first, unchanged = list(loader), list(loader)
        dataset.values[2] = 1
        assert column(loader, "y").tolist() == [0, 0, 1, 0]
    assert torch.equal(column(first), column(unchanged)) != is_too_large


def test_workers_that_are_told_to_persist_keep_a_large_dataset(monkeypatch):
    monkeypatch.setattr(object_graph, "COMPARE_SECONDS", -1)
    with cl.make_loader(Soft(np.zeros(4)), 4, workers=1, persistent_workers=True) as loader:
        assert torch.equal(column(loader), column(loader))


def test_our_own_looks_never_run_in_the_users_process():
    calls = []
    dataset = Made(8, lambda row: calls.append("read") or (np.zeros((8, 8), np.uint8), row % 2))
    benchmark = cl.benchmarks.class_incremental(
        dataset, dataset, 2, lambda x: calls.append("transform") or torch.tensor(x)[None] / 1
    )
    toys.trainer(loader={"workers": 1}).fit(benchmark)
    assert calls == []
    toys.trainer(cl.strategies.Naive(), loader={"workers": 0}, eval={"every": 0}).fit(benchmark)
    assert calls.count("read") == calls.count("transform") == 16


def test_a_dataset_that_hangs_after_a_fork_is_read_with_no_workers(monkeypatch, caplog):
    monkeypatch.setattr(isolation, "IDLE_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as pool:
        dataset = Made(4, lambda row: (pool.submit(torch.tensor, row).result(), 0))
        dataset[0]
        assert column(epoch(dataset, workers=2, shuffle=False)).tolist() == [0, 1, 2, 3]
    assert "is read with no workers" in warned(caplog)


@pytest.mark.parametrize("folder", ["src", "site-packages"])
def test_a_modules_generator_is_seeded_wherever_the_module_lies(tmp_path, monkeypatch, folder):
    (tmp_path / folder).mkdir()
    code = "import numpy\nrng = numpy.random.default_rng()\nmake = lambda row: (rng.random(), 0)"
    (tmp_path / folder / "noisy.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.delitem(sys.modules, "noisy", raising=False)
    dataset = Made(8, importlib.import_module("noisy").make)
    alone, shared = (column(epoch(dataset, 2, workers=workers)) for workers in (0, 2))
    assert torch.equal(alone, shared) and len(alone.unique()) == 8


def test_a_dataset_that_augments_only_some_rows_is_never_packed():
    dataset = Made(8, lambda row: (np.full((2, 2), row == 5 and np.random.rand() < 0.01, "u1"), 0))
    with pytest.raises(cl.InputError, match="augments its sample 5"):
        epoch(dataset, backend="packed")


def test_a_false_target_that_the_first_look_misses_never_reaches_a_batch(monkeypatch):
    monkeypatch.setattr("cltoolkit.data.user_code.torch_dataset._EARLY_CHECK_SECONDS", -1)
    dataset = Made(100, lambda row: (torch.ones(1), int(row == 17)))
    dataset.targets = [0] * 100
    with cl.make_loader(dataset, 10, shuffle=False, workers=1) as loader:
        batches = iter(loader)
        assert next(batches).y.sum() == 0
        with pytest.raises(cl.InputError, match=r"Sample 17 .* label 1, but its \.targets lists 0"):
            next(batches)


def test_labels_that_are_drawn_at_each_read_are_not_frozen():
    dataset = Made(40, lambda row: (torch.ones(1), np.random.randint(4)))
    with pytest.raises(cl.InputError, match="when it was read before"):
        epoch(as_dataset(dataset).by_class(), workers=0)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("where", ["training", "evaluation", "transform"])
@pytest.mark.parametrize("kind", ["StopIteration", "IndexError", "local"])
def test_any_exception_ends_the_run(kind, where, workers):
    class LocalError(Exception):
        pass

    error = {"StopIteration": StopIteration, "IndexError": IndexError}.get(kind, LocalError)
    home, is_training = os.getpid(), []

    def failing(place, value):
        if place == where and (os.getpid() != home or is_training):
            raise error("its own words")
        return value

    def dataset(place):
        return Made(16, lambda row: failing(place, (torch.ones(toys.SHAPE), row % 2)))

    benchmark = cl.benchmarks.from_stream(
        [dataset("training")],
        dataset("evaluation"),
        lambda x: failing("transform", x),
        v2.Identity(),
    )
    strategy = cl.strategies.Naive() + toys.Watch(is_training.append)
    with pytest.raises(Exception, match=r"its own words|raised StopIteration") as caught:
        toys.trainer(strategy, loader={"workers": workers}).fit(benchmark)
    assert not isinstance(caught.value, StopIteration)


def test_a_batch_that_cannot_leave_its_worker_is_an_error():
    with pytest.raises(cl.InputError, match="cannot be pickled"):
        epoch(numbered(2), collate_fn=lambda samples: (lambda: 0, torch.zeros(2)), workers=1)


def test_dict_rows_reach_a_collate_fn_whole():
    def collate(samples):
        return {key: [sample[key] for sample in samples] for key in samples[0]}, torch.zeros(2)

    rows = [{"input_ids": torch.tensor([row]), "text": str(row)} for row in range(2)]
    (batch,) = epoch([rows], collate_fn=collate, shuffle=False, workers=0)
    assert batch.x == {"input_ids": [0, 1], "text": ["0", "1"]}
    rows = [{"image": torch.ones(1) * row, "label": 0, "path": "a"} for row in range(2)]
    (batch,) = epoch(rows, collate_fn=collate, transform=torch.neg, shuffle=False, workers=0)
    assert batch.x == {"image": [0, -1], "label": [0, 0], "path": ["a", "a"]}


def test_any_number_of_boxes_moves_with_its_image_through_a_collate_fn():
    def boxes(count):
        return tv_tensors.BoundingBoxes([[0, 0, 1, 2]] * count, format="XYXY", canvas_size=(4, 4))

    rows = [(torch.zeros(3, 4, 4), boxes(count)) for count in (1, 2)]
    options = {"collate_fn": lambda samples: tuple(zip(*samples, strict=True)), "shuffle": False}
    (batch,) = epoch(rows, transform=v2.RandomHorizontalFlip(1), workers=1, **options)
    assert [part.tolist() for part in batch.y] == [[[3, 0, 4, 2]], [[3, 0, 4, 2]] * 2]


def test_a_mask_that_would_stay_behind_is_refused():
    image, mask = torch.zeros(3, 4, 4, dtype=torch.uint8), torch.zeros(4, 4)
    with pytest.raises(cl.InputError, match=r"leave its mask or boxes behind.*v2"):
        epoch([(image, tv_tensors.Mask(mask))], transform=v1.RandomHorizontalFlip(), workers=0)
    for step in v2.RandomHorizontalFlip(), v2.RandomApply([v2.RandomPerspective()]):
        with pytest.raises(cl.InputError, match=r"would move the image.*tv_tensors\.Mask"):
            epoch([(image, mask)], transform=step, workers=0)
    assert epoch([(image, mask)], transform=v2.ColorJitter(0.5), workers=0)


def test_an_unwrapped_albumentations_transform_is_shown_its_wrapper():
    with pytest.raises(cl.InputError, match="Wrap it"):
        epoch(numbered(2), transform=kinds.albumentations.HorizontalFlip())


@pytest.mark.parametrize("where", ["dataset", "transform"])
def test_a_generator_that_cannot_be_seeded_is_refused(where):
    def shake(x):
        return x + np.random.default_rng().random()

    with pytest.raises(cl.InputError, match="generator that cannot be seeded"):
        if where == "dataset":
            epoch(Made(4, lambda row: (shake(torch.ones(1)), row)), workers=0)
        else:
            epoch(TensorDataset(torch.ones(4, 1), torch.arange(4)), transform=shake, workers=0)


def test_a_datasets_generator_is_seeded_for_each_sample_and_left_as_it_was(caplog):
    generator = np.random.default_rng(0)
    dataset = Made(16, lambda row: (torch.tensor(generator.random()), row))
    assert len(column(epoch(dataset, workers=0)).unique()) == 16
    assert generator.random() == np.random.default_rng(0).random() and not warned(caplog)


def test_a_step_that_needs_a_tensor_at_times_is_applied_as_often_as_it_says():
    transform = v2.RandomApply([lambda x: x.float() * 0 + 7], p=0.5)
    steps = v2.Compose([transform, lambda x: torch.as_tensor(np.array(x)).float().mean()])
    applied = column(epoch(numbered(200, 20), 200, transform=steps, workers=0)) == 7
    assert 80 < applied.sum() < 120


def test_our_view_of_a_dataset_works_in_a_stock_loader(tmp_path):
    kinds.write_files(tmp_path)
    images = as_dataset(kinds.Lazy(tmp_path / "raw", kinds.ROWS["array"].make))
    assert images.targets.tolist() == kinds.LABELS
    x = torch.cat([x for x, _ in DataLoader(images, 2, num_workers=2)])
    assert np.array_equal(x, kinds.PIXELS)


@pytest.mark.parametrize("mode", ["rb", "r+b", "a+b"])
def test_a_file_that_a_cached_function_opens_is_not_shared(tmp_path, mode):
    (tmp_path / "rows").write_bytes(bytes(range(32)))
    opened = functools.cache(lambda: (tmp_path / "rows").open(mode, buffering=0))

    def read(row):
        opened().seek(row)
        time.sleep(0.005)
        return torch.tensor(opened().read(1)[0]), 0

    found = column(epoch(Made(32, read), 4, workers=2, shuffle=False))
    opened().close()
    assert found.tolist() == list(range(32))


def test_a_connection_that_a_cached_function_opens_is_never_shared():
    ends = functools.cache(lambda: (*socket.socketpair(), os.getpid()))
    dataset = Made(8, lambda row: (torch.tensor(ends()[2] == os.getpid()), 0))
    assert column(epoch(dataset, 2, workers=2)).all() and ends.cache_info().currsize == 0


def test_a_thread_pool_that_our_own_reads_have_used_works_in_workers():
    with ThreadPoolExecutor(1) as pool:
        dataset = Made(8, lambda row: (pool.submit(torch.tensor, row).result(timeout=10), 0))
        assert column(epoch(dataset, 2, workers=2, shuffle=False)).tolist() == list(range(8))


def test_listed_labels_share_a_batch_with_labels_that_are_read_as_tensors():
    own = Made(2, lambda row: (torch.zeros(()), torch.tensor(row + 5)))
    joined = torch.utils.data.ConcatDataset([own, TensorDataset(torch.zeros(2), torch.arange(2))])
    assert column(epoch(joined, 4, workers=0, shuffle=False), "y").tolist() == [5, 6, 0, 1]
