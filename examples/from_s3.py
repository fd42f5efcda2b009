"""Replay on tar shards in S3. Run it with python, or on several ranks with torchrun:

    python examples/from_s3.py s3://bucket/photos runs/from_s3

The shards below the URL are named as in train-000.tar and test-000.tar. The keys and the endpoint
come from the environment, as for the AWS command line. It needs `pip install s3fs`.
"""

import argparse

import torch
from torchvision.transforms import v2

import cltoolkit as cl

parser = argparse.ArgumentParser()
parser.add_argument("url", help="the folder of the shards")
parser.add_argument("output", help="the run folder; a run that was stopped resumes from it")
arguments = parser.parse_args()

train, test = cl.data.load("tar", arguments.url)  # each node downloads each shard once
transform = v2.Compose(
    [
        v2.Resize((16, 16)),
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
        v2.ToDtype(torch.float64, scale=True),
        v2.Normalize([0.5] * 3, [0.25] * 3),
    ]
)
benchmark = cl.benchmarks.class_incremental(train, test, experiences=3, transform=transform)

torch.manual_seed(0)
model = cl.models.mlp((3, 16, 16)).double()  # in float64, any number of ranks agree to rounding
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
strategy = cl.strategies.Replay(buffer_size=200)

trainer = cl.Trainer(model, optimizer, strategy, batch_size=16, epochs=5, output=arguments.output)
results = trainer.fit(benchmark)
print(f"Final accuracy {results.final_accuracy:.1%}, forgetting {results.forgetting:.1%}")
