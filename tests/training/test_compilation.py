import shutil

import pytest
import torch

import sslkit
from sslkit.training.compilation import MIN_STEPS
from support import (
    VARIANTS,
    VIT_ONLY,
    assemble_training,
    build_tiny_settings,
    compute_gradients_and_state,
    load_first_samples,
)


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
@pytest.mark.slow
def test_encode_and_loss_are_one_graph_each(name, variant, images):
    """A graph break or a read from the device raises, and so does a new graph for a later step's views."""
    trainer, loader = assemble_training(
        name, images, build_tiny_settings(name, "resnet" if variant and name not in VIT_ONLY else "vit", **variant)
    )
    trainer.method.encode = torch.compile(trainer.method.encode, backend="eager", fullgraph=True, dynamic=False)
    trainer.gradients.loss = torch.compile(trainer.method.loss, backend="eager", fullgraph=True, dynamic=False)
    assert trainer.train_step(load_first_samples(trainer, loader))["loss"].isfinite()
    for step in (1, 2):  # the prototypes are unfrozen and the queue fills
        trainer.train_step(load_first_samples(trainer, loader, step))
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.train_step(load_first_samples(trainer, loader, 3))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.extended
def test_a_compiled_run_gives_the_same_gradients_and_weights(images):
    settings = {"backbone__args__depth": 1}
    compiled = compute_gradients_and_state("simclr", images, runtime__compile=True, **settings)
    torch.testing.assert_close(
        compiled, compute_gradients_and_state("simclr", images, **settings), rtol=1e-6, atol=1e-7
    )


@pytest.mark.slow
def test_only_a_long_run_compiles_and_it_needs_no_compiler(images, monkeypatch, tmp_path):
    attempts = []

    def no_compiler(*arguments, **options):
        attempts.append(1)
        raise RuntimeError("no compiler")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", no_compiler)
    monkeypatch.setitem(MIN_STEPS, "cpu", 100)
    monkeypatch.setattr("sslkit.training.compilation.MIN_PIXELS", 8 * 2 * 16**2)
    for steps, batch_size in ((99, 8), (100, 6), (100, 8)):
        trainer, loader = assemble_training(
            "simclr", images, build_tiny_settings("simclr", "resnet", steps=steps, batch_size=batch_size)
        )
        assert trainer.train_step(load_first_samples(trainer, loader))["loss"].isfinite()
        assert bool(attempts) == ((steps, batch_size) == (100, 8))
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="no compiler"):
        sslkit.pretrain("simclr", images, tmp_path, set=build_tiny_settings("simclr", "resnet", runtime__compile=True))


@pytest.mark.parametrize(
    ("name", "join_crops", "graph_count"), [("simclr", False, 1), ("swav", True, 1), ("swav", False, 2)]
)
def test_all_transformer_blocks_share_one_graph_per_shape(name, join_crops, graph_count, images, monkeypatch):
    graphs = []
    compile_function = torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_function(function, backend=record_graph))
    trainer, loader = assemble_training(
        name,
        images,
        build_tiny_settings(name, backbone__args__depth=5, runtime__compile=True, runtime__join_crops=join_crops),
    )
    trainer.train_step(load_first_samples(trainer, loader))
    assert len(graphs) == graph_count
