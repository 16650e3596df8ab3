import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import f1_score

import sslkit
from sslkit.data.labels.masks import MaskClasses, Masks
from sslkit.data.opening import open_source
from sslkit.encoders.encoder import Encoder, EncoderSpec
from sslkit.evaluation.dense import heads
from sslkit.methods.unet import dice_loss
from support import BACKBONES, write_shapes


@pytest.fixture(autouse=True)
def fewer_pixels(monkeypatch):
    monkeypatch.setattr(heads, "SAMPLED_PIXEL_COUNT", 2000)


def encoder(kind):
    preprocessing = {"size": 48, "mean": [0.4] * 3, "std": [0.2] * 3}
    return Encoder.create(EncoderSpec(architecture=BACKBONES[kind], preprocessing=preprocessing))


@pytest.mark.parametrize(
    ("kind", "tile", "probes"), [("vit", None, "linear,unet"), ("vit", 28, "linear"), ("resnet", 28, "unet")]
)
def test_the_heads_find_the_boxes(kind, tile, probes, tmp_path):
    train = write_shapes(tmp_path / "train")
    test = write_shapes(tmp_path / "test", 4, seed=1)
    settings = {"unet": {"steps": 30, "width": 8, "batch_size": 4, "lr": 0.05}, "data.tile": tile}
    if "unet" not in probes:
        del settings["unet"]
    result = sslkit.probe(encoder(kind), train, test, probes=probes, blocks=2, baseline=False, set=settings)
    assert result["classes"] == ["0", "1", "2"] and result["test_images"] == 4
    assert min(result[probe]["miou"] for probe in probes.split(",")) > 0.6


def test_cross_validation_beside_the_untrained_backbone(tmp_path):
    result = sslkit.probe(encoder("vit"), write_shapes(tmp_path, 3), ignore=2)
    assert (result["classes"], result["folds"]) == (["0", "1"], 3)
    assert result["baselines"]["random_init"]["linear"]["dice"] > 0.8


def test_the_dice_loss_of_hard_predictions_is_one_minus_the_f1_score():
    truth, predicted = torch.randint(3, (2, 2, 100, 100), generator=torch.Generator().manual_seed(0))
    truth[0, :30] = -1
    loss = dice_loss(50.0 * torch.nn.functional.one_hot(predicted).movedim(3, 1), truth)
    assert 1 - loss == pytest.approx(f1_score(truth[truth >= 0], predicted[truth >= 0], average="macro"), abs=1e-3)


def test_masks_are_not_pretrained_on(tmp_path):
    with pytest.raises(sslkit.InputError, match="holds masks too"):
        sslkit.pretrain("simclr", write_shapes(tmp_path / "data", 2), tmp_path / "run")


def get_first_mask(directory, ignore=None):
    masks = Masks(open_source(directory / "images"))
    classes = MaskClasses(masks, ignore)
    return classes.names, classes.read(masks, 0, next(masks.iterate_windows(0))).tolist()


def convert_to_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette([200, 0, 0, 9, 9, 9, 0, 0, 90])
    return image


@pytest.mark.parametrize(
    ("name", "convert", "classes"),
    [
        ("0_mask.png", convert_to_palette, ["0", "1", "2"]),
        ("0.tif", lambda mask: Image.fromarray(mask * np.uint16(300)), ["0", "300", "600"]),
        ("0.bmp", lambda mask: Image.fromarray(mask).convert("RGB"), ["0", "1", "2"]),
        (
            "0.png",
            lambda mask: Image.fromarray(np.uint8([[0, 0, 0], [0, 9, 0], [128, 0, 0]])[mask]),
            ["0", "#000900", "#800000"],
        ),
    ],
)
def test_masks_as_people_save_them(name, convert, classes, tmp_path):
    _, expected = get_first_mask(write_shapes(tmp_path, 1))
    (tmp_path / "masks/0.png").unlink()
    convert(np.uint8(expected)).save(tmp_path / "masks" / name)
    assert get_first_mask(tmp_path) == (classes, expected)


def test_255_is_a_class_in_a_binary_mask_and_void_among_class_numbers(tmp_path):
    assert get_first_mask(write_shapes(tmp_path / "a", 1, levels=(0, 255, 255)))[0] == ["0", "255"]
    assert get_first_mask(write_shapes(tmp_path / "b", 1, levels=(0, 1, 255)))[0] == ["0", "1"]


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("0.png", np.full((24, 32), 7, np.uint8), "holds the value 7.*--ignore 7"),
        ("0.png", np.zeros((5, 9), np.uint8), "is 9 x 5, and its image 32 x 24"),
        ("0.jpg", np.zeros((24, 32), np.uint8), "JPEG blurs"),
        ("other.png", np.zeros((24, 32), np.uint8), "No mask in"),
    ],
)
def test_bad_masks_are_named(name, mask, message, tmp_path):
    train = write_shapes(tmp_path / "train", 2)
    test = write_shapes(tmp_path / "test", 1)
    (test / "masks/0.png").unlink()
    Image.fromarray(mask).save(test / "masks" / name)
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.probe(encoder("vit"), train, test)
