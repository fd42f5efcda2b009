"""What `make_loader` promises on every backend."""

import gc
import json
import os
import shutil
import threading
import weakref
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import Subset
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.base.options import LoaderOptions
from cltoolkit.launchers.processes import on_ranks
from cltoolkit.loading.stores import OpenStores
from tests.loading.samples import (
    as_floats,
    assert_same,
    column,
    epoch,
    folder_of,
    noise,
    numbered,
    photo_folder,
    shown,
)
from tests.parts import require_ffcv
from tests.shares import are_shares_of_each, are_the_shares

ENDING = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.25])]
AUGMENT = v2.Compose([v2.RandomCrop(12, 2), v2.RandomHorizontalFlip(), *ENDING, v2.RandomErasing()])
PHOTO_AUGMENT = v2.Compose([v2.RandomResizedCrop(24), v2.RandomHorizontalFlip()])


@pytest.fixture(
    params=["packed", "torch", pytest.param("ffcv", marks=pytest.mark.xdist_group("ffcv"))]
)
def backend(request):
    if request.param == "ffcv":
        require_ffcv()
    return request.param


def two_groups():
    return [cl.data.from_arrays(noise(n, seed=n), np.arange(n) % 7) for n in (41, 9)]


def test_batches_follow_the_sampler_and_describe_their_rows(backend):
    groups = [numbered(21), numbered(5, start=21).relabel(task=3)]
    layout = {"ratios": [2, 1], "seed": 5, "num_replicas": 2, "rank": 1}
    expected = list(cl.DistributedGroupSampler(groups, 7, **layout))
    with cl.make_loader(groups, 7, backend=backend, workers=0, **layout) as loader:
        assert (loader.backend, len(loader)) == (backend, len(expected))
        batches = list(loader)
    assert [shown(batch) for batch in batches] == expected
    for batch in batches:
        old = batch.y >= 21
        assert batch.y.tolist() == shown(batch)
        assert torch.equal(batch.group, old.long())
        assert torch.equal(batch.task, 3 * old)
        assert torch.equal(batch.index, batch.y - 21 * old)
        assert torch.equal(batch.id % 2**32, batch.index)
        assert batch.id.tolist() == cl.data.concat(groups).ids[batch.y].tolist()
        assert batch.local_counts == [(~old).sum(), old.sum()]
        assert batch.loss_scale == 2 * len(batch) / sum(batch.global_counts)
        assert batch.x.dtype == torch.float32 and batch.x.is_contiguous()


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_samples_and_augmentation_are_the_same_on_any_backend_and_worker_count(backend, workers):
    expected = epoch(two_groups(), transform=AUGMENT, workers=0)
    assert_same(epoch(two_groups(), transform=AUGMENT, backend=backend, workers=workers), expected)


@pytest.mark.parametrize("store", ["jpeg", "raw"])
def test_photos_are_augmented_alike_on_any_backend(backend, store, tmp_path):
    groups = [photo_folder(tmp_path / "a", 9), photo_folder(tmp_path / "b", 3, ".png")]
    expected = epoch(groups, 6, transform=PHOTO_AUGMENT, backend="torch", workers=0)
    batches = epoch(groups, 6, transform=PHOTO_AUGMENT, backend=backend, store=store, workers=2)
    assert_same(batches, expected, mean_error=2 / 255 if backend == "ffcv" else 1 / 255)


@pytest.mark.parametrize("world", [2, 3, 11])
def test_ranks_share_out_the_same_augmented_batches(backend, world):
    whole = epoch(two_groups(), transform=AUGMENT)
    options = {"transform": AUGMENT, "backend": backend, "workers": 0, "num_replicas": world}
    ranks = [epoch(two_groups(), rank=rank, **options) for rank in range(world)]
    for expected, *shares in zip(whole, *ranks, strict=True):
        assert are_the_shares([share.id.tolist() for share in shares], expected.id.tolist())
        assert are_the_shares([share.x for share in shares], expected.x)
        means = [share.x.mean() * share.loss_scale for share in shares if len(share)]
        torch.testing.assert_close(sum(means) / world, expected.x.mean())


def test_real_ranks_share_one_store_and_the_same_batches(tmp_path, cache):
    photo_folder(tmp_path, 7)

    def load():
        images = cl.data.image_folder(tmp_path)
        return [epoch(images, 4, transform=PHOTO_AUGMENT, backend=n) for n in ("packed", "torch")]

    ranks = on_ranks(2, load)
    assert len(list(cache.rglob("*.pack"))) == 1
    for whole, *shares in zip(load(), *ranks, strict=True):
        for share in shares:
            assert are_shares_of_each([b.x for b in share], [b.x for b in whole], 2)


def test_a_subset_yields_its_own_samples(backend):
    for subset in numbered(100).subset(range(50, 60)), Subset(numbered(100), range(50, 60)):
        ranks = [
            epoch(subset, 4, backend=backend, num_replicas=2, rank=r, workers=0) for r in (0, 1)
        ]
        assert sorted(n for batch in ranks[0] + ranks[1] for n in shown(batch)) == [*range(50, 60)]


def test_a_transform_for_replayed_samples_is_applied_to_them_alone_and_once(backend):
    pixels = noise(8)
    images, flip = cl.data.from_arrays(pixels, range(8)), v2.RandomHorizontalFlip(1)
    (batch,) = epoch([images, images], 16, transform=[None, flip], backend=backend, shuffle=False)
    torch.testing.assert_close(batch.x, as_floats([*pixels, *pixels[:, :, ::-1]]))


def test_a_sample_is_augmented_anew_each_time_and_a_rerun_repeats_that(backend):
    images = two_groups()[0].subset([0] * 8)
    loaders = [
        cl.make_loader(images, 4, None, AUGMENT, backend, seed=s, workers=0) for s in (0, 0, 1)
    ]
    first, rerun, other = (torch.cat([column(loader), column(loader)]) for loader in loaders)
    assert torch.equal(first, rerun)
    assert len(torch.cat([first, other]).unique(dim=0)) > 26


@pytest.mark.parametrize("channels", [1, 3])
def test_kept_batches_stay_intact_and_grey_stays_grey(backend, channels):
    pixels = noise(100, 96, 96, channels)
    images = cl.data.from_arrays(pixels, range(100))
    with cl.make_loader(images, 20, backend=backend, workers=2) as loader:
        kept = [(batch.x[1:].numpy(), batch.y[1:]) for batch in loader]
        for _ in range(3):
            for batch in loader:
                batch.x.fill_(-1), batch.y.fill_(-1)
    for x, y in kept:
        torch.testing.assert_close(torch.from_numpy(x), as_floats(pixels[y]))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_empty_rank_gets_a_batch_with_no_rows(backend, workers):
    layout = {"num_replicas": 4, "rank": 3, "workers": workers}
    (batch,) = epoch(numbered(3), transform=v2.CenterCrop(4), backend=backend, **layout)
    assert (batch.x.shape, batch.y.shape, batch.task.shape) == ((0, 3, 4, 4), (0,), (0,))
    assert (batch.loss_scale, batch.local_counts, batch.global_counts) == (0, [0], [3])


def test_state_is_what_was_consumed_and_resumes_on_another_world_size(backend):
    def loader_of(**layout):
        return cl.make_loader(two_groups(), 8, None, AUGMENT, backend, **{"workers": 0} | layout)

    unbroken = loader_of()
    _, second, third = (list(unbroken) for _ in range(3))
    with loader_of(num_replicas=2, rank=0, workers=2) as stopped:
        stopped.set_epoch(1)
        states = [json.dumps(stopped.state_dict()) for _ in stopped]
        after = json.dumps(stopped.state_dict())
    for state, rest in (states[6], second[7:]), (states[-1], []), (after, third):
        resumed = loader_of(num_replicas=3, rank=1)
        resumed.load_state_dict(json.loads(state))
        assert are_shares_of_each([b.x for b in resumed], [b.x for b in rest], 3)


def test_leaving_an_epoch_early_leaves_nothing_in_the_next(backend):
    unbroken = cl.make_loader(two_groups(), 8, transform=AUGMENT)
    _, second = list(unbroken), list(unbroken)
    with cl.make_loader(two_groups(), 8, None, AUGMENT, backend, workers=2) as loader:
        left = iter(loader)
        next(left)
        assert_same(list(loader), second)
        with pytest.raises(RuntimeError, match="one iteration at a time"):
            next(left)


def test_an_endless_loader_goes_on(backend):
    with cl.make_loader(numbered(3), 2, backend=backend, epoch_group=None, workers=0) as loader:
        assert column(list(islice(loader, 150)), "y").bincount().tolist() == [100] * 3


def test_channels_last_and_uint8_change_the_form_only(backend):
    options = {"backend": backend, "workers": 0}
    expected = epoch(two_groups(), **options)
    last = epoch(two_groups(), channels_last=True, **options)
    assert all(batch.x.is_contiguous(memory_format=torch.channels_last) for batch in last)
    assert_same(last, expected)
    pixels = column(epoch(two_groups(), transform=v2.PILToTensor(), **options))
    assert pixels.dtype == torch.uint8
    torch.testing.assert_close(pixels / 255, column(expected))


def test_copied_samples_load_as_before_when_their_sources_are_gone(backend, tmp_path, cache):
    arrays, own = cl.data.from_arrays(noise(3), range(3)), [(image, 5, 1) for image in noise(2)]
    images = cl.data.concat([photo_folder(tmp_path / "photos", 3), arrays, own])
    images.resolve_labels()
    options = {"transform": PHOTO_AUGMENT, "backend": backend, "workers": 1}
    expected, stores = epoch(images, **options), OpenStores(LoaderOptions(), 1, 2**30)
    copies = stores.copy(
        cl.data.concat([stores.copy(images.subset([0, 1])), images.subset(slice(2, 8))])
    )
    shutil.rmtree(tmp_path / "photos"), shutil.rmtree(cache)
    assert_same(epoch(copies, **options), expected)


def test_a_bad_file_is_named(backend, tmp_path):
    images = folder_of(tmp_path, noise(4))
    (tmp_path / "things" / "0002.png").write_bytes(b"")
    with pytest.raises(cl.InputError, match=r"^\S+0002\.png cannot be read.*empty"):
        epoch(images, backend=backend, workers=1)


def test_images_of_different_sizes_ask_for_a_resize(backend, tmp_path):
    with pytest.raises(cl.InputError, match=r"cannot share a batch.*Resize"):
        epoch(photo_folder(tmp_path, 2), backend=backend, workers=1)


def test_a_dropped_loader_frees_its_data_and_leaves_nothing_running(backend):
    def use():
        images = numbered(50, side=64)
        next(iter(cl.make_loader(images, 25, backend=backend, workers=2)))
        return weakref.ref(images.sources[0])

    def running():
        threads = [t for t in threading.enumerate() if t.name.startswith("cltoolkit-loader")]
        return {*psutil.Process(os.getpid()).children(), *threads}

    before, source = running(), use()
    gc.collect()
    for thread in running() - before:
        thread.join(10)
    assert source() is None
    assert running() <= before


@pytest.mark.parametrize("split", ["by_class", "by_task"])
def test_groups_by_class_or_task_balance_the_batches(split):
    labels = np.repeat(np.arange(12), np.arange(1, 13))
    images = numbered(len(labels)).relabel(labels, task=labels)
    loader = cl.make_loader(getattr(images, split)(), 4, epoch_group="longest")
    batches = list(loader)
    assert all(len(batch.y.unique()) == 4 for batch in batches[:-2])
    assert set(column(batches, "y").bincount().tolist()) <= {11, 12, 13}
    assert {number for batch in batches for number in shown(batch)} == set(range(len(labels)))


def test_an_empty_buffer_with_a_ratio_of_zero_is_left_out():
    (batch,) = epoch([numbered(4), numbered(4).subset([])], ratios=[1, 0])
    assert batch.global_counts == [4, 0]


def test_auto_takes_packed_and_says_so_once(caplog):
    loader = cl.make_loader(two_groups(), 8, transform=AUGMENT)
    list(loader), list(loader)
    lines = [message for message in caplog.messages if "backend" in message]
    assert lines == ["Loader backend: packed (the whole transform is fused)"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "fcv"}, "backend is 'fcv'"),
        ({"worker": 2}, "Did you mean workers"),
        ({"workers": -1}, "workers is -1"),
        ({"groups": []}, "must be a list"),
        ({"groups": noise(3)}, "ndarray is not a dataset"),
        ({"groups": "photos/"}, "str is not a dataset"),
        ({"groups": [numbered(3), []]}, "Group 1 is empty"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
        ({"backend": "packed", "collate_fn": list}, "there is a collate_fn"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(cl.InputError, match=message):
        cl.make_loader(**{"groups": numbered(3), "batch_size": 2} | arguments)
