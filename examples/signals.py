"""Replay on signals of unequal length. The model gets each one's length, and skips its padding.

python examples/signals.py runs/signals
torchrun --nproc-per-node 3 examples/signals.py runs/signals
"""

import sys
from typing import NamedTuple

import torch
from torch import nn

import cltoolkit as cl

CLASSES = 6


class Clip(NamedTuple):
    wave: torch.Tensor  # [time], and [rows, time] in a batch
    length: int


class Tones(torch.utils.data.Dataset):
    """In place of your recordings: each class is a tone of its own pitch, under noise."""

    def __init__(self, count: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.lengths = torch.randint(80, 240, (count,), generator=generator).tolist()
        self.noise = torch.randn(count, 240, generator=generator, dtype=torch.float64)
        self.targets = [row % CLASSES for row in range(count)]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> tuple[Clip, int]:
        length, label = self.lengths[row], self.targets[row]
        tone = torch.sin(0.4 * (label + 1) * torch.arange(length) + row)
        return Clip(tone + 0.3 * self.noise[row, :length], length), label


class Listener(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Conv1d(1, 32, kernel_size=16, stride=4)
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, CLASSES))

    def forward(self, clip: Clip) -> torch.Tensor:
        energy = self.filters(clip.wave[:, None]).square()  # [rows, filters, frames]
        frame_ends = 16 + 4 * torch.arange(energy.shape[2], device=energy.device)
        is_real = (frame_ends <= clip.length[:, None])[:, None]
        return self.head((energy * is_real).sum(2) / is_real.sum(2).clamp(min=1))


def train(output: str | None, **settings: object) -> cl.Results:
    torch.manual_seed(0)
    model = Listener().double()  # so that rounding does not show between numbers of ranks
    trainer = cl.Trainer(
        model,
        torch.optim.SGD(model.parameters(), lr=0.05),
        cl.strategies.Replay(buffer_size=60),
        batch_size=16,
        epochs=3,
        output=output,
        collate_fn=cl.data.Collate(x={"wave": cl.data.Padded()}),
        **settings,
    )
    return trainer.fit(cl.benchmarks.class_incremental(Tones(360, 0), Tones(120, 1), 3))


if __name__ == "__main__":
    results = train(sys.argv[1] if sys.argv[1:] else None)
    print(f"Final accuracy: {results.final_accuracy:.1%}")
