import pytest
import torch
import torchvision.transforms.v2.functional as tv
from hypothesis import given
from hypothesis import strategies as st

from sslkit.methods import View
from sslkit.randomness import Keys
from sslkit.views import augment, operations
from sslkit.views.augment import Augmentation

ALL_AUGMENTATIONS = View(
    count=2, jitter=0.8, brightness=0.8, contrast=0.8, saturation=1.2, hue=0.5, grey=0.2, blur=0.5, solarize=0.3
)
MEAN = torch.tensor([0.4, 0.5, 0.6])
STD = torch.tensor([0.2, 0.3, 0.25])


def augment_with_torchvision(image, step_schedule, row):
    image = image / 255
    if step_schedule.applies["flip"][row]:
        image = tv.horizontal_flip(image)
    if step_schedule.applies["jitter"][row]:
        strengths = [*step_schedule.factors[row].tolist(), step_schedule.hue[row].item()]
        for kind in step_schedule.order[row]:
            operation = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue)[kind]
            image = operation(image, strengths[kind])
    if step_schedule.applies["grey"][row]:
        image = tv.rgb_to_grayscale(image, 3)
    if step_schedule.applies["blur"][row]:
        image = tv.gaussian_blur(image, 13, step_schedule.sigma[row].item())
    if step_schedule.applies["solarize"][row]:
        image = tv.solarize(image, 0.5)
    return tv.normalize(image, MEAN, STD)


@given(st.integers(0, 1000), st.sampled_from([1, 64, 255]))
def test_agrees_with_torchvision_image_by_image(seed, level_step):
    crops = torch.randint(256, (24, 3, 14, 14), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    crops = crops // level_step * level_step  # coarse levels give greys and ties between channels
    step_schedule = Augmentation(ALL_AUGMENTATIONS, Keys.at(seed, 0, range(24)))
    expected = torch.stack([augment_with_torchvision(image, step_schedule, row) for row, image in enumerate(crops)])
    torch.testing.assert_close(step_schedule(crops, MEAN, STD), expected, atol=1e-4, rtol=0)


def test_working_in_cache_sized_pieces_changes_nothing(monkeypatch):
    crops = torch.rand(20, 3, 16, 16)
    step_schedule = Augmentation(ALL_AUGMENTATIONS, Keys.at(0, 0, range(20)))
    untouched = crops.clone()
    whole = step_schedule(crops, MEAN, STD)
    monkeypatch.setattr(augment, "_CACHED_VALUES", 3 * crops[0].numel())
    torch.testing.assert_close(step_schedule(crops, MEAN, STD), whole, atol=1e-4, rtol=0)
    assert torch.equal(crops, untouched)


def test_parameters_have_the_stated_distributions():
    view = View(count=3, jitter=0.8, brightness=1.5, contrast=0.4, hue=0.1, blur=(1.0, 0.1), solarize=(0, 0.2, 0))
    step_schedule = Augmentation(view, Keys.at(0, 0, range(30_000)))
    rates = {name: chosen.view(-1, 3).float().mean(0).tolist() for name, chosen in step_schedule.applies.items()}
    expected = {"flip": [0.5] * 3, "jitter": [0.8] * 3, "grey": [0] * 3, "blur": [1, 0.1, 0.1], "solarize": [0, 0.2, 0]}
    assert rates == {name: pytest.approx(chances, abs=0.015) for name, chances in expected.items()}
    for values, bounds in [
        (step_schedule.factors[:, 0], (0, 2.5)),
        (step_schedule.factors[:, 1], (0.6, 1.4)),
        (step_schedule.hue, (-0.1, 0.1)),
    ]:
        assert [end.item() for end in values.aminmax()] == pytest.approx(bounds, abs=1e-3)
    _, counts = step_schedule.order.unique(dim=0, return_counts=True)
    assert counts.tolist() == pytest.approx([30_000 / 24] * 24, rel=0.1)


@pytest.mark.parametrize("channels", [1, 2, 13])
def test_any_channel_count(channels):
    crops = torch.rand(8, channels, 9, 9)
    views = Augmentation(ALL_AUGMENTATIONS, Keys.at(0, 0, range(8)))(crops, torch.zeros(channels), torch.ones(channels))
    assert views.shape == crops.shape
    assert 0 <= views.min() < views.max() <= 1 + 1e-6


def test_blur_wider_than_the_image_keeps_a_flat_one_flat():
    torch.testing.assert_close(operations.blur(torch.ones(1, 3, 4, 4), torch.tensor([5.0]), 15), torch.ones(1, 3, 4, 4))


def augment_multichannel(crops, **view):
    step_schedule = Augmentation(View(flip=0, **view), Keys.at(0, 0, range(len(crops))), is_8_bit=False)
    return step_schedule(crops, torch.zeros(crops.shape[1]), torch.ones(crops.shape[1]))


def test_hue_grey_and_saturation_leave_other_channel_counts_alone():
    crops = 3 * torch.rand(16, 5, 8, 8) - 1
    torch.testing.assert_close(augment_multichannel(crops, jitter=1, brightness=0, contrast=0, hue=0.5, grey=1), crops)


def test_contrast_keeps_each_scientific_channels_mean():
    crops = torch.rand(16, 5, 8, 8) + torch.arange(5.0)[:, None, None]
    views = augment_multichannel(crops, jitter=1, brightness=0, contrast=0.5)
    torch.testing.assert_close(views.mean((2, 3)), crops.mean((2, 3)))
    ratios = views.std((2, 3)) / crops.std((2, 3))
    assert 0.5 <= ratios.min() < 0.9 < 1.1 < ratios.max() <= 1.5


def test_gain_is_per_channel_and_noise_is_gaussian_and_fresh():
    gains = augment_multichannel(torch.ones(500, 4, 2, 2), gain=0.3)
    assert torch.equal(gains.amin((2, 3)), gains.amax((2, 3)))
    assert [float(end) for end in gains.aminmax()] == pytest.approx([0.7, 1.3], abs=0.01)
    assert gains[..., 0, 0].T.corrcoef().fill_diagonal_(0).abs().max() < 0.15

    noise = augment_multichannel(torch.zeros(100, 2, 48, 48), noise=0.2).flatten(1)
    assert noise.std(1).mean() == pytest.approx(0.1, abs=0.02) and noise.std(1).max() < 0.21
    assert (noise / noise.std(1, keepdim=True)).pow(4).mean() == pytest.approx(3, abs=0.1)
    assert noise.corrcoef().fill_diagonal_(0).abs().max() < 0.1


@pytest.mark.parametrize(("channels", "is_8_bit"), [(3, True), (3, False), (1, False), (5, False)])
def test_the_fixed_shape_path_traces_as_one_graph_and_gives_the_same_views(channels, is_8_bit):
    view = ALL_AUGMENTATIONS.model_copy(update={"turn": (0.7,), "gain": 0.2, "noise": 0.1})
    crops = torch.randint(256, (40, channels, 14, 14), dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
    mean = torch.rand(channels)
    std = 0.5 + torch.rand(channels)
    torch.compiler.reset()
    traced = torch.compile(augment.augment_fixed_shape, backend="aot_eager", fullgraph=True, dynamic=False)
    for step in range(2):
        step_schedule = Augmentation(view, Keys.at(0, step, range(40)), is_8_bit=is_8_bit)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            views = traced(
                crops, *step_schedule.upload_parameters(channels, crops.device), step_schedule.options, mean, std
            )
        torch.testing.assert_close(views, step_schedule(crops, mean, std), atol=1e-4, rtol=0)
