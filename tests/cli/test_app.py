import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from sslkit.cli.app import main
from support import build_tiny_settings, snapshot_directory, to_cli_options


@pytest.fixture
def sslkit_command(monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["sslkit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return command


def test_pretrain_probe_embed_export(sslkit_command, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = sslkit_command("pretrain", "mae", "--data", images, "--out", "run", "--steps", 2, "--seed", 1)
    assert status == 0 and "samples/s" in out and "\x1b" not in out
    assert sslkit_command("probe", "run", "--train", images, "--json", "scores.json")[0] == 0
    assert sslkit_command("export", "run", "--format", "timm", "--out", "export")[0] == 0
    assert sslkit_command("embed", "export", "--data", images, "--out", "x.npz")[0] == 0
    assert len(np.load("x.npz")["features"]) == 24
    assert "random_init" in json.loads((tmp_path / "scores.json").read_text())["baselines"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pretrain simclr --data nowhere --out new", "nowhere does not exist"),
        ("pretrain simclr --data empty --out new", "No images in empty"),
        ("pretrain simclr --data notes --out new", "only other files (1 .txt)"),
        ("pretrain simcl --data data --out new", "Did you mean 'simclr'"),
        ("pretrain missing.yaml --data data --out new", "missing.yaml does not exist"),
        ("pretrain simclr --data data --out new --backbone resnet81", "Unknown backbone 'resnet81'"),
        ("pretrain simclr --data data --out new --backbone vit_tiny_patch16_224 --set backbone.args.dept=2", "dept"),
        ("pretrain simclr --data data --out new --steps 2 --epochs 2", "only one of"),
        ("pretrain simclr --data data --out new --batch-size 0", "batch_size = 0"),
        ("pretrain context --data data --out new --set method.grid=8", "too small"),
        ("pretrain simclr --data data --out notes", "already holds other files"),
        ("pretrain simclr --data data --out notes/a.txt", "is a file"),
        ("pretrain simclr --data data --out notes/a.txt/run", "not a writable directory"),
        ("pretrain dino --data data --out run", "holds a simclr run"),
        ("probe nowhere --train data", "nowhere does not exist"),
        ("probe notes --train data", "not a run or an export"),
        ("probe timm:resnet81 --train data", "Unknown backbone"),
        ("embed run --data data --out notes/a.txt", ".npz, .parquet, .csv"),
        ("export run --format keras --out new", "Unknown export format"),
        ("demo --out notes", "already holds other files"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(line, message, sslkit_command, run, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, target in (("run", run), ("data", images)):
        (tmp_path / name).symlink_to(target)
    for name in ("empty", "notes"):
        (tmp_path / name).mkdir()
    (tmp_path / "notes/a.txt").write_text("mine")
    before = snapshot_directory(tmp_path), snapshot_directory(run)

    status, _, error = sslkit_command(*line.split())
    assert (status, error.count("\n")) == (2, 1)
    assert message in error
    assert (snapshot_directory(tmp_path), snapshot_directory(run)) == before
    assert not (tmp_path / "new").exists()


def test_submit_takes_each_commands_own_options(sslkit_command, run, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line, expected in (
        (["mae", "--data", images, "--out", "run", "--set", "seed=3", "--val", images], f"--val {images}"),
        (["probe", run, "--train", images, "--json", "a.json", "--no-baseline"], f"{tmp_path}/a.json --no-baseline"),
        (["embed", run, "--data", images, "--out", "x.npz"], f"--out {tmp_path}/x.npz"),
    ):
        status, out, _ = sslkit_command("submit", *line, "--time", "1h", "--sbatch", "--exclusive", "--dry-run")
        assert status == 0 and expected in out and "#SBATCH --exclusive" in out
    assert "seed: 3" in (tmp_path / "run/slurm/recipe.yaml").read_text()
    status, _, error = sslkit_command("submit", "mae", "--data", images, "--out", "b", "--time", "1h", "--epoch", 3)
    assert status == 2 and "--epochs" in error


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sslkit", "--help"], capture_output=True, text=True
    )
    assert "pretrain" in result.stdout
    assert "typer" in result.stderr and "torch" not in result.stderr


@pytest.mark.slow
@pytest.mark.extended
def test_a_terminal_gets_a_progress_bar(images, tmp_path):
    screen, terminal = pty.openpty()
    arguments = ["pretrain", "mae", "--data", images, "--out", tmp_path, *to_cli_options(build_tiny_settings("mae"))]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": "utf-8"}
    process = subprocess.Popen([sys.executable, "-m", "sslkit", *arguments], stdout=terminal, env=environment)
    os.close(terminal)
    shown = b""
    while b"Trained" not in shown:
        shown += os.read(screen, 4096)
    assert process.wait() == 0
    assert all(part in shown.decode(errors="replace") for part in ("━", "samples/s", "left"))


@pytest.mark.parametrize(
    ("flag", "has_summary", "has_settings"), [("--quiet", False, False), ("--verbose", True, True)]
)
def test_log_level_options(flag, has_summary, has_settings, sslkit_command, images, tmp_path, caplog):
    caplog.set_level("INFO", logger="sslkit")  # restores the level afterwards
    status, out, _ = sslkit_command("pretrain", "mae", "--data", images, "--out", tmp_path, "--steps", 1, flag)
    assert status == 0
    assert ("Starting mae" in out) == has_summary
    assert ("mask_ratio" in out) == has_settings
