"""What methods carry from step to step."""

import math
from copy import deepcopy

import pytest
import torch

from sslkit.methods import Progress
from support import assemble_training, assert_identical, build_tiny_settings, load_first_samples


@pytest.mark.parametrize("name", ["swav", "dino"])
def test_prototypes_are_frozen_at_first(name, images):
    trainer, loader = assemble_training(name, images, build_tiny_settings(name, method__freeze_prototypes=0.5))
    prototypes = (trainer.method if name == "swav" else trainer.method.head).prototypes.weight
    initial = prototypes.detach().clone()
    moved = []
    for step in range(4):
        trainer.train_step(load_first_samples(trainer, loader, step))
        moved.append(bool((prototypes - initial).abs().max() > 1e-6))
    assert moved == [False, False, True, True]


def test_swav_keeps_unit_prototypes_and_uses_its_queue_only_when_full(images):
    trainer, loader = assemble_training(
        "swav", images, build_tiny_settings("swav", method__freeze_prototypes=0, optimizer__lr=0.5)
    )
    method = trainer.method
    samples = load_first_samples(trainer, loader)

    def queue_matters():
        before = trainer.gradients(samples, Progress(0, 4, 0))["loss"]
        queue = method.queue.clone()
        method.queue.copy_(queue.flip(2))
        after = trainer.gradients(samples, Progress(0, 4, 0))["loss"]
        method.queue.copy_(queue)
        return before != after

    first = trainer.train_step(samples)["embeddings"]
    assert not queue_matters()  # 8 of 12
    second = trainer.train_step(samples)["embeddings"]
    assert queue_matters()
    assert_identical(method.queue, torch.cat([second, first[:4]]))
    torch.testing.assert_close(method.prototypes.weight.norm(dim=1), torch.ones(12))


def test_dino_teacher_and_centre_follow_their_formulas(images):
    trainer, loader = assemble_training(
        "dino", images, build_tiny_settings("dino", precision="fp64", steps=1000, method__teacher_momentum=0.9)
    )
    method = trainer.method
    trainer.step = 300
    samples = load_first_samples(trainer, loader)
    before = deepcopy(trainer.method.teacher)
    logits = before["head"](before["backbone"](samples.build_views(slice(None))["global"]))
    trainer.train_step(samples)

    momentum = 1 - 0.1 * (1 + math.cos(math.pi * 0.3)) / 2
    student = dict(method.named_parameters())
    for name, old in before.named_parameters():
        expected = momentum * old + (1 - momentum) * student[name]
        torch.testing.assert_close(method.teacher.get_parameter(name), expected, rtol=0, atol=1e-14)
    torch.testing.assert_close(method.centre, 0.1 * logits.mean((0, 1)))
    assert method.evaluated is method.teacher["backbone"]


def test_dino_teacher_drops_no_paths_and_has_its_own_batchnorm_statistics(images):
    trainer, loader = assemble_training("dino", images, build_tiny_settings("dino"))
    views = load_first_samples(trainer, loader).build_views(slice(None))["global"]
    dropped = trainer.method.backbone(views)
    assert not torch.allclose(dropped, trainer.method.evaluated(views))
    torch.testing.assert_close(trainer.method.backbone.eval()(views), trainer.method.evaluated(views))

    trainer, loader = assemble_training("dino", images, build_tiny_settings("dino", "resnet"))
    trainer.train_step(load_first_samples(trainer, loader))
    assert trainer.method.evaluated.model.bn1.num_batches_tracked == 1  # global views only
    assert trainer.method.backbone.model.bn1.num_batches_tracked == 2


@pytest.mark.parametrize("name", ["byol", "mocov3", "ijepa"])
def test_a_teacher_is_a_moving_average(name, images):
    trainer, loader = assemble_training(name, images, build_tiny_settings(name, method__teacher_momentum=0.6))
    teacher = trainer.method.teacher["backbone"].model.cls_token
    expected = teacher.clone()
    for step in range(3):
        trainer.train_step(load_first_samples(trainer, loader, step))
        momentum = 1 - 0.4 * (1 + math.cos(math.pi * step / 4)) / 2
        expected = momentum * expected + (1 - momentum) * trainer.method.backbone.model.cls_token
    torch.testing.assert_close(teacher, expected)


def test_the_gram_anchor_is_the_teacher_of_its_moment(images):
    settings = build_tiny_settings("dinov2", method__gram_weight=2, method__gram_anchor=0.5)
    trainer, loader = assemble_training("dinov2", images, settings)
    weights = []
    for step in range(4):
        weights.append(trainer.method.get_schedule(trainer.step_schedule.get_progress(step))["gram_weight"])
        trainer.train_step(load_first_samples(trainer, loader, step))
        if step == 1:
            expected = deepcopy(trainer.method.evaluated.state_dict())
    assert weights == [0, 0, 2, 2]
    assert_identical(trainer.method.gram_teacher["backbone"].state_dict(), expected)
