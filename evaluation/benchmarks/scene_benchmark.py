"""Trains on, embeds and segments a generated 13-band scene, and prints each command's time and its largest process.

python evaluation/benchmarks/scene_benchmark.py runs/scene --size 10980
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from sslkit.data.images.rasters import Window as TileWindow
from sslkit.data.opening import open_source

BANDS = 13
BLOCK = 512


def write_scene(directory: Path, size: int) -> None:
    """Three classes in waves, with one corner as nodata. Only the top left 1,024 pixels a side are labelled."""
    generator = np.random.default_rng(0)
    spectra = generator.integers(500, 3000, (BANDS, 3), np.uint16)
    profile = {"width": size, "height": size, "crs": "EPSG:32633", "nodata": 0, "compress": "deflate", "zlevel": 1}
    profile |= {"transform": rasterio.Affine(10, 0, 399960, 0, -10, 5300040), "bigtiff": "yes"}
    profile |= {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK}
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    with (
        rasterio.Env(GDAL_CACHEMAX=2**26),
        rasterio.open(directory / "images/scene.tif", "w", count=BANDS, dtype="uint16", **profile) as image,
        rasterio.open(directory / "masks/scene.tif", "w", count=1, dtype="uint8", **profile) as mask,
    ):
        for _, window in image.block_windows(1):
            rows, columns = np.mgrid[window.toslices()]
            classes = compute_classes(rows, columns)
            pixels = spectra[:, classes] + 16 * generator.integers(0, 32, (BANDS, *classes.shape), np.uint16)
            image.write(pixels * (rows + columns < 1.8 * size), window=window)
            mask.write(((1 + classes) * (np.maximum(rows, columns) < 1024)).astype(np.uint8), 1, window=window)


def compute_classes(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.digitize(np.sin(rows / 37 + np.sin(columns / 91)) + np.sin(columns / 53), (-0.5, 0.5))


def run_command(*arguments: object) -> None:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "sslkit", *map(str, arguments), "--quiet"])
    _, status, usage = os.wait4(process.pid, 0)  # its peak is the largest of the process and its workers
    if status:
        sys.exit(f"{arguments[0]} failed")
    print(f"| {arguments[0]} | {time.perf_counter() - started:.0f} s | {usage.ru_maxrss / 1e6:.2f} GB |", flush=True)


def measure_tile_milliseconds(location: Path) -> float:
    raster = open_source(location).open_raster(0)
    origins = np.random.default_rng(0).integers(0, raster.shape[0] - 64, (200, 2)).tolist()
    started = time.perf_counter()
    for top, left in origins:
        raster.read(TileWindow(top, left, 64, 64))
    return 1000 * (time.perf_counter() - started) / len(origins)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int, default=10980)
    arguments = parser.parse_args()
    out = arguments.out
    scene = out / "labelled/images/scene.tif"
    if not scene.exists():
        write_scene(out / "labelled", arguments.size)
    run_command(
        "pretrain", "auto", "--data", scene, "--out", out / "encoder", "--duration", 10, "--set", "data.tile=64"
    )
    run_command(
        "finetune", out / "encoder", "--train", out / "labelled", "--all-labels", "--out", out / "model", "--steps", 60
    )
    run_command("embed", out / "encoder", "--data", scene, "--out", out / "tiles.parquet", "--per-tile")
    run_command("predict", out / "model", "--data", scene, "--out", out / "map.tif")
    run_command("pack", scene, "--out", out / "packed")
    windowed, packed = map(measure_tile_milliseconds, (scene, out / "packed"))
    print(f"a random tile: {windowed:.2f} ms, and packed {packed:.2f} ms")
    with rasterio.open(out / "map.tif") as output, rasterio.open(scene) as image:
        print("same CRS and transform:", (output.crs, output.transform) == (image.crs, image.transform))
        window = Window(1024, 1024, 1024, 1024)
        errors = output.read(1, window=window) != 1 + compute_classes(*np.mgrid[window.toslices()])
    is_border = np.arange(1024, 2048) % 48 < 16  # where tiles overlap
    print(
        f"wrong pixels: {errors[:, is_border].mean():.2%} in overlaps, and {errors[:, ~is_border].mean():.2%} elsewhere"
    )


if __name__ == "__main__":
    main()
