"""Joining a group. There is no GPU here, so stand-ins answer for torch.cuda where one is needed."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

import cltoolkit as cl
from cltoolkit import distributed
from cltoolkit.augment.kernels import geometry, render
from cltoolkit.base import console, ranks
from cltoolkit.launchers.processes import on_ranks
from cltoolkit.launchers.torchrun import run_ranks
from cltoolkit.memory import slots
from tests import toys
from tests.srun_variables import become, task


@pytest.fixture
def granted(monkeypatch):
    """A job with two GPUs, of which torch finds none."""
    become({"SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "0,1"}, monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(console, "_said", set())


def test_a_job_that_cannot_use_its_gpus_fails_unless_it_asks_for_the_cpu(granted, monkeypatch):
    with pytest.raises(cl.InputError, match=r"granted 2 GPUs.*CUDA 13\.0.*nvidia-smi.*\"cpu\""):
        distributed.start()
    assert distributed.start("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert distributed.start().type == "cpu"


def test_outside_slurm_gpus_that_cannot_be_used_cost_a_warning(granted, monkeypatch, caplog):
    monkeypatch.delenv("SLURM_GPUS_ON_NODE")
    assert distributed.start().type == "cpu"
    assert "runs on the CPU" in caplog.text and "CUDA 13.0" in caplog.text


def test_a_gpu_that_torch_has_no_code_for_is_named(granted, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nAdvice on debugging")

    monkeypatch.setattr(distributed, "pick_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "ones", refuse)
    with pytest.raises(cl.InputError, match=r"no kernel image is available\).*CUDA 13\.0"):
        distributed.start()


@pytest.mark.parametrize(
    ("indexes", "backend", "cause"),
    [
        ([0, 1], "nccl", None),
        ([None, None], "gloo", None),
        ([0, 0], "gloo", "2 ranks share 1"),
        ([0, None], "gloo", "rank 1 has no GPU"),
    ],
)
def test_a_fall_back_from_nccl_is_announced(indexes, backend, cause, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda d: SimpleNamespace(uuid=d))
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)

    def choose(rank):
        device = torch.device("cpu" if indexes[rank] is None else f"cuda:{indexes[rank]}")
        return distributed._backend(device, store, rank, 2)

    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(choose, [0, 1])) == [backend] * 2
    assert cause in caplog.text if cause else not caplog.text


def test_each_task_of_srun_takes_its_own_gpu(monkeypatch):
    become(task(1), monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert distributed.pick_device() == torch.device("cuda", 1)


def test_a_task_of_srun_with_no_group_is_told_how_to_get_one(monkeypatch):
    become(task(1), monkeypatch)
    with pytest.raises(cl.InputError, match=r"cltoolkit\.distributed\.start\(\)"):
        distributed.require_group()
    with pytest.raises(cl.InputError, match="Leave out --nproc"):
        run_ranks(2, ["train"])
    monkeypatch.setenv("WORLD_SIZE", "1")
    distributed.require_group()


def test_a_port_that_is_taken_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        variables = task(0) | {"MASTER_PORT": str(taken.getsockname()[1])}
        become(variables | ranks.torchrun_variables(ranks.place(variables), variables), monkeypatch)
        with pytest.raises(cl.InputError, match="Set MASTER_PORT"):
            distributed.start("cpu")


def test_one_tasks_unusable_gpu_stops_all_tasks_with_its_message(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")

    def start():
        rank = int(os.environ.pop("RANK"))
        del os.environ["WORLD_SIZE"]
        dist.destroy_process_group()
        os.environ.update(task(rank, GPUS_ON_NODE=3 * rank))
        with pytest.raises(cl.InputError) as refusal:
            distributed.start()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # to leave
        return str(refusal.value)

    first, second = on_ranks(2, start)
    assert first == second and "granted 3 GPUs" in first


def test_the_first_node_holds_the_store_also_where_rank_0_is_on_another(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MASTER_PORT", str(port))

    def listens():
        rank = int(os.environ.pop("RANK"))
        del os.environ["WORLD_SIZE"]
        dist.destroy_process_group()
        os.environ.update(task(rank, NODEID=1 - rank, LOCALID=0, STEP_TASKS_PER_NODE="1(x2)"))
        distributed.start("cpu")
        sockets = psutil.Process().net_connections()
        return any(each.status == "LISTEN" and each.laddr.port == port for each in sockets)

    assert on_ranks(2, listens) == [False, True]


@pytest.mark.parametrize(
    ("error", "leaves"),
    [(None, True), (cl.Interrupted(15, 1), True), (SystemExit(1), False), (KeyError(), False)],
)
def test_a_rank_that_fails_alone_does_not_wait_for_the_others_at_exit(error, leaves, monkeypatch):
    calls = []
    monkeypatch.setattr(distributed, "stop", lambda: calls.append("stop"))
    monkeypatch.setattr(distributed, "_is_out_of_step", False)
    monkeypatch.delattr("sys.last_value", raising=False)
    try:
        with distributed.in_step():
            if error is not None:
                raise error
    except BaseException as caught:
        assert caught is error
    distributed._leave_at_exit()
    assert calls == ["stop"] * leaves


def test_forked_ranks_start_with_the_kernels_that_training_calls():
    def train():
        kernels = render.render_plain, geometry.place, slots._offer
        before = [list(kernel.signatures) for kernel in kernels]
        toys.weights(toys.trainer())
        return before, [list(kernel.signatures) for kernel in kernels]

    ((before, after),) = on_ranks(1, train)
    assert all(before) and after == before
