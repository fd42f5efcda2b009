"""The fused kernels against torchvision."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy import stats
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional

import cltoolkit as cl
from cltoolkit.augment import planning
from cltoolkit.augment.kernels import geometry, jpeg
from cltoolkit.augment.pipelines import Pipelines
from tests.loading.samples import column, epoch, folder_of, in_order, noise, photo

RARE = 1e-4
BILINEAR, BICUBIC = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC
both_versions = pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
both_filters = pytest.mark.parametrize("kind", [BILINEAR, BICUBIC], ids=["bilinear", "bicubic"])


def to_float(T):
    return [v1.ToTensor()] if T is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def copies(image, count):
    return cl.data.from_arrays(np.asarray(image)[None], [0]).subset([0] * count)


def fused(image, transform, count=1):
    return in_order(copies(image, count), transform=transform, backend="packed")


def pil(pixels):
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])


def drawn(transform, width, height, count):
    """The parameters that `in_order` uses for `count` images of this size."""
    keys = cl.DistributedGroupSampler([count], count).plan(0).draw(0, 1, 0, 1).key
    records = np.tile([0, 0, height, width, 3, 0, 0], (count, 1))
    return planning.plan(records, keys, np.zeros(count, np.int64), Pipelines(transform)).table


def boxes(table, start=geometry.BOX_START):
    """Top, left, height and width."""
    return table[:, start : start + 4]


def error(ours, theirs):
    assert ours.shape == theirs.shape
    return (ours - theirs).abs().mean().item() * 255


# Steps with few enough outcomes that all of them can be listed. The image is 5 high and 19 wide.
FEW_OUTCOMES = {
    "flips": lambda T: [T.RandomHorizontalFlip(0.3), T.RandomVerticalFlip(0.6)],
    "crop": lambda T: [T.RandomCrop((4, 17))],
    "padded crop": lambda T: [T.RandomCrop((6, 20), padding=1), T.RandomHorizontalFlip()],
    "two paddings": lambda T: [T.RandomCrop((5, 22), padding=(2, 0), fill=77)],
    "four paddings": lambda T: [T.RandomCrop((7, 21), padding=(0, 1, 3, 2))],
    "flip first": lambda T: [T.RandomHorizontalFlip(), T.RandomCrop((5, 20), (2, 1, 0, 0))],
    "edge": lambda T: [T.RandomCrop((8, 22), 2, padding_mode="edge"), T.RandomHorizontalFlip()],
    "reflect": lambda T: [T.RandomVerticalFlip(), T.RandomCrop((8, 22), 2, padding_mode="reflect")],
    "pad, then crop": lambda T: [T.Pad([1]), T.RandomVerticalFlip(), T.RandomCrop((6, 20))],
    "two crops": lambda T: [T.RandomCrop((4, 18)), T.RandomHorizontalFlip(), T.CenterCrop((3, 7))],
}


@both_versions
@pytest.mark.parametrize("name", FEW_OUTCOMES)
def test_random_crops_and_flips_have_torchvisions_outcomes_and_odds(T, name):
    torch.manual_seed(0)
    image, transform = pil(noise(1, 5, 19)[0]), T.Compose([*FEW_OUTCOMES[name](T), T.PILToTensor()])
    ours = Counter(x.numpy().tobytes() for x in fused(image, transform, 3000))
    theirs = Counter(transform(image).numpy().tobytes() for _ in range(200))
    assert ours.keys() == theirs.keys()
    assert stats.chi2_contingency([(ours[key], theirs[key]) for key in ours]).pvalue > RARE


@st.composite
def fixed_steps(draw):
    T, sides = draw(st.sampled_from([v1, v2])), st.integers(1, 40)
    padding = draw(st.sampled_from([1, 2, 4]).flatmap(lambda n: st.tuples(*[sides] * n)))
    mode = draw(st.sampled_from(["constant", "edge", "reflect"]))
    pad = T.Pad(padding, draw(st.integers(0, 255)), mode)
    middle = draw(st.sampled_from([pad, T.CenterCrop(draw(st.tuples(sides, sides)))]))
    flips = [T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1), T.RandomHorizontalFlip(0)]
    before, after = (draw(st.lists(st.sampled_from(flips), max_size=2)) for _ in range(2))
    ending = draw(st.sampled_from([[T.PILToTensor()], [*to_float(T), T.Normalize([0.4], [0.3])]]))
    return T.Compose([*before, middle, *after, *ending])


@given(fixed_steps(), st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3]))
def test_pads_crops_and_flips_are_exact_at_any_size(transform, height, width, channels):
    image = pil(noise(1, height, width, channels)[0])
    torch.testing.assert_close(
        fused(image, transform)[0], transform(image).as_subclass(torch.Tensor)
    )


MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]
CONVERSIONS = [
    [v1.ToTensor(), v1.Normalize(MEAN, STD)],
    [v1.ToTensor(), v1.Normalize(0.5, 0.5), v1.Normalize(MEAN, STD), v1.CenterCrop(9)],
    [v1.PILToTensor(), torch.nn.Sequential(v1.ConvertImageDtype(torch.float32), v1.Pad(2))],
    [v1.PILToTensor(), v1.ToPILImage(), v1.Compose([v1.ToTensor()])],
    [v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([120], [60]), v2.ToPureTensor()],
    [v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), v2.Identity()],
]


@pytest.mark.parametrize("backend", ["packed", "torch"])
@pytest.mark.parametrize("steps", CONVERSIONS)
def test_conversions_and_normalising_match(steps, backend):
    image, transform = pil(noise(1, 12, 20)[0]), v1.Compose(steps)
    ours = in_order(copies(image, 1), transform=transform, backend=backend)[0]
    torch.testing.assert_close(ours, transform(image).as_subclass(torch.Tensor))


@both_versions
@both_filters
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_resize_is_within_one_grey_level_of_torchvision(T, kind, mode):
    cases = [((500, 375), 224), ((375, 500), [256]), ((333, 217), (31, 97)), ((512, 600), 8)]
    cases += [((28, 28), 32), ((32, 32), 224), ((64, 64), 64), ((1, 1), 5), ((2, 3), (7, 2))]
    for source, size in [*cases, ((97, 1), (3, 50)), ((90, 70), (1, 1))]:
        image, resize = photo(*source, mode), T.Resize(size, kind)
        for steps in [resize, *to_float(T)], [T.PILToTensor(), resize, to_float(v2)[1]]:
            transform = T.Compose(steps)
            assert error(fused(image, transform)[0], transform(image)) < 1, (source, size)


@both_versions
@both_filters
@pytest.mark.parametrize(
    "steps",
    [
        lambda T, kind: [T.Resize(64, kind), T.CenterCrop(56)],
        lambda T, kind: [T.Resize(40, kind), T.CenterCrop((51, 45))],
        lambda T, kind: [T.CenterCrop(101), T.RandomVerticalFlip(1), T.Resize(33, kind)],
        lambda T, kind: [T.RandomHorizontalFlip(1), T.Resize(30, kind), T.Pad((1, 2, 3, 4), 9)],
        lambda T, kind: [T.Resize(30, kind), T.Pad(5, padding_mode="reflect"), T.CenterCrop(38)],
    ],
)
def test_resize_joins_with_crops_pads_and_flips(T, kind, steps):
    image, transform = photo(201, 133), T.Compose([*steps(T, kind), *to_float(T)])
    assert error(fused(image, transform)[0], transform(image)) < 1


@both_versions
@both_filters
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(("source", "size"), [((500, 375), 224), ((31, 47), (17, 33)), ((3, 2), 4)])
def test_random_resized_crop_matches_torchvision_on_the_same_box(T, kind, mode, source, size):
    image, crop = photo(*source, mode), T.RandomResizedCrop(size, interpolation=kind)
    for ours, box in zip(fused(image, crop, 8), boxes(drawn(crop, *source, 8)), strict=True):
        theirs = functional.resized_crop(image, *box.tolist(), list(crop.size), kind)
        assert error(ours, v1.ToTensor()(theirs)) < 1


def assert_same_distribution(ours, theirs):
    for own, other in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert stats.ks_2samp(own, other).pvalue > RARE


@pytest.mark.parametrize(
    ("width", "height", "scale", "ratio"),
    [
        (500, 375, (0.08, 1), (3 / 4, 4 / 3)),
        (32, 32, (0.5, 1), (1, 3)),
        (20, 300, (0.1, 1), (1, 2)),
    ],
)
def test_random_resized_crop_draws_torchvisions_boxes(width, height, scale, ratio):
    torch.manual_seed(0)
    crop, image = v1.RandomResizedCrop(8, scale, ratio), torch.empty(3, height, width)
    theirs = [crop.get_params(image, scale, ratio) for _ in range(1000)]
    assert_same_distribution(boxes(drawn(crop, width, height, 20_000)), theirs)


@both_versions
@pytest.mark.parametrize("value", [0, (0.1, 0.2, 0.3)])
def test_erasing_fills_torchvisions_rectangles_with_its_value(T, value):
    torch.manual_seed(0)
    erase = T.RandomErasing(0.7, ratio=(0.5, 4), value=value)
    image, normalize = photo(24, 18), T.Normalize(MEAN, STD)
    transform = T.Compose([*to_float(T), erase, normalize])
    rectangles = boxes(drawn(transform, 24, 18, 10_000), geometry.ERASE_START)
    for ours, box in zip(fused(image, transform, 20), rectangles, strict=False):
        theirs = functional.erase(v1.ToTensor()(image), *box, torch.tensor(value).view(-1, 1, 1))
        torch.testing.assert_close(ours, normalize(theirs))
    erased = rectangles[rectangles[:, 2] > 0]
    assert len(erased) == pytest.approx(7000, abs=200)
    canvas = torch.empty(3, 18, 24)
    theirs = [
        v1.RandomErasing.get_params(canvas, erase.scale, erase.ratio, [0]) for _ in range(800)
    ]
    assert_same_distribution(erased, [found[:4] for found in theirs])


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {"subsampling": "4:4:4"}),
        ("RGB", {"subsampling": "4:2:2"}),
        ("RGB", {"subsampling": "4:2:0"}),
        ("RGB", {"subsampling": "4:2:0", "progressive": True}),
        ("RGB", {"restart_marker_blocks": 3}),
        ("RGB", {"keep_rgb": True}),
        ("L", {}),
        ("L", {"progressive": True}),
    ],
)
@pytest.mark.parametrize(("source", "size"), [((203, 157), 37), ((40, 33), 1), ((3, 5), 2)])
def test_a_decoded_region_is_that_part_of_the_whole_jpeg(tmp_path, mode, options, source, size):
    colourful = Image.fromarray(noise(1, *source[::-1])[0]).convert(mode)
    images = folder_of(tmp_path, [colourful], ".jpg", **options)
    whole = cl.data.from_arrays(images[0][0].permute(1, 2, 0)[None], [0])
    ours, theirs = (
        in_order(one.subset([0] * 300), transform=v2.RandomCrop(size, padding=2), store="jpeg")
        for one in (images, whole)
    )
    assert torch.equal(ours, theirs)


@both_filters
@pytest.mark.parametrize("size", [224, 100, 40], ids=["a-half", "a-quarter", "an-eighth"])
def test_large_photos_decoded_at_reduced_scale_stay_within_one_grey_level(tmp_path, kind, size):
    images = folder_of(tmp_path, [photo(1803, 1357)], ".jpg", quality=90)
    image = Image.open(tmp_path / "things" / "0000.jpg")
    centre = v1.Compose([v1.Resize(size, kind), v1.CenterCrop(size), v1.ToTensor()])
    assert error(in_order(images, transform=centre)[0], centre(image)) < 1
    crop = v1.RandomResizedCrop(size, interpolation=kind)
    crops = in_order(images.subset([0] * 8), transform=crop)
    for ours, box in zip(crops, boxes(drawn(crop, *image.size, 8)), strict=True):
        theirs = functional.resized_crop(image, *box.tolist(), [size, size], kind)
        assert error(ours, v1.ToTensor()(theirs)) < 1


def test_without_libjpeg_turbo_pillow_decodes_the_same_pixels(tmp_path, monkeypatch):
    images, crop = folder_of(tmp_path, [photo(200, 150)], ".jpg"), v2.RandomResizedCrop(50)
    expected = in_order(images, transform=crop)
    monkeypatch.setattr(jpeg, "library", lambda: jpeg.UNAVAILABLE)
    assert torch.equal(in_order(images, transform=crop), expected)


class OwnFlip(v1.RandomHorizontalFlip):
    def forward(self, image):
        return image.flip(0)


NOT_FUSED = {
    "Grayscale is not fused, as there is no kernel": [v1.Grayscale(), v1.ToTensor()],
    "OwnFlip is not fused": [v1.ToTensor(), OwnFlip()],
    "<lambda> is not fused": [v1.CenterCrop(8), v1.ToTensor(), lambda x: x.flatten()],
    "interpolation is nearest": [v2.Resize(7, InterpolationMode.NEAREST), v1.ToTensor()],
    "not antialiased": [v1.ToTensor(), v1.Resize(7, antialias=False)],
    "max_size": [v1.Resize(7, max_size=8), v1.ToTensor()],
    "symmetric mode": [v2.Pad(2, padding_mode="symmetric"), v1.ToTensor()],
    "fill is not one number": [v1.Pad(2, fill=(1, 2, 3)), v1.ToTensor()],
    "negative": [v1.Pad(-2), v1.ToTensor()],
    "pads after Normalize": [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.Pad(2)],
    "fills a float image": [v1.ToTensor(), v1.Pad(2, 0.5)],
    "exceeds the crop": [v1.CenterCrop(6), v1.CenterCrop(9), v1.ToTensor()],
    "pad_if_needed": [v1.RandomCrop((12, 20), pad_if_needed=True), v1.ToTensor()],
    "does not give float32": [v2.ToImage(), v2.ToDtype(torch.float16, scale=True)],
    "converts the pixels": [v1.ToTensor(), v1.ToPILImage(), v1.ToTensor()],
    "follows RandomErasing": [v1.ToTensor(), v1.RandomErasing(0), v1.CenterCrop(5)],
}


@pytest.mark.parametrize("why", NOT_FUSED)
def test_what_cannot_be_fused_runs_in_torch_with_one_line_that_says_why(why, caplog):
    image, transform = pil(noise(1, 12, 20)[0]), v1.Compose(NOT_FUSED[why])
    loader = cl.make_loader(copies(image, 1), 1, transform=transform, workers=0)
    for _ in range(2):
        torch.testing.assert_close(column(loader)[0], transform(image).as_subclass(torch.Tensor))
    (line,) = [message for message in caplog.messages if "backend" in message]
    assert loader.backend == "torch"
    assert line.startswith("Loader backend: torch") and why in line
    with pytest.raises(cl.InputError, match=f"packed backend cannot be used.*{why}"):
        fused(image, transform)


@both_versions
def test_an_unfused_tail_follows_the_fused_steps_and_reads_from_the_store(T, tmp_path):
    images = folder_of(tmp_path, [photo(200, 150), photo(150, 200)], ".jpg")
    head = [T.RandomResizedCrop(32), T.RandomHorizontalFlip()]
    expected = 1 - column(epoch(images, transform=T.Compose(head)))
    transform = T.Compose([*head, T.Lambda(ImageOps.invert), *to_float(T)])
    with cl.make_loader(images, 8, transform=transform, workers=1) as loader:
        (tmp_path / "things").rename(tmp_path / "moved")
        torch.testing.assert_close(column(loader), expected)


def test_a_function_of_tensors_is_given_a_tensor():
    x = in_order(copies(noise(1)[0], 1), transform=lambda x: x.float().mean())
    assert x.item() == pytest.approx(noise(1).mean())


@pytest.mark.parametrize("backend", ["packed", "torch"])
@pytest.mark.parametrize(
    ("channels", "transform", "message"),
    [
        (3, v2.RandomCrop(13), "12 x 12 pixels is smaller than the transform's crop"),
        (1, v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)]), "images are grey"),
        (3, [v1.CenterCrop(4), v1.CenterCrop(5)], "cannot share a batch"),
        (3, [v1.PILToTensor(), v1.ToTensor()], "uint8 and another's gives floats"),
        (3, [v1.ToTensor()] * 3, "3 transforms for 2 groups"),
        (3, "flip", "not callable"),
        (3, v1.ToTensor, r"is a class.*ToTensor\(\)"),
    ],
)
def test_a_transform_that_does_not_fit_the_images_is_explained(
    backend, channels, transform, message
):
    images = cl.data.from_arrays(noise(4, channels=channels), range(4))
    with pytest.raises(cl.InputError, match=message):
        epoch([images, images], transform=transform, backend=backend, workers=0)
