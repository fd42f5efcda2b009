"""Your own training loop, with only our loader. Run it with torchrun, on any number of ranks."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import cltoolkit as cl

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

train, _ = cl.data.fashion_mnist_sample()
new, old = train.subset(train.targets >= 8), train.subset(train.targets < 8)

torch.manual_seed(0)
model = DistributedDataParallel(cl.models.mlp((1, 28, 28), classes=10).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

# Every global batch has 32 new and 96 old samples, whatever the number of ranks.
with cl.make_loader([new, old], batch_size=128, ratios=[1, 3], device=device) as loader:
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            (functional.cross_entropy(model(batch.x), batch.y) * batch.loss_scale).backward()
            optimizer.step()

if dist.get_rank() == 0:
    print(f"Norm of the head's weights: {model.module.head.weight.norm():.4f}")
dist.destroy_process_group()
time.sleep(0.1)  # a gloo thread that is still freeing a tensor would abort Python's exit
