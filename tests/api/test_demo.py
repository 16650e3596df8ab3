import socket

import pytest

import sslkit


@pytest.mark.extended
def test_offline_pretraining_beats_pixels_and_the_untrained_backbone(tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(socket, "getaddrinfo")
    accuracy = sslkit.demo(tmp_path)
    assert accuracy["pretrained"] > max(accuracy["pixels"], accuracy["untrained"]) + 0.05
    assert f"{accuracy['pretrained']:.1%}" in capsys.readouterr().out
    assert "Confusion matrix" in (tmp_path / "run/report.html").read_text()
    assert sslkit.load_encoder(tmp_path / "export").spec == sslkit.load_encoder(tmp_path / "run").spec
