"""A setting is applied or refused, never ignored."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from pydantic import BaseModel

import sslkit
from processes import run_command
from sslkit.config.evaluation import EvaluationConfig
from sslkit.config.schema import MoleculeRecipe, Recipe, validate_recipe
from sslkit.data.images.decode_options import DecodeOptions
from sslkit.data.opening import open_source
from sslkit.settings import Settings
from sslkit.training.optimizers import OptimizerSettings, ScheduledOptimizer
from support import (
    GRAPH_METHODS,
    METHODS,
    assemble_training,
    build_tiny_graph_settings,
    build_tiny_settings,
    read_metrics,
    write_shapes,
)


def get_field_keys(settings):
    """The class that declares each field of `settings` and of its sections, with the field's name."""
    for name, value in settings:
        yield get_field_key(type(settings), name)
        if isinstance(value, BaseModel):
            yield from get_field_keys(value)


def get_field_key(model, name):
    return [base.__name__ for base in model.__mro__ if name in getattr(base, "model_fields", ())][-1], name


@pytest.mark.slow
def test_every_setting_is_read_by_the_code_that_runs(run, images, bands, molecules, tmp_path, monkeypatch):
    read = set()

    def record_read(settings, name):
        # Validators, and copies from one settings object to another, do not apply a setting.
        code = sys._getframe(1).f_code
        is_accessor = code.co_name in ("groups", "method_type", "count_used_samples")
        if name in type(settings).model_fields and (is_accessor or Path(code.co_filename).name != "schema.py"):
            read.add(get_field_key(type(settings), name))
        return object.__getattribute__(settings, name)

    monkeypatch.setattr(Settings, "__getattribute__", record_read, raising=False)
    brief = {"steps": 2, "runtime__report": False}
    for name in METHODS:
        sslkit.pretrain(name, images, tmp_path / name, set=build_tiny_settings(name, optimizer__name="muon", **brief))
    lars = build_tiny_settings("simclr", optimizer__name="lars", optimizer__clip=1, optimizer__warmup=0.5, **brief)
    sslkit.pretrain("simclr", images, tmp_path / "lars", set=lars)
    for name in GRAPH_METHODS:
        backbone = "shortest-path" if name == "motif" else "gin"
        sslkit.pretrain(
            name, molecules, tmp_path / f"graph {name}", set=build_tiny_graph_settings(name, backbone, **brief)
        )
    extra = build_tiny_graph_settings("motif", data__extra=[str(molecules)], **brief)
    sslkit.pretrain("motif", molecules, tmp_path / "extra", set=extra)
    stack = np.ones((4, 2, 16, 16), np.uint16).cumsum(3, np.uint16)
    np.save(tmp_path / "stacks.npy", stack)
    stacks = build_tiny_settings("mae", data__axes="ZYX", data__projection="max", data__tile=16, data__blank=0, **brief)
    sslkit.pretrain("mae", tmp_path / "stacks.npy", tmp_path / "stacks", set=stacks)
    sslkit.pretrain("simclr", bands, tmp_path / "validated", val=bands, set=build_tiny_settings("simclr", **brief))
    sslkit.finetune("scratch", molecules, out=tmp_path / "tuned", target="size", steps=2)
    sslkit.probe(run, images, images, probes="sgd", set={"sgd.epochs": 1})
    shapes = write_shapes(tmp_path / "shapes", count=3)
    sslkit.probe(run, shapes, shapes, probes="unet", baseline=False, set={"unet.steps": 1})
    monkeypatch.undo()

    roots = [validate_recipe(Recipe, {"method": {"name": name}}) for name in METHODS]
    roots += [validate_recipe(MoleculeRecipe, {"method": {"name": name}}) for name in [*GRAPH_METHODS, "finetune"]]
    declared = {key for root in [*roots, EvaluationConfig()] for key in get_field_keys(root)}
    # These only structure the schema, and the `samples` key selects it before validation.
    assert {key for key in declared - read if key[0] not in ("Views", "MethodSettings")} == {
        ("MoleculeRecipe", "samples")
    }


@pytest.mark.parametrize(
    "settings",
    [{"sgd.view.count": 2}, {"sgd.view.size": 0.5}, {"sgd.precision": "fp64"}, {"unet.steps": 5}],
    ids=str,
)
def test_probe_refuses_settings_that_it_cannot_apply(settings, run, images):
    with pytest.raises(sslkit.InputError, match=next(iter(settings)).partition(".")[0]):
        sslkit.probe(run, images, images, probes="sgd", set=settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer__name": "sgd", "optimizer__betas": [0.5, 0.5]},
        {"optimizer__name": "adamw", "optimizer__momentum": 0.5},
        {"optimizer__momentum": 0.5, "backbone__name": "vit_tiny_patch16_224"},
        {"data__blank": 0.5},
    ],
    ids=str,
)
def test_pretrain_refuses_settings_without_effect(settings, images, tmp_path):
    with pytest.raises(sslkit.InputError, match="has no effect"):
        sslkit.pretrain("mae", images, tmp_path, set=build_tiny_settings("mae", **settings))


def test_a_channel_pattern_applies_to_a_table_and_is_refused_without_file_names(images, tmp_path):
    table = tmp_path / "a.csv"
    table.write_text(f"path\n{images}/across/000.png\n{images}/down/000.png\n")
    source = open_source(table, DecodeOptions(channel_pattern="(across|down)"))
    assert len(source) == 1 and source.read(0).shape[2] == 6
    np.save(tmp_path / "a.npy", np.zeros((2, 8, 8, 3), np.uint8))
    with pytest.raises(sslkit.InputError, match="has no file names"):
        open_source(tmp_path / "a.npy", DecodeOptions(channel_pattern="(a)"))


def test_a_short_run_gets_all_its_evaluations(images, tmp_path):
    rows = read_metrics(
        sslkit.pretrain("mae", images, tmp_path, set=build_tiny_settings("mae", steps=15, runtime__evaluations=5))
    )
    assert [row["step"] for row in rows if "feature_rank" in row] == [0, 3, 6, 9, 12, 15]


def test_timms_no_weight_decay_is_respected(images):
    swin = {
        "name": "swin_tiny_patch4_window7_224",
        "args": {"embed_dim": 6, "depths": [1], "num_heads": [2], "window_size": 2},
    }
    trainer, _ = assemble_training("simclr", images, build_tiny_settings("simclr") | {"backbone": swin})
    optimizer = ScheduledOptimizer(trainer.method, OptimizerSettings(name="sgd", lr=1, weight_decay=0.5), 256, "fp32")
    before = {name: value.clone() for name, value in trainer.method.named_parameters()}
    for value in trainer.method.parameters():
        value.grad = torch.zeros_like(value)
    optimizer.step(0.5)
    decayed = {name for name, value in trainer.method.named_parameters() if not torch.equal(value, before[name])}
    assert any("relative_position_bias_table" in name for name in before) and any("qkv" in name for name in decayed)
    assert not any("relative_position_bias_table" in name for name in decayed)


def test_a_number_after_a_run_is_never_silently_a_size(run):
    for number in (10, 100, 50_000):
        with pytest.raises(sslkit.InputError, match="step"):
            sslkit.load_encoder(f"{run}@{number}")
    assert [sslkit.load_encoder(f"{run}@{size}").spec.preprocessing.size for size in ("10px", "32")] == [10, 32]


def test_the_printed_command_extends_a_run_with_its_settings(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    run = sslkit.pretrain(
        "simclr", images, "run", set=build_tiny_settings("simclr", method__temperature=0.37, optimizer__lr=0.004)
    )
    with pytest.raises(sslkit.InputError) as refusal:
        sslkit.pretrain("simclr", images, run, steps=6)
    with pytest.raises(SystemExit, match="0"):
        run_command(shlex.split(re.search(r"sslkit (pretrain .*)", str(refusal.value))[1]))
    old, new = (yaml.safe_load(Path(name, "config.yaml").read_text()) for name in ("run", "NEW"))
    assert {key for key in old if old[key] != new[key]} == {"run", "steps"}
