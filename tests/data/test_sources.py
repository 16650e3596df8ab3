import shutil

import pytest
import torch
from torchvision.datasets import ImageFolder

from sslkit import InputError
from sslkit.data.images.statistics import compute_dataset_statistics
from sslkit.data.opening import open_source
from support import write_stripes


def test_system_files_are_ignored_and_links_are_followed_once(images, tmp_path):
    directory = shutil.copytree(images, tmp_path / "data")
    for ignored in (
        "across/._000.png",
        ".DS_Store",
        "__MACOSX/across/000.png",
        ".ipynb_checkpoints/a.png",
        "notes.txt",
    ):
        (directory / ignored).parent.mkdir(parents=True, exist_ok=True)
        (directory / ignored).write_bytes(b"litter")
    (directory / "down/loop").symlink_to(directory)
    assert open_source(directory).fingerprint == open_source(images).fingerprint
    (directory / "linked").symlink_to(images / "down")
    shutil.copy(images / "down/000.png", directory / "down/é 1.PNG")
    assert len(open_source(directory)) == 24 + 12 + 1


def test_the_fingerprint_follows_names_and_sizes(images, tmp_path):
    directory = shutil.copytree(images, tmp_path / "data")
    prints = [open_source(directory).fingerprint]
    (directory / "down/000.png").rename(directory / "down/000a.png")
    prints.append(open_source(directory).fingerprint)
    (directory / "down/000a.png").write_bytes(b"shorter")
    assert len({*prints, open_source(directory).fingerprint}) == 3


def test_labels_are_class_names(images):
    assert (
        open_source(images).read_labels()
        == open_source(ImageFolder(images)).read_labels()
        == ["across"] * 12 + ["down"] * 12
    )


def test_directories_that_are_not_classes(images, tmp_path):
    with pytest.raises(InputError, match="has no label"):
        open_source(images / "down").read_labels()
    for split in ("train", "Test"):
        write_stripes(tmp_path / split, per_class=1)
    with pytest.raises(InputError, match="holds splits"):
        open_source(tmp_path).read_labels()


def test_many_unreadable_files_stop_the_command(images, tmp_path):
    directory = shutil.copytree(images, tmp_path / "data")
    for index in range(3):
        (directory / f"down/{index:03d}.png").write_bytes(b"")
    assert compute_dataset_statistics(open_source(directory)).median_size == 20
    (directory / "down/003.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"4 of 24.*down/00\d.png: not an image"):
        compute_dataset_statistics(open_source(directory))


def test_a_dataset_is_read_once_for_labels_and_images_and_its_random_transforms_still_vary():
    indices = []

    class RandomImages(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            indices.append(index)
            return torch.rand(3, 8, 8), index % 2

    source = open_source(RandomImages())
    source.read_labels()
    first_pass = [source.read(index) for index in range(4)]
    assert indices == [0, 1, 2, 3]
    assert (source.read(0) != first_pass[0]).any()
