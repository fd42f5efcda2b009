"""How the images looked that pretrained weights were trained on."""

from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Preprocessing:
    side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"
    crop_share: float = 1  # of the resized image's shorter side
    resizes: bool = True

    def as_earlier(self) -> "Preprocessing":
        """For a run that began with the defaults of 0.1."""
        return replace(self, interpolation="bilinear", crop_share=1)

    def resampling(self) -> dict[str, Any]:
        """The arguments for a step that resizes. Stored runs have recorded its own default."""
        from torchvision.transforms import v2

        mode = v2.InterpolationMode(self.interpolation)
        return {} if mode is v2.InterpolationMode.BILINEAR else {"interpolation": mode}

    def fitting(self, side: int) -> list[Any]:
        """The steps that resize an image, and crop its centre."""
        from torchvision.transforms import v2

        resized = int(side / min(self.crop_share, 1) + 1e-6)
        return [v2.Resize(resized, **self.resampling()), v2.CenterCrop(side)]

    def transform(self, channels: int) -> Any:
        """Resizes, crops the centre and normalises images that have so many channels."""
        from torchvision.transforms import v2

        fit = self.fitting(self.side) if self.resizes else []
        scale = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
        return v2.Compose([*fit, *scale, *self.normalising(channels)])

    def normalising(self, channels: int) -> list[Any]:
        """Grey images get three channels first, since each has a mean of its own."""
        from torchvision.transforms import v2

        widen = [v2.RGB()] if channels < len(self.mean) else []
        return [*widen, v2.Normalize(self.mean, self.std)]
