"""Replay on Split Fashion-MNIST. Run it with python, or on several ranks with torchrun."""

import torch
from torchvision.transforms import v2

import cltoolkit as cl

train, test = cl.data.fashion_mnist_sample()
transform = v2.Compose(
    [
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.286], [0.353]),
    ]
)
benchmark = cl.benchmarks.class_incremental(train, test, experiences=5, transform=transform)

torch.manual_seed(0)
model = cl.models.mlp((1, 28, 28), classes=10)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
strategy = cl.strategies.Replay(buffer_size=1000)

trainer = cl.Trainer(model, optimizer, strategy, batch_size=64, epochs=2, output="runs/replay")
results = trainer.fit(benchmark)
print(f"Final accuracy {results.final_accuracy:.1%}, forgetting {results.forgetting:.1%}")
