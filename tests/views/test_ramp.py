import pytest
import torch
import torchvision.transforms.v2.functional as tv

import sslkit
from support import METHODS, assemble_training, build_tiny_settings, compute_gradients_and_state, load_first_samples


@pytest.mark.parametrize("resident", [True, False])
def test_views_grow_by_thirds_and_smaller_ones_keep_their_size(resident, images):
    settings = build_tiny_settings(
        "swav", image_size=32, resolution_ramp=0.5, resident=resident, views__global__jitter=0
    )
    samples = load_first_samples(*assemble_training("swav", images, settings))
    full = samples.build_views(slice(None))
    for fraction, size in [(0, 16), (0.33, 16), (0.34, 24), (0.67, 32), (1, 32)]:
        views = samples.build_views(slice(None), fraction)
        torch.testing.assert_close(views["global"].inputs, tv.resize(full["global"].inputs, size), atol=1e-4, rtol=0)
        assert torch.equal(views["local"].inputs, full["local"].inputs)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_ramps_alike_in_micro_batches(name, images):
    whole = compute_gradients_and_state(name, images, resolution_ramp=0.75)
    parts = compute_gradients_and_state(name, images, resolution_ramp=0.75, runtime__micro_batch=3)
    torch.testing.assert_close(parts, whole, rtol=1e-6, atol=1e-7)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(whole[1], compute_gradients_and_state(name, images)[1], rtol=1e-6, atol=1e-7)


def test_a_backbone_of_one_size_is_refused_before_anything_is_written(images, tmp_path):
    settings = build_tiny_settings("simclr", resolution_ramp=0.5, backbone__args__dynamic_img_size=False)
    with pytest.raises(sslkit.InputError, match=r"cannot encode views of (8|12) px"):
        sslkit.pretrain("simclr", images, tmp_path / "run", set=settings)
    assert not (tmp_path / "run").exists()
