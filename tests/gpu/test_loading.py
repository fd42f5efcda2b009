import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import cltoolkit as cl
from tests.gpu.tools import keep_busy

pytestmark = pytest.mark.gpu

FINISH = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4] * 3, [0.2] * 3)]
TRANSFORMS = {
    "crop": [v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip(), *FINISH, v2.RandomErasing()],
    "reflect": [v2.RandomCrop(32, padding=4, padding_mode="reflect"), *FINISH],
    "resize": [v2.RandomResizedCrop(24), *FINISH],
    "tail": [v2.RandomCrop(24), v2.RandomPerspective(), *FINISH],
    "effects": [v2.RandomCrop(24), v2.ColorJitter(0.4), *FINISH],
    "policy": [v2.RandomCrop(24), v2.RandAugment(), v2.RandomGrayscale(0.5), *FINISH],
    "noise": [
        v2.RandomCrop(24),
        v2.ToImage(),
        v2.ToDtype(torch.float32),
        v2.RandomErasing(value="random"),
    ],
}


def assert_same_on_both(groups, transform, **settings):
    def batches(device):
        with cl.make_loader(groups, 16, transform=transform, device=device, **settings) as loader:
            return [(batch.x + 0, batch.y + 0, batch) for batch in loader]

    keep_busy()
    for (x, y, kept), (_, _, expected) in zip(batches("cuda"), batches("cpu"), strict=True):
        assert x.is_cuda and x.stride() == expected.x.stride()
        torch.testing.assert_close(x.cpu(), expected.x)
        assert torch.equal(y.cpu(), expected.y) and torch.equal(kept.id.cpu(), expected.id)
        assert torch.equal(kept.x, x)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"resident_megabytes": 0}, {"channels_last": True}, {"backend": "torch", "workers": 2}],
)
def test_the_gpu_gets_the_batches_that_the_cpu_gets(name, settings):
    random = np.random.default_rng(0)
    groups = [
        cl.data.from_arrays(random.integers(0, 256, (n, 32, 32, 3), np.uint8), np.arange(n) % 5)
        for n in (203, 31)
    ]
    assert_same_on_both(groups, v2.Compose(TRANSFORMS[name]), **settings)


@pytest.mark.parametrize("resident_megabytes", [0, 1])
def test_grey_batches_have_the_strides_that_they_have_on_the_cpu(resident_megabytes):
    grey = cl.data.from_arrays(np.ones((40, 8, 8), np.uint8), np.zeros(40))
    assert_same_on_both(grey, None, resident_megabytes=resident_megabytes)


def test_jpeg_files_reach_the_gpu(tmp_path):
    for number in range(40):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.effect_noise((200 + number, 180), 60).convert("RGB").save(folder / f"{number}.jpg")
    assert_same_on_both(cl.data.image_folder(tmp_path), v2.Compose(TRANSFORMS["resize"]))


def test_the_dataloader_pins_its_memory():
    data = cl.data.from_arrays(np.zeros((8, 4, 4), np.uint8), np.zeros(8))
    with cl.make_loader(data, 4, backend="torch", workers=1, device="cuda") as loader:
        list(loader)
        assert loader._engine.workers.dataloader.pin_memory


def test_a_tokenizers_batch_reaches_the_gpu_as_what_it_was():
    from transformers import BatchEncoding

    def collate(samples):
        tokens, labels = zip(*samples, strict=True)
        return BatchEncoding({"input_ids": torch.stack(tokens)}), torch.tensor(labels)

    data = torch.utils.data.TensorDataset(torch.arange(24).view(8, 3), torch.arange(8) % 2)
    with cl.make_loader(data, 4, collate_fn=collate, workers=0, device="cuda") as loader:
        x = next(iter(loader)).x
    assert isinstance(x, BatchEncoding) and x.input_ids.is_cuda
