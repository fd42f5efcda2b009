"""Colour steps, motions and policies against torchvision and timm."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from timm.data import auto_augment as timm_policies
from timm.data import create_transform
from timm.data.transforms import MaybeToTensor
from torchvision import transforms as v1
from torchvision.transforms import AutoAugmentPolicy, InterpolationMode, v2

import cltoolkit as cl
from cltoolkit.augment.pipelines import Pipelines
from tests.loading.samples import as_floats, column, epoch, noise, photo, photo_folder
from tests.loading.test_transforms import both_versions, copies, fused, pil, to_float

NEAREST, BILINEAR, BICUBIC = map(InterpolationMode, ["nearest", "bilinear", "bicubic"])
FORMS = ("pil", "uint8", "float")


def around(T, steps, form):
    """`steps` on an image of that form, ending in floats."""
    if form == "uint8":
        return T.Compose([T.PILToTensor(), *steps, T.ConvertImageDtype(torch.float32)])
    return T.Compose([*steps, *to_float(T)] if form == "pil" else [*to_float(T), *steps])


def gaps(image, transform):
    """In levels of 255."""
    return ((fused(image, transform)[0] - transform(image)).abs() * 255).round(decimals=2)


def images():
    dull = Image.fromarray(np.asarray(photo(41, 30)) // 3 + 60)
    flat = Image.new("RGB", (9, 8), (10, 200, 90))
    return [photo(67, 45), photo(32, 32, "L"), pil(noise(1, 20, 33)[0]), dull, flat]


# Steps that draw nothing, and the most levels by which a value may differ.
FIXED = {
    "darker": (lambda T: T.ColorJitter(brightness=(0.63, 0.63)), 1),
    "brighter": (lambda T: T.ColorJitter(brightness=(1.71, 1.71)), 1),
    "less contrast": (lambda T: T.ColorJitter(contrast=(0.3, 0.3)), 1),
    "more contrast": (lambda T: T.ColorJitter(contrast=(1.8, 1.8)), 1.5),
    "less saturation": (lambda T: T.ColorJitter(saturation=(0.4, 0.4)), 1),
    "more saturation": (lambda T: T.ColorJitter(saturation=(1.9, 1.9)), 1),
    "grey": (lambda T: T.RandomGrayscale(1), 1),
    "blur": (lambda T: T.GaussianBlur(5, 1.3), 1),
    "wide blur": (lambda T: T.GaussianBlur((15, 3), 2.0), 1),
    "slight blur": (lambda T: T.GaussianBlur(13, 0.3), 1),
    "invert": (lambda T: T.RandomInvert(1), 0),
    "autocontrast": (lambda T: T.RandomAutocontrast(1), 1),
    "softer": (lambda T: T.RandomAdjustSharpness(0.2, 1), 1),
    "sharper": (lambda T: T.RandomAdjustSharpness(1.9, 1), 1),
}


@both_versions
@pytest.mark.parametrize("name", FIXED)
def test_the_same_parameters_give_torchvisions_pixels(T, name):
    make, most = FIXED[name]
    for form in FORMS:
        for image in images():
            assert gaps(image, around(T, [make(T)], form)).max() <= most, (form, image)


@both_versions
def test_steps_on_levels_are_exact(T):
    steps = [T.RandomSolarize(100, 1), T.RandomSolarize(99.5, 1), T.RandomEqualize(1)]
    for step in [*steps, T.RandomPosterize(3, 1), T.RandomPosterize(8, 1)]:
        for image in images():
            assert gaps(image, around(T, [step], "pil")).max() == 0
            assert gaps(image, around(T, [step], "uint8")).max() == 0
    assert gaps(images()[0], around(T, [T.RandomSolarize(0.5, 1)], "float")).max() == 0


@both_versions
@pytest.mark.parametrize("turn", [-0.5, -0.1, 0.02, 0.3, 0.5])
def test_hue_is_torchvisions(T, turn):
    step = T.ColorJitter(hue=(turn, turn))
    for image in *images(), pil(noise(1, 200, 200)[0]):
        assert gaps(image, around(T, [step], "float")).max() <= 0.51
        assert gaps(image, around(T, [step], "uint8")).max() <= 1
        assert gaps(image, around(T, [step], "pil")).max() <= 1


@st.composite
def motions(draw):
    def fixed(low, high):
        return (draw(st.integers(0, 999)) * 0.001003 * (high - low) + low,) * 2

    T, form = draw(st.sampled_from([v1, v2])), draw(st.sampled_from(FORMS))
    kind = draw(st.sampled_from([NEAREST, BILINEAR, *[BICUBIC] * (form == "pil")]))
    fill = draw(st.sampled_from([0, 0.6 if form == "float" else 153]))
    center = draw(st.sampled_from([None, [3, 11]]))
    settings = {"interpolation": kind, "fill": fill, "center": center}
    if draw(st.booleans()):
        return around(T, [T.RandomRotation(fixed(-179.3, 170), **settings)], form), kind
    shear = *fixed(-29.3, 30), *fixed(-19.3, 20)
    step = T.RandomAffine(fixed(-89.3, 90), None, fixed(0.53, 2), shear, **settings)
    return around(T, [step], form), kind


@given(motions(), st.sampled_from(range(4)))
def test_motions_are_torchvisions(motion, number):
    transform, kind = motion
    found = gaps(images()[number], transform)
    # A point that falls on the line between two pixels may go to either.
    assert (found > (0 if kind == NEAREST else 1)).float().mean() < 0.005


def outcomes(transform, image, count):
    """As floats. Images are converted all at once, which halves the time of most steps."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    found = [transform(image) for _ in range(count)]
    return as_floats(found) if isinstance(found[0], Image.Image) else torch.stack(found)


def distances(some, others):
    """From each of `some` to the nearest of `others`: the share of values off by over a level."""
    some, others = (each.unique(dim=0).flatten(1) for each in (some, others))
    return torch.stack([((others - one).abs() > 1.01 / 255).float().mean(1).min() for one in some])


@pytest.mark.parametrize("channels", [1, 3])
def test_rows_that_move_whole_are_exact_up_to_leaving_the_frame(channels):
    image = pil(noise(1, 3, 4)[0][..., :channels])
    shifts = v2.RandomAffine(0, translate=(1, 1), fill=153)
    found = fused(image, around(v2, [shifts], "pil"), 1000)
    expected = [
        v2.functional.affine(image, 0, [x, y], 1, [0, 0], fill=153)
        for x in range(-image.width, image.width + 1)
        for y in range(-image.height, image.height + 1)
    ]
    expected = as_floats([np.atleast_3d(each) for each in expected])
    assert distances(found, expected).max() == 0 and distances(expected, found).max() == 0
    steep = v2.RandomAffine(0, shear=(80.3, 80.3), fill=153)
    assert gaps(image, around(v2, [steep], "pil")).max() == 0


@both_versions
@pytest.mark.parametrize("kind", [NEAREST, BILINEAR], ids=["nearest", "bilinear"])
@pytest.mark.parametrize("form", ["pil", "uint8"])
@pytest.mark.slow
def test_each_operation_of_a_policy_gives_torchvisions_pixels(T, kind, form):
    image = photo(23, 18)
    policies = [
        T.RandAugment(1, 7, interpolation=kind),
        T.RandAugment(1, 29, interpolation=kind, fill=[10, 120, 250]),
        T.TrivialAugmentWide(2, kind),
    ]
    for policy in policies:
        transform = around(T, [policy], form)
        ours = fused(image, transform, 600)
        if form == "pil":
            theirs = outcomes(policy, image, 600)
        else:
            theirs = outcomes(policy, v1.PILToTensor()(image), 600) / 255
        assert len(ours.unique(dim=0)) >= 18
        assert distances(ours, theirs).max() < 0.02 and distances(theirs, ours).max() < 0.02


@pytest.mark.parametrize("increasing", [0, 1])
@pytest.mark.parametrize("kind", [Image.NEAREST, Image.BILINEAR, (Image.BILINEAR, Image.BICUBIC)])
def test_each_operation_of_timms_policy_gives_its_pixels(increasing, kind):
    settings = {"interpolation": kind, "img_mean": (124, 116, 104)}
    policy = timm_policies.rand_augment_transform("rand-m7-n1" + "-inc1" * increasing, settings)
    image, transform = photo(23, 18), around(v1, [policy], "pil")
    ours, theirs = fused(image, transform, 1500), outcomes(policy, image, 1500)
    assert distances(ours, theirs).max() < 0.02 and distances(theirs, ours).max() < 0.02


RANDOM = {
    "jitter": lambda T: [T.ColorJitter(0.8, 0.7, 0.9, 0.2)],
    "contrastive": lambda T: [
        T.RandomApply([T.ColorJitter(0.4, 0.4), T.RandomSolarize(128, 0.3)], 0.7),
        T.RandomGrayscale(0.2),
        T.GaussianBlur(5),
    ],
    "choice": lambda T: [
        T.RandomChoice([T.RandomInvert(1), T.Compose([T.RandomRotation((5, 80))])], [1, 3])
    ],
    "affine": lambda T: [T.RandomAffine((-10, 40), (0.1, 0.3), (0.7, 1.5), (-5, 25, 0, 15))],
    "cifar": lambda T: [T.AutoAugment(AutoAugmentPolicy.CIFAR10)],
    "svhn": lambda T: [T.AutoAugment(AutoAugmentPolicy.SVHN)],
    "rand": lambda T: [T.RandAugment(2, 17)],
    "trivial": lambda T: [T.TrivialAugmentWide()],
}


def least_likely(ours, theirs):
    """The lowest p-value among summaries of the images, which differences of rounding pass."""
    weights = torch.randn(ours[0].numel(), 12, generator=torch.Generator().manual_seed(0))

    def summaries(x):
        parts = x.flatten(1) @ weights / len(weights) ** 0.5, x.mean((2, 3)), x.std((2, 3))
        found = torch.cat([*parts, x.diff().abs().mean((2, 3))], 1).double().numpy()
        return found + np.random.default_rng(len(x)).normal(0, 0.02, found.shape)

    return stats.ks_2samp(summaries(ours), summaries(theirs), method="asymp").pvalue.min()


@both_versions
@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.slow
def test_outcomes_have_torchvisions_distribution(T, name):
    image, steps = photo(24, 16), RANDOM[name](T)
    ours = fused(image, around(T, steps, "pil"), 6000)
    assert least_likely(ours, outcomes(T.Compose(steps), image, 1500)) > 1e-5


@pytest.mark.slow
def test_that_comparison_tells_near_misses_apart():
    image = photo(24, 16)
    pairs = [
        (v1.ColorJitter(0.8, 0.7, 0.9, 0.2), v1.ColorJitter(0.6, 0.7, 0.9, 0.2)),
        (v1.RandAugment(2, 17), v1.RandAugment(2, 12)),
        (v1.RandomRotation((5, 30)), v1.RandomRotation((-30, -5))),
    ]
    for step, near_miss in pairs:
        ours = fused(image, around(v1, [step], "pil"), 6000)
        assert least_likely(ours, outcomes(near_miss, image, 1500)) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"interpolation": "random"},
        {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.5, "re_mode": "pixel"},
        {"auto_augment": "rand-m8-mstd101", "interpolation": "bicubic", "re_prob": 0.5},
    ],
)
@pytest.mark.slow
def test_timms_training_transform_has_its_distribution(settings):
    image, transform = photo(40, 30), create_transform(16, is_training=True, **settings)
    assert least_likely(fused(image, transform, 6000), outcomes(transform, image, 1500)) > 1e-5


def test_erased_noise_is_standard_normal_and_new_everywhere():
    transform = v1.Compose([v1.ToTensor(), v1.RandomErasing(1, value="random")])
    x = fused(Image.new("RGB", (21, 20)), transform, 200)
    values = x[x != 0]
    assert stats.kstest(values, "norm").pvalue > 1e-4
    assert len(values.unique()) > 0.99 * len(values) > 10_000


@both_versions
def test_steps_run_in_the_order_given(T):
    steps = [
        T.RandomInvert(1),
        T.Pad(3),
        T.RandomAutocontrast(1),
        T.RandomHorizontalFlip(1),
        T.RandomRotation((90, 90)),
        T.CenterCrop((30, 24)),
        T.Pad(2, 99),
        T.RandomSolarize(90, 1),
    ]
    for seed in range(12):
        shuffled = random.Random(seed).sample(steps, len(steps))
        assert (gaps(photo(40, 40), around(T, shuffled, "pil")) > 1).float().mean() < 0.01


def test_a_resize_may_follow_padding_or_another_resize():
    for first in v1.Pad(4), v1.Resize(50):
        assert gaps(photo(32, 32), around(v1, [first, v1.Resize(64)], "pil")).mean() < 0.5


STRONG = [v2.RandomResizedCrop(24), v2.RandAugment(), v2.ColorJitter(0.4, 0.4), *to_float(v2)]
WEAK = [v2.RandomResizedCrop(24), *to_float(v2), v2.RandomErasing(value="random")]


def test_a_samples_pixels_depend_on_no_backend_worker_rank_or_other_group(tmp_path):
    photos = photo_folder(tmp_path, 6)
    strong, weak = v2.Compose(STRONG), v2.Compose(WEAK)

    def pixels(transform=(strong, weak), **options):
        return column(epoch([photos, photos], 12, transform=transform, **options))

    expected = pixels(backend="packed")
    for options in {"workers": 0}, {"backend": "torch"}, {"backend": "ffcv"}:
        assert torch.equal(pixels(**options), expected), options
    share = pixels(num_replicas=3, rank=1)
    assert any(torch.equal(share, expected[first::3]) for first in range(3))
    assert torch.equal(pixels(strong)[:6], expected[:6])
    assert torch.equal(pixels(weak)[6:], expected[6:])


def test_the_steps_before_an_unknown_one_stay_fused():
    images = copies(photo(40, 30), 8)
    with_tail = v2.Compose([*STRONG[:3], lambda image: image, *STRONG[3:]])
    assert len(Pipelines(with_tail).each[0].tail) == 3
    expected = column(epoch(images, transform=v2.Compose(STRONG)))
    torch.testing.assert_close(column(epoch(images, transform=with_tail, workers=0)), expected)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([v2.RandomRotation(9, expand=True)], "it has expand"),
        ([v2.RandomApply([v2.RandomHorizontalFlip()])], "it holds RandomHorizontalFlip"),
        ([v1.ToTensor(), v1.Normalize(0.5, 0.5), v1.ColorJitter(0.2)], "is normalised"),
        ([v1.ToTensor(), v1.RandomErasing(), v1.ColorJitter(0.2)], "follows RandomErasing"),
        ([*to_float(v2), v2.RandAugment()], "the image is float"),
    ],
)
def test_what_would_change_its_meaning_is_left_to_torchvision(steps, reason):
    assert reason in Pipelines(v2.Compose(steps)).reason


def test_a_grey_group_may_get_three_channels_from_a_step_that_is_not_fused():
    ending = [v1.ToTensor(), v1.Normalize([0.2, 0.4, 0.6], [0.5] * 3)]
    transforms = [v1.Compose(ending), v1.Compose([v1.Grayscale(3), *ending])]
    images = [photo(8, 8), photo(8, 8, "L")]
    found = column(epoch([copies(one, 1) for one in images], 2, transform=transforms, workers=0))
    expected = [transform(one) for transform, one in zip(transforms, images, strict=True)]
    torch.testing.assert_close(found, torch.stack(expected))


def test_timms_conversion_scales_the_image_before_a_step_that_is_not_fused():
    image = photo(8, 8)
    transform = v1.Compose([MaybeToTensor(), v1.RandomErasing(0), v1.RandomHorizontalFlip(1)])
    found = column(epoch(copies(image, 1), transform=transform, workers=0))
    torch.testing.assert_close(found[0], transform(image))


def test_a_tensor_is_resized_without_antialiasing_if_the_step_says_so():
    images = cl.data.from_arrays(noise(1, 32, 32), [0])
    transform = v2.Compose([v2.Resize(8, antialias=False), v2.ToDtype(torch.float32, scale=True)])
    found = column(epoch(images, transform=transform, workers=0))
    torch.testing.assert_close(found[0], transform(images[0][0]))
