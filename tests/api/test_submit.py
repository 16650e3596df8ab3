import shlex
import subprocess

import numpy as np
import pytest
import torch
import yaml
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import sslkit
from sslkit.cli.app import app
from sslkit.data.opening import open_source
from support import assert_identical, build_tiny_settings, read_saved_tensors


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def test_a_dry_run_writes_the_script_with_the_sites_needs(images, tmp_path, capsys):
    site = {"account": "lab", "qos": "long", "constraint": "a100|h100", "sbatch": ["--exclusive", "--comment=a # b"]}
    script, job = sslkit.submit(
        "dino", images, tmp_path / "run", time="4h", nodes=2, gpus_per_node=4, setup=["ml cuda"], dry_run=True, **site
    )
    text = script.read_text()
    assert job is None and script.parent.parent == tmp_path / "run" and text in capsys.readouterr().out
    directives = {line.removeprefix("#SBATCH --") for line in text.splitlines() if line.startswith("#SBATCH")}
    assert directives >= {"time=04:00:00", "nodes=2", "ntasks-per-node=4", "gres=gpu:4", "cpus-per-task=12"}
    assert directives >= {"account=lab", "qos=long", 'constraint="a100|h100"', "exclusive", 'comment="a # b"'}
    assert text.index("\nml cuda\n") < text.index("srun")
    subprocess.run(["/bin/bash", "-n", script], check=True)


def test_the_job_runs_what_was_typed_even_if_the_recipe_changes(run, images, tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("method: simclr\nseed: 0")
    script, _ = sslkit.submit(
        recipe, images, tmp_path / "run", set=build_tiny_settings("simclr", "resnet"), time="1h", dry_run=True
    )
    recipe.write_text("method: mae")
    copy = shlex.split(script.read_text().partition("-m sslkit pretrain ")[2])[0]
    assert "batch_size" in yaml.safe_load((tmp_path / copy).read_text())
    assert_identical(read_saved_tensors(sslkit.pretrain(copy, images, tmp_path / "run")), read_saved_tensors(run))


def test_a_queued_finetuning_is_the_one_that_was_typed(molecule_run, molecules, tmp_path):
    line = ["finetune", str(molecule_run), "--train", str(molecules), "--target", "size", "--split", "random"]
    line += ["--steps", "2", "--set", "runtime.report=false", "--out"]
    assert not CliRunner().invoke(app, [*line, str(tmp_path / "here")]).exit_code
    assert not CliRunner().invoke(app, ["submit", *line, str(tmp_path / "run"), "--time=1h", "--dry-run"]).exit_code
    queued = (tmp_path / "run/slurm/job.sh").read_text().partition("-m sslkit ")[2].partition(" || ")[0]
    assert not CliRunner().invoke(app, shlex.split(queued)).exit_code
    assert_identical(read_saved_tensors(tmp_path / "run"), read_saved_tensors(tmp_path / "here"))


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("simclr", {"data": "nowhere"}, "does not exist"),
        ("simclr", {"data": TensorDataset(torch.rand(4, 8, 8))}, "Give a path"),
        ("simclr", {"set": ["optimizer.lrr=1"]}, "Did you mean"),
        ("simclr", {"init": "nowhere"}, "does not exist"),
        ("simclr", {"val": "nowhere"}, "does not exist"),
        ("mae", {"backbone": "resnet18"}, "vision transformer"),
        ("simclr", {"nodes": 5}, "does not divide among 5"),
        ("simclr", {"nodes": 0}, "--nodes must be at least 1"),
        ("simclr", {"account": "lab\necho"}, "on one line"),
        ("simclr", {"sbatch": ["-p gpu"]}, "--name=value"),
        ("embed", {"encoder": "nowhere", "out": "x.npz"}, "does not exist"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(recipe, options, message, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.submit(recipe, **{"data": images, "out": "run", "time": "1h"} | options)
    assert not list(tmp_path.iterdir())


def test_another_runs_directory_is_refused_before_queueing(run, images):
    with pytest.raises(sslkit.InputError, match="seed is 0, not 1"):
        sslkit.submit("simclr", images, run, seed=1, time="1h")


def test_a_machine_without_slurm_says_so(images, tmp_path):
    with pytest.raises(sslkit.InputError, match="no sbatch on this machine"):
        sslkit.submit("simclr", images, tmp_path / "run", time="1h")


@pytest.mark.parametrize("command", ["pack", "embed"])
def test_a_queued_command_carries_its_options(command, run, images, tmp_path):
    first, out, options = {
        "pack": ([], "packed", ["--side", "10", "--set", "data.alpha_is_data=true"]),
        "embed": ([str(run), "--data"], "x.npz", ["--per-tile", "--set", "data.tile=12"]),
    }[command]
    line = ["submit", command, *first, str(images), "--out", str(tmp_path / out), *options, "--time", "1h", "--dry-run"]
    assert CliRunner().invoke(app, line).exit_code == 0
    queued = (tmp_path / f"{out}.slurm/job.sh").read_text().partition("-m sslkit ")[2].partition(" || ")[0]
    assert CliRunner().invoke(app, shlex.split(queued)).exit_code == 0
    if command == "pack":
        assert open_source(tmp_path / out).read(0).shape == (10, 12, 3)
    else:
        assert len(np.load(tmp_path / out)["tile_top"]) == 24 * 4


@pytest.mark.parametrize("command", ["predict", "curate", "select", "search"])
def test_a_queued_table_equals_the_direct_one(command, run, images, tmp_path):
    sslkit.probe(run, images, save=tmp_path / "saved", baseline=False, curve=False)
    options = {
        "predict": ["--coverage", "0.8"],
        "curate": ["--size", "7", "--seed", "3"],
        "select": ["--count", "3", "--labelled", str(images / "down")],
        "search": ["--count", "2", "--query", str(images / "down/000.png")],
    }[command]
    line = [command, str(tmp_path / "saved"), "--data", str(images), *options, "--out"]
    assert (
        CliRunner().invoke(app, ["submit", *line, str(tmp_path / "a.csv"), "--time", "1h", "--dry-run"]).exit_code == 0
    )
    queued = (tmp_path / "a.csv.slurm/job.sh").read_text().partition("-m sslkit ")[2].partition(" || ")[0]
    for arguments in (shlex.split(queued), [*line, str(tmp_path / "b.csv")]):
        assert CliRunner().invoke(app, arguments).exit_code == 0
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()
