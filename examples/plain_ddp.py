"""An ordinary torchrun script. It knows nothing of cltoolkit or SLURM, and handles no signal.

torchrun --nproc-per-node=2 examples/plain_ddp.py --out runs/plain
cltoolkit submit examples/plain_ddp.py output=runs/plain --cluster PROFILE -- --out {output}
"""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--steps", type=int, default=100)
arguments = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
truth = torch.randn(16, 1)
model = DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=arguments.lr)

# A requeued job runs the script from its top, so it looks for its checkpoint first.
arguments.out.mkdir(parents=True, exist_ok=True)
checkpoint = arguments.out / "checkpoint.pt"
done = 0
if checkpoint.exists():
    state = torch.load(checkpoint)
    model.load_state_dict(state["model"])
    done = state["step"]
    print(f"Going on from step {done}")

for step in range(done + 1, arguments.steps + 1):
    torch.manual_seed(step * dist.get_world_size() + rank)
    x = torch.randn(32, 16)
    optimizer.zero_grad()
    functional.mse_loss(model(x), x @ truth).backward()
    optimizer.step()
    if rank == 0 and (step % 10 == 0 or step == arguments.steps):
        # Written beside its place and renamed, since the stop may come at any moment.
        partial = checkpoint.with_suffix(".partial")
        torch.save({"model": model.state_dict(), "step": step}, partial)
        partial.replace(checkpoint)

dist.destroy_process_group()
time.sleep(0.1)  # a gloo thread that is still freeing a tensor would abort Python's exit
