"""Files in format version 1, written by commit d3a74d3, open and resume with unchanged results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sslkit
from sslkit.data.opening import open_source
from support import read_directory_contents, read_metrics

FIXTURES = Path(__file__).parent / "version_1"
EXPECTED = dict(np.load(FIXTURES / "expected.npz"))
RESUME_COMMANDS = {
    "stopped-lars": lambda out: sslkit.pretrain("simclr", "images", out),
    "stopped-pack": lambda out: sslkit.pretrain("swav", "pack", out),
    "stopped-best": lambda out: sslkit.pretrain("dino", "images", out, val="test-images"),
    "stopped-molecules": lambda out: sslkit.pretrain("simclr", "molecules.csv", out),
    "stopped-finetune": lambda out: sslkit.finetune("finished", "images", "test-images", out=out),
    "stopped-molecule-finetune": lambda out: sslkit.finetune("export-gin", "molecules.csv", out=out, target="size"),
}
GRAPH_EXPORTS = [f"export-{name}" for name in ("gin", "gcn", "diffusion", "shortest-path", "chromatic")]


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))


def get_data_path(name):
    if "molecule" in name or name in GRAPH_EXPORTS:
        return "molecules.csv"
    return "bands" if "bands" in name else "images"


@pytest.mark.parametrize(
    "name",
    ["finished", "finished-bands", "export-timm", "export-transformers", "export-bands", *GRAPH_EXPORTS],
)
def test_an_encoder_gives_the_same_features(name):
    np.testing.assert_allclose(sslkit.embed(name, get_data_path(name)).features, EXPECTED[name], atol=2e-5)


@pytest.mark.parametrize("name", RESUME_COMMANDS)
def test_a_stopped_run_resumes_to_the_same_features(name, capsys):
    data = get_data_path(name)
    np.testing.assert_allclose(sslkit.embed(f"{name}@last", data).features, EXPECTED[name], atol=2e-5)
    RESUME_COMMANDS[name](name)
    assert "Resuming at step 2" in capsys.readouterr().out
    assert read_metrics(name)[-1]["step"] == 4
    resumed = sslkit.embed(f"{name}@last", data).features
    remaining_change = np.abs(EXPECTED[f"{name}-resumed"] - EXPECTED[name]).max()
    assert np.abs(resumed - EXPECTED[f"{name}-resumed"]).max() < 0.02 * remaining_change


def test_a_finished_run_is_not_trained_again_and_reports():
    before = read_metrics("finished")
    sslkit.pretrain("dino", "images", "finished")
    assert read_metrics("finished") == before
    assert "<svg" in sslkit.report("finished", data="images").read_text()


def test_a_pack_holds_the_same_samples_and_is_complete():
    sslkit.pack("images", "pack")
    pack = open_source("pack")
    directory = open_source("images")
    assert read_directory_contents(pack) == read_directory_contents(directory)
    assert pack.read_labels() == directory.read_labels()


def test_the_onnx_export_gives_the_same_features():
    import onnxruntime

    session = onnxruntime.InferenceSession("export-onnx/model.onnx")
    expected = onnxruntime.InferenceSession(sslkit.export("finished", "new", format="onnx") / "model.onnx")
    (model_input,) = session.get_inputs()
    pixels = np.random.default_rng(0).integers(256, size=(2, 16, 18, 3), dtype=np.uint8)
    np.testing.assert_allclose(
        *(model.run(None, {model_input.name: pixels})[0] for model in (session, expected)), atol=2e-5
    )


def test_a_fine_tuned_run_gives_the_same_predictions_and_reports_its_scores():
    predictions = sslkit.predict("finetuned", "test-images")
    np.testing.assert_allclose(predictions["predicted down"], EXPECTED["finetuned"], atol=2e-5)
    assert "fine-tuned" in sslkit.report("finetuned").read_text()


def get_key_paths(value, prefix=""):
    if not isinstance(value, dict):
        return {prefix}
    return {path for key, child in value.items() for path in get_key_paths(child, f"{prefix}/{key}")}


def test_probe_results_keep_their_keys_and_scores():
    stored = json.loads(Path("probe.json").read_text())
    result = sslkit.probe("finished", "images", "test-images", curve=False)
    assert get_key_paths(stored) <= get_key_paths(result)
    assert result["knn"]["top1"] == stored["knn"]["top1"]
