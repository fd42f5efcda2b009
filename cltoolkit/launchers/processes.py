"""Runs a function on several real ranks of this machine, quickly enough for tests."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle

Value = TypeVar("Value")

_SLOW_TO_IMPORT = ("timm", "peft", "pytest")


class RankDiedError(RuntimeError):
    """A rank's process ended with no result."""


def on_ranks(count: int, function: Callable[[], Value], timeout: float = 240) -> list[Value]:
    """Each rank's result of `function()`, in a gloo group. The first rank to fail ends them all."""
    context = multiprocessing.get_context("forkserver")
    in_use = [library for library in _SLOW_TO_IMPORT if library in sys.modules]
    context.set_forkserver_preload([*in_use, "cltoolkit.launchers.preloaded"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "function").write_bytes(cloudpickle.dumps(function))
        shared = count, folder, dict(os.environ)
        processes = [context.Process(target=_main, args=(n, *shared)) for n in range(count)]
        results: dict[int, Value] = {}
        try:
            with _main_module_hidden():
                for process in processes:
                    process.start()
            deadline = time.monotonic() + timeout
            while running := {p.sentinel: n for n, p in enumerate(processes) if n not in results}:
                ended: Any = wait(list(running), deadline - time.monotonic())
                if not ended:
                    raise TimeoutError(f"Ranks {list(running.values())} ran past {timeout} s.")
                for rank in map(running.__getitem__, ended):
                    results[rank] = _result(rank, processes[rank], folder)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
    return [results[rank] for rank in range(count)]


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Keep new processes from running the user's script again. They get `function` by value."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _result(rank: int, process: Any, folder: Path) -> Any:
    process.join()
    if not (folder / str(rank)).exists():
        raise RankDiedError(f"Rank {rank} ended with status {process.exitcode}.")
    result, error = cloudpickle.loads((folder / str(rank)).read_bytes())
    if error is not None:
        raise error
    return result


def _main(rank: int, count: int, folder: Path, environment: dict[str, str]) -> None:
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(count))
    # A fork server's children would start their own children from it, and not by forking.
    multiprocessing.set_start_method(None, force=True)
    dist.init_process_group("gloo", (folder / "group").as_uri(), rank=rank, world_size=count)
    outcome: tuple[Any, BaseException | None]
    try:
        outcome = cloudpickle.loads((folder / "function").read_bytes())(), None
        dist.barrier()
        dist.destroy_process_group()
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        outcome = None, error
    (folder / str(rank)).write_bytes(cloudpickle.dumps(outcome))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # a failed rank must not wait for the others
