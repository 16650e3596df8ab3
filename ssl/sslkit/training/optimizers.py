"""Optimizers with their learning-rate and weight-decay schedules."""

import math
from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from sslkit.distributed.shards import compute_norms, get_local, is_sharded, select_local_rows, wrap_local_rows
from sslkit.encoders.backbone import BaseBackbone
from sslkit.settings import Fraction, Settings
from sslkit.training.hardware import Precision, get_compute_dtype
from sslkit.training.muon import Muon

Momentum = Annotated[float, Field(ge=0, lt=1)]
Groups = list[dict[str, Any]]
_TOKENS = ("_token", "pos_embed")


class OptimizerSettings(Settings):
    name: Literal["adamw", "larc", "lars", "muon", "sgd"] = "adamw"
    lr: NonNegativeFloat = 1e-3  # the peak, at a global batch of `lr_batch_size`
    lr_batch_size: PositiveInt = 256
    lr_scaling: Literal["linear", "sqrt", "none"] = "sqrt"
    initial_lr: NonNegativeFloat = 0.0  # where the warm-up starts
    final_lr: NonNegativeFloat = 0.0
    warmup: Fraction = 0.1  # of the run
    weight_decay: NonNegativeFloat = 0.05
    final_weight_decay: NonNegativeFloat | None = None  # reached along a cosine
    betas: tuple[Momentum, Momentum] = (0.9, 0.999)  # AdamW
    momentum: Momentum = 0.9  # all but AdamW
    trust: PositiveFloat = 0.001  # LARS and LARC
    clip: PositiveFloat | None = None  # the largest gradient norm
    clip_by: Literal["tensor", "module"] = "tensor"  # a module is the backbone, or one head
    backbone_lr: Fraction = 1.0  # of the backbone's last layer, relative to the heads'
    layer_decay: Fraction = 1.0  # of each earlier layer, relative to the next one's
    patch_embedding_lr: Fraction = 1.0  # relative to the rest of the first layer
    heads_first: float = Field(0.0, ge=0, le=0.5)  # the fraction of the run for which the backbone is frozen


def _interpolate_cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def _compute_backbone_lr_scales(model: nn.Module, settings: OptimizerSettings) -> dict[Tensor, float]:
    """Of the learning rate, for each parameter that does not follow the heads' schedule."""
    scales: dict[Tensor, float] = {}
    if (settings.backbone_lr, settings.layer_decay, settings.patch_embedding_lr, settings.heads_first) != (1, 1, 1, 0):
        for backbone in (module for module in model.modules() if isinstance(module, BaseBackbone)):
            for parameter, depth in backbone.get_layer_depths().items():
                scales[parameter] = settings.backbone_lr * settings.layer_decay**depth
            for parameter in backbone.get_patch_embedding_parameters() if settings.patch_embedding_lr != 1 else ():
                scales[parameter] *= settings.patch_embedding_lr
    return scales


def _group_by_lr_scale(weights: dict[Tensor, Tensor], scales: dict[Tensor, float], decays: bool) -> Groups:
    """`weights` maps each parameter to the tensor that is optimized."""
    by_lr_scale = defaultdict[float | None, list[Tensor]](list, {None: []})
    for parameter, weight in weights.items():
        by_lr_scale[scales.get(parameter)].append(weight)
    return [{"params": group, "backbone_lr_scale": scale, "decays": decays} for scale, group in by_lr_scale.items()]


def _get_undecayed_parameters(model: nn.Module) -> set[Tensor]:
    """Biases, gains, tokens, position tables, and whatever a timm model names in `no_weight_decay`."""
    undecayed: set[Tensor] = {
        value for name, value in model.named_parameters() if value.ndim <= 1 or name.endswith(_TOKENS)
    }
    for backbone in (module for module in model.modules() if isinstance(module, BaseBackbone)):
        patterns = backbone.model.no_weight_decay() if hasattr(backbone.model, "no_weight_decay") else ()
        for name, value in backbone.model.named_parameters():
            if any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for pattern in patterns):
                undecayed.add(value)
    return undecayed


def _build_elementwise_optimizer(settings: OptimizerSettings, groups: Groups, device: torch.device) -> Optimizer:
    """A fused AdamW or SGD. Their own weight decay cannot be a tensor, so `ScheduledOptimizer` applies it."""
    if settings.name in ("adamw", "muon"):
        return AdamW(groups, betas=settings.betas, weight_decay=0, fused=True, capturable=device.type == "cuda")
    optimizer = SGD(groups, momentum=settings.momentum, fused=True)
    for group in groups if settings.momentum else ():
        for parameter in group["params"]:  # the fused kernel needs a buffer for all parameters or for none
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _apply_lars(
    weights: list[Tensor], gradients: list[Tensor], weight_decay: Tensor, trust: float, like: Tensor
) -> None:
    """Add the weight decay to each gradient, and scale the sum by its trust ratio (You et al., 2017)."""
    weight_norms = compute_norms(weights, like)
    gradient_norms = compute_norms(gradients, like)
    ratios = trust * weight_norms / (gradient_norms + weight_decay * weight_norms + 1e-8)
    ratios = ratios.where((weight_norms > 0) & (gradient_norms > 0), 1)
    torch._foreach_add_(gradients, torch._foreach_mul(weights, weight_decay))
    torch._foreach_mul_(gradients, ratios.unbind())


class ScheduledOptimizer:
    """Learning rates and weight decay live in a device tensor, so `update` launches the same kernels at every step."""

    def __init__(self, model: nn.Module, settings: OptimizerSettings, batch_size: int, precision: Precision) -> None:
        self.settings = settings
        power = {"linear": 1, "sqrt": 0.5, "none": 0}[settings.lr_scaling]
        self.peak_lr = settings.lr * (batch_size / settings.lr_batch_size) ** power
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._first = first = next(iter(self.parameters.values()))
        # Plain tensors, also under FSDP: this process's rows of each parameter, in the parameter's own memory.
        self._weights: dict[Tensor, Tensor] = {value: get_local(value) for value in self.parameters.values()}
        undecayed = set() if settings.name == "larc" else _get_undecayed_parameters(model)
        matrices = {value: weight for value, weight in self._weights.items() if value not in undecayed}
        others = {value: weight for value, weight in self._weights.items() if value in undecayed}
        owners = {weight: value for value, weight in matrices.items()}
        lr_scales = _compute_backbone_lr_scales(model, settings)
        matrix_groups = _group_by_lr_scale(matrices, lr_scales, decays=True)
        other_groups = _group_by_lr_scale(others, lr_scales, decays=False)
        self.optimizers = [
            Muon(matrix_groups, settings.momentum, get_compute_dtype(precision), owners)
            if settings.name == "muon"
            else _build_elementwise_optimizer(settings, matrix_groups, first.device),
            _build_elementwise_optimizer(settings, other_groups, first.device),
        ]
        self._optimizer_by_parameter = dict.fromkeys(matrices, self.optimizers[0])
        self._optimizer_by_parameter |= dict.fromkeys(others, self.optimizers[1])
        self._groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        # The fused CUDA kernels read the learning rate as float32.
        dtype = torch.float32 if first.is_cuda else first.dtype
        self._schedule = torch.zeros(1 + len(self._groups), dtype=dtype, device=first.device)
        self._weight_decay, *rates = self._schedule.unbind()
        for group, rate in zip(self._groups, rates, strict=True):
            group["lr"] = rate

    def get_learning_rate(self, done: float) -> float:
        warmup = self.settings.warmup
        if done <= warmup:
            initial_lr = min(self.settings.initial_lr, self.peak_lr)
            return initial_lr + (self.peak_lr - initial_lr) * done / warmup
        return _interpolate_cosine(
            self.peak_lr, min(self.settings.final_lr, self.peak_lr), (done - warmup) / (1 - warmup)
        )

    def step(self, done: float) -> Tensor:
        self.set_progress(done)
        return self.update()

    def set_progress(self, done: float) -> None:
        """Set the learning rates and the weight decay for the fraction `done` of the schedule."""
        settings = self.settings
        final_decay = settings.weight_decay if settings.final_weight_decay is None else settings.final_weight_decay
        backbone_ramp = min(1, max(0, done / settings.heads_first - 1)) if settings.heads_first else 1
        scales = [group["backbone_lr_scale"] for group in self._groups]
        rates = [self.get_learning_rate(done) * (1 if scale is None else backbone_ramp * scale) for scale in scales]
        values = torch.tensor(
            [_interpolate_cosine(settings.weight_decay, final_decay, done), *rates], dtype=self._schedule.dtype
        )
        self._schedule.copy_(values, non_blocking=True)

    def get_gradients(self) -> list[Tensor]:
        """This process's rows of them."""
        return [get_local(value.grad) for value in self._weights if value.grad is not None]

    def compute_gradient_norms(self) -> Tensor:
        return compute_norms(self.get_gradients(), self._first)

    def clear_gradients(self) -> None:
        for parameter, weight in self._weights.items():
            parameter.grad = weight.grad = None

    @torch.no_grad()
    def update(self) -> Tensor:
        """Update the parameters and clear their gradients. Returns the gradient norm before clipping."""
        for parameter, weight in self._weights.items() if is_sharded(self._first) else ():
            weight.data = get_local(parameter)  # FSDP may have moved it, to pad it
            weight.grad = None if parameter.grad is None else get_local(parameter.grad)
        gradients = self.get_gradients()
        norms = self.compute_gradient_norms()
        if self.settings.clip:
            clipped_norms = norms if self.settings.clip_by == "tensor" else self._compute_module_norms(norms)
            torch._foreach_mul_(gradients, (self.settings.clip / (clipped_norms + 1e-6)).clamp_max(1).unbind())
        for group in self._groups:
            weights = [value for value in group["params"] if value.grad is not None]
            if weights and group["decays"]:
                self._apply_weight_decay(weights, group["lr"])
        for optimizer in self.optimizers:
            optimizer.step()
        self.clear_gradients()
        return norms.norm()

    def _compute_module_norms(self, norms: Tensor) -> Tensor:
        """For each gradient, the norm of all in its module. A method's own tokens count as its backbone's."""
        names = [name for name, value in self.parameters.items() if value.grad is not None]
        modules = [name.partition(".")[0] if "." in name else "backbone" for name in names]
        by_module = defaultdict[str, list[Tensor]](list)
        for module, norm in zip(modules, norms.unbind(), strict=True):
            by_module[module].append(norm)
        totals = {module: torch.stack(parts).norm() for module, parts in by_module.items()}
        return torch.stack([totals[module] for module in modules])

    def _apply_weight_decay(self, weights: list[Any], lr: Tensor) -> None:
        gradients = [weight.grad for weight in weights]
        weight_decay = self._weight_decay.to(weights[0].dtype)
        if self.settings.name in ("larc", "lars"):
            _apply_lars(weights, gradients, weight_decay, self.settings.trust, self._first)
        elif self.settings.name == "sgd":
            torch._foreach_add_(gradients, torch._foreach_mul(weights, weight_decay))
        else:
            torch._foreach_mul_(weights, 1 - lr * weight_decay)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value if key == "step" else wrap_local_rows(value, parameter)
            for name, parameter in self.parameters.items()
            for key, value in self._optimizer_by_parameter[parameter].state.get(self._weights[parameter], {}).items()
            if value is not None
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            parameter = self.parameters[name]
            if key == "momentum" and not isinstance(self._optimizer_by_parameter[parameter], Muon):
                # Format version 1 gave the matrices in timm's `no_weight_decay` to Muon. AdamW starts them afresh.
                continue
            # Fused kernels need the moments in their parameter's memory layout.
            weight = self._weights[parameter]
            restored = value if key == "step" else torch.empty_like(weight).copy_(select_local_rows(value, parameter))
            self._optimizer_by_parameter[parameter].state[weight][key] = restored.to(weight.device)
