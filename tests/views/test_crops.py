import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as tv
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torchvision.transforms import RandomResizedCrop

from sslkit.methods import View
from sslkit.randomness import Keys
from sslkit.views.crops import BatchCropper, compute_crop_boxes, crop_image, sample_crop_parameters
from support import assemble_training, build_tiny_settings, load_first_samples


def sample_boxes(view, size, count, seed=0):
    return compute_crop_boxes(view, sample_crop_parameters(view, Keys.at(seed, 0, range(count))), np.array([size]))


@given(st.integers(1, 500), st.integers(1, 500), st.floats(0.01, 1))
def test_boxes_lie_inside_the_image(height, width, minimum):
    boxes = sample_boxes(View(scale=(minimum, 1)), (height, width), 50)
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] >= 1).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= (height, width)).all()


@pytest.mark.parametrize(("size", "scale"), [((375, 500), (0.08, 1)), ((32, 32), (0.4, 1)), ((40, 300), (0.15, 1))])
def test_boxes_are_distributed_as_torchvisions(size, scale):
    torch.manual_seed(0)
    expected = np.array(
        [RandomResizedCrop.get_params(torch.empty(1, *size), scale, (3 / 4, 4 / 3)) for _ in range(3000)]
    )
    actual = sample_boxes(View(scale=scale), size, 3000)
    assert min(stats.ks_2samp(a, b).pvalue for a, b in zip(actual.T, expected.T, strict=True)) > 1e-3


@given(st.integers(4, 40), st.integers(4, 40), st.integers(4, 48), st.sampled_from([1, 3, 5]))
def test_both_croppers_agree_with_torchvision(height, width, size, channels):
    image = torch.randint(256, (channels, height, width), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    boxes = sample_boxes(View(), (height, width), 6, seed=size)
    expected = torch.stack([tv.resized_crop(image.float(), *box, [size, size]) for box in boxes.tolist()])

    one_by_one = torch.cat(crop_image(image[None].contiguous(memory_format=torch.channels_last), boxes, size))
    torch.testing.assert_close(one_by_one.float(), expected, atol=1.1, rtol=0)

    canvas = torch.full((2, 40, channels, 40), 1e6)  # what lies outside the image must not leak in
    canvas[:, :height, :, :width] = image.transpose(0, 1)
    batched = BatchCropper(40, size, torch.device("cpu"), torch.float32)(canvas, torch.from_numpy(boxes))
    torch.testing.assert_close(batched, expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("resident", [True, False])
def test_bicubic_views_are_pillows(resident, images):
    view = {"scale": [1, 1], "ratio": [1.2, 1.2], "flip": 0, "interpolation": "bicubic"}
    trainer, loader = assemble_training(
        "mae", images, build_tiny_settings("mae", resident=resident, views__global=view)
    )
    samples = load_first_samples(trainer, loader)
    pixels = 255 * (samples.build_views(slice(1))["global"].inputs[0].permute(1, 2, 0) * loader.std + loader.mean)
    image = Image.open(sorted(images.glob("*/*"))[samples.indices[0]])
    expected = np.array(image.resize((16, 16), Image.Resampling.BICUBIC))
    np.testing.assert_allclose(pixels, expected, atol=1.5)
