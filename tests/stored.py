"""The tiny runs whose folders each release stores as fixtures. They use public names only."""

import contextlib
import os
import signal
from functools import partial

import numpy as np
import torch
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit import strategies
from cltoolkit.launchers.processes import on_ranks

SHAPE = (1, 4, 4)
STOP_STEP = 11  # inside the second experience, for every strategy that trains in each


def benchmark(scenario=cl.benchmarks.class_incremental):
    labels = np.arange(96) % 6
    # Arithmetic, not a generator, so that no version of numpy changes the pixels.
    pixels = (np.arange(96 * 16).reshape(96, 16) * 7919 % 97).astype(np.uint8)
    pixels[np.arange(96), labels] = 255
    images = cl.data.from_arrays(pixels.reshape(96, 4, 4), labels)
    flip = v2.Compose([v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, True)])
    return scenario(images, images.subset(range(30)), 3, flip)


class Own(strategies.Replay):
    """A user's strategy, with each kind of attribute that format 1 saves."""

    def __init__(self):
        super().__init__(12, buffer_update="step")
        self.teacher = None
        self.counts = np.zeros(2)
        self.history = {"steps": [], "seen": set()}
        self.scale = torch.ones(())
        self.mixer = torch.nn.Linear(6, 6).requires_grad_(False)
        self.squash = torch.tanh

    def loss(self, step):
        loss = self.scale * step.cross_entropy()
        if self.teacher is None:
            return loss
        gap = self.squash(self.mixer(step.logits - self.teacher(step.x, step.task)))
        return loss + step.mean(gap.square()) * len(self.history["steps"]) / self.counts[0]

    def after_step(self, step):
        self.counts += 1
        self.scale = self.scale * 0.99

    def end_experience(self, context):
        self.teacher = context.frozen_model()
        self.history["steps"].append((context.experience.index, int(self.counts[0])))
        self.history["seen"].update(context.experience.classes)


class Richer(strategies.Replay):
    """It uses what format 2 adds: layers that hooks make, attached ones, phases and views."""

    def __init__(self):
        super().__init__(12)
        self.generator = np.random.default_rng(0)

    def adapt_model(self, context):
        context.model.backbone.append(torch.nn.Linear(3, 3))
        if context.experience.index == 0:
            self.projector = context.attach("projector", torch.nn.Linear(3, 2), lr=0.01)

    def begin_experience(self, context):
        context.model.backbone.append(torch.nn.Tanh())

    def training_phase(self, context, number):
        groups = [group._replace(views=2) for group in self.groups(context)]
        only_head = strategies.Phase(groups, 1, trains=context.model.head)
        return {0: strategies.Phase(groups, 1), 1: only_head}.get(number)

    def extra_loss(self, step):
        return self.generator.random() * step.mean(self.projector(step.views[1].features).square())


class Counting(strategies.Callback):
    epochs = 0

    def end_epoch(self, context):
        self.epochs += 1
        context.log("epochs", self.epochs)


def mostly_frozen():
    """Its frozen weights are enough for a file of their own, and compress to nothing."""
    model = cl.models.mlp(SHAPE, 6, hidden=[3])
    model.spare = torch.nn.Parameter(torch.ones(2**14), requires_grad=False)
    return model


def with_own_parts(output, stop=False):
    def scheduler(optimizer, steps):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    parts = {"callbacks": [Counting()], "scheduler": scheduler, "eval": {"top_k": [2]}}
    return run(strategies.LwF, output, stop, make_model=mostly_frozen, **parts)


def run(
    make_strategy,
    output,
    stop=False,
    *,
    make_model=lambda: cl.models.mlp(SHAPE, 6, hidden=[3]),
    make_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.5),
    scenario=cl.benchmarks.class_incremental,
    **settings,
):
    """Train in `output`, from its checkpoint if it has one. Returns the results, unless stopped."""

    def stop_when_due(row):
        # A strategy that takes no steps stops at the second experience's evaluation.
        is_due = row["step"] >= STOP_STEP or (row["experience"] == 1 and row["step"] == 0)
        if stop and is_due:
            os.kill(os.getpid(), signal.SIGTERM)

    torch.manual_seed(0)
    model = make_model()
    trainer = cl.Trainer(
        model,
        make_optimizer(model.parameters()),
        make_strategy(),
        batch_size=8,
        epochs=2,
        output=output,
        device="cpu",
        log_every=STOP_STEP,
        loggers=[stop_when_due],
        checkpoint={"keep": 1},
        loader={"torch_threads": 1},
        **settings,
    )
    with contextlib.suppress(cl.Interrupted):
        return trainer.fit(benchmark(scenario))


def on_two_ranks(output, stop=False):
    def with_batchnorm():
        return cl.models.cnn(SHAPE, 6, hidden=[2], dropout=0.2)

    replay = partial(strategies.Replay, 12)
    return on_ranks(2, partial(run, replay, output, stop, make_model=with_batchnorm))[0]


def sharded(output, stop=False):
    optimizer = partial(torch.optim.Adam, lr=0.01)
    work = partial(run, strategies.LwF, output, stop, make_optimizer=optimizer, parallel="fsdp")
    return on_ranks(2, work)[0]


def with_colour(train, test, experiences, flip):
    """The first release drew these steps with torchvision, and later ones in their kernels."""
    steps = v2.Compose([v2.ColorJitter(0.8), v2.RandAugment(), flip])
    return cl.benchmarks.class_incremental(train, test, experiences, steps)


def _plain(name, *arguments):
    return partial(run, partial(getattr(strategies, name), *arguments))


# Each is called with a run folder, and whether to stop half way.
RUNS = {
    **{name: _plain(name) for name in ("Naive", "Joint", "Cumulative", "SI", "LwF", "NCM")},
    **{name: _plain(name, 12) for name in ("Replay", "DER", "DERpp", "ERACE", "AGEM", "ICaRL")},
    **{name: _plain(name, 10, 8) for name in ("EWC", "OnlineEWC")},
    "GDumb": _plain("GDumb", 32),
    "own-strategy": partial(run, Own),
    "adam-growing-head": partial(
        run,
        lambda: strategies.DERpp(12) + strategies.LwF(),
        make_model=lambda: cl.models.mlp(SHAPE, hidden=[3]),
        make_optimizer=partial(torch.optim.Adam, lr=0.01),
        schedule="cosine",
        warmup_steps=2,
        eval={"on": "all", "every_steps": 4},
    ),
    "heads-per-task": partial(
        run,
        lambda: strategies.LwF() + strategies.SI(),
        make_model=lambda: cl.models.mlp(SHAPE, tasks=1, hidden=[3]),
        scenario=cl.benchmarks.task_incremental,
        schedule="step",
        reset_optimizer=True,
        accumulate=2,
    ),
    "two-ranks-batchnorm": on_two_ranks,
    "colour": partial(run, partial(strategies.Replay, 12), scenario=with_colour),
    "richer": partial(run, Richer),
    "own-parts": with_own_parts,
    "sharded": sharded,
}
FIRST_FORMAT = {
    "richer": 2,
    "own-parts": 2,
    "sharded": 2,
}  # of the runs that format 1 could not hold
