import numpy as np
import pytest
import rasterio
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import sslkit
from processes import run_to_completion
from scenes import build_landscape, use_small_windows, write_geotiff, write_labelled_scene
from sslkit.data.images.converted_rasters import ConvertedRaster
from sslkit.data.images.rasters import ArrayRaster
from sslkit.methods.finetune import crop_masks
from sslkit.prediction.head import Head
from sslkit.prediction.segmenter import Segmenter
from support import (
    BACKBONES,
    assemble_training,
    build_tiny_settings,
    load_first_samples,
    read_saved_tensors,
    snapshot_directory,
    to_cli_options,
    write_shapes,
)

SETTINGS = {"backbone": BACKBONES["resnet"], "batch_size": 8, "optimizer.lr": 0.05, "runtime.report": False}


def read_band(path):
    with rasterio.open(path) as dataset:
        return dataset.read(1, masked=True)


@pytest.mark.parametrize(("probe", "levels"), [("linear", (0, 7, 200)), ("unet", ((9, 9, 9), (255, 0, 0), (0, 90, 9)))])
def test_predicted_masks_reproduce_the_probes_score(probe, levels, teacher, tmp_path):
    train, test = (write_shapes(tmp_path / name, seed=seed, levels=levels) for seed, name in enumerate("ab"))
    settings = {"unet.steps": 20} if probe == "unet" else {}
    scores = sslkit.probe(teacher, train, test, probes=probe, save=tmp_path / "saved", baseline=False, set=settings)
    written = sslkit.predict(tmp_path / "saved", test / "images", tmp_path / "masks")["mask"]
    assert [path.rpartition("/")[2] for path in written] == [f"{index}.png" for index in range(10)]

    def read_masks(directory):
        masks = [Image.open(directory / f"{index}.png") for index in range(10)]
        return np.ravel([np.asarray(mask.convert("RGB")).sum(2) if probe == "unet" else mask for mask in masks])

    iou = jaccard_score(read_masks(test / "masks"), read_masks(tmp_path / "masks"), average="macro")
    assert iou == pytest.approx(scores[probe]["miou"])
    assert iou > 0.5
    for out, message in (
        (test / "masks", "already holds"),
        (test / "images/masks", "would become"),
        (tmp_path / "a.csv", "writes masks"),
    ):
        with pytest.raises(sslkit.InputError, match=message):
            sslkit.predict(tmp_path / "saved", test / "images", out)
    with pytest.raises(sslkit.InputError, match="not a predicted mask"):
        sslkit.predict(tmp_path / "saved", test / "images/0.png", test / "masks/0.png")


def test_a_scene_is_fine_tuned_on_and_segmented_by_window(tmp_path, monkeypatch):
    train, test = (write_labelled_scene(tmp_path / name, seed=seed) for seed, name in enumerate("ab"))
    with monkeypatch.context() as patch:
        use_small_windows(patch)
        scores = sslkit.finetune(
            "scratch", train, test, out=tmp_path / "run", steps=40, set=SETTINGS | {"data.tile": 16}
        )
        sslkit.predict(tmp_path / "run", test / "images/scene.tif", tmp_path / "windowed.tif", confidence=True)
    sslkit.predict(tmp_path / "run", test / "images", tmp_path / "whole")
    predicted = read_band(tmp_path / "windowed.tif")
    assert (predicted == read_band(tmp_path / "whole/scene.tif")).mean() > 0.9999
    np.testing.assert_array_equal(predicted.mask, read_band(test / "images/scene.tif").mask)
    with rasterio.open(tmp_path / "windowed.tif") as output, rasterio.open(test / "images/scene.tif") as scene:
        assert (output.crs, output.transform, output.shape) == (scene.crs, scene.transform, scene.shape)
    truth = read_band(test / "masks/scene.tif")[~predicted.mask].data
    assert jaccard_score(truth, predicted.compressed(), average="macro") == pytest.approx(scores["finetuned"]["miou"])
    assert scores["finetuned"]["miou"] > 0.75
    confidence = read_band(tmp_path / "windowed.confidence.tif").mean() / 100
    assert confidence == pytest.approx(scores["finetuned"]["pixel_accuracy"], abs=0.03)


def test_fine_tuning_on_masks_resumes_exactly(teacher, tmp_path, stop_after):
    shapes = write_shapes(tmp_path / "shapes")
    options = {"steps": 4, "batch_size": 4, "set": {"runtime.report": False}}
    expected = sslkit.finetune(teacher, shapes, out=tmp_path / "whole", **options)
    stop_after.add(2)
    with pytest.raises(sslkit.Stopped):
        sslkit.finetune(teacher, shapes, out=tmp_path / "resumed", **options)
    assert sslkit.finetune(teacher, shapes, out=tmp_path / "resumed", **options) == expected
    torch.testing.assert_close(
        read_saved_tensors(tmp_path / "resumed"), read_saved_tensors(tmp_path / "whole"), rtol=0, atol=0
    )
    with pytest.raises(sslkit.InputError, match="leakage"):
        sslkit.probe(tmp_path / "whole", shapes)


@pytest.mark.parametrize("resident", [False, True])
def test_a_mask_is_cropped_flipped_and_turned_with_its_view(resident, tmp_path):
    shapes = write_shapes(tmp_path)
    view = {"turn": 1, "jitter": 0, "grey": 0, "scale": [0.3, 1]}
    trainer, loader = assemble_training(
        "simclr", shapes / "images", build_tiny_settings("simclr", resident=resident, views__global=view)
    )
    samples = load_first_samples(trainer, loader)
    inputs = (
        samples.build_views(slice(None))["global"].inputs[::2] * loader.std[:, None, None] + loader.mean[:, None, None]
    )
    masks = torch.tensor(np.stack([Image.open(shapes / f"masks/{index}.png") for index in samples.indices.tolist()]))
    seen = (inputs[:, 0] > 0.57) + 2 * (inputs[:, 1] > 0.57)
    assert (crop_masks(masks, samples.geometry["global"][:, 0], 16) == seen).float().mean() > 0.95


def test_blending_hides_what_differs_at_a_tiles_edge(teacher, tmp_path):
    class EdgeArtefacts:
        levels = (0,)

        def compute_logits(self, maps):
            logits = torch.zeros(len(maps[0]), 2, 64, 64)
            logits[:, 1] = 5
            logits[:, 1, 2:-2, 2:-2] = -1
            return logits

    encoder = sslkit.load_encoder(sslkit.export(teacher, tmp_path, set={"data.tile": 64}))
    image = ConvertedRaster(ArrayRaster(np.zeros((200, 300, 3), np.uint8)), encoder.spec.preprocessing)
    (result,) = Segmenter(
        encoder, Head("segmentation", ["0", "1"], EdgeArtefacts()), torch.device("cpu")
    ).iterate_windows(image)
    assert not result.classify()[0][2:-2, 2:-2].any()


def test_a_classifier_of_chips_maps_a_scene(teacher, tmp_path):
    pixels, mask = build_landscape((150, 200))
    for top in range(0, 140, 4):
        for left in range(0, 190, 12):
            if np.ptp(mask[top : top + 8, left : left + 8]) == 0:
                write_geotiff(
                    tmp_path / f"chips/{mask[top, left]}/{top}-{left}.tif", pixels[top : top + 8, left : left + 8]
                )
    sslkit.probe(
        teacher,
        tmp_path / "chips",
        save=tmp_path / "saved",
        baseline=False,
        curve=False,
        set={"data.scaling": "dataset"},
    )
    scene = write_labelled_scene(tmp_path / "new", seed=1)
    options = {"set": {"data.tile": 8}}
    sslkit.predict(tmp_path / "saved", scene / "images", tmp_path / "map.tif", **options)
    truth = read_band(scene / "masks/scene.tif")
    assert (10 + 10 * read_band(tmp_path / "map.tif") == truth).mean() > 0.75
    rows = sslkit.predict(tmp_path / "saved", scene / "images", per_tile=True, **options)
    with rasterio.open(scene / "masks/scene.tif") as dataset:
        expected = np.ravel(list(dataset.sample(zip(rows["tile_x"], rows["tile_y"], strict=True))))
    assert (np.array(rows["predicted"], int) == expected).mean() > 0.7


def test_each_tile_is_fine_tuned_on_its_images_label(bands, tmp_path):
    scores = sslkit.finetune("scratch", bands, out=tmp_path, steps=30, set=SETTINGS | {"data.tile": 12})
    assert scores["finetuned"]["top1"] == 1


@pytest.mark.extended
def test_two_processes_fine_tune_predict_and_curate_as_one_does(teacher, tmp_path):
    shapes = write_shapes(tmp_path / "shapes")
    settings = {"steps": 3, "batch_size": 4, "precision": "fp64", "optimizer.name": "sgd", "runtime.report": False}
    sslkit.finetune(teacher, shapes, out=tmp_path / "one", set=settings)
    sslkit.predict(tmp_path / "one", shapes / "images", tmp_path / "expected")
    for line in (
        ["finetune", teacher, "--train", shapes, "--out", tmp_path / "two", *to_cli_options(settings)],
        ["predict", tmp_path / "one", "--data", shapes / "images", "--out", tmp_path / "actual"],
        ["curate", teacher, "--data", shapes / "images", "--out", tmp_path / "kept.csv"],
    ):
        assert run_to_completion(2, line)[0] == [0, 0]
    torch.testing.assert_close(read_saved_tensors(tmp_path / "two"), read_saved_tensors(tmp_path / "one"))
    assert sorted(snapshot_directory(tmp_path / "actual").values()) == sorted(
        snapshot_directory(tmp_path / "expected").values()
    )
    assert len((tmp_path / "kept.csv").read_text().splitlines()) == 11
