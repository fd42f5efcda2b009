"""Several views of a sample in one batch."""

import ctypes

import pytest
from torch.utils.data import default_collate
from torchvision.transforms import v2

from cltoolkit.augment import rendering
from cltoolkit.augment.kernels import jpeg
from tests.loading.samples import column, epoch, photo_folder
from tests.shares import are_the_shares

TRANSFORMS = [
    v2.RandomResizedCrop(32),
    v2.RandomResizedCrop(8),  # some views are decoded at a smaller scale
    v2.Compose([v2.RandomCrop(64, 8), v2.ColorJitter(0.4)]),
]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("subsampling", [0, 2])
def test_a_shared_decode_gives_each_view_the_pixels_of_its_own(tmp_path, transform, subsampling):
    views = [photo_folder(tmp_path, 8, subsampling=subsampling)] * 4
    together = column(epoch(views, 32, transform=transform))
    layout = {"transform": transform, "num_replicas": 32, "workers": 0}
    alone = [column(epoch(views, 32, rank=rank, **layout)) for rank in range(32)]
    assert are_the_shares(alone, together)


@pytest.mark.parametrize("backend", ["packed", "torch"])
def test_a_png_is_decoded_once_for_all_its_views(tmp_path, monkeypatch, backend):
    views = [photo_folder(tmp_path, 4, ".png")] * 3
    in_workers = {"collate_fn": default_collate} if backend == "torch" else {}
    decoded = []
    pixels_of = rendering.pixels_of
    monkeypatch.setattr(rendering, "pixels_of", lambda s: decoded.append(None) or pixels_of(s))
    epoch(views, 12, transform=TRANSFORMS[2], workers=0, **in_workers)
    assert len(decoded) == 4 + (backend == "torch")  # which makes one sample ahead


def test_a_jpeg_is_decoded_once_for_all_its_views(tmp_path, monkeypatch):
    views = [photo_folder(tmp_path, 4)] * 3
    library, begun = jpeg.library().copy(), []
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    begin = signature(int(library[jpeg.BEGIN]))
    counting = signature(lambda state: begun.append(state) or begin(state))
    library[jpeg.BEGIN] = ctypes.cast(counting, ctypes.c_void_p).value
    monkeypatch.setattr(jpeg, "library", lambda: library)
    epoch(views, 12, transform=v2.Compose([TRANSFORMS[0], v2.RandAugment()]))
    assert len(begun) == 4
