"""Runs the tutorials' commands on generated data."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from scipy.ndimage import gaussian_filter

from scenes import build_landscape, use_small_windows, write_geotiff, write_plate
from sslkit.cli.app import app
from support import REPOSITORY

pytestmark = pytest.mark.extended


def run_tutorial(name):
    """Its runs take a few steps, and its tiles are smaller."""
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs" / name).read_text(), re.S)
    for line in "".join(blocks).splitlines():
        shortened = re.sub(r"--duration \w+", "--steps 40 --batch-size 16", line).replace("tile=64", "tile=32")
        app(shlex.split(shortened)[1:], standalone_mode=False)


def test_the_satellite_tutorial_ends_in_a_map(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use_small_windows(monkeypatch)
    for seed, split in enumerate(("train", "test")):
        pixels, mask = build_landscape((192, 192), seed=seed)
        for index, (band, step) in enumerate({"B01": 6, "B02": 1, "B03": 1, "B04": 1, "B8A": 2}.items()):
            path = Path(f"scenes/T33_{split}_{band}.jp2")
            write_geotiff(path, pixels[::step, ::step, index : index + 1], 10 * step, "JP2OpenJPEG", quality=100)
            Path(f"labelled/{split}/images").mkdir(parents=True, exist_ok=True)
            shutil.copy(path, f"labelled/{split}/images")
        labelled = np.where(np.arange(192) < 130, mask, 0)
        write_geotiff(Path(f"labelled/{split}/masks/T33_{split}.tif"), labelled[..., None], nodata=0)
    run_tutorial("tutorial-satellite.md")
    with rasterio.open("maps/T33_test.tif") as output, rasterio.open("scenes/T33_test_B02.jp2") as band:
        assert (output.crs, output.transform) == (band.crs, band.transform)
        assert (output.read(1) == mask).mean() > 0.85
    assert ">predicted</div>" in Path("runs/landcover/report.html").read_text()


def build_field(generator, is_treated, gain):
    """Nuclei and cytoplasm. The treatment makes cells larger."""
    centres = generator.random((64, 64)) < 0.006
    planes = [gaussian_filter(1.0 * centres, sigma) * sigma**2 for sigma in (1.2, 4 if is_treated else 2)]
    return generator.poisson(gain * (100 + 9000 * np.array(planes))).astype(np.uint16)


def test_the_microscopy_tutorial_ends_in_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    rows = ["path,plate,well,compound"]
    for plate, gain in (("p1", 1), ("p2", 1.5)):
        wells = {f"A/{column}": [build_field(generator, column > 3, gain) for _ in range(2)] for column in range(1, 7)}
        write_plate(Path(f"plates/{plate}.ome.zarr"), wells)
        rows += [
            f"plates/{plate}.ome.zarr/A/{column}/{field},{plate},A{column},{'taxol' if column > 3 else 'DMSO'}"
            for column in range(1, 7)
            for field in range(2)
        ]
    Path("fields.csv").write_text("\n".join(rows))
    run_tutorial("tutorial-microscopy.md")
    wells, predictions = (
        list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("wells.csv", "predictions.csv")
    )
    assert [well["compound"] for well in wells] == (["DMSO"] * 3 + ["taxol"] * 3) * 2
    assert np.mean([(row["predicted"] == "taxol") == (row["well"] > "A3") for row in predictions]) > 0.9
    assert "nearest neighbours have its plate" in Path("cells.html").read_text()
