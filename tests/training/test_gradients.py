import pytest
import torch

from support import VARIANTS, assemble_training, build_tiny_settings, compute_gradients_and_state, load_first_samples


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
@pytest.mark.parametrize(
    "memory_saving",
    [{"runtime__micro_batch": 3}, {"runtime__micro_batch": 1, "runtime__activation_checkpointing": True}],
)
@pytest.mark.slow
def test_saving_memory_changes_neither_gradients_nor_state(name, variant, memory_saving, images):
    expected = compute_gradients_and_state(name, images, **variant)
    torch.testing.assert_close(
        compute_gradients_and_state(name, images, **variant, **memory_saving), expected, rtol=1e-6, atol=1e-7
    )


def test_a_replay_counts_each_micro_batch_once_in_batchnorm(images):
    _, state = compute_gradients_and_state("simclr", images, "resnet", runtime__micro_batch=4)
    assert state["backbone.model.bn1.num_batches_tracked"] == 4 * 2
    assert state["head.1.num_batches_tracked"] == 4


@pytest.mark.parametrize("name", ["simclr", "dino"])
def test_activation_checkpointing_leaves_batchnorm_statistics_alone(name, images):
    recomputed = compute_gradients_and_state(name, images, "resnet", runtime__activation_checkpointing=True)
    torch.testing.assert_close(recomputed, compute_gradients_and_state(name, images, "resnet"))


def test_a_replay_repeats_ordinary_dropout(images):
    trainer, loader = assemble_training(
        "simclr", images, build_tiny_settings("simclr", runtime__micro_batch=4, backbone__args__proj_drop_rate=0.5)
    )
    passes = []
    trainer.method.backbone.register_forward_hook(lambda module, inputs, output: passes.append(output.detach()))
    trainer.train_step(load_first_samples(trainer, loader))
    torch.testing.assert_close(passes[2:], passes[:2])


@pytest.mark.parametrize(("name", "passes"), [("simclr", [16]), ("swav", [16, 16]), ("context", [72])])
def test_views_of_one_size_share_a_channels_last_forward_in_mixed_precision(name, passes, images):
    trainer, loader = assemble_training(name, images, build_tiny_settings(name, "resnet", precision="bf16"))
    seen = []
    trainer.method.backbone.model.conv1.register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert trainer.train_step(load_first_samples(trainer, loader))["loss"].dtype == torch.float32
    assert [len(output) for output in seen] == passes
    assert all(
        tensor.dtype == torch.bfloat16 and tensor.is_contiguous(memory_format=torch.channels_last) for tensor in seen
    )
