import numpy as np
import pytest
import torch
from rdkit import Chem
from rdkit.Chem import Crippen, Fragments
from scipy.special import expit, huber, log_softmax
from scipy.stats import zscore

import sslkit
from processes import collect_results, compute_case_results
from sslkit import InputError
from sslkit.data.graphs import ATOM_VALUES
from sslkit.data.opening import open_molecules
from sslkit.methods import Progress
from support import (
    GRAPH_BACKBONES,
    GRAPH_METHODS,
    assemble_training,
    assert_identical,
    build_molecule_rows,
    build_tiny_graph_settings,
    compute_gradients_and_state,
    load_first_samples,
    read_metrics,
    read_saved_tensors,
)

PAIRS = [(name, "gin") for name in GRAPH_METHODS] + list(
    zip(GRAPH_METHODS[1:6], list(GRAPH_BACKBONES)[1:], strict=True)
)
CASES = [(*pair, splits) for pair in PAIRS for splits in ({}, {"runtime__micro_batch": 3})]


def test_two_processes_and_micro_batches_give_the_gradients_and_weights_of_one(molecules):
    first, second = collect_results(2, compute_case_results, molecules, CASES)
    assert_identical(first, second)
    for (name, backbone, _), found in zip(CASES, first, strict=True):
        torch.testing.assert_close(found, compute_gradients_and_state(name, molecules, backbone), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("name", "backbone"), PAIRS)
def test_a_stopped_run_ends_bit_identical(name, backbone, molecules, tmp_path, stop_after):
    settings = build_tiny_graph_settings(name, backbone, steps=7, subset=24)
    uninterrupted = sslkit.pretrain(name, molecules, tmp_path / "straight", set=settings)
    stop_after.add(4)
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain(name, molecules, tmp_path / "resumed", set=settings)
    resumed = sslkit.pretrain(name, molecules, tmp_path / "resumed", set=settings | {"runtime.workers": 2})
    assert_identical(read_saved_tensors(resumed), read_saved_tensors(uninterrupted))


def run_first_step(name, molecules):
    trainer, loader = assemble_training(name, molecules, build_tiny_graph_settings(name, precision="fp64"))
    samples = load_first_samples(trainer, loader)
    loss = trainer.gradients(samples, Progress(0, 4, 0))["loss"].item()
    smiles = [build_molecule_rows()[index][0] for index in samples.indices]
    return trainer.method.requires_grad_(False), samples.build_views(slice(None))["global"], smiles, loss


def test_the_attribute_masking_loss_equals_its_formula(molecules):
    method, views, smiles, loss = run_first_step("attribute-masking", molecules)
    losses = []
    for row in range(len(smiles)):
        graph = views.inputs[row : row + 1]
        logits = np.split(method.head(method.backbone.atoms(graph)).numpy(), np.cumsum(list(ATOM_VALUES.values())), 1)
        hidden = graph.masked.nonzero()[:, 0].tolist()
        terms = [
            -log_softmax(logits[kind][atom])[value]
            for atom in hidden
            for kind, value in enumerate(graph.atoms[atom].tolist())
        ]
        losses.append(sum(terms) / max(1, len(hidden)))
    targets = open_molecules(molecules).compute_chemical_targets("properties")
    lipophilicity = [Crippen.MolLogP(Chem.MolFromSmiles(row[0])) for row in build_molecule_rows()]
    np.testing.assert_allclose(targets[:, 1], zscore(lipophilicity), atol=1e-5)
    rows = [[row[0] for row in build_molecule_rows()].index(text) for text in smiles]
    errors = method.property_head(method.backbone.model(views.inputs)).numpy() - targets[rows]
    assert loss == pytest.approx(np.mean(losses) + method.settings.property_weight * huber(1, errors).mean(), rel=1e-9)


def test_the_motif_loss_equals_its_formula(molecules):
    method, views, smiles, loss = run_first_step("motif", molecules)
    groups = [getattr(Fragments, name) for name in sorted(dir(Fragments)) if name.startswith("fr_")]
    counts = np.array([[group(Chem.MolFromSmiles(text)) for group in groups] for text in smiles])
    labels = np.hstack([counts >= minimum for minimum in method.settings.at_least])
    chances = expit(method.head(method.backbone.model(views.inputs)).numpy())
    assert labels.any()
    assert loss == pytest.approx(-np.log(np.where(labels, chances, 1 - chances)).mean(), rel=1e-9)


def test_the_context_loss_equals_its_formula(molecules):
    method, views, smiles, loss = run_first_step("graph-context", molecules)
    centres = []
    contexts = []
    for row, draw in enumerate(views.keys.fork("centre").uniform(1)[:, 0].tolist()):
        graph = views.inputs[row : row + 1]
        hops = torch.tensor(Chem.GetDistanceMatrix(Chem.MolFromSmiles(smiles[row]))[int(draw * graph.sizes.item())])
        near = hops <= 2
        ring = (hops > 1) & (hops <= 3)
        centres.append(method.backbone.atoms(graph.select_subgraphs(near))[hops[near] == 0][0])
        contexts.append(method.context.encode_atoms(graph.select_subgraphs(ring))[hops[ring] == 2].mean(0))
    pairs = [(row, other, sign) for row in range(8) for other, sign in ((row, 1), (row - 1, -1))]
    margins = [
        sign * float(centres[row] @ contexts[other]) / 8**0.5
        for row, other, sign in pairs
        if contexts[row].isfinite().all() and contexts[other].isfinite().all()
    ]
    assert loss == pytest.approx(-np.log(expit(margins)).mean(), rel=1e-9)


@pytest.mark.parametrize("name", GRAPH_METHODS)
def test_salts_and_single_atoms_train_from_a_bare_name(name, tmp_path):
    run = sslkit.pretrain(name, ["C", "[Na+].[Cl-]", "O", "[He]"], tmp_path, steps=2)
    assert np.isfinite(read_metrics(run)[-1]["loss"])
    assert "Nearest neighbours" in (run / "report.html").read_text()


def test_a_continued_run_starts_from_its_source_and_keeps_its_best(molecules, molecule_run, tmp_path):
    settings = {"optimizer.lr": 0, "runtime.report": False}
    run = sslkit.pretrain("simclr", molecules, tmp_path, init=molecule_run, val=molecules, steps=2, set=settings)
    assert_identical(sslkit.embed(run, molecules).features, sslkit.embed(molecule_run, molecules).features)
    with pytest.raises(InputError, match=r"Data leakage: .* molecules"):
        sslkit.probe(run, molecules)


def test_images_and_molecules_are_never_mixed_up(molecules, molecule_run, images, run, tmp_path):
    errors = {
        "mae is for images": lambda: sslkit.pretrain("mae", molecules, tmp_path),
        "Molecules are needed": lambda: sslkit.pretrain("motif", images, tmp_path),
        "image_size is for images": lambda: sslkit.pretrain("simclr", molecules, tmp_path, image_size=32),
        "holds a run on images": lambda: sslkit.pretrain("simclr", molecules, run),
        "encoder of images": lambda: sslkit.pretrain("simclr", molecules, tmp_path, init=run),
        "encoder of molecules": lambda: sslkit.pretrain("simclr", images, tmp_path, init=molecule_run),
        "images are needed": lambda: sslkit.embed(run, molecules),
        "not a .smi": lambda: sslkit.probe(molecule_run, images),
        "--format onnx is for": lambda: sslkit.export(molecule_run, tmp_path, format="onnx"),
    }
    for message, error in errors.items():
        with pytest.raises(InputError, match=message):
            error()
    assert not list(tmp_path.iterdir())
