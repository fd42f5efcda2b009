"""An endless stream that drifts. Each experience is made when it is due, and freed afterwards."""

import itertools

import numpy as np
import torch

import cltoolkit as cl

train, test = cl.data.fashion_mnist_sample()


def darkening_days():
    for day in itertools.count():
        rows = np.random.default_rng(day).choice(len(train), 500)  # the same again on a resume
        pixels = np.stack([train[row][0][0] for row in rows]) * 0.98**day
        yield cl.data.from_arrays(pixels.astype(np.uint8), train.targets[rows])


benchmark = cl.benchmarks.from_stream(darkening_days, test, keep_past=False)
benchmark = benchmark.with_validation(0.1).take(30)

torch.manual_seed(0)
model = cl.models.mlp((1, 28, 28))  # its head grows as classes arrive
optimizer = torch.optim.Adam(model.parameters())
strategy = cl.strategies.Replay(buffer_size=500, buffer="reservoir")
results = cl.Trainer(model, optimizer, strategy, eval={"every": 10}).fit(benchmark)
print(f"Final accuracy {results.final_accuracy:.1%}")
