import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import sslkit
from processes import collect_results, sgd_probe

FAST_SETTINGS = {"probes": "knn", "baseline": False, "curve": False}


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    """Wide enough to tell the stripes apart."""
    return sslkit.pretrain("simclr", images, tmp_path_factory.mktemp("run"), steps=20)


def test_the_json_holds_scores_beside_the_untrained_backbone(run, images, test_images, tmp_path, capsys):
    result = sslkit.probe(run, images, test_images, json=tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text()) == result
    for scores in (result, result["baselines"]["random_init"]):
        low, high = scores["linear"]["interval"]
        assert 0.5 < low < scores["linear"]["top1"] <= high <= 1
        assert 0.5 < scores["knn"]["top1"] <= 1
        assert [point["labels_per_class"] for point in scores["label_curve"]] == [1, 5, 10]
    gap = result["over_untrained"]["knn"]
    assert gap["difference"] == result["knn"]["top1"] - result["baselines"]["random_init"]["knn"]["top1"]
    assert "untrained backbone" in capsys.readouterr().out


def test_test_labels_choose_nothing(run, images, test_images, tmp_path):
    for old, new in (("across", "down"), ("down", "across")):
        shutil.copytree(test_images / old, tmp_path / new)
    right, swapped = (sslkit.probe(run, images, test, baseline=False)["linear"] for test in (test_images, tmp_path))
    assert swapped["strength"] == right["strength"]
    assert swapped["top1"] == pytest.approx(1 - right["top1"])


def test_classes_match_by_name(run, images, test_images, tmp_path):
    shutil.copytree(test_images / "down", tmp_path / "down")
    assert sslkit.probe(run, images, tmp_path)["linear"]["top1"] > 0.7
    (tmp_path / "down").rename(tmp_path / "Down")
    with pytest.raises(sslkit.InputError, match=r"'Down' is not among.*Did you mean 'down'"):
        sslkit.probe(run, images, tmp_path)


def test_without_a_test_set_each_image_is_tested_once(run, images):
    result = sslkit.probe(run, images, **FAST_SETTINGS)
    assert (result["folds"], result["test_images"]) == (5, 24)
    assert [entry["images"] for entry in result["knn"]["per_class"].values()] == [12, 12]


def table(directory, images, header, row):
    lines = [f"{file},{row(index, file.parent.name)}\n" for index, file in enumerate(sorted(images.rglob("*.png")))]
    (directory / "t.csv").write_text(f"path,{header}\n" + "".join(lines))
    return directory / "t.csv"


def test_a_table_gives_the_target_the_missing_values_and_the_groups(run, images, tmp_path):
    data = table(
        tmp_path, images, "Kind,patient", lambda index, kind: f"{'' if index % 12 < 2 else kind},p{index // 2}"
    )
    result = sslkit.probe(run, data, target="kind", group="patient", **FAST_SETTINGS)
    assert (result["test_images"], result["test_groups"], result["classes"]) == (20, 10, ["across", "down"])
    by_group = result["knn"]["by_group"].values()
    assert sum(entry["top1"] * entry["images"] for entry in by_group) == pytest.approx(20 * result["knn"]["top1"])
    assert sslkit.probe(run, data, data, target="kind", group="patient", **FAST_SETTINGS)["shared_groups"] == 10
    with pytest.raises(sslkit.InputError, match="too few groups"):
        sslkit.probe(run, data, target="kind", group="kind")


def test_the_scores_never_replace_the_labels(run, images, tmp_path):
    data = table(tmp_path, images, "label", lambda index, kind: kind)
    with pytest.raises(sslkit.InputError, match="the data itself"):
        sslkit.probe(run, data, json=data)


def test_copies_of_an_image_leak_no_random_label_even_across_groups(run, images, tmp_path):
    for index, file in enumerate(sorted(images.rglob("*.png"))):
        (tmp_path / "data" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        for copy in range(4):
            shutil.copy(file, tmp_path / "data" / str(index % 2) / f"{index}-{copy}.png")
    result = sslkit.probe(run, tmp_path / "data", **FAST_SETTINGS)
    assert result["identical_images"] == 0 and result["knn"]["top1"] < 0.75
    grouped = table(tmp_path, tmp_path / "data", "label,group", lambda position, kind: f"{kind},{position}")
    result = sslkit.probe(run, grouped, **FAST_SETTINGS)
    assert result["identical_images"] == 0 and result["knn"]["top1"] < 0.75


def test_a_class_with_one_example_trains_and_is_not_tested(run, images, test_images, tmp_path, capsys):
    data = table(tmp_path, images, "label", lambda index, kind: "" if index % 2 else kind if index else "lone")
    result = sslkit.probe(run, data, probes="linear", baseline=False)
    assert (result["train_images"], result["test_images"]) == (12, 11)
    assert result["linear"]["per_class"]["lone"]["recall"] is None
    assert "1 images are never tested" in capsys.readouterr().out
    scores = sslkit.probe(run, data, test_images, **FAST_SETTINGS)["knn"]
    recalls = [scores["per_class"][name]["recall"] for name in ("across", "down")]
    assert scores["balanced"] == pytest.approx(sum(recalls) / 2)


def test_numbers_and_labels_with_missing_values(run, images, tmp_path):
    def row(index, kind):
        return (
            f"{1000 + 10.5 * (kind == 'down') + index % 3 / 10},{int(kind == 'down') if index % 5 else ''},{index % 2}"
        )

    data = table(tmp_path, images, "angle,down,odd", row)
    result = sslkit.probe(run, data, target="angle", baseline=False)
    assert result["task"] == "regression" and result["linear"]["rmse"] < 4 and result["linear"]["r2"] > 0.4
    result = sslkit.probe(run, data, target=["down", "odd"], **FAST_SETTINGS)
    down, outlier = result["knn"]["per_class"].values()
    assert (result["task"], down["images"], outlier["images"]) == ("multi-label", 19, 24)
    assert down["auroc"] > 0.9 > outlier["auroc"]


def test_the_sgd_probe_is_the_same_on_two_processes_and_after_a_stop(run, images, test_images, tmp_path, monkeypatch):
    def settings(name, **more):
        return {"sgd": {"epochs": 4, "batch_size": 8, "precision": "fp32", "checkpoints": str(tmp_path / name), **more}}

    def weights(name):
        return load_file(max((tmp_path / name).rglob("*.safetensors")))["method.weight"]

    uninterrupted = sgd_probe(run, images, test_images, settings("one"))
    assert uninterrupted["top1"] > 0.7
    for scores in collect_results(2, sgd_probe, run, images, test_images, settings("two", micro_batch=3)):
        assert (scores["top1"], scores["lr"]) == (uninterrupted["top1"], uninterrupted["lr"])
    torch.testing.assert_close(weights("two"), weights("one"), rtol=1e-3, atol=1e-5)
    monkeypatch.setenv("SSLKIT_STOP_AT", "1")
    with pytest.raises(sslkit.Stopped, match="SGD probe at step 1"):
        sgd_probe(run, images, test_images, settings("stopped"))
    monkeypatch.delenv("SSLKIT_STOP_AT")
    assert sgd_probe(run, images, test_images, settings("stopped")) == uninterrupted
    assert torch.equal(weights("stopped"), weights("one"))
    sgd_probe(run, images, test_images, settings("alone", rates=[0.5]))
    torch.testing.assert_close(weights("alone")[0], weights("one")[-2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probes": "ridge,svn"}, "no probe 'svn'. Did you mean 'svm'"),
        ({"probes": "unet"}, "not for classification"),
        ({"probes": "sgd"}, "needs --test"),
        ({"features": "class"}, "has no class token"),
        ({"blocks": 9}, "at most 5"),
        ({"ignore": 0}, "not masks"),
        ({"set": ["sgd.epoch=3"]}, "Did you mean 'sgd.epochs'"),
    ],
)
def test_bad_options_are_named(options, message, run, images):
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.probe(run, images, **options)
