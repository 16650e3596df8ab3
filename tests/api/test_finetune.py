import json

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import sslkit
from processes import run_to_completion
from sslkit import InputError
from sslkit.config.automatic_molecules import resolve_molecule_recipe
from sslkit.config.loader import load_user_config
from sslkit.distributed.context import Hardware
from sslkit.encoders.molecule_encoder import build_graph_network
from support import assert_identical, build_molecule_rows, build_tiny_graph_settings, read_saved_tensors, to_cli_options

FAST_SETTINGS = {"runtime.report": False, "optimizer.lr": 0.1}


def test_images_are_learnt_and_predictions_give_the_reported_score(run, images, test_images, tmp_path):
    result = sslkit.finetune(run, images, test_images, out=tmp_path / "run", steps=80, set={"optimizer.lr": 0.02})
    columns = sslkit.predict(tmp_path / "run", test_images, tmp_path / "out.csv")
    right = np.mean([f"/{name}/" in path for path, name in zip(columns["paths"], columns["predicted"], strict=True)])
    assert result["finetuned"]["top1"] == pytest.approx(right)
    assert right >= 0.9
    assert json.loads((tmp_path / "run/scores.json").read_text())["finetuned"]["top1"] == result["finetuned"]["top1"]
    page = (tmp_path / "run/report.html").read_text()
    assert "fine-tuned model" in page
    assert "Nearest neighbours" in page
    with pytest.raises(InputError, match="Data leakage"):
        sslkit.probe(tmp_path / "run", images)


def test_a_quantity_comes_back_in_its_own_units(molecule_run, molecules, tmp_path):
    result = sslkit.finetune(molecule_run, molecules, out=tmp_path, target="size", steps=150, set=FAST_SETTINGS)
    sizes = np.array([row[2] + 0.5 for row in build_molecule_rows()])
    errors = np.abs(sslkit.predict(tmp_path, molecules)["predicted size"] - sizes)
    assert (result["train_images"], result["test_images"]) == (96, 12)
    assert result["finetuned"]["mae"] == pytest.approx(errors[:12].mean(), rel=1e-4)
    assert errors.mean() < sizes.std() / 3


def test_missing_labels_add_no_gradient(tmp_path):
    rows = [
        f"{smiles},{amine},{'' if index % 4 else 1}" for index, (smiles, amine, _) in enumerate(build_molecule_rows())
    ]
    table = tmp_path / "a.csv"
    table.write_text("\n".join(["smiles,amine,always", *rows]))
    settings = build_tiny_graph_settings("finetune", steps=150, optimizer__lr=0.05)
    sslkit.finetune("scratch", table, out=tmp_path / "run", target=["amine", "always"], set=settings)
    columns = sslkit.predict(tmp_path / "run", table)
    assert min(columns["predicted always"]) > 0.5
    assert roc_auc_score([row[1] for row in build_molecule_rows()], columns["predicted amine"]) > 0.9


def test_held_out_labels_never_train(tmp_path):
    weights = []
    for shift in (0, 100):
        rows = [
            f"{smiles},{size + 0.5 + shift * (index < 24)}"
            for index, (smiles, _, size) in enumerate(build_molecule_rows())
        ]
        table = tmp_path / f"{shift}.csv"
        table.write_text("\n".join(["smiles,y", *rows]))
        sslkit.finetune("scratch", table, out=tmp_path / str(shift), set=build_tiny_graph_settings("finetune"))
        weights.append(read_saved_tensors(tmp_path / str(shift)))
    assert_identical(*weights)


def test_it_resumes_on_two_processes_and_refuses_changed_labels(molecules, tmp_path, stop_after):
    table = tmp_path / "a.csv"
    table.write_text(molecules.read_text())
    settings = build_tiny_graph_settings("finetune", steps=6, precision="fp64", optimizer__name="sgd")
    sslkit.finetune("scratch", table, out=tmp_path / "straight", set=settings)
    stop_after.add(3)
    with pytest.raises(sslkit.Stopped):
        sslkit.finetune("scratch", table, out=tmp_path / "run", set=settings)
    line = ["finetune", "scratch", "--train", table, "--out", tmp_path / "run", *to_cli_options(settings)]
    assert run_to_completion(2, line)[0] == [0, 0]
    torch.testing.assert_close(read_saved_tensors(tmp_path / "run"), read_saved_tensors(tmp_path / "straight"))
    table.write_text(molecules.read_text().replace("m119,0", "m119,1"))
    with pytest.raises(InputError, match="or their labels"):
        sslkit.finetune("scratch", table, out=tmp_path / "run", set=settings)


def test_the_commands_are_not_confused(images, run, tmp_path):
    with pytest.raises(InputError, match="sslkit finetune ENCODER"):
        sslkit.pretrain("finetune", images, tmp_path)
    with pytest.raises(InputError, match="is not a predictor"):
        sslkit.predict(run, images)


def test_the_zinc_recipe_keeps_to_the_benchmarks_budget_of_parameters():
    recipe = resolve_molecule_recipe(load_user_config("finetune-zinc", {}, ()), 10_000, Hardware(torch.device("cpu")))
    assert 300_000 < sum(parameter.numel() for parameter in build_graph_network(recipe.backbone).parameters()) < 500_000
