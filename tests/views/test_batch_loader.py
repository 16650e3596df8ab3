import shutil
from itertools import islice

import pytest
import torch
import torchvision.transforms.v2.functional as tv
from PIL import Image

from support import assemble_training, assert_identical, build_tiny_settings, write_stripes


def load_views(images, steps=4, positions=range(8), first_step=0, **settings):
    _, loader = assemble_training("dino", images, build_tiny_settings("dino", **settings))
    return [
        {"indices": samples.indices, **samples.geometry}
        | {f"{name} pixels": group.inputs for name, group in samples.build_views(slice(None)).items()}
        for samples in islice(loader(first_step, positions), steps)
    ]


def test_workers_change_nothing(images):
    assert_identical(load_views(images, resident=False, runtime__workers=2), load_views(images, resident=False))


def test_resident_images_of_mixed_sizes_give_the_workers_views(images, tmp_path):
    mixed = write_stripes(shutil.copytree(images, tmp_path / "mixed"), per_class=5, size=(30, 17))
    for resident, loaded in zip(load_views(mixed, resident=True), load_views(mixed, resident=False), strict=True):
        for name, values in resident.items():  # the workers round their crops to 8 bits
            torch.testing.assert_close(values, loaded[name], atol=0.1 if "pixels" in name else 0, rtol=0)


@pytest.mark.parametrize("resident", [True, False])
def test_a_view_depends_only_on_step_and_position(images, resident):
    whole = load_views(images, resident=resident)[3]
    part = load_views(images, steps=1, positions=range(4, 8), first_step=3, resident=resident)[0]
    torch.testing.assert_close(part, {name: values[len(values) // 2 :] for name, values in whole.items()})


@pytest.mark.parametrize("resident", [True, False])
def test_indices_and_geometry_describe_the_pixels(images, resident):
    _, loader = assemble_training("mae", images, build_tiny_settings("mae", resident=resident, views__global__turn=0.8))
    samples = next(loader(0, range(8)))
    files = sorted(images.rglob("*.png"))
    views = samples.build_views(slice(None))["global"].inputs * loader.std[:, None, None] + loader.mean[:, None, None]
    for index, ((*box, flipped, turns),), view in zip(samples.indices, samples.geometry["global"], views, strict=True):
        box = [round(float(fraction) * size) for fraction, size in zip(box, (20, 24, 20, 24), strict=True)]
        expected = tv.resized_crop(tv.pil_to_tensor(Image.open(files[index])) / 255, *box, [16, 16])
        expected = (expected.flip(2) if flipped else expected).rot90(int(turns), (1, 2))
        torch.testing.assert_close(view, expected, atol=1.1 / 255, rtol=0)


def test_an_unreadable_image_is_named_and_replaced_alike_on_both_paths(images, tmp_path, capsys):
    broken = shutil.copytree(images, tmp_path / "broken")
    (broken / "across/000.png").write_bytes(b"")
    seen = [
        torch.cat([step["indices"] for step in load_views(broken, 6, resident=resident)]) for resident in (True, False)
    ]
    assert_identical(*seen)
    assert set(seen[0].tolist()) == set(range(1, 24))
    assert capsys.readouterr().err.count("across/000.png") == 2
