"""BatchNorm over the samples of all processes, with one collective in each direction.

torch's SyncBatchNorm refuses CPUs, and waits for the device in every layer to learn the processes' batch sizes. Here
they are equal.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def synchronise_batchnorm(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.forward = MethodType(_forward_synchronised, layer)  # type: ignore[method-assign]


@contextmanager
def use_local_statistics(model: nn.Module) -> Iterator[None]:
    """For a pass that one process makes alone."""
    layers = [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and "forward" in vars(layer)]
    forwards = [vars(layer).pop("forward") for layer in layers]
    try:
        yield
    finally:
        for layer, forward in zip(layers, forwards, strict=True):
            layer.forward = forward  # type: ignore[method-assign]


def _reshape_per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


def _compute_global_moments(inputs: Tensor) -> tuple[Tensor, Tensor]:
    values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    variance, mean = torch.var_mean(values, [0, *range(2, inputs.ndim)], correction=0)
    # In float64, subtracting these moments does not lose precision.
    moments = torch.stack([mean.double(), variance.double() + mean.double().square()])
    dist.all_reduce(moments)
    global_mean, mean_square = moments / dist.get_world_size()
    return global_mean.to(mean.dtype), (mean_square - global_mean.square()).clamp_min(0).to(mean.dtype)


class _Normalise(torch.autograd.Function):
    """Its backward pass accounts for `mean` and `variance` being those of all processes' inputs."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        context.save_for_backward(inputs, weight, mean, (variance + eps).rsqrt())
        return nn.functional.batch_norm(inputs, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, mean, inverse_std = context.saved_tensors
        axes = [0, *range(2, inputs.ndim)]
        centred = inputs - _reshape_per_channel(mean, inputs)
        bias_gradient = gradient.sum(axes, dtype=mean.dtype)
        weight_gradient = (gradient * centred).sum(axes) * inverse_std
        sums = torch.stack([bias_gradient, weight_gradient])
        dist.all_reduce(sums)
        mean_gradient, mean_product = sums / (inputs.numel() // len(mean) * dist.get_world_size())
        scale = weight * inverse_std
        result = centred.mul_(_reshape_per_channel(-scale * inverse_std * mean_product, inputs))
        result.addcmul_(gradient, _reshape_per_channel(scale, inputs))
        result.sub_(_reshape_per_channel(scale * mean_gradient, inputs))
        return result.to(inputs.dtype), weight_gradient, bias_gradient, None, None, None


def _forward_synchronised(layer: Any, inputs: Tensor) -> Tensor:
    if not layer.training:
        return type(layer).forward(layer, inputs)
    mean, variance = _compute_global_moments(inputs.detach())
    if layer.track_running_stats:
        count = inputs.numel() // len(mean) * dist.get_world_size()
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * count / (count - 1), layer.momentum)
        layer.num_batches_tracked += 1
    weight, bias = (layer.weight, layer.bias) if layer.affine else (torch.ones_like(mean), torch.zeros_like(mean))
    outputs = _Normalise.apply(inputs, weight, bias, mean, variance, layer.eps)
    return layer.act(layer.drop(outputs)) if isinstance(layer, BatchNormAct2d) else outputs
