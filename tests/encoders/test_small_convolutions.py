from copy import deepcopy

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch import nn

from sslkit.encoders.small_convolutions import SmallMapConv2d, use_small_map_convolutions
from sslkit.training.muon import orthogonalise
from support import assemble_training, build_tiny_settings


@given(
    st.integers(1, 5),
    st.sampled_from([1, 2, 3, 7]),
    st.integers(1, 2),
    st.integers(0, 3),
    st.integers(1, 2),
    st.booleans(),
)
@example(2, 3, 1, 1, 1, False)
@example(3, 3, 1, 1, 1, False)
@example(4, 3, 1, 1, 1, False)
@example(4, 7, 1, 3, 1, True)
@example(2, 1, 1, 0, 1, False)
def test_outputs_and_gradients_are_torchs_in_float64(size, kernel, stride, padding, dilation, is_depthwise):
    assume(size + 2 * padding > dilation * (kernel - 1))
    torch.manual_seed(0)
    layer = nn.Conv2d(64, 64 if is_depthwise else 72, kernel, stride, padding, dilation, 64 if is_depthwise else 1)
    reference = deepcopy(layer).double()
    use_small_map_convolutions(layer)
    inputs = torch.randn(3, 64, size, size, requires_grad=True)
    results = []
    for module in (layer, reference):
        outputs = module(inputs.to(module.weight.dtype))
        gradients = torch.autograd.grad(outputs.sin().sum(), [inputs, *module.parameters()])
        results.append([value.double() for value in (outputs, *gradients)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_only_float32_training_uses_them(precision, images):
    settings = build_tiny_settings("simclr", "resnet", precision=precision, backbone__args__channels=[8, 8, 64, 64])
    trainer, _ = assemble_training("simclr", images, settings)
    assert isinstance(trainer.method.backbone.model.layer4[0].conv2, SmallMapConv2d) == (precision == "fp32")


@pytest.mark.parametrize("rank", [3, 64])
def test_muons_gram_iteration_is_stable_in_float32(rank):
    torch.manual_seed(0)
    matrix = (torch.randn(64, rank) @ torch.randn(rank, 576)).double()
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = left * values @ right
    assert (orthogonalise(matrix[None].float(), torch.float32)[0] - expected).norm() < 0.02 * expected.norm()
