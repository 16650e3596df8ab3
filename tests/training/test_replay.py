"""A recorded step, replayed on a CPU the way a CUDA graph is: the same kernels and scalars on the same memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sslkit
from sslkit.methods.simclr import SimCLR
from sslkit.training.replay import ReplayedStep
from support import VARIANTS, VIT_ONLY, assemble_training, build_tiny_settings, load_first_samples

STEP_COUNT = 28
OPTIMIZERS = ["adamw", "lars", "muon", "sgd"]


class KernelRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.replay_count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "the step reads a value from the device"
        result = operation(*arguments, **(options or {}))
        if operation.namespace == "aten" and not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            # Aliases, because autograd later changes the shapes and the owners of some tensor objects.
            inputs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options or {}))
            outputs = [leaf.detach() if isinstance(leaf, torch.Tensor) else None for leaf in tree_leaves(result)]
            self.calls.append((operation, *inputs, outputs))
        return result

    def warm_up(self, step):
        return step()

    def record(self, step):
        self.calls = []
        with self:
            return step(), self.replay

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for operation, arguments, options, outputs in self.calls:
            for output, value in zip(outputs, tree_leaves(operation(*arguments, **options)), strict=True):
                if output is not None and output.data_ptr() != value.data_ptr():
                    output.copy_(value)


def train(name, images, settings, recorder=None):
    trainer, loader = assemble_training(name, images, settings)
    if recorder:
        trainer.replayed_step = ReplayedStep(trainer._update_from_views, recorder)
    losses = [
        trainer.train_step(load_first_samples(trainer, loader, step))["loss"].item() for step in range(STEP_COUNT)
    ]
    return losses, trainer.build_checkpoint().tensors


@pytest.mark.parametrize("case", range(len(VARIANTS)), ids=map(str, VARIANTS))
def test_replayed_steps_equal_eager_ones(case, images):
    name, variant = VARIANTS[case]
    settings = build_tiny_settings(
        name, "resnet" if variant and name not in VIT_ONLY else "vit", steps=STEP_COUNT, **variant
    )
    settings |= {"optimizer.name": OPTIMIZERS[case % 4], "optimizer.final_weight_decay": 0.4, "optimizer.clip": 1}
    settings |= {"precision": "fp64"} | ({"method.temperature_warmup": 0.9} if name == "dinov2" else {})
    recorder = KernelRecorder()
    torch.testing.assert_close(train(name, images, settings, recorder), train(name, images, settings))
    assert recorder.replay_count >= 20


def test_a_resolution_ramp_records_each_size(images):
    settings = build_tiny_settings("simclr", steps=STEP_COUNT, precision="fp64", resolution_ramp=0.5)
    recorder = KernelRecorder()
    torch.testing.assert_close(train("simclr", images, settings, recorder), train("simclr", images, settings))
    assert recorder.replay_count == STEP_COUNT - 3 * 3


def test_a_subclass_is_not_static_unless_it_says_so():
    class Subclass(SimCLR):
        pass

    assert SimCLR.is_static and not Subclass.is_static


@pytest.mark.parametrize("name", ["runtime.cuda_graphs", "runtime.pin_memory"])
def test_gpu_settings_are_refused_on_a_cpu_before_anything_is_written(name, images, tmp_path):
    with pytest.raises(sslkit.InputError, match=f"{name}=true needs a CUDA device"):
        sslkit.pretrain(
            "simclr", images, tmp_path / "run", set=build_tiny_settings("simclr", resident=False) | {name: True}
        )
    assert not (tmp_path / "run").exists()
