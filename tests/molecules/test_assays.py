"""Assay tables as they come, and the encoders and predictors that are fitted on them."""

import numpy as np
import pytest
import torch
from rdkit import Chem
from rdkit.Chem import Descriptors
from scipy.optimize import minimize
from sklearn.ensemble import RandomForestRegressor

import sslkit
from sslkit.data.labels.targets import Targets
from sslkit.data.molecules import descriptors
from sslkit.data.opening import open_molecules
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.probes.fitting import PROBES, Probe, fit_probe
from sslkit.evaluation.probes.least_squares import Ridge
from support import build_blobs, build_molecule_rows, build_tiny_graph_settings

FAST = {"baseline": False, "curve": False}
ROWS = build_molecule_rows()


@pytest.fixture(scope="module")
def assay(tmp_path_factory):
    """Concentrations over several decades, of which the highest are censored, under an unusual header."""
    path = tmp_path_factory.mktemp("assay") / "assay.csv"
    values = [10 ** (atoms / 2 - 2) + 0.001 for _, _, atoms in ROWS]
    lines = [f"Y,{row[0]},{value if value < 10_000 else '>10000'}" for row, value in zip(ROWS, values, strict=True)]
    path.write_text("\n".join(["Passed,Compound structure,IC50", *lines]))
    return path


def test_any_header_over_smiles_is_found(assay, tmp_path):
    assert [open_molecules(assay).get_name(index) for index in range(3)] == [row[0] for row in ROWS[:3]]
    (tmp_path / "two.csv").write_text("reactant,product\nCCO,CC=O\nCCCO,CCC=O\n")
    with pytest.raises(sslkit.InputError, match="several columns"):
        open_molecules(tmp_path / "two.csv")


@pytest.mark.parametrize("preamble", ["", "Kinase panel\n", "Exported,today,by the registry\n\n"])
@pytest.mark.parametrize("value", ["12.5", "active"])
def test_a_first_record_with_an_invalid_smiles_is_not_the_header(tmp_path, preamble, value):
    records = [f"{smiles},{value},A" for smiles in ["unknown", *(row[0] for row in ROWS)]]
    path = tmp_path / "assay.csv"
    path.write_text(preamble + "\n".join(["Structure,result,series", *records]))
    molecules = open_molecules(path)
    assert len(molecules) == len(ROWS)
    assert list(molecules.read_annotations(["result"])) == ["result"]


def test_a_censored_fit_minimises_the_one_sided_error():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(300, 3, generator=generator)
    truth = (features @ torch.tensor([[2.0], [-1], [0.5]]) + 0.3 * torch.randn(300, 1, generator=generator)).double()
    targets = Targets("regression", ["y"], truth.clamp_max(1), (truth > 1).to(torch.int8))
    fit = fit_probe(Probe(Ridge, (1e-6,)), FeatureDataset.from_matrix(features, targets))
    design = np.column_stack([features, np.ones(300)])

    def compute_loss(weights):
        errors = design @ weights - targets.values[:, 0].numpy()
        return np.square(np.where(truth[:, 0] > 1, errors.clip(max=0), errors)).mean()

    np.testing.assert_allclose(fit.predict(features)[:, 0], design @ minimize(compute_loss, np.zeros(4)).x, atol=0.05)


def test_a_censored_log_score_is_reproduced_from_predictions(assay, tmp_path, capsys):
    sslkit.probe("morgan", assay, target="IC50", **FAST)
    assert "Add --log" in capsys.readouterr().err
    scores = sslkit.probe(
        "rdkit-descriptors", assay, assay, target="IC50", log=True, probes="linear", save=tmp_path, **FAST
    )
    columns = sslkit.predict(tmp_path, assay)
    predicted = np.log10(columns["predicted IC50"])
    is_censored = np.char.startswith(columns["IC50"], ">")
    errors = predicted - np.log10(np.char.lstrip(columns["IC50"], ">").astype(float))
    errors = np.where(is_censored, errors.clip(max=0), errors)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(scores["linear"]["rmse"], rel=1e-2, abs=1e-4)
    assert predicted.max() > 4.5
    assert (np.array(columns["low IC50"]) < columns["predicted IC50"]).all()


def test_stored_trees_predict_as_scikit_learn_does():
    dataset = build_blobs(150, "regression", classes=1)
    values = dataset.targets.values[:, 0]
    standardised = ((values - values.mean()) / values.std(correction=0)).float()
    peer = RandomForestRegressor(200, max_features=1 / 3, random_state=0).fit(dataset.matrix, standardised)
    queries = 0.9 * dataset.matrix
    expected = peer.predict(queries) * float(values.std(correction=0)) + float(values.mean())
    np.testing.assert_allclose(fit_probe(PROBES["forest"], dataset).predict(queries)[:, 0], expected, atol=1e-4)


def test_joined_encoders_concatenate_their_features_and_are_saved(molecule_run, molecules, tmp_path):
    name = f"{molecule_run}+morgan+rdkit-descriptors"
    joined = sslkit.embed(name, molecules)
    np.testing.assert_array_equal(joined.features[:, :16], sslkit.embed(molecule_run, molecules).features)
    weights = joined.features[:, 16 + 2048 + descriptors.list_descriptor_names().index("MolWt")]
    np.testing.assert_allclose(
        weights, [Descriptors.MolWt(Chem.MolFromSmiles(smiles)) for smiles in joined.paths], rtol=1e-6
    )
    sslkit.probe(name, molecules, save=tmp_path, **FAST)
    encoder = sslkit.load_encoder(tmp_path)
    np.testing.assert_allclose(encoder(encoder.preprocess(joined.paths[:5])), joined.features[:5], atol=1e-5)
    amine, ether = sslkit.predict(tmp_path, ["NCCc1ccccc1C", "COc1ccccc1C"])["predicted label"]
    assert amine > 0.5 > ether
    with pytest.raises(sslkit.InputError, match="not one network"):
        sslkit.finetune(name, molecules, out=tmp_path / "tuned")


def test_standardisation_is_saved_with_the_encoder(molecules, tmp_path):
    salt, base, pyridone, pyridinol = "CC[NH3+].[Cl-]", "CCN", "O=c1cccc[nH]1", "Oc1ccccn1"
    for level, expected in (("none", [False, False]), ("salts", [True, False]), ("full", [True, True])):
        run = sslkit.pretrain(
            "motif", molecules, tmp_path / level, set=build_tiny_graph_settings("motif", data__standardise=level)
        )
        features, names = sslkit.embed(
            sslkit.export(run, tmp_path / f"{level}-export"), [salt, base, pyridone, pyridinol]
        )
        assert [np.allclose(*pair, atol=1e-5) for pair in features.reshape(2, 2, -1)] == expected
        assert names[0] == salt


def test_replicates_share_a_fold_and_repeats_test_each_molecule_again(tmp_path):
    lines = [f"{smiles}{salt},{amine}" for smiles, amine, _ in ROWS for salt in ("", ".Cl", "")]
    (tmp_path / "replicates.csv").write_text("\n".join(["smiles,label", *lines]))
    result = sslkit.probe("morgan", tmp_path / "replicates.csv", split="random", probes="knn", **FAST)
    assert (result["identical_images"], result["near_duplicate_images"]) == (0, 0)
    result = sslkit.probe("morgan", tmp_path / "replicates.csv", split="scaffold-repeats", probes="knn", **FAST)
    assert (result["folds"], result["test_images"], result["knn"]["per_class"]["label"]["images"]) == (15, 360, 1080)


def test_an_ensemble_averages_its_members_and_is_scored_beside_the_forest(molecule_run, assay, tmp_path, capsys):
    options = {"target": "IC50", "log": True, "steps": 10, "ensemble": 2, "out": tmp_path}
    scores = sslkit.finetune(molecule_run, assay, **options)
    assert "the random forest" in capsys.readouterr().out
    columns = sslkit.predict(tmp_path, assay)
    members = np.log10([sslkit.predict(tmp_path / f"member-{number}", assay)["predicted IC50"] for number in (1, 2)])
    np.testing.assert_allclose(np.log10(columns["predicted IC50"]), members.mean(0), atol=1e-5)
    np.testing.assert_allclose(columns["spread IC50"], members.std(0, ddof=1), atol=1e-5)
    widths = np.log10(columns["high IC50"]) - np.log10(columns["low IC50"])
    assert np.corrcoef(widths, columns["spread IC50"])[0, 1] > 0.999
    assert sslkit.finetune(molecule_run, assay, **options) == scores


def test_descriptors_are_cached_in_chunks_and_extra_molecules_are_repeated(molecules, tmp_path, monkeypatch):
    monkeypatch.setenv("SSLKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("sslkit.data.molecules.source._CACHED_CHUNK_SIZE", 50)
    (tmp_path / "own.smi").write_text("CCS\nCCCS\n")
    source = open_molecules(molecules).append([open_molecules(tmp_path / "own.smi")], 3)
    expected = source.compute_chemical_targets("descriptors")
    assert [source.get_name(index) for index in range(119, 123)] == [ROWS[-1][0], "CCS", "CCCS", "CCS"]
    assert np.abs(expected).max() <= 6 and (expected[120] == expected[122]).all()
    first, *others = (tmp_path / "cache/molecules").iterdir()
    times = [path.stat().st_mtime_ns for path in others]
    first.unlink()
    np.testing.assert_array_equal(source.compute_chemical_targets("descriptors"), expected)
    assert [path.stat().st_mtime_ns for path in others] == times and len(others) == 2
    settings = build_tiny_graph_settings("descriptors", data__extra=[str(tmp_path / "own.smi")])
    for _ in range(2):  # the second call resumes
        run = sslkit.pretrain("descriptors", molecules, tmp_path / "run", set=settings)
    assert "samples: 160" in (run / "config.yaml").read_text()
