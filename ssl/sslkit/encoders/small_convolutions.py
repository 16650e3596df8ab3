"""Convolutions on feature maps of a few pixels, as matrix products, for float32 training on a CPU.

oneDNN's backward pass multiplies all the zero padding, which is most of such a convolution's work. Here, along each
axis, `outputs = A ((B inputs) * (G taps))` with as few products as possible (Winograd, 1980; Lavin and Gray, 2016).
"""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MAX_SIZE = 4  # on a larger map, the transforms cost what the fewer products save
_MAX_POINTWISE_SIZE = 2
_MIN_CHANNELS = 64
_MAX_PRODUCT_FRACTION = 0.75  # of a direct convolution's
_INTERPOLATION_POINTS = (0, 1, -1, 0.5, -2)  # those with the least rounding error


class Geometry(NamedTuple):
    """Along one axis."""

    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def output_size(self) -> int:
        return (self.size + 2 * self.padding - self.dilation * (self.kernel - 1) - 1) // self.stride + 1


def _factorize_axis(geometry: Geometry) -> tuple[Tensor, Tensor, Tensor]:
    """The float64 matrices A, B and G."""
    size, kernel, stride, padding, dilation = geometry
    is_plain = (kernel, stride, padding, dilation) == (3, 1, 1, 1)
    if is_plain and size == 2:  # Karatsuba
        rows = [[1, 1, 0], [1, 0, 1]], [[1, 1], [0, 1], [1, 0]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]]
        outputs, inputs, taps = (torch.tensor(matrix, dtype=torch.float64) for matrix in rows)
        return outputs, inputs, taps
    if is_plain and 2 < size <= _MAX_SIZE:  # Toom-Cook: evaluate both polynomials, multiply, and interpolate
        points = torch.tensor(_INTERPOLATION_POINTS[: size + 1], dtype=torch.float64)

        def evaluate(count: int) -> Tensor:  # the last row is the point at infinity
            return torch.cat([torch.vander(points, count, increasing=True), torch.eye(count)[-1:]])

        return evaluate(size + 2).inverse()[1:-1], evaluate(size), evaluate(kernel).flip(1)
    terms = [
        (output, output * stride + tap * dilation - padding, tap)
        for output, tap in product(range(geometry.output_size), range(kernel))
    ]
    indices = torch.tensor([term for term in terms if 0 <= term[1] < size]).view(-1, 3).long().T
    outputs, inputs, taps = (
        torch.eye(count, dtype=torch.float64)[selected]
        for count, selected in zip((geometry.output_size, size, kernel), indices, strict=True)
    )
    return outputs.T, inputs, taps


@cache
def _factorize_map(geometry: Geometry) -> tuple[Tensor, ...]:
    """A, B and G for both axes of a square map."""
    return tuple(torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in _factorize_axis(geometry))


@cache
def _build_tap_table(geometry: Geometry) -> Tensor:
    """(taps, input pixels * output pixels): 1 where that tap connects the two."""
    line = torch.einsum("or,ri,rt->tio", *_factorize_axis(geometry)).round().float()
    return torch.einsum("tio,ujp->tuijop", line, line).reshape(geometry.kernel**2, -1)


def _apply_matrix(matrix: Tensor, values: Tensor) -> Tensor:
    """(R, P) and (N, P, C) to (N, R, C)."""
    return torch.bmm(matrix.expand(len(values), -1, -1), values)


class _BatchedLinear(torch.autograd.Function):
    """(N, R, C) and (out, R, C) to (R, N, out). torch's own gradient for the weights would need a transposing copy."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(inputs, weights)
        return inputs.transpose(0, 1) @ weights.permute(1, 2, 0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weights = (values.transpose(0, 1) for values in context.saved_tensors)
        return (gradient @ weights).transpose(0, 1), (gradient.mT @ inputs).transpose(0, 1)


class SmallMapConv2d(nn.Conv2d):
    def forward(self, inputs: Tensor) -> Tensor:
        size = inputs.shape[3]
        geometry = Geometry(size, self.kernel_size[0], self.stride[0], int(self.padding[0]), self.dilation[0])
        max_size = _MAX_POINTWISE_SIZE if geometry.kernel == 1 else _MAX_SIZE
        if inputs.shape[2] != size or size > max_size or geometry.output_size < 1:
            return super().forward(inputs)
        pixels = inputs.permute(0, 2, 3, 1).flatten(1, 2)  # (N, pixels, C)
        if geometry.kernel == 1:
            outputs = F.linear(pixels, self.weight.flatten(1))
        elif self.groups > 1:
            matrices = (self.weight.flatten(1) @ _build_tap_table(geometry)).unflatten(1, (size * size, -1))
            outputs = (pixels.permute(2, 0, 1).contiguous() @ matrices).permute(1, 2, 0)
        else:
            to_outputs, from_inputs, from_taps = _factorize_map(geometry)
            if len(from_inputs) > _MAX_PRODUCT_FRACTION * (geometry.output_size * geometry.kernel) ** 2:
                return super().forward(inputs)
            weights = _apply_matrix(from_taps, self.weight.permute(0, 2, 3, 1).flatten(1, 2))  # (out, products, C)
            products = _BatchedLinear.apply(_apply_matrix(from_inputs, pixels), weights)  # (products, N, out)
            outputs = _apply_matrix(to_outputs, products.transpose(0, 1))
        outputs = outputs.contiguous() if self.bias is None else outputs.contiguous() + self.bias
        return outputs.unflatten(1, (geometry.output_size, -1)).permute(0, 3, 1, 2)


def use_small_map_convolutions(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Conv2d and _is_supported(layer):
            layer.__class__ = SmallMapConv2d


def _is_supported(layer: nn.Conv2d) -> bool:
    settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    if layer.padding_mode != "zeros" or any(len(set(pair)) > 1 for pair in settings):
        return False
    if layer.kernel_size == (1, 1):
        return (layer.groups, layer.stride, layer.padding) == (1, (1, 1), (0, 0))
    if layer.groups > 1:  # oneDNN has a fast kernel for 3 x 3
        return layer.groups == layer.in_channels == layer.out_channels and layer.kernel_size[0] > 3
    return min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS
