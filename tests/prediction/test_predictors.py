import json
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import accuracy_score, roc_auc_score, root_mean_squared_error

import sslkit
from support import BACKBONES, snapshot_directory

FAST = {"baseline": False, "curve": False}


def write_table(directory, path):
    """Each image with its class, two labels and a quantity."""
    rows = ["path,label,is_down,is_bright,brightness"]
    for file in sorted(directory.glob("*/*.png")):
        brightness = np.asarray(Image.open(file))[:10].mean()
        rows.append(f"{file},{file.parent.name},{int(file.parent.name == 'down')},{int(brightness > 128)},{brightness}")
    path.write_text("\n".join(rows))
    return path


@pytest.fixture(scope="module")
def tables(images, test_images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    return write_table(images, directory / "train.csv"), write_table(test_images, directory / "test.csv")


@pytest.fixture(scope="module")
def predictor(run, images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("predictor")
    sslkit.probe(run, images, save=directory, **FAST)
    return directory


@pytest.mark.parametrize(
    ("target", "probe"),
    [
        (["label"], "linear"),
        (["label"], "knn"),
        (["label"], "sgd"),
        (["is_down", "is_bright"], "linear"),
        (["brightness"], "kernel-ridge"),
    ],
)
def test_predict_reproduces_the_probes_score(target, probe, run, tables, tmp_path):
    options = {"features": "patches", "blocks": 2} if probe == "knn" else {}
    scores = sslkit.probe(run, *tables, target=target, probes=probe, save=tmp_path / "saved", **FAST, **options)[probe]
    columns = sslkit.predict(tmp_path / "saved", tables[1], tmp_path / "out.csv")
    if target == ["label"]:
        assert accuracy_score(columns["label"], columns["predicted"]) == pytest.approx(scores["top1"])
        assert len(set(columns["predicted"])) == 2
        return
    truth, predicted = (np.array([columns[prefix + name] for name in target], float).T for prefix in ("", "predicted "))
    if len(target) == 2:
        assert roc_auc_score(truth, predicted) == pytest.approx(scores["auroc"])
    else:
        assert root_mean_squared_error(truth, predicted) == pytest.approx(scores["rmse"], rel=1e-4)


def test_without_a_test_set_the_head_is_refitted_on_all_labels(predictor, run, images, test_images, tmp_path):
    sslkit.probe(run, images, test_images, save=tmp_path, **FAST)
    assert sslkit.predict(predictor, test_images) == sslkit.predict(tmp_path, test_images)


def test_a_single_file_gets_its_row_and_noise_is_novel(predictor, test_images, tmp_path):
    expected = sslkit.predict(predictor, test_images)
    actual = sslkit.predict(predictor, expected["paths"][3])
    assert actual["predicted down"] == pytest.approx(expected["predicted down"][3:4], abs=1e-4)
    Image.fromarray(255 * np.random.default_rng(0).integers(0, 2, (16, 16, 3), np.uint8)).save(tmp_path / "noise.png")
    assert sslkit.predict(predictor, tmp_path / "noise.png")["novelty"][0] > np.median(expected["novelty"])


def predict_without_sslkit(directory, files):
    snippet = re.search(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.S)[1]
    script = f"import sys\nsys.modules['sslkit'] = None\n{snippet}\nimport json, numpy, PIL.Image\n"
    script += f"print(json.dumps([predict(numpy.array(PIL.Image.open(file))).tolist() for file in {files!r}]))"
    return json.loads(
        subprocess.run([sys.executable, "-c", script], cwd=directory, check=True, capture_output=True).stdout
    )


@pytest.mark.extended
@pytest.mark.parametrize("format", ["timm", "transformers", "onnx"])
def test_an_export_gives_the_same_probabilities_without_sslkit(format, teacher, images, test_images, tmp_path):
    sslkit.probe(teacher, images, save=tmp_path / "saved", **FAST)
    directory = sslkit.export(tmp_path / "saved", tmp_path / "export", format=format)
    expected = sslkit.predict(tmp_path / "saved", test_images)
    actual = np.array(predict_without_sslkit(directory, expected["paths"]))
    np.testing.assert_allclose(actual[:, 1], expected["predicted down"], atol=1e-4 if format == "timm" else 0.02)
    assert np.ptp(actual[:, 1]) > 0.05
    if format != "onnx":
        assert sslkit.predict(directory, test_images)["predicted down"] == pytest.approx(
            expected["predicted down"], abs=1e-5
        )
        assert "across" in (directory / "config.json").read_text()


def test_a_fine_tuned_runs_export_keeps_its_head_unless_told(tables, tmp_path):
    settings = {"backbone": BACKBONES["resnet"], "image_size": 16, "steps": 3, "runtime.report": False}
    scores = sslkit.finetune("scratch", *tables, target="brightness", out=tmp_path / "run", set=settings)
    expected = sslkit.predict(tmp_path / "run", tables[1])
    rmse = root_mean_squared_error(np.array(expected["brightness"], float), expected["predicted brightness"])
    assert rmse == pytest.approx(scores["finetuned"]["rmse"])
    assert sslkit.predict(sslkit.export(tmp_path / "run", tmp_path / "export"), tables[1]) == expected
    with pytest.raises(sslkit.InputError, match="--no-head"):
        sslkit.export(f"{tmp_path}/run@32px", tmp_path / "resized")
    with pytest.raises(sslkit.InputError, match="is not a predictor"):
        sslkit.predict(sslkit.export(tmp_path / "run", tmp_path / "bare", head=False), tables[1])


def test_finetune_can_train_on_all_labels(run, images, tmp_path):
    assert sslkit.finetune(run, images, out=tmp_path, all_labels=True, steps=2, set={"runtime.report": False}) == {}
    assert len(sslkit.load_encoder(tmp_path).selected_on) == 24
    assert "set" not in sslkit.predict(tmp_path, images)
    with pytest.raises(sslkit.InputError, match="held-out labels"):
        sslkit.predict(tmp_path, images, coverage=0.8)


def test_a_head_takes_the_kind_of_image_that_it_was_fitted_on(predictor, teacher, bands, images, tmp_path):
    sslkit.probe(teacher, bands, save=tmp_path, **FAST)
    assert len(sslkit.predict(tmp_path, bands)["predicted"]) == 16
    for directory, data in ((tmp_path, images), (predictor, bands)):
        with pytest.raises(sslkit.InputError, match="channels"):
            sslkit.predict(directory, data)


def test_bad_requests_are_refused_and_change_nothing(predictor, run, images, tmp_path):
    before = snapshot_directory(predictor)
    with pytest.raises(sslkit.InputError, match="already holds"):
        sslkit.probe(run, images, save=predictor)
    for options, message in [
        ({"coverage": 95}, "between 0 and 1"),
        ({"confidence": True}, "is for masks"),
        ({"out": tmp_path / "maps"}, "needs a tile size"),
        ({"set": {"data.tile": 16}}, "cannot be changed"),
    ]:
        with pytest.raises(sslkit.InputError, match=message):
            sslkit.predict(predictor, images, **options)
    assert snapshot_directory(predictor) == before
    for path, content in before.items():
        (tmp_path / path.name).write_bytes(content[:-4] + b"0000" if path.name == "predictor.safetensors" else content)
    with pytest.raises(sslkit.InputError, match="is damaged"):
        sslkit.predict(tmp_path, images)
