import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

import sslkit
from scenes import write_geotiff
from sslkit.curation.duplicates import number_copies
from sslkit.data.images.decode_options import DecodeOptions
from sslkit.data.opening import open_source
from sslkit.evaluation.monitors import Validation
from support import snapshot_directory

FAST = {"baseline": False, "curve": False, "probes": "knn"}
COPIES = {"0-resized.png": "0.png", "1-recompressed.jpg": "1.png", "2-cropped.png": "2.png", "3-same.png": "3.png"}


def build_texture(seed, size=64):
    noise = np.random.default_rng(seed).normal(size=(2, size, size, 1))
    values = 5 * gaussian_filter(noise[0], (6, 6, 0)) + gaussian_filter(noise[1], (1.2, 1.2, 0))
    return (128 + 35 * values / values.std() + [20, 0, -20]).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def textures(tmp_path_factory):
    """Forty distinct images in two classes, and four copies."""
    directory = tmp_path_factory.mktemp("textures")
    for index in range(40):
        (directory / "ab"[index // 20]).mkdir(exist_ok=True)
        Image.fromarray(build_texture(index)).save(directory / "ab"[index // 20] / f"{index}.png")
    Image.fromarray(build_texture(0)).resize((40, 40)).save(directory / "a/0-resized.png")
    Image.fromarray(build_texture(1)).save(directory / "a/1-recompressed.jpg", quality=60)
    Image.fromarray(build_texture(2)[3:, 2:-3]).save(directory / "a/2-cropped.png")
    shutil.copy(directory / "a/3.png", directory / "a/3-same.png")
    return directory


def get_names(paths):
    return [Path(path).name for path in paths]


def test_curate_keeps_one_of_each_and_writes_a_table_that_data_takes(run, textures, tmp_path):
    before = snapshot_directory(textures)
    kept, dropped = sslkit.curate(run, textures, tmp_path / "kept.csv")
    pairs = zip(get_names(dropped["path"]), get_names(dropped["duplicate_of"]), strict=True)
    assert set(map(frozenset, pairs)) == set(map(frozenset, COPIES.items()))
    assert {"0.png", "2.png"} <= set(get_names(kept["path"]))  # the larger ones
    assert next(iter(kept)) == "path"
    source = open_source(tmp_path / "kept.csv")
    assert source.read_labels() == ["a"] * 20 + ["b"] * 20
    assert (tmp_path / "kept.dropped.csv").read_text().count('"duplicate"') == 4
    assert (tmp_path / "kept.html").read_text().count("2 copies") == 4
    assert snapshot_directory(textures) == before
    with pytest.raises(sslkit.InputError, match="is the data itself"):
        sslkit.curate(run, tmp_path / "kept.csv", tmp_path / "kept.csv")
    balanced = sslkit.curate(run, tmp_path / "kept.csv", size=25)
    assert (len(balanced.kept["path"]), len(balanced.dropped["path"])) == (25, 15)


def test_many_copies_and_blank_images_leave_one_each_and_round_cells_all_stay(run, tmp_path):
    generator = np.random.default_rng(0)
    radii = np.hypot(*np.indices((64, 64)) - 32)[..., None]
    cells = [(radii < 24) * (build_texture(seed) // 2 + 100) for seed in range(20)]
    copies = [(build_texture(99) + generator.normal(0, 2, (64, 64, 3))).clip(0, 255) for _ in range(30)]
    np.save(tmp_path / "images.npy", np.array([*cells, *copies, *np.zeros((30, 64, 64, 3))], np.uint8))
    kept, _ = sslkit.curate(run, tmp_path / "images.npy", tmp_path / "kept.csv")
    assert kept["sample_index"] == [*range(21), 50]
    np.testing.assert_array_equal(open_source(tmp_path / "kept.csv").read(7), cells[7])


def test_tiles_of_band_files_are_curated_and_read_back(teacher, tmp_path):
    scene = np.hstack([build_texture(seed, 32) for seed in (0, 1, 0, 2)]).astype(np.uint16) * 9
    for band in range(2):
        write_geotiff(tmp_path / f"scenes/s_B{band}.tif", scene[..., band : band + 1])
    settings = {"data.tile": 32, "data.channel_pattern": r"_(B\d)"}
    kept, _ = sslkit.curate(teacher, tmp_path / "scenes", tmp_path / "kept.csv", per_tile=True, set=settings)
    assert kept["tile_left"] == [0, 32, 96]
    source = open_source(tmp_path / "kept.csv", DecodeOptions(channels=("B0", "B1")))
    np.testing.assert_array_equal(source.read(2), scene[:, 96:, :2])
    assert len(sslkit.embed(teacher, tmp_path / "kept.csv", set={"data.channels": "B0,B1"}).paths) == 3


def test_molecules_are_duplicates_across_spellings_and_salts(molecule_run, tmp_path):
    (tmp_path / "in.csv").write_text("smiles,note\nCCN,=1+1\nNCC,b\nCC[NH3+].[Cl-],c\nCCCN,d\n")
    kept, dropped = sslkit.curate(molecule_run, tmp_path / "in.csv", tmp_path / "kept.csv")
    assert (kept["smiles"], dropped["duplicate_of"]) == (["CCN", "CCCN"], ["CCN", "CCN"])
    assert "'=1+1" in (tmp_path / "kept.csv").read_text()
    assert sslkit.search("morgan", tmp_path / "kept.csv", query="NCCC", count=1)["smiles"] == ["CCCN"]


def test_search_ranks_by_cosine(run, textures):
    features, paths = sslkit.embed(run, textures)
    directions = features / np.linalg.norm(features, axis=1, keepdims=True)
    found = sslkit.search(run, textures, query=paths[30], count=3)
    assert found["path"] == [paths[row] for row in np.argsort(-directions @ directions[30])[:3]]
    assert found["rank"] == [1, 2, 3]


def test_select_leaves_out_what_is_labelled(run, textures, tmp_path):
    files = sorted(textures.glob("b/*.png"))
    (tmp_path / "all.csv").write_text(
        "\n".join(["path,label", *(f"{file},{'x' * (row < 12)}" for row, file in enumerate(files))])
    )
    assert set(sslkit.select(run, tmp_path / "all.csv", count=8)["path"]) == set(map(str, files[12:]))
    with pytest.raises(sslkit.InputError, match="8 samples without a label"):
        sslkit.select(run, tmp_path / "all.csv", count=9)
    assert set(sslkit.select(run, textures, count=10, labelled=textures / "a")["label"]) == {"b"}


def test_near_duplicates_share_a_fold_and_are_counted_across_sets(run, textures, tmp_path):
    result = sslkit.probe(run, textures, **FAST)
    assert (result["near_duplicate_images"], result["identical_images"]) == (0, 0)
    tested = [textures / "a" / name for name in COPIES] + [textures / "b/39.png"]
    rows = {file: f"{file},{file.parent.name},{row}" for row, file in enumerate(sorted(textures.glob("*/*")))}
    for name, is_tested in (("train", False), ("test", True)):
        lines = [row for file, row in rows.items() if (file in tested) == is_tested]
        (tmp_path / f"{name}.csv").write_text("\n".join(["path,label,patient", *lines]))
    result = sslkit.probe(run, tmp_path / "train.csv", tmp_path / "test.csv", **FAST)
    assert (result["near_duplicate_images"], result["identical_images"]) == (3, 1)
    (tmp_path / "grouped.csv").write_text("\n".join(["path,label,patient", *rows.values()]))
    result = sslkit.probe(run, tmp_path / "grouped.csv", group="patient", **FAST)
    assert (result["near_duplicate_images"], result["identical_images"], result["test_images"]) == (0, 0, 44)


def test_validation_keeps_copies_on_one_side(textures):
    source = open_source(textures)
    validation = Validation(source, None, (), lambda subset: number_copies([subset], torch.device("cpu"))[0])
    sides = dict(zip(get_names(map(source.get_name, validation.indices)), validation.is_query.tolist(), strict=True))
    assert all(sides[copy] == sides[original] for copy, original in COPIES.items())
