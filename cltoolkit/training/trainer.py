"""`Trainer`: checks its arguments, sets up this rank, and trains or uses a run."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from cltoolkit import distributed
from cltoolkit.base import files, releases
from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError, Interrupted, whole_number
from cltoolkit.base.options import (
    CheckpointOptions,
    EvalOptions,
    LoaderOptions,
    Section,
    TrainOptions,
    WandbOptions,
    parse,
)
from cltoolkit.base.stopping import StopRequested
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.checkpointing import owners, single
from cltoolkit.checkpointing.rewind import Rewind
from cltoolkit.data.user_code.seeding import seeded
from cltoolkit.objectives import Classification, Objective
from cltoolkit.objectives.scores import all_metrics
from cltoolkit.parallel import replicated, traps
from cltoolkit.recording import preemption, watchdog
from cltoolkit.recording.journal import Journal, Logger
from cltoolkit.recording.settings import Settings
from cltoolkit.recording.wandb_logging import require_wandb
from cltoolkit.strategies.base import Callback, Strategy, members, overrides
from cltoolkit.strategies.baselines import Joint
from cltoolkit.strategies.hook_check import check_hooks
from cltoolkit.training import identity, resuming, saving
from cltoolkit.training.explained import errors_explained
from cltoolkit.training.learner import shard
from cltoolkit.training.loop import Loop
from cltoolkit.training.position import Stop
from cltoolkit.training.pretrained import with_models_transform
from cltoolkit.training.results import Results
from cltoolkit.training.run import Run, engine_for
from cltoolkit.training.setup import Setup
from cltoolkit.training.targets import with_targets
from cltoolkit.training.torch_settings import torch_settings

Table = Mapping[str, Any] | None


class Trainer:
    """Trains `model` on a benchmark, in one process or on every rank of a torchrun or SLURM job.

    Args:
        model: Maps inputs to logits, or to a dict or object that has `logits`. If its `forward`
            has a `task` argument, it gets task labels.
        optimizer: Any torch optimizer of the model's parameters. It follows a head that grows.
        strategy: The continual-learning method, such as `strategies.Replay(200)`. It holds what it
            has learnt, so each run needs a new one.
        batch_size: The new samples of a step, over all ranks. Replayed samples come on top.
        epochs: The passes over each experience's training data.
        seed: Decides the batches, augmentation, the buffer and dropout. Seed the model yourself.
        output: The run folder. If it holds this run's checkpoints, training goes on from them.
            With None nothing is saved.
        objective: The loss and the score: `objectives.Classification()` by default.
        callbacks: `strategies.Callback` objects, whose hooks are called after the strategy's.
        metrics: By name, functions of (outputs, rows) that give a value for each test row.
        scheduler: A function of (optimizer, steps) that makes a torch scheduler for a phase. It is
            stepped after each step, or after each epoch if that argument is called `epochs`.
        collate_fn: Makes (x, y) from a list of samples, as a DataLoader's does, with one row for
            each and in their order. `data.Collate` is one that pads.
        drop_last: Whether to drop each epoch's short last batch. Evaluation drops nothing.
        loader: The keys of a config's `[loader]` table, such as `{"workers": 4}`.
        eval: Those of `[eval]`, such as `{"every_steps": 100}`.
        checkpoint: Those of `[checkpoint]`, such as `{"every_minutes": 5}`. It needs `output`.
        wandb: Those of `[wandb]`, such as `{"project": "mine"}`. It needs `output`.
        loggers: Functions that get each row of metrics, on rank 0.
        config: Your own settings, to record in the run folder. They must not change on a resume.
        train: Any other key of a config's `[train]` table, such as `precision` or `first`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        strategy: Strategy,
        batch_size: int = 64,
        epochs: int = 1,
        seed: int = 0,
        output: str | os.PathLike[str] | None = None,
        *,
        objective: Objective | None = None,
        callbacks: Sequence[Callback] = (),
        metrics: Table = None,
        scheduler: Callable[..., Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        loader: Table = None,
        eval: Table = None,
        checkpoint: Table = None,
        wandb: Table = None,
        loggers: Sequence[Logger] = (),
        config: Table | Section = None,
        **train: Any,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.strategy = strategy
        evaluation = parse(EvalOptions, eval, " in eval")
        objective = Classification() if objective is None else objective
        self._setup = Setup(
            model=model,
            optimizer=optimizer,
            strategy=strategy,
            callbacks=list(callbacks) if isinstance(callbacks, Sequence) else [callbacks],
            metrics=all_metrics(objective, metrics, evaluation.top_k),
            scheduler=scheduler,
            seed=whole_number("seed", seed, 0),
            train=parse(
                TrainOptions,
                {"batch_size": batch_size, "epochs": epochs, "drop_last": drop_last, **train},
            ),
            eval=evaluation,
            loader=parse(LoaderOptions, loader, " in loader"),
            objective=objective,
            collate_fn=collate_fn,
        )
        check_hooks([strategy, *self._setup.callbacks], loggers)
        self._output = None if output is None else files.expand(output)
        self._loggers = loggers
        self._checkpoint = parse(CheckpointOptions, checkpoint, " in checkpoint")
        self._wandb = parse(WandbOptions, wandb, " in wandb")
        if output is None and (checkpoint or wandb):
            raise InputError("Checkpoints and wandb need a run folder. Pass output.")
        if self._wandb.is_on:
            require_wandb()
        sections = {
            "train": self._setup.train,
            "loader": self._setup.loader,
            "eval": evaluation,
            "checkpoint": self._checkpoint,
            "wandb": self._wandb,
        }
        self._settings = Settings.of(self._setup.seed, sections, config)
        if output is not None:
            self._settings = self._settings.with_built(identity.of_setup(self._setup))
        self._has_earlier_defaults = False
        self._rewind: Rewind | None = None
        self._last: Run | None = None  # the run that the model now stands at the end of
        self._lacks_strategy = False  # that run was loaded from model.pt alone
        self._rates: list[float] | None = None  # as the last `fit` left them
        self._in_memory: bytes | None = None  # the checkpoint of a run with no folder

    def fit(self, benchmark: Benchmark, extend: bool = False) -> Results:
        """Train to the end of the stream, from the newest checkpoint in `output` if there is one.

        A finished run is loaded, and not trained again. All ranks call this together.

        Args:
            benchmark: The stream and its test sets, as from `benchmarks.class_incremental`.
            extend: Let a finished run go on through the further experiences of a stream that
                begins as its own did.

        Raises:
            Interrupted: A stop signal came, and the run has been saved. It needs `output`.
        """
        if not isinstance(benchmark, Benchmark):
            raise InputError(
                f"fit takes a benchmark, not a {type(benchmark).__name__}. Make one from datasets "
                "with cltoolkit.benchmarks.class_incremental or from_stream."
            )
        if self._output is None:
            return self._fit(benchmark, extend)
        with preemption.listening():
            results = self._fit(benchmark, extend)
            # One that came after the last step is still meant for the program, whose next run
            # would not be told again.
            if number := preemption.agreed():
                assert self._last is not None
                raise Interrupted(number, self._last.position.step)
        return results

    def _fit(self, benchmark: Benchmark, extend: bool) -> Results:
        with ExitStack() as stack:
            device = distributed.start(self._setup.train.device)
            self._take_stored_settings()
            benchmark = with_models_transform(benchmark, self.model, self._has_earlier_defaults)
            benchmark = with_targets(benchmark, self._setup)
            stack.enter_context(distributed.in_step())
            journal = Journal(self._output, self._checkpoint, self._loggers, self._is_sharded)
            settings = self._settings.with_built(identity.of_benchmark(benchmark))
            saved = journal.open(settings.extending() if extend else settings, self._wandb, stack)
            stack.enter_context(watchdog.watching(self._setup.train.stall_minutes))
            state = self._newest_state(journal, saved, device, extend)
            run = self._new_run(benchmark, journal, device, is_resumed=bool(state or saved))
            stack.enter_context(self._using(run))
            stack.callback(self._note_rates)
            stack.enter_context(_leaving_if_stopped(run))
            stops = self._resume(run, state, saved)
            is_resumed = state is not None
            del state  # or the checkpoint would take memory until the run ends
            if saved is not None or self._in_memory is not None:
                further = self._further(run, stops, extend)
                if further is None:
                    self._last = run
                    return self._loaded_results(run, saved)
                stops = further
                journal.reopen()
            return self._train(run, stops, is_resumed)

    def _take_stored_settings(self) -> None:
        """A stored run keeps its own settings, where a default has changed since it began."""
        if (output := self._output) is None:
            return
        self._has_earlier_defaults, stored = distributed.on_first(
            lambda: (releases.has_earlier_defaults(output), releases.kept_settings(output))
        )
        train = self._setup.train
        kept = {key: value for key, value in stored.items() if getattr(train, key) is None}
        if kept:
            self._setup = replace(self._setup, train=train.model_copy(update=kept))
            self._settings = self._settings.with_train(kept)

    def evaluate(self, dataset: Any) -> dict[str, float]:
        """Score the trained model on further data, as the run scored its test sets.

        Call `fit` first, which loads a finished run. All ranks call this together.

        Args:
            dataset: `data.Images`, or any dataset of (input, target) pairs. It gets the
                benchmark's evaluation transform.

        Returns:
            Each of the run's metrics by name, such as `{"accuracy": 0.93}`.
        """
        run = self._usable_run("evaluate")
        with self._using(run), seeded(0):
            run.hooks.seed("evaluation", run.position.step)
            return run.context.evaluate(dataset)

    def predict(self, dataset: Any) -> torch.Tensor:
        """The strategy's scores for each sample. For most strategies these are the logits.

        Call `fit` first, which loads a finished run. All ranks call this together.

        Args:
            dataset: As for `evaluate`.

        Returns:
            A tensor [samples, ...] in the dataset's order, on every rank's CPU.
        """
        run = self._usable_run("predict")
        with self._using(run), seeded(0):
            run.hooks.seed("evaluation", run.position.step)
            return run.context.predictions(dataset).cpu()

    def restore(self, experience: int) -> None:
        """Set the model and the strategy back, for `evaluate` and `predict`. Call `fit` first.

        Args:
            experience: The one at whose end they are to stand, counted from 0. For any but the
                last, the run must have had `checkpoint={"each_experience": True}`.
        """
        last = self._usable_run("restore")
        device = last.learner.device
        state = last.journal.after(whole_number("experience", experience, 0), device)
        run = self._new_run(last.benchmark, last.journal, device, is_resumed=True)
        with self._using(run):
            resuming.resume(run, state)
        self._note_rates()
        self._last = run

    @property
    def _is_sharded(self) -> bool:
        """On one rank there is nothing to shard."""
        return self._setup.train.parallel == "fsdp" and distributed.has_peers()

    def _newest_state(
        self, journal: Journal, saved: dict[str, Any] | None, device: torch.device, extend: bool
    ) -> dict[str, Any] | None:
        self._require_same_rates()
        if self._output is None and extend and self._last is not None:
            if self._is_sharded:
                raise InputError("A sharded run is extended from its checkpoint. Pass output.")
            self._in_memory = single.to_bytes(
                saving.capture(self._last) | {"format": single.FORMAT}
            )
        elif not extend:
            self._in_memory = None
        if self._in_memory is not None:
            return single.from_bytes(self._in_memory)

        def spares() -> list[torch.Tensor]:
            return [v for v in self.model.state_dict().values() if isinstance(v, torch.Tensor)]

        return journal.newest(device, spares) if saved is None else journal.final(device, spares)

    def _new_run(
        self,
        benchmark: Benchmark,
        journal: Journal,
        device: torch.device,
        is_resumed: bool,
    ) -> Run:
        parts = self.model, self.optimizer, self.strategy
        setup = self._setup
        if parts != (setup.model, setup.optimizer, setup.strategy):  # the user has set another
            setup = self._setup = replace(
                setup, model=self.model, optimizer=self.optimizer, strategy=self.strategy
            )
            self._rewind = None
        everyone = setup.strategy, *setup.callbacks
        shard(setup.model, setup.optimizer, setup.train, device)
        if self._rewind is None:
            self._rewind = Rewind([setup.model, setup.optimizer, *everyone])
        elif is_resumed:
            self._rewind()
        for owner in everyone:
            owners.claim(owner, is_resumed)
        self._last = None
        engine = engine_for(setup, benchmark, journal, device)
        return Run(setup, benchmark, journal, engine, device, self._has_earlier_defaults)

    def _resume(
        self, run: Run, state: dict[str, Any] | None, saved: dict[str, Any] | None
    ) -> Iterator[Stop]:
        self._lacks_strategy = state is None and saved is not None
        if state is not None:
            return resuming.resume(run, state)
        if saved is not None:
            return resuming.load_weights(run, saved, run.journal.final_weights())
        return run.stops()

    def _further(self, run: Run, stops: Iterator[Stop], extend: bool) -> Iterator[Stop] | None:
        """The experiences past the end of a finished run, or None if there are none."""
        finished = run.position.experience + 1
        following = next(stops, None)
        if following is None:
            return None
        where = f"{self._output or 'The trainer'} holds a finished run of {finished} experiences"
        if not extend:
            raise InputError(
                f"{where}, and this stream has more. To go on through them, pass extend=True "
                "(--extend on the command line). Or choose another output."
            )
        if self._lacks_strategy:
            raise InputError(
                f"{where}, but its last checkpoint is gone. Restore that to extend it."
            )
        if any(isinstance(member, Joint) for member in members(self._setup.strategy)):
            raise InputError(
                f"{where}. Joint trains once, on the whole stream, so it cannot be extended. "
                "Choose another output, or use Cumulative."
            )
        return _preceded([following], stops)

    def _loaded_results(self, run: Run, saved: dict[str, Any] | None) -> Results:
        say(f"{self._output or 'The run'} has finished already, so it is not trained again.")
        if saved is None:
            Loop(run).finish()
            return run.results(run.position.step)
        if not self._lacks_strategy:
            run.journal.mend_weights(run.learner.model)
        return run.saved_results(saved)

    def _train(self, run: Run, stops: Iterator[Stop], is_resumed: bool) -> Results:
        resumed_from_step = run.position.step
        run.evaluator.require_same_metrics()
        if is_resumed:
            say(f"Resuming from step {resumed_from_step}")
        with replicated.averaging_before_steps(run.is_stepped_by_user):
            Loop(run).train(stops)
        results = run.results(resumed_from_step)
        if self._output is not None:
            run.journal.finish(
                run.learner.model, asdict(results) | {"contents": run.position.contents}
            )
            if self._scores_by_itself():
                say(
                    "The strategy makes its own predictions, so model.pt alone does not give these "
                    "scores. Use trainer.predict, trainer.evaluate or `cltoolkit evaluate`."
                )
        run.engine.stores.delete_transient()
        self._last = run
        self._in_memory = None
        return results

    def _scores_by_itself(self) -> bool:
        return any(overrides(self._setup.strategy, n) for n in ("predict", "begin_evaluation"))

    def _usable_run(self, action: str) -> Run:
        if self._last is None:
            raise InputError(
                f"{action} needs a finished run. Call fit(benchmark) first: if the run folder "
                "holds a finished run, that loads it and trains nothing."
            )
        if self._lacks_strategy and self._scores_by_itself() and action != "restore":
            raise InputError(
                f"The last checkpoint in {self._output} is gone, and model.pt lacks the state from "
                "which the strategy makes its predictions. Restore the checkpoint."
            )
        return self._last

    @contextmanager
    def _using(self, run: Run) -> Iterator[None]:
        threads = run.engine.tuning.torch_threads
        with (
            closing(run.engine),
            torch_settings(threads, self._setup.train),
            errors_explained(run.strays, self._setup.train),
            traps.guarded() if run.learner.is_sharded else nullcontext(),
        ):
            yield

    def _note_rates(self) -> None:
        self._rates = [float(group["lr"]) for group in self._setup.optimizer.param_groups]

    def _require_same_rates(self) -> None:
        before = self._rates
        self._note_rates()
        if before is not None and before != self._rates and (self._output or self._last):
            self._rates = before
            raise InputError(
                f"The learning rates were {before} when fit last ended, and have been changed. A "
                "run goes on with the ones that it had: to change them, use a hook or a scheduler."
            )


@contextmanager
def _leaving_if_stopped(run: Run) -> Iterator[None]:
    """On the way to its checkpoint's place, a run has nothing new to save."""
    try:
        yield
    except StopRequested as request:
        say("Stopped. Run the same command again to go on.")
        raise Interrupted(request.signal, run.saved_step) from None


def _preceded(first: list[Stop], rest: Iterator[Stop]) -> Iterator[Stop]:
    """It keeps no hold on `first`'s experience, which a lazy stream wants to free."""
    yield first.pop()
    yield from rest
