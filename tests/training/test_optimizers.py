import pytest
import torch
from torch import nn

from sslkit.encoders.architectures import Architecture
from sslkit.encoders.backbone import Backbone
from sslkit.training.optimizers import OptimizerSettings, ScheduledOptimizer
from support import BACKBONES


def run_steps(done=0.5, **settings):
    torch.manual_seed(0)
    layer = nn.Linear(4, 3).double()
    before = [value.detach().clone() for value in layer.parameters()]
    gradients = [torch.randn_like(value) for value in before]
    layer.weight.grad, layer.bias.grad = (gradient.clone() for gradient in gradients)
    ScheduledOptimizer(layer, OptimizerSettings(lr=0.5, warmup=done, **settings), 256, "fp64").step(done)
    return before, gradients, [old - new.detach() for old, new in zip(before, layer.parameters(), strict=True)]


@pytest.mark.parametrize("decay", [0, 0.1])
def test_lars_adapts_and_decays_weights_but_not_biases(decay):
    (weight, _), gradients, updates = run_steps(name="lars", weight_decay=decay)
    trust = 0.001 * weight.norm() / (gradients[0].norm() + decay * weight.norm())
    torch.testing.assert_close(updates, [0.5 * trust * (gradients[0] + decay * weight), 0.5 * gradients[1]])


def test_larc_adapts_and_decays_biases_too():
    weights, gradients, updates = run_steps(name="larc", weight_decay=0.1, trust=0.02)
    for weight, gradient, update in zip(weights, gradients, updates, strict=True):
        trust = 0.02 * weight.norm() / (gradient.norm() + 0.1 * weight.norm())
        torch.testing.assert_close(update, 0.5 * trust * (gradient + 0.1 * weight))


def test_clipping_by_module_keeps_the_ratios_within_each():
    model = nn.ModuleDict({"backbone": nn.Linear(3, 1), "head": nn.Linear(3, 1)}).double()
    for scale, layer in zip((1.0, 0.01), model.values(), strict=True):
        for parameter in layer.parameters():
            parameter.data.zero_()
            parameter.grad = torch.full_like(parameter, scale)  # norms of 2 and 0.02
    settings = OptimizerSettings(name="sgd", lr=1, warmup=0.5, clip=0.5, clip_by="module")
    ScheduledOptimizer(model, settings, 256, "fp64").step(0.5)
    updates = -nn.utils.parameters_to_vector(model.parameters())
    assert updates.tolist() == pytest.approx([0.25] * 4 + [0.01] * 4, rel=1e-5)


def test_the_patch_embedding_has_its_own_rate_and_the_warmup_its_own_start():
    backbone = Backbone(Architecture(**BACKBONES["vit"]), 16, 3).double()
    for parameter in backbone.parameters():
        parameter.data.zero_()
        parameter.grad = torch.ones_like(parameter)
    settings = OptimizerSettings(name="sgd", lr=1, initial_lr=0.5, warmup=0.4, patch_embedding_lr=0.2, layer_decay=0.5)
    ScheduledOptimizer(backbone, settings, 256, "fp64").step(0.2)
    model = backbone.model
    updates = [-value.mean().item() for value in (model.patch_embed.proj.weight, model.pos_embed, model.norm.weight)]
    assert updates == pytest.approx([0.75 * 0.5**2 * 0.2, 0.75 * 0.5**2, 0.75])


def test_clipping_is_per_tensor_and_decay_follows_its_cosine():
    (weight, _), gradients, updates = run_steps(name="sgd", clip=0.1, weight_decay=0.04, final_weight_decay=0.4)
    clipped = [0.1 * gradient / gradient.norm() for gradient in gradients]
    torch.testing.assert_close(updates, [0.5 * (clipped[0] + 0.22 * weight), 0.5 * clipped[1]], atol=1e-6, rtol=0)


@pytest.mark.parametrize(("scaling", "peak"), [("linear", 0.4), ("sqrt", 0.2), ("none", 0.1)])
def test_learning_rate_warms_up_then_follows_a_cosine(scaling, peak):
    settings = OptimizerSettings(lr=0.1, lr_scaling=scaling, warmup=0.2, final_lr=0.02)
    rates = map(ScheduledOptimizer(nn.Linear(2, 2), settings, 1024, "fp32").get_learning_rate, [0.05, 0.2, 0.6, 1])
    assert list(rates) == pytest.approx([peak / 4, peak, (peak + 0.02) / 2, 0.02])


def test_muon_follows_its_formula_for_lone_and_batched_matrices():
    torch.manual_seed(0)
    weights = [torch.randn(shape, dtype=torch.float64) for shape in [(4, 6), (4, 6), (7, 3), (5, 2, 3, 3)]]
    expected = [weight.clone() for weight in weights]
    momenta = [0] * len(weights)
    model = nn.ParameterList(weights)
    weights = list(model)
    settings = OptimizerSettings(name="muon", lr=0.1, weight_decay=0.5, warmup=0.5)
    optimizer = ScheduledOptimizer(model, settings, 256, "fp64")
    for _ in range(2):
        for number, weight in enumerate(weights):
            weight.grad = torch.randn_like(weight)
            momenta[number] = 0.9 * momenta[number] + weight.grad
            left, values, right = torch.linalg.svd((weight.grad + 0.9 * momenta[number]).flatten(1), False)
            values = values / values.norm()
            for _ in range(5):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            update = left * values @ right
            expected[number] = 0.95 * expected[number] - 0.02 * max(update.shape) ** 0.5 * update.view_as(weight)
        optimizer.step(0.5)
    torch.testing.assert_close(weights, expected)
