import shutil

import numpy as np
import pytest
from PIL import Image

import sslkit
from sslkit.data.opening import open_source


def test_the_summary_counts_what_is_there(images, tmp_path, capsys):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "down/broken.png").write_bytes(b"")
    Image.new("L", (50, 30)).save(data / "down/large.png")
    summary = sslkit.preview("dino", data, tmp_path / "a.png")
    assert (summary["images"], summary["classes"], summary["range"][0]) == (26, {"down": 14, "across": 12}, 0)
    assert (summary["sizes"]["median"], summary["sizes"]["largest"]) == ([20, 24], [30, 50])
    assert list(summary["unreadable"]) == [str(data / "down/broken.png")]
    assert "Preset: photo, because" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["images", "bands"])
def test_views_that_change_nothing_look_like_their_image(kind, tmp_path, request):
    np.save(tmp_path / "a.npy", [open_source(request.getfixturevalue(kind)).read(row)[:16, :16] for row in range(9)])
    still = {"views.global": {"scale": [1, 1], "ratio": [1, 1], "flip": 0, "turn": 0}}
    sslkit.preview("mae", tmp_path / "a.npy", tmp_path / "a.png", set=still)
    sheet = np.array(Image.open(tmp_path / "a.png"), int)[18:]
    np.testing.assert_allclose(sheet[:, 4:116], sheet[:, 120:232], atol=1)
    assert sheet[:112, 4:116].std() > 5


def test_the_range_misses_no_hot_pixel(tmp_path):
    stack = np.full((16, 1024, 1024), 100, np.uint16)
    stack[3, 501, 77] = 4095
    stack[5, 1, 1] = 7
    np.save(tmp_path / "a.npy", stack)
    assert sslkit.preview("mae", tmp_path / "a.npy", tmp_path / "a.png")["range"] == [7, 4095]
