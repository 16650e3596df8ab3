import shutil
from html.parser import HTMLParser

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

import sslkit
from sslkit.report.feature_map import compute_tsne
from support import build_tiny_settings

MARKUP_TEXT = '=1+1"><img src=x onerror=alert(1)><script>'
REPORTED = {"runtime__report": True}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.sources = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, text):
        self.text += text


def test_a_runs_page_is_whole_offline_and_keeps_names_as_text(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "down/000.png").rename(data / f"down/{MARKUP_TEXT}.png")
    (data / "down").rename(data / MARKUP_TEXT)
    run = sslkit.pretrain("mae", data, tmp_path / MARKUP_TEXT, val=data, set=build_tiny_settings("mae", **REPORTED))
    page = Page(run / "report.html")
    parts = ["backbone untrained", "With few labels", "Loss", "kNN accuracy", "Feature rank", "Views", "reconstruction"]
    parts += ["Nearest neighbours", "Attention", "Patch PCA", "Map of the features", "Confusion matrix"]
    indices = [page.text.index(part) for part in parts]
    assert indices == sorted(indices)
    assert f"{MARKUP_TEXT}.png" in page.text and "script" not in page.tags
    assert page.sources and all(source.startswith("data:image/") for source in page.sources)


def test_runs_overlay_and_moved_data_costs_no_page(run, images, test_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = sslkit.pretrain(
        "simclr", shutil.copytree(images, "data"), "other", set=build_tiny_settings("simclr", **REPORTED)
    )
    assert "Not scored" in Page(other / "report.html").text
    page = Page(sslkit.report([run, other], train=images, test=test_images))
    assert f" {run.name}: " in page.text and page.text.count("Confusion matrix") == 2
    assert sslkit.report(other).read_text() == (before := (other / "report.html").read_text())

    shutil.move("data", "moved")
    with pytest.raises(sslkit.InputError, match="--data"):
        sslkit.report(other)
    assert (other / "report.html").read_text() == before == sslkit.report(other, data="moved").read_text()
    assert "img" not in Page(sslkit.report(other, out="curves.html")).tags


def test_bands_and_tiles_are_shown(bands, tmp_path):
    run = sslkit.pretrain(
        "dino", bands, tmp_path, set=build_tiny_settings("dino", "convnext", data__tile=16, **REPORTED)
    )
    assert "Nearest neighbours" in Page(run / "report.html").text


def test_a_stopped_and_a_failed_run_say_so(images, tmp_path, monkeypatch):
    with pytest.raises(sslkit.TrainingError):
        sslkit.pretrain(
            "simclr", images, tmp_path / "a", set=build_tiny_settings("simclr", optimizer__lr=1e30, **REPORTED)
        )
    assert "not finite" in Page(tmp_path / "a/report.html").text
    monkeypatch.setenv("SSLKIT_STOP_AT", "1")
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain("simclr", images, tmp_path / "b", set=build_tiny_settings("simclr", **REPORTED))
    assert "unfinished, at step 1 of 4" in Page(tmp_path / "b/report.html").text


def test_a_runs_config_cannot_have_a_module_imported(run, tmp_path, monkeypatch):
    config = shutil.copytree(run, tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace("name: simclr", "name: planted:Method"))
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert "Loss" in Page(sslkit.report(config.parent, out=tmp_path / "page.html")).text


def test_the_map_keeps_neighbours_together():
    digits = load_digits().data[:300]
    assert trustworthiness(digits, compute_tsne(torch.tensor(digits)), metric="cosine") > 0.98
    assert compute_tsne(torch.ones(5, 3)).isfinite().all()
