"""An `ffcv.Loader` that can be given a new file and new indices without a new compile.

Left to itself, a Loader also waits for ever when its thread fails, overwrites the batches that it
has handed out, changes torch's thread count and uses GPU 0 from every rank. This prevents each.
"""

import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from cltoolkit.augment.kernels.byte_arrays import marked_types
from cltoolkit.base.errors import InputError
from cltoolkit.data.formats.beton_format import load_ffcv
from cltoolkit.data.store.mapping import map_file
from cltoolkit.loading.ffcv.files import BetonFile
from cltoolkit.loading.ffcv.setup import Operations
from cltoolkit.loading.ffcv.streams import SideStreams
from cltoolkit.loading.packed import THREAD_NAME, Memory

WATCHER_NAME = f"{THREAD_NAME}-watcher"
IDLE_LOADERS = 8  # kept compiled, so that a later `make_loader` with the same operations is quick


class Recipe(NamedTuple):
    """What a Loader is compiled for."""

    operations: Operations | None  # None: the decoder is `Run.decode`
    os_cache: bool
    threads: int
    recompile: bool


@dataclass
class Run:
    """One iteration of a Loader."""

    file: BetonFile
    indices: np.ndarray
    batch_size: int
    distributed: bool
    batches_ahead: int
    gpu: torch.device | None  # this rank's, where the node has any
    device: torch.device  # of the batches
    # On FFCV's thread, it takes a batch's sample numbers and the state of FFCV's memory.
    decode: Callable[[np.ndarray, tuple[np.ndarray, ...]], Any] | None = None
    on_stop: Callable[[], None] = lambda: None  # called once FFCV's thread has ended
    is_stopped: bool = False
    errors: list[BaseException] = field(default_factory=list)


_idle: deque["_Tamed"] = deque(maxlen=IDLE_LOADERS)
_choosing = threading.Lock()


def results(recipe: Recipe, run: Run) -> Generator[Any, None, None]:
    """What the image's pipeline gives for each batch, on `run.device`. Nothing overwrites it."""
    torch_threads = torch.get_num_threads()
    with _thread_counts_kept(), torch.cuda.device(run.gpu) if run.gpu else nullcontext():
        with _choosing:
            loader = _take(recipe, run)
        iterator = loader.begin(run, torch_threads)
    watcher = threading.Thread(None, _end_queue_after, WATCHER_NAME, (iterator,), daemon=True)
    watcher.start()
    # As a finalizer it also runs at exit, while FFCV's thread can still answer.
    stop = weakref.finalize(run, _stop, loader, iterator, watcher)
    try:
        due = loader.batch_count
        for (result,) in iterator:
            due -= 1
            yield result
        if run.errors:
            raise run.errors.pop()
        if due:
            raise RuntimeError("FFCV's thread has failed. It has printed its error above.")
    finally:
        stop()


def _take(recipe: Recipe, run: Run) -> "_Tamed":
    manager = run.file.memory_manager
    reader = _reader_of(run.file) if manager is None else manager.reader
    page_bytes = None if recipe.os_cache else reader.page_size  # its reader is compiled for one
    key = recipe, run.file.image_field, reader.field_names, page_bytes
    for loader in list(_idle):
        if loader.key == key:
            _idle.remove(loader)
            if manager is None:
                _attach(run.file, loader.manager_type(reader))
            return loader
    return _Tamed(key, recipe, run, reader.field_names)


def _reader_of(file: BetonFile) -> Any:
    _require_file(file)
    return load_ffcv().reader.Reader(os.fspath(file.path))


def _require_file(file: BetonFile) -> None:
    if not file.path.exists():
        raise InputError(f"{file.path} was deleted while it was in use. Start the run again.")


def _attach(file: BetonFile, manager: Any) -> None:
    if hasattr(manager, "context"):  # FFCV's own mapping would hold a descriptor for each file
        manager.context.mmap = map_file(file.path)
        manager.context.mmap.flags.writeable = False
    file.memory_manager = manager


def _end_queue_after(iterator: Any) -> None:
    """FFCV's thread can also die outside the pipeline, as on a CUDA error, and tells nobody."""
    iterator.join()
    iterator.output_queue.put(None)


def _stop(loader: "_Tamed", iterator: Any, watcher: threading.Thread) -> None:
    loader.run.is_stopped = True
    current = threading.current_thread()
    if current is iterator or current.name.startswith(THREAD_NAME):
        # The garbage collector has closed the pass from a thread that we would be waiting for.
        threading.Thread(target=_stop, args=(loader, iterator, watcher), daemon=True).start()
        return
    if watcher.is_alive() and not iterator.terminate_event.is_set():  # set at the queue's end
        deque(iterator, maxlen=0)
    watcher.join()
    iterator.close()
    loader.end()
    _idle.append(loader)


class _Tamed:
    """A Loader, with our guards in its pipeline. It also stands in for its memory manager."""

    run: Run

    def __init__(self, key: Any, recipe: Recipe, run: Run, field_names: list[str]) -> None:
        ffcv = load_ffcv()
        self.key = key
        self._recipe = recipe
        self._memory: defaultdict[str, Memory] = defaultdict(Memory)
        name = run.file.image_field
        if recipe.operations is None:
            decoder = _decoder_type()(lambda *arguments: self.run.decode(*arguments))  # type: ignore
            pipeline = ffcv.pipeline.PipelineSpec(name, decoder=decoder)
        else:
            pipeline = list(recipe.operations)  # FFCV takes the decoder out of the list
        with _compiler_off(), _explained():
            self._loader = ffcv.Loader(
                os.fspath(run.file.path),
                run.batch_size,
                num_workers=recipe.threads,
                os_cache=recipe.os_cache,
                order=ffcv.loader.OrderOption.SEQUENTIAL,
                distributed=run.distributed,
                seed=0,  # unused, but with none it would draw one from numpy's global generator
                indices=run.indices,
                pipelines=dict.fromkeys(field_names) | {name: pipeline},
                drop_last=False,
            )
        self.manager_type = type(self._loader.memory_manager)
        if run.file.memory_manager is None:
            _attach(run.file, self._loader.memory_manager)
        self._is_compiled = recipe.operations is None  # our kernels come compiled
        if self._is_compiled:
            self._guard_stages()
        else:
            graph = self._loader.graph
            graph.memory_read = ffcv.pipeline.Compiler.compile(graph.memory_read)

    def begin(self, run: Run, torch_threads: int) -> Any:
        """Point the Loader at `run`, and return its iterator."""
        ffcv = load_ffcv()
        loader = self._loader
        if not self._recipe.os_cache:  # its threads open the file again, and would fail unheard
            _require_file(run.file)
        self.run = run
        self._torch_threads = torch_threads
        has_buffers = self._recipe.operations is not None
        self._streams = SideStreams(run.gpu, run.device) if run.gpu and has_buffers else None
        loader.fname = os.fspath(run.file.path)
        loader.reader = run.file.memory_manager.reader
        loader.graph.metadata = loader.reader.metadata
        loader.memory_manager = self
        loader.indices = run.indices
        loader.batch_size = run.batch_size
        loader.batches_ahead = run.batches_ahead
        loader.distributed = run.distributed
        loader.traversal_order = ffcv.traversal_order.Sequential(loader)
        # It takes the epoch's length from here, and would cut a longer order short.
        loader.first_traversal_order = range(len(loader.traversal_order.sampler or run.indices))
        with _explained():
            if self._recipe.recompile or not self._is_compiled:
                ffcv.pipeline.Compiler.set_num_threads(self._recipe.threads)
                loader.generate_code()
                self._guard_stages()
                self._is_compiled = True
            return iter(loader)

    @property
    def batch_count(self) -> int:
        return len(self._loader)

    def end(self) -> None:
        """Let go of the file and the batches' memory."""
        self.run.on_stop()
        if self._streams is not None:
            self._streams.finish()
        del self.run
        self._loader.reader = None
        self._memory.clear()

    def schedule_epoch(self, batches: Any) -> "_WatchedContext":
        context = self.run.file.memory_manager.schedule_epoch(batches)
        return _WatchedContext(context, self._before_batch)

    def _before_batch(self, number: int) -> None:
        """Runs on FFCV's thread, before it enters a CUDA stream."""
        if self.run.is_stopped:
            raise StopIteration  # on which the thread ends its queue, and itself
        if number == 0:
            torch.set_num_threads(self._torch_threads)  # threads that start later inherit this
            if self.run.gpu is not None:
                torch.cuda.set_device(self.run.gpu)

    def _guard_stages(self) -> None:
        stages, outputs = self._loader.code
        all_stages: list[tuple[Callable[..., Any], list[Any]]] = [
            (self._before_stages, []),
            *((partial(self._in_unused_memory, stage), defined) for stage, defined in stages),
            (partial(self._after_stages, f"result_{outputs[0]}"), outputs),
        ]
        guarded = [(partial(self._guarded, stage), defined) for stage, defined in all_stages]
        self._loader.code = guarded, outputs

    def _before_stages(self, **_: Any) -> tuple[()]:
        if self._streams is not None:
            self._streams.begin_batch()
        return ()

    def _after_stages(self, output: str, **arguments: Any) -> tuple[Any]:
        result = arguments[output]
        return (result if self._streams is None else self._streams.end_batch(result),)

    def _guarded(self, stage: Callable[..., Any], **arguments: Any) -> Any:
        try:
            return stage(**arguments)
        except BaseException as error:
            self.run.errors.append(error)
            raise StopIteration from None

    def _in_unused_memory(self, stage: Callable[..., Any], **arguments: Any) -> Any:
        if self.run.gpu is None:  # beside a GPU, FFCV's buffers are pinned, and batches copied
            for name, buffer in arguments.items():
                if name.startswith("memory_") and buffer is not None:
                    arguments[name] = self._unused(name, buffer)
        return stage(**arguments)

    def _unused(self, name: str, buffer: Any) -> Any:
        """Memory like one of FFCV's buffers, to which no batch refers. That saves a copy."""
        if isinstance(buffer, tuple):
            return tuple(self._unused(f"{name}.{n}", part) for n, part in enumerate(buffer))
        block = self._memory[name].take(buffer.nbytes)
        if isinstance(buffer, torch.Tensor):
            return torch.from_numpy(block).view(buffer.dtype).reshape(buffer.shape)
        return block.view(buffer.dtype).reshape(buffer.shape)


class _WatchedContext:
    """FFCV's memory context: the one thing that its thread calls before each batch."""

    def __init__(self, context: Any, before_batch: Callable[[int], None]) -> None:
        self._context = context
        self._before_batch = before_batch

    def start_batch(self, number: int) -> None:
        self._before_batch(number)
        self._context.start_batch(number)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


@cache
def _decoder_type() -> Any:
    class KeyedDecoder(load_ffcv().pipeline.operation.Operation):  # type: ignore[misc]
        """The operation that runs our kernels."""

        def __init__(self, decode: Callable[..., Any]) -> None:
            super().__init__()
            self._decode = decode

        def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, None]:
            return previous_state, None

        def generate_code(self) -> Callable[..., Any]:
            return lambda indices, memory, metadata, storage: self._decode(indices, storage)

    return KeyedDecoder


@contextmanager
def _compiler_off() -> Iterator[None]:
    """Make a Loader with no compiled code, so that we can undo its mark on numba's byte arrays."""
    compiler = load_ffcv().pipeline.Compiler
    was_enabled = compiler.is_enabled
    marked_before = marked_types()
    compiler.set_enabled(False)
    try:
        yield
    finally:
        compiler.set_enabled(was_enabled)
        for each in marked_types():
            each.mutable = not any(each is earlier for earlier in marked_before)


@contextmanager
def _explained() -> Iterator[None]:
    """FFCV checks the operations against each other and the file with these exceptions."""
    try:
        yield
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(
            f"FFCV refuses the pipeline: {' '.join(str(error).split())} It takes a decoder that "
            "suits the images, operations on arrays, ToTensor(), and operations on tensors."
        ) from error


@contextmanager
def _thread_counts_kept() -> Iterator[None]:
    torch_threads = torch.get_num_threads()
    numba_threads = numba.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(torch_threads)
        numba.set_num_threads(numba_threads)
