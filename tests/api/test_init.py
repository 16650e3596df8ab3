"""Continuing an encoder, and keeping the best one."""

import shutil

import numpy as np
import pytest
import torch
import yaml

import sslkit
from processes import run_pretraining, run_to_completion
from sslkit.evaluation.monitors import Validation
from sslkit.training.stopping import StopRequest
from support import (
    METHODS,
    assemble_training,
    assert_identical,
    build_bare_settings,
    build_tiny_settings,
    load_first_samples,
    read_metrics,
    read_saved_tensors,
    write_encoder,
    write_stripes,
)

FAST_SETTINGS = {"runtime.report": False, "runtime.workers": 0, "batch_size": 8, "precision": "fp32"}
EVERY_STEP = FAST_SETTINGS | {"runtime.log_every": 1, "runtime.evaluations": 4, "steps": 4}


def read_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def read_weights(encoder):
    return sslkit.load_encoder(encoder).state_dict()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_starts_from_the_sources_features(method, teacher, images, tmp_path):
    settings = (
        FAST_SETTINGS | {"optimizer.lr": 0} | ({"views.global.size": 2} if method in ("context", "jigsaw") else {})
    )
    run = sslkit.pretrain(method, images, tmp_path, init=teacher, steps=2, set=settings, **build_bare_settings(method))
    assert_identical(sslkit.embed(run, images).features, sslkit.embed(teacher, images).features)


@pytest.mark.parametrize("method", ["simclr", "dino"])
def test_a_gentle_run_trains_batchnorms_gains_but_not_its_statistics(method, images, tmp_path):
    source = write_encoder(tmp_path / "source", "resnet")
    run = sslkit.pretrain(method, images, tmp_path / "run", val=images, init=source, set=EVERY_STEP | {"keep": "last"})
    before = read_weights(source)
    changed = {name.rpartition(".")[2] for name, value in read_weights(run).items() if not value.equal(before[name])}
    assert changed == {"weight", "bias"}


def test_at_another_size_and_channel_count(teacher, images, bands, tmp_path):
    settings = FAST_SETTINGS | {"optimizer.lr": 0, "steps": 1}
    run = sslkit.pretrain("dino", images, tmp_path / "larger", init=teacher, image_size=24, set=settings)
    assert_identical(sslkit.embed(run, images).features, sslkit.embed(f"{teacher}@24", images).features)
    run = sslkit.pretrain("dino", bands, tmp_path / "bands", init=f"{teacher}@24", set=settings)
    assert_identical(read_weights(run), read_weights(sslkit.export(f"{teacher}@24", tmp_path / "fitted", data=bands)))
    with pytest.raises(sslkit.InputError, match="image_size = 24"):
        sslkit.pretrain("dino", images, tmp_path / "both", init=f"{teacher}@24", image_size=32)


@pytest.mark.download
@pytest.mark.parametrize("source", ["hf:facebook/dinov2-small", "timm:resnet18.a1_in1k"])
def test_published_weights_are_step_0(source, images, tmp_path, monkeypatch):
    monkeypatch.setattr(Validation, "compute_accuracy", lambda *_: 0.5)
    settings = FAST_SETTINGS | {"runtime.evaluations": 1}
    run = sslkit.pretrain("dino", images, tmp_path, val=images, init=source, image_size=56, steps=2, set=settings)
    kept, last = (sslkit.embed(encoder, images).features for encoder in (run, f"{run}@last"))
    assert_identical(kept, sslkit.embed(f"{source}@56", images).features)
    assert read_config(run)["gentle"] and not np.array_equal(kept, last)


def test_only_external_weights_get_reduced_learning_rates(run, teacher, images, tmp_path):
    def continued(name, source):
        return sslkit.pretrain("simclr", images, tmp_path / name, init=source, steps=1, set=FAST_SETTINGS)

    student = sslkit.pretrain("distill", images, tmp_path / "student", set=build_tiny_settings("distill"))
    single_pass = continued("once", teacher)
    runs = [continued("longer", run), single_pass, continued("twice", single_pass), continued("taught", student)]
    assert [read_config(run)["optimizer"]["backbone_lr"] < 1 for run in runs] == [False, True, True, True]


def test_the_backbone_is_frozen_first_and_then_has_layerwise_decay(images):
    gentle = {
        "name": "sgd",
        "momentum": 0,
        "weight_decay": 0,
        "backbone_lr": 0.1,
        "layer_decay": 0.5,
        "heads_first": 0.2,
    }
    trainer, loader = assemble_training(
        "simclr", images, build_tiny_settings("simclr", precision="fp64", optimizer=gentle)
    )
    names = ["head.0.weight", "backbone.model.norm.weight"]
    names += [
        f"backbone.model.{layer}.weight" for layer in ("blocks.1.mlp.fc1", "blocks.0.attn.qkv", "patch_embed.proj")
    ]
    for done, enabled in [(0.2, 0), (0.3, 0.5), (0.7, 1)]:
        trainer.gradients(load_first_samples(trainer, loader), trainer.step_schedule.get_progress(0))
        parameters = [trainer.method.get_parameter(name) for name in names]
        before = [(parameter.detach().clone(), parameter.grad.norm()) for parameter in parameters]
        trainer.optimizer.step(done)
        rates = [((new - old).norm() / norm).item() for new, (old, norm) in zip(parameters, before, strict=True)]
        fractions = [1, *(enabled * 0.1 * 0.5**depth for depth in (0, 0, 1, 2))]
        assert rates == pytest.approx(
            [fraction * trainer.optimizer.get_learning_rate(done) for fraction in fractions], rel=1e-6
        )


@pytest.fixture
def script_scores(monkeypatch):
    """The validation scores to come, and the features that each was given for."""
    scores = []
    seen = []
    monkeypatch.setattr(
        Validation, "compute_accuracy", lambda _, indices, features: (seen.append(features), scores.pop(0))[1]
    )
    return scores, seen


@pytest.mark.parametrize(("script", "best"), [([0.5, 0.4, 0.7, 0.7, 0.6], 2), ([0.9, 0.1, 0.9, 0.2, 0.3], 0)])
def test_the_best_is_kept_across_stops(
    script, best, script_scores, teacher, images, test_images, tmp_path, monkeypatch
):
    scores, seen = script_scores
    scores += 2 * script
    options = {"init": teacher, "set": EVERY_STEP | {"optimizer.lr": 0.1}}
    run = sslkit.pretrain("dino", images, tmp_path / "straight", val=test_images, **options)
    for name, step in ((run, best), (f"{run}@last", 4)):
        torch.testing.assert_close(torch.as_tensor(sslkit.embed(name, test_images).features), seen[step])
    assert read_metrics(run)[-1]["kept_step"] == best and not torch.allclose(seen[best], seen[4], atol=1e-3)
    card = (sslkit.export(run, tmp_path / "export") / "README.md").read_text()
    assert f"of step {best}: {script[best]:.1%}" in card

    with monkeypatch.context() as patch, pytest.raises(sslkit.Stopped, match="at step 3"):
        patch.setattr(StopRequest, "should_stop", lambda _: len(seen) >= 5 + 3)
        sslkit.pretrain("dino", images, tmp_path / "resumed", val=test_images, **options)
    with pytest.raises(sslkit.InputError, match="by another --val"):
        sslkit.pretrain("dino", images, tmp_path / "resumed", val=images)
    assert_identical(read_saved_tensors(sslkit.pretrain("dino", images, tmp_path / "resumed")), read_saved_tensors(run))


def test_a_stop_at_the_very_start_still_scores_step_0(teacher, images, test_images, tmp_path, monkeypatch):
    monkeypatch.setenv("SSLKIT_STOP_AT", "1")
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain("dino", images, tmp_path, val=test_images, init=teacher, set=EVERY_STEP)
    assert_identical(read_weights(tmp_path), read_weights(teacher))


def test_probe_refuses_the_images_that_selected_an_encoder(teacher, images, test_images, tmp_path, capsys):
    line = run_pretraining("simclr", images, tmp_path / "run", EVERY_STEP | {"runtime.report": True})
    assert run_to_completion(2, [*line, "--init", teacher, "--val", test_images])[0] == [0, 0]
    run = tmp_path / "run"
    quick = {"baseline": False, "curve": False}
    assert "selected on these images" in (run / "report.html").read_text()
    renamed = shutil.copytree(test_images, tmp_path / "renamed") / "down/000.png"
    renamed.rename(renamed.with_stem("a"))
    child = sslkit.pretrain("simclr", images, tmp_path / "child", init=run, steps=1, set=FAST_SETTINGS)
    student = sslkit.pretrain(
        "distill", images, tmp_path / "student", set=build_tiny_settings("distill", teacher=str(run))
    )
    for encoder in (run, f"{run}@24", sslkit.load_encoder(run), child, f"{student}@last"):
        with pytest.raises(sslkit.InputError, match=r"20 of the 20 images .* --val"):
            sslkit.probe(encoder, images, tmp_path / "renamed", **quick)
    with pytest.raises(sslkit.InputError, match="used to select the checkpoint"):
        sslkit.probe(run, test_images, **quick)
    assert sslkit.probe(f"{run}@last", images, test_images, **quick)["test_images"] == 20
    assert sslkit.probe(run, test_images, images, **quick)["test_images"] == 24

    independent = write_stripes(tmp_path / "honest", per_class=50, seed=5)
    shutil.copy(test_images / "down/000.png", independent / "down/stray.png")
    assert sslkit.probe(run, images, independent, **quick)["test_images"] == 100
    assert "left out of the test" in capsys.readouterr().out


def test_a_run_from_scratch_selects_only_when_asked(images, test_images, tmp_path):
    run = sslkit.pretrain("simclr", images, tmp_path / "last", val=test_images, set=build_tiny_settings("simclr"))
    assert not sslkit.load_encoder(run).selected_on
    run = sslkit.pretrain(
        "simclr", images, tmp_path / "best", val=test_images, set=build_tiny_settings("simclr", keep="best")
    )
    assert len(sslkit.load_encoder(run).selected_on) == 20
    with pytest.raises(sslkit.InputError, match="needs --val"):
        sslkit.pretrain("simclr", images, tmp_path / "none", set=build_tiny_settings("simclr", keep="best"))
