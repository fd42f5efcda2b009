"""The process group, this rank's device, and the few collectives that we use.

Every function also works in a single process with no group. Tensors on the CPU travel over gloo
even when the group is NCCL, so control messages never wait for a GPU.
"""

import atexit
import io
import json
import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from cltoolkit.base import heartbeat, ranks, stopping
from cltoolkit.base.console import log, say, warn_once
from cltoolkit.base.errors import InputError, Interrupted

__all__ = ["start"]

# Ranks may wait this long while one of them downloads or packs. The watchdog finds real hangs.
TIMEOUT = timedelta(hours=12)
_MEETING_TIMEOUT = timedelta(minutes=30)
_LATE_SECONDS = 120  # after which a rank says whom it waits for
_GLOO_SECONDS = 0.1  # its threads need microseconds, once the kernel has scheduled them
_PIECE_BYTES = 2**24
_POLL_SECONDS = 2e-4

Value = TypeVar("Value")

_host_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_turns: Counter[str] = Counter()
_is_out_of_step = False  # whether this rank has left work that the others may still be in


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def has_peers() -> bool:
    """Whether collectives and DDP are needed."""
    return world_size() > 1


def local_rank() -> int:
    return ranks.place().local_rank or 0


def local_world_size() -> int:
    return ranks.place().local_world_size


def require_group() -> None:
    """Refuse to go on as a lone process, where a launcher has started this one among several."""
    place = ranks.place()
    if has_peers() or place.world_size == 1:
        return
    remedy = "Call torch.distributed.init_process_group() first, or pass num_replicas and rank."
    if place.is_from_srun:
        remedy = (
            "Call cltoolkit.distributed.start() first, which joins srun's tasks, or pass "
            "num_replicas and rank. If each task is a run of its own, set WORLD_SIZE=1."
        )
    raise InputError(
        "This process is one of several ranks, but has no process group, so each would load "
        f"every sample. {remedy}"
    )


def device_index(local_rank: int, visible_gpus: int) -> int:
    """A task that sees one GPU takes it; one that sees the node's takes its own."""
    return local_rank % visible_gpus


def pick_device(kind: str = "auto") -> torch.device:
    """This rank's device. `kind` is "cpu", "cuda", or "auto" for a GPU where there is one."""
    if kind == "cuda" and not torch.cuda.is_available():
        raise InputError(f'train.device is "cuda", but torch finds no GPU. {_gpu_remedy()}')
    if kind == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if ranks.place().local_rank is None:  # the user has chosen, if anyone has
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", device_index(local_rank(), torch.cuda.device_count()))


def start(kind: str = "auto") -> torch.device:
    """Join the group of ranks that torchrun or srun has started, if there is one.

    `Trainer` calls this itself. In a loop of your own, call it on every rank before you make a
    loader. A process group that exists already is left as it is.

    Args:
        kind: "cpu", "cuda", or "auto" for a GPU where there is one.

    Returns:
        This rank's device. A GPU has been made the current one.
    """
    device = pick_device(kind)
    problem = None if kind == "cpu" else _gpu_problem(device)
    place = ranks.place()
    if dist.is_initialized() or place.is_rank:
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)
    if dist.is_initialized() or not place.is_rank:
        if problem:
            raise InputError(problem)
        return device
    store = _unused_part(_meet(place), place.rank, place.world_size)
    _raise_on_all(problem, store, place)
    backend = _backend(device, store, place.rank, place.world_size)
    with _connecting():
        dist.init_process_group(backend, None, TIMEOUT, place.world_size, place.rank, store)
    atexit.register(_leave_at_exit)
    return device


def _gpu_problem(device: torch.device) -> str | None:
    """Make `device` the current one. Returns why the job's GPUs cannot be used, if they cannot."""
    host = socket.gethostname()
    if device.type == "cuda":
        try:
            torch.cuda.set_device(device)
            torch.ones(1, device=device).item()  # torch also counts GPUs that it has no code for
        except RuntimeError as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            return f"torch cannot use the GPU {device} on {host} ({cause}). {_gpu_remedy()}"
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # The user has hidden them, or they are the test cluster's.
    if visible in ("", "-1") or os.environ.get("CLTOOLKIT_PRETEND_GPUS"):
        return None
    if granted := int(os.environ.get("SLURM_GPUS_ON_NODE", 0)):
        gpus = f"{granted} GPU{'s' * (granted > 1)}"
        return f"SLURM granted {gpus} on {host}, but torch finds none. {_gpu_remedy()}"
    if visible is not None and visible != "NoDevFiles":  # SLURM's word for none
        warn_once(
            f"CUDA_VISIBLE_DEVICES is {visible}, but torch finds no GPU, so this runs on the CPU. "
            f"{_gpu_remedy()}"
        )
    return None


def _gpu_remedy() -> str:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return (
        f"torch {torch.__version__} is built {build}. Install a build that supports this GPU, for "
        "a CUDA version no newer than the one that nvidia-smi shows on this machine. To train on "
        'the CPU, set train.device to "cpu".'
    )


def _meet(place: ranks.Place) -> dist.Store:
    """The store in which the ranks find each other."""
    if place.is_from_srun:
        os.environ.update(ranks.torchrun_variables(place))
        say(f"srun's {place.world_size} tasks form one group. For a run each, set WORLD_SIZE=1.")
    address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    late = threading.Timer(
        _LATE_SECONDS,
        log.warning,
        [
            f"Rank {place.rank} of {place.world_size} still waits for the others at {address}. All "
            "must run this program, and reach that address. MASTER_ADDR sets another."
        ],
    )
    late.start()
    try:
        store = _store_of_tasks(place) if place.is_from_srun else _store_of_launcher()
    except dist.DistNetworkError as error:
        if "EADDRINUSE" not in str(error):
            raise
        raise InputError(
            f"The ranks cannot meet at {address}, since that port is taken. Set MASTER_PORT to "
            "another, which no other job or step on that node uses."
        ) from None
    finally:
        late.cancel()
    return store


def _store_of_launcher() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=_MEETING_TIMEOUT))
    return store


def _store_of_tasks(place: ranks.Place) -> dist.Store:
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(
        host, port, place.world_size, place.holds_store, _MEETING_TIMEOUT, multi_tenant=True
    )
    # Two steps that were given one port must not take each other's ranks.
    return dist.PrefixStore(f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}", store)


def _unused_part(store: dist.Store, own_rank: int, size: int) -> dist.Store:
    """A part of `store` that is this attempt's alone. Rank 0 names it, and tells the others.

    torchrun keeps its store across restarts, with the dead workers' addresses in it, and each node
    counts restarts for itself.
    """
    own = uuid.uuid4().hex
    if own_rank > 0:
        store.set(f"cltoolkit/asks/{own_rank}", own)
        part = dist.PrefixStore(store.get(f"cltoolkit/answer/{own}").decode(), store)
        part.set(f"joined/{own_rank}", "")
        return part
    part = dist.PrefixStore(own, store)
    waiting = list(range(1, size))
    while waiting := [other for other in waiting if not part.check([f"joined/{other}"])]:
        # A dead worker's question may still stand there, so answer until each has joined.
        for asker in store.multi_get([f"cltoolkit/asks/{other}" for other in waiting]):
            store.set(f"cltoolkit/answer/{asker.decode()}", own)
        time.sleep(0.02)
    return part


def _exchange(name: str, text: str, store: dist.Store, own_rank: int, size: int) -> list[str]:
    """Every rank's `text`, before there is a group."""
    store.set(f"{name}/{own_rank}", text)
    return [value.decode() for value in store.multi_get([f"{name}/{n}" for n in range(size)])]


def _raise_on_all(problem: str | None, store: dist.Store, place: ranks.Place) -> None:
    """If one rank failed alone, srun would leave the others waiting for it."""
    problems = _exchange("problem", problem or "", store, place.rank, place.world_size)
    if not any(problems):
        return
    store.set(f"told/{place.rank}", "")
    if place.holds_store:  # the store may end with it
        store.wait([f"told/{other}" for other in range(place.world_size)])
    raise InputError(next(filter(None, problems)))


def _backend(device: torch.device, store: dist.Store, own_rank: int, size: int) -> str:
    """NCCL if each rank has a GPU of its own. It refuses two ranks on one GPU; gloo does not."""
    card = "cpu"
    if device.type == "cuda":
        # NCCL takes ranks whose NCCL_HOSTID differs to be on different hosts.
        card = f"{torch.cuda.get_device_properties(device).uuid} {os.getenv('NCCL_HOSTID', '')}"
    cards = _exchange("card", card, store, own_rank, size)
    if set(cards) == {"cpu"}:
        return "gloo"
    if "cpu" in cards:
        cause = f"rank {cards.index('cpu')} has no GPU. Give each rank one"
    elif len(set(cards)) < size:
        cause = f"{size} ranks share {len(set(cards))} of them. Start one rank for each GPU"
    elif not dist.is_nccl_available():
        cause = "this build of torch has no NCCL. Install one that has"
    else:
        return "nccl"
    say(f"The GPUs talk over gloo, which is slower than NCCL, since {cause}.", logging.WARNING)
    return "gloo"


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "connectFullMesh" not in str(error):
            raise
        raise InputError(
            f"The ranks cannot reach each other over gloo ({error}). It uses the address of each "
            "host's name: set GLOO_SOCKET_IFNAME to the network that the nodes share, such as ib0."
        ) from None


@contextmanager
def in_step() -> Iterator[None]:
    """Wrap work that all ranks do together. A rank on which it raises exits without the others."""
    global _is_out_of_step
    _is_out_of_step = True
    try:
        yield
    except Interrupted:  # which all ranks have agreed on
        _is_out_of_step = False
        raise
    _is_out_of_step = False


def _let_gloo_finish() -> None:
    """gloo's threads take the GIL to free their last tensors, which aborts an exiting Python.

    They cannot be joined: torch's own modules keep a destroyed group, and so its threads, alive.
    """
    time.sleep(_GLOO_SECONDS)


def _leave_at_exit() -> None:
    # After a crash, NCCL would wait here for ranks that are still training. An error that was
    # caught, or a call of sys.exit, sets no last_value.
    if not _is_out_of_step and not hasattr(sys, "last_value"):
        stop()


def stop() -> None:
    """Leave the process group."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _host_group() -> Any:
    if "gloo" in dist.get_backend():
        return None
    world = dist.group.WORLD
    if world not in _host_groups:
        with _connecting():
            _host_groups[world] = dist.new_group(backend="gloo", timeout=TIMEOUT)
    return _host_groups[world]


def all_reduce_sum(tensor: torch.Tensor) -> torch.Tensor:
    """Sum `tensor` over ranks, in place."""
    if has_peers():
        dist.all_reduce(tensor, group=None if tensor.is_cuda else _host_group())
    return tensor


def broadcast(tensors: Iterable[torch.Tensor]) -> None:
    """Overwrite `tensors` with rank 0's."""
    for tensor in tensors if has_peers() else ():
        shared = tensor.detach().contiguous()
        dist.broadcast(shared, 0, group=None if tensor.is_cuda else _host_group())
        tensor.detach().copy_(shared)


def broadcast_bytes(data: bytes, size: int) -> bytes:
    """Rank 0's `data`, of `size` bytes. It travels in pieces, so no rank holds it twice."""
    if not has_peers():
        return data
    received = io.BytesIO()
    for start in range(0, size, _PIECE_BYTES):
        length = min(_PIECE_BYTES, size - start)
        piece = bytearray(data[start : start + length] if rank() == 0 else length)
        dist.broadcast(torch.frombuffer(piece, dtype=torch.uint8), 0, group=_host_group())
        if rank() > 0:
            received.write(piece)
        heartbeat.beat()
    return data if rank() == 0 else received.getvalue()


def all_reduce_max_async(values: list[int], interruptible: bool = False) -> Callable[[], list[int]]:
    """Begin taking the maximum over ranks of each value. Call the result to wait for them.

    With `interruptible`, Python's signal handlers run during that wait.
    """
    if not has_peers():
        return lambda: values
    tensor = torch.tensor(values)
    work = dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_host_group(), async_op=True)

    def finish() -> list[int]:
        while interruptible and not work.is_completed():
            time.sleep(_POLL_SECONDS)
        work.wait()
        return tensor.tolist()

    return finish


def all_reduce_max(values: list[int]) -> list[int]:
    """Return the maximum over ranks of each value."""
    return all_reduce_max_async(values)()


def gather(value: Value) -> list[Value]:
    """Every rank's `value`, on every rank."""
    values = [value] * world_size()
    if has_peers():
        dist.all_gather_object(values, value, group=_host_group())
    return values


def gather_on_rank0(value: Value) -> list[Value]:
    """Every rank's `value` on rank 0, and an empty list elsewhere."""
    values = [value] * world_size() if rank() == 0 else []
    if has_peers():
        dist.gather_object(value, values or None, dst=0, group=_host_group())
    return values


def run_on_rank0(work: Callable[[], Value]) -> Value:
    """Run `work` on rank 0. All ranks get its result, or raise its InputError."""
    if not has_peers():
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome = [work(), None]
        except InputError as error:
            outcome = [None, error]
    dist.broadcast_object_list(outcome, src=0, group=_host_group())
    result, problem = outcome
    if problem is not None:
        raise problem
    return result


def group_store() -> dist.Store:
    """The process group's own, in which ranks can leave each other notes without a collective."""
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()


def once(name: str, work: Callable[[], Value]) -> Value:
    """Let the first rank to arrive run `work`, and give its JSON result to those that follow.

    This is no collective: a rank may call it alone, and those that wait have no time limit.
    """
    if not has_peers():
        return work()
    _turns[name] += 1
    key = f"once/{name}/{_turns[name]}"
    store = group_store()
    if store.add(f"{key}/callers", 1) == 1:
        try:
            result = work()
        except Exception as error:
            store.set(key, json.dumps({"error": str(error)}))
            raise
        except stopping.StopRequested:
            store.set(key, json.dumps({}))
            raise
        store.set(key, json.dumps({"result": result}))
        return result
    while not store.check([key]):
        stopping.check()
        time.sleep(0.02)
    outcome = json.loads(store.get(key))
    if "error" in outcome:
        raise InputError(outcome["error"])
    return outcome["result"] if outcome else work()  # a signal has stopped the first rank


def all_reduce_mean(
    tensors: list[torch.Tensor], add_up: Callable[[torch.Tensor], torch.Tensor] = all_reduce_sum
) -> list[torch.Tensor]:
    """Return each tensor's mean over ranks, from one call of `add_up`."""
    if not tensors or not has_peers():
        return tensors
    flat = add_up(torch.cat([tensor.flatten() for tensor in tensors]))
    flat /= world_size()
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def all_gather_numbers(numbers: tuple[float, ...]) -> list[list[float]]:
    """Every rank's `numbers`, on every rank. It is far cheaper than `gather`."""
    table = torch.zeros(world_size(), len(numbers), dtype=torch.float64)
    table[rank()] = torch.tensor(numbers, dtype=torch.float64)
    return all_reduce_sum(table).tolist()
