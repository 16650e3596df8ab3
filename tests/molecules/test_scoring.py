import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rdkit import Chem
from rdkit.Chem import rdFingerprintGenerator
from sklearn.linear_model import Ridge

import sslkit
from sslkit.data.opening import open_molecules
from sslkit.evaluation.splits import split_largest_groups_first
from support import assert_identical, build_molecule_rows


@given(st.lists(st.integers(0, 30), min_size=10, max_size=80))
def test_the_scaffold_split_keeps_groups_apart_and_trains_on_at_most_four_fifths(groups):
    groups = torch.tensor(groups)
    train, test = split_largest_groups_first(groups)
    assert not set(groups[train].tolist()) & set(groups[test].tolist())
    assert len(train) <= 0.8 * len(groups)


def test_the_largest_scaffolds_train_and_the_earliest_of_the_rarest_are_tested():
    train, test = split_largest_groups_first(torch.tensor([1, 2, 0, 0, 0, 3, 0, 0, 3, 4]))
    assert (train.tolist(), test.tolist()) == ([2, 3, 4, 5, 6, 7, 8, 9], [0])


def test_side_chains_and_spelling_do_not_change_a_scaffold():
    scaffolds = open_molecules(["Nc1ccccc1", "C1=CC=CC=C1CCO", "CCO", "C", "Cc1ccncc1"]).compute_scaffolds()
    assert [scaffolds.index(scaffold) for scaffold in scaffolds] == [0, 0, 2, 2, 4]


def test_a_probe_splits_by_scaffold_and_scores_fingerprints_as_scikit_learn_does(molecule_run, molecules, capsys):
    result = sslkit.probe(molecule_run, molecules, target="size", curve=False)
    assert (result["split"], result["train_images"], result["test_images"], result["test_groups"]) == (
        "scaffold",
        96,
        12,
        2,
    )
    assert list(result["baselines"]) == ["random_init", "morgan", "weisfeiler_lehman", "forest"]
    assert "Morgan fingerprints" in capsys.readouterr().out

    generator = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)
    found = result["baselines"]["morgan"]
    counts = np.array(
        [generator.GetCountFingerprintAsNumPy(Chem.MolFromSmiles(row[0])) for row in build_molecule_rows()], float
    )
    sizes = np.array([row[2] for row in build_molecule_rows()])
    model = Ridge(96 * found["linear"]["strength"] * counts[24:].var(0).mean()).fit(counts[24:], sizes[24:])
    errors = model.predict(counts[:12]) - sizes[:12]
    assert found["linear"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-2)
    assert found["linear"]["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-2)


def test_assays_with_missing_values_are_scored_by_auroc(molecule_run, tmp_path):
    rows = [
        f"{smiles},{amine if index % 5 else ''},{int('F' in smiles)}"
        for index, (smiles, amine, _) in enumerate(build_molecule_rows())
    ]
    table = tmp_path / "assays.csv"
    table.write_text("\n".join(["smiles,NR-a,NR-b", *rows]))
    result = sslkit.probe(molecule_run, table, target="NR-*", split="scaffold-folds", probes="linear", curve=False)
    scores = result["baselines"]["morgan"]["linear"]
    assert {name: score["images"] for name, score in scores["per_class"].items()} == {"NR-a": 96, "NR-b": 120}
    assert scores["auroc"] > 0.99


def test_compare_adds_the_fingerprints(molecule_run, molecules, tmp_path):
    suite = tmp_path / "suite.yaml"
    suite.write_text(f"curve: false\ndatasets: {{amines: {{train: {molecules}}}}}")
    scores = sslkit.compare(molecule_run, suite)["data"]["amines"]["scores"]
    assert scores["Morgan fingerprints"] == sslkit.probe(molecule_run, molecules, curve=False)["baselines"]["morgan"]


def test_an_export_reloads_with_the_runs_features(molecule_run, molecules, tmp_path):
    encoder = sslkit.load_encoder(sslkit.export(molecule_run, tmp_path, train=molecules))
    expected = sslkit.embed(molecule_run, molecules)
    assert_identical(encoder(encoder.preprocess(expected.paths)).numpy(), expected.features)
    card = (tmp_path / "README.md").read_text()
    assert "motif, on 120 unlabelled molecules" in card
    assert "AUROC" in card


def test_the_report_and_the_preview_draw_molecules(molecule_run, molecules, tmp_path):
    page = sslkit.report(molecule_run, out=tmp_path / "a.html", train=molecules).read_text()
    assert "Each row is a molecule" in page
    assert "Weisfeiler-Lehman" in page
    assert sslkit.preview("dino", molecules, tmp_path / "a.png")["molecules"] == 120
    assert np.array(Image.open(tmp_path / "a.png"))[20:].min() < 100


def test_an_ion_whose_neutral_form_is_invalid_has_a_scaffold():
    assert open_molecules(["[SbH6+3]"]).compute_scaffolds() == ["no ring"]
