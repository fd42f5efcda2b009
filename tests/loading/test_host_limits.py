"""Workers and threads follow what the node grants."""

import os
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import cltoolkit as cl
from cltoolkit import distributed
from cltoolkit.base.options import LoaderOptions
from cltoolkit.data.formats.folders import from_files
from cltoolkit.loading import node
from cltoolkit.loading.tuning import tune
from tests.data.own_disks import mount_disk, with_own_mounts
from tests.loading.samples import column, epoch, noise, numbered

CPU, GPU = torch.device("cpu"), torch.device("cuda")
TORCHRUN = {"TORCHELASTIC_RUN_ID": "run", "LOCAL_WORLD_SIZE": "2"}
V2 = {"proc/self/cgroup": "0::/job/step\n"}
V1 = {"proc/self/cgroup": "5:memory:/job\n4:cpu,cpuacct:/job\n1:name=systemd:/\n"}


@pytest.fixture
def inspect(tmp_path, monkeypatch):
    """Read a node with 96 visible cores, whose /proc and /sys hold `files`."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def inspect(files, environment):
        for name, text in files.items():
            path = tmp_path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return node.inspect(tmp_path, environment)

    return inspect


def v1_quota(quota):
    folder = "cpu,cpuacct/job"
    return V1 | {
        f"{folder}/cpu.cfs_quota_us": f"{quota}\n",
        f"{folder}/cpu.cfs_period_us": "1000\n",
    }


@pytest.mark.parametrize(
    ("files", "environment", "cpus"),
    [
        ({}, {"LOCAL_WORLD_SIZE": "8"}, 12),
        (V2 | {"job/step/cpu.max": "400000 100000\n"}, TORCHRUN, 2),
        (V2 | {"job/step/cpu.max": "max 100000\n", "job/cpu.max": "600000 100000\n"}, TORCHRUN, 3),
        (V2 | {"cpu.max": "50000 100000\n"}, TORCHRUN, 1),
        (v1_quota(4000), TORCHRUN, 2),
        (v1_quota(-1), {"LOCAL_WORLD_SIZE": "4"}, 24),
        ({}, {"SLURM_CPUS_PER_TASK": "6", "LOCAL_WORLD_SIZE": "2"}, 6),
        ({}, {"SLURM_CPUS_PER_TASK": "6"} | TORCHRUN, 3),
        ({}, {"SLURM_CPUS_ON_NODE": "8", "LOCAL_WORLD_SIZE": "2"}, 4),
        ({}, {"SLURM_CPUS_ON_NODE": "8"} | TORCHRUN, 4),
    ],
)
def test_each_rank_takes_its_share_of_the_tightest_limit(inspect, files, environment, cpus):
    tuning = tune(inspect(files, environment), LoaderOptions(), CPU)
    assert (tuning.workers, tuning.torch_threads, tuning.pin_memory) == (cpus, cpus, False)


def test_a_real_affinity_mask_sets_the_live_workers():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        batches = epoch(numbered(8), 1, transform=lambda _: torch.tensor(os.getpid()))
    finally:
        os.sched_setaffinity(0, allowed)
    assert len(set(column(batches).tolist()) - {os.getpid()}) == 1


def test_beside_a_gpu_one_cpu_is_kept_and_memory_is_pinned(inspect):
    tuning = tune(inspect({}, {"SLURM_CPUS_PER_TASK": "6"}), LoaderOptions(), GPU)
    assert (tuning.workers, tuning.torch_threads) == (5, 1)
    assert tuning.pin_memory and tuning.persistent_workers


def test_explicit_settings_win(inspect):
    settings = {"workers": 50, "prefetch": 7, "torch_threads": 3}
    settings |= {"pin_memory": False, "persistent_workers": False}
    tuning = tune(inspect({}, {"SLURM_CPUS_PER_TASK": "2"}), LoaderOptions(**settings), GPU)
    assert {name: getattr(tuning.for_processes(10**6), name) for name in settings} == settings


@pytest.mark.parametrize(
    ("files", "environment"),
    [
        (V2 | {"job/memory.max": f"{2**31}\n", "job/step/memory.max": "max\n"}, {}),
        (V1 | {"memory/job/memory.limit_in_bytes": f"{2**31}\n"}, {}),
        ({}, {"SLURM_MEM_PER_NODE": "2048"}),
    ],
)
def test_a_memory_limit_caps_the_worker_processes(inspect, files, environment):
    assert tune(inspect(files, environment), LoaderOptions(), CPU).for_processes(10**6).workers == 3


def test_local_ranks_divide_the_shared_memory(inspect):
    found = replace(inspect({}, TORCHRUN), shared_memory=64 * 10**6)
    assert tune(found, LoaderOptions(), CPU).for_processes(4 * 10**6).workers == 3


def stack_in_a_dict(samples):
    return {"images": torch.stack([x for x, _ in samples])}, torch.zeros(len(samples))


@pytest.mark.parametrize("collate_fn", [None, stack_in_a_dict], ids=["tensor", "dict"])
def test_64_mb_of_shared_memory_gives_fewer_workers_or_the_size_needed(caplog, collate_fn):
    images = cl.data.from_arrays(noise(1, 224, 224), [0]).subset([0] * 200)
    options = {"batch_size": 40, "backend": "torch", "collate_fn": collate_fn}  # 24 MB a batch
    epoch(images.subset([0]), workers=0, **options)

    def test():
        mount_disk("/dev/shm", 64)
        assert sum(map(len, epoch(images, **options))) == 200
        assert "Using 0 workers" in caplog.text
        with pytest.raises(cl.InputError, match=r"need 145 MB of shared memory.*67 MB free"):
            epoch(images, workers=2, **options)

    with_own_mounts(test)


@pytest.mark.parametrize("collate_fn", [None, stack_in_a_dict], ids=["tensor", "dict"])
def test_shared_memory_that_runs_out_later_is_an_error_not_a_hang(collate_fn):
    growing = [(torch.zeros(size), 0) for size in (1, 10**6)]

    def test():
        mount_disk("/dev/shm", 2)
        with pytest.raises(cl.InputError, match=r"does not fit in shared memory.*shm-size"):
            epoch(growing, 1, workers=1, collate_fn=collate_fn)

    with_own_mounts(test)


def test_workers_copy_nothing_of_a_million_paths(tmp_path):
    Image.fromarray(noise(1)[0]).save(tmp_path / "a_typical_name_of_an_image.png")

    def private_bytes(size):
        names = ["a_typical_name_of_an_image.png"] * size
        images = from_files(tmp_path, names, np.zeros(size, np.int64))
        del names
        before = psutil.Process().children()
        with cl.make_loader(images, 64, backend="torch", workers=4, epoch_group=None) as loader:
            batches = iter(loader)
            for _ in range(16):
                next(batches)
            workers = [child for child in psutil.Process().children() if child not in before]
            assert len(workers) == 4
            return max(worker.memory_full_info().uss for worker in workers)

    assert private_bytes(10**6) - private_bytes(1000) < 8 * 10**6


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (4, 3)])
def test_local_rank_3_takes_the_gpu_that_its_task_sees(monkeypatch, visible, index):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert distributed.pick_device() == torch.device("cuda", index)
