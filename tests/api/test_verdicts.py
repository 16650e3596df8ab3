"""Scores that would be inflated are refused, and verdicts compare with what the user would otherwise use."""

import shutil

import numpy as np
import pytest
from PIL import Image

import sslkit
from sslkit.data.opening import open_source
from sslkit.evaluation.monitors import Validation
from sslkit.report.score_tables import format_verdict
from support import build_tiny_settings, read_metrics


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """Near copies within each patient, whose label is noise. Two patients share each slide."""
    directory = tmp_path_factory.mktemp("patients")
    generator = np.random.default_rng(0)
    rows = []
    for patient in range(40):
        pixels = generator.integers(20, 230, (2, 2, 3)).repeat(8, 0).repeat(8, 1)
        for copy in range(4):
            name = f"{patient}-{copy}.png"
            Image.fromarray((pixels + generator.integers(-20, 25, pixels.shape)).astype(np.uint8)).save(
                directory / name
            )
            rows.append(f"{name},{'ab'[patient % 2]},p{patient},s{patient // 2},site{patient % 3}\n")
    (directory / "table.csv").write_text("path,label,patient,slide,site\n" + "".join(rows))
    return directory / "table.csv"


def test_validation_keeps_groups_on_one_side(patients, images, tmp_path):
    source = open_source(patients)
    validation = Validation(source, group_columns=["patient"])
    groups = np.array(source.read_groups(["patient"]))
    assert not set(groups[validation.is_query]) & set(groups[~validation.is_query])
    scores = [
        read_metrics(
            sslkit.pretrain("mae", images, tmp_path / name, val=patients, set=build_tiny_settings("mae", **settings))
        )[-1]["val_knn"]
        for name, settings in {"leaky": {}, "grouped": {"data__group": "patient"}}.items()
    ]
    assert scores[1] < scores[0] - 0.1


def test_repeated_groups_combine_and_few_groups_give_no_verdict(run, patients, tmp_path):
    result = sslkit.probe(run, patients, group=["slide", "patient"], probes="knn", curve=False)
    assert result["test_groups"] == 20 and not format_verdict(result).startswith("No verdict")
    card = (sslkit.export(run, tmp_path, train=patients, group="site") / "README.md").read_text()
    assert "No verdict" in card and "over 3 groups" in card


def test_a_continued_run_is_compared_with_its_source_even_once_that_is_gone(run, images, test_images, tmp_path):
    source = shutil.copytree(run, tmp_path / "source")
    continued = sslkit.pretrain("simclr", images, tmp_path / "continued", init=source, steps=2)
    shutil.rmtree(source)
    result = sslkit.probe(continued, images, test_images, curve=False)
    assert result["baselines"]["source"]["linear"] == sslkit.probe(run, images, test_images, curve=False)["linear"]
    assert "the encoder that it started from" in sslkit.report(continued, train=images, test=test_images).read_text()
    result["over_source"]["linear"]["interval"] = [-0.2, -0.1]
    result["over_untrained"]["linear"]["interval"] = [0.1, 0.2]
    assert format_verdict(result).startswith("Worse than the encoder that it started from")


def test_fine_tuning_survives_a_moved_source_and_its_export_remembers_its_samples(
    run, images, test_images, tmp_path, stop_after
):
    source = shutil.copytree(run, tmp_path / "source")
    out = tmp_path / "tuned"
    options = {"out": out, "steps": 4, "set": {"runtime.report": False}}
    stop_after.add(2)
    with pytest.raises(sslkit.Stopped):
        sslkit.finetune(source, images, test_images, **options)
    moved = source.rename(tmp_path / "moved")
    assert sslkit.finetune(moved, images, test_images, **options) == sslkit.finetune(
        source, images, test_images, **options
    )
    with pytest.raises(sslkit.InputError, match="init is"):
        sslkit.finetune(sslkit.export(out, tmp_path / "export"), images, test_images, **options)
    with pytest.raises(sslkit.InputError, match="Data leakage"):
        sslkit.probe(tmp_path / "export", test_images, images)
