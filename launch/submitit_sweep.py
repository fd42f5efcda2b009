#!/usr/bin/env python
"""Sweeps a training function of your own on SLURM, through submitit. Copy it, and edit `train`.

    python launch/submitit_sweep.py PROFILE [OUTPUT]

For a config file, `cltoolkit submit` does the same.
"""

import argparse

import cltoolkit as cl


def train(output, seed):
    """Runs on every rank, and again after a requeue, when the trainer resumes from `output`."""
    import torch

    train_set, test_set = cl.data.published.fashion_mnist_sample()
    benchmark = cl.benchmarks.class_incremental(train_set, test_set, experiences=5)
    torch.manual_seed(seed)
    model = cl.models.mlp((1, 28, 28), classes=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    strategy = cl.strategies.Replay(buffer_size=500)
    trainer = cl.Trainer(model, optimizer, strategy, seed=seed, output=output)
    return trainer.fit(benchmark).final_accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("profile", help="a cluster profile, such as slurm/one_node.toml")
    parser.add_argument("output", nargs="?", default="runs/own-function")
    arguments = parser.parse_args()
    submission = cl.submit(
        train, cluster=arguments.profile, output=arguments.output, sweep={"seed": [0, 1]}
    )
    for folder, accuracy in zip(submission.runs, submission.results(), strict=True):
        print(f"{folder.name}: {accuracy:.1%}")
