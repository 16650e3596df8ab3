"""Stochastic depth that follows each view's key instead of torch's global generator."""

from timm.layers import DropPath
from torch import Tensor, nn

from sslkit.randomness import Keys


class KeyedDropPath(nn.Module):
    """`forward` does not read `probability`, so blocks with different rates share one compiled graph."""

    scales: Tensor  # (rows,) 0 for a dropped row and 1 / (1 - probability) otherwise, set before each forward

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability

    def forward(self, branch: Tensor) -> Tensor:
        if not self.training:
            return branch
        scales = self.scales.to(branch.dtype).view(-1, *[1] * branch.ndim)
        # Windowed models have several consecutive rows per image.
        return (branch.unflatten(0, (len(scales), -1)) * scales).flatten(0, 1)


def replace_drop_paths(model: nn.Module, is_uniform: bool = False) -> list[KeyedDropPath]:
    """Replace timm's drop paths in `model`, and return the replacements."""
    modules = dict(model.named_modules())
    rates = {name: module.drop_prob for name, module in modules.items() if isinstance(module, DropPath)}
    if not any(rates.values()):
        return []
    # timm puts an Identity in a block whose rate is 0, which would need a compiled graph of its own.
    attributes = {name.rpartition(".")[2] for name in rates if "drop_path" in name.rpartition(".")[2]}
    for name, module in modules.items():
        if isinstance(module, nn.Identity) and name.rpartition(".")[2] in attributes:
            rates[name] = 0.0
    layers = {name: KeyedDropPath(max(rates.values()) if is_uniform else rate) for name, rate in rates.items()}
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    return sorted(layers.values(), key=lambda layer: not layer.probability)  # rate 0 last: it must not shift the draws


def sample_drop_masks(layers: list[KeyedDropPath], keys: Keys) -> None:
    for layer, draws in zip(layers, keys.fork("drop path").uniform(len(layers)).T, strict=True):
        layer.scales = (draws >= layer.probability).double() / (1 - layer.probability)
